"""Files of each format, written by that format's own library. Each writer returns the name to open."""

import blosc2
import numpy as np
import tifffile
import zarr

from tests.formats import dicom_files
from tests.formats.microscope_files import write_lif, write_nd2

VALUES = np.random.default_rng(0).integers(0, 4000, (6, 150, 170), np.uint16)


def zarr_v3(folder, values=VALUES, chunks=(6, 128, 128), **options):
    zarr.create_array(folder / "a.zarr", data=values, chunks=chunks, overwrite=True, **options)
    return "a.zarr"


def zarr_v2(folder):
    return zarr_v3(folder, zarr_format=2)


def sharded(folder):
    return zarr_v3(folder, chunks=(3, 64, 64), shards=(6, 128, 128))


def ome_zarr(folder):
    group = zarr.open_group(folder / "an image.zarr", zarr_format=2)
    group.create_array("0", data=VALUES, chunks=(6, 128, 128))
    axes = [{"name": name, "type": "space"} for name in "zyx"]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [3, 2, 1]}]}
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": [level]}]
    return "an image.zarr"


def tiff(folder, values=VALUES, **options):
    tifffile.imwrite(folder / "a.tif", values, photometric="minisblack", **options)
    return "a.tif"


def tiled_tiff(folder):
    return tiff(folder, compression="zlib", tile=(64, 64))


def ome_tiff(folder):
    return tiff(folder, compression="lzw", rowsperstrip=8, ome=True, metadata={"axes": "ZYX"})


def nd2(folder, **options):
    write_nd2(folder / "a.nd2", VALUES[..., None], "Z", names=["DAPI"], **options)
    return "a.nd2"


def deflated_nd2(folder):
    return nd2(folder, deflated=True, padding=4)


def lif(folder):
    write_lif(folder / "a.lif", {"scan": (VALUES, "ZYX")}, padding=2)
    return "a.lif"


def b2nd(folder):
    blosc2.asarray(VALUES, urlpath=str(folder / "a.b2nd"), chunks=(3, 128, 128))
    return "a.b2nd"


def slices(folder, values=VALUES, name="slices"):
    (folder / name).mkdir(parents=True)
    for z, plane in enumerate(values):
        tifffile.imwrite(folder / name / f"{z + 7}.tif", plane, byteorder=">")
    return name


def dicom(folder):
    (folder / "series").mkdir()
    dicom_files.write_series(folder / "series", VALUES)
    return "series"


def by_itk(name, compressed=False):
    def write(folder):
        import SimpleITK as sitk

        sitk.WriteImage(sitk.GetImageFromArray(VALUES), str(folder / name), compressed)
        return name

    write.__name__ = name
    return write


def npy(folder):
    np.save(folder / "a.npy", np.asfortranarray(VALUES))
    return "a.npy"


def npz(folder):
    np.savez_compressed(folder / "a.npz", image=VALUES)
    return "a.npz"


def hdf5(folder, **options):
    import h5py

    with h5py.File(folder / "a.h5", "w", userblock_size=options.pop("userblock_size", 0)) as file:
        file.create_dataset("image", data=VALUES, **options)
    return "a.h5"


def chunked_hdf5(folder):
    return hdf5(folder, chunks=(2, 64, 64), compression="gzip")


def hdf5_after_a_block(folder):
    return hdf5(folder, chunks=(2, 64, 64), userblock_size=8192)


def fits(folder):
    from astropy.io import fits

    fits.CompImageHDU(VALUES, tile_shape=(1, 75, 170)).writeto(folder / "a.fits")
    return "a.fits"


def mrc(folder):
    import mrcfile

    mrcfile.write(folder / "a.mrc", VALUES)
    return "a.mrc"


ZARRS = [zarr_v3, zarr_v2, sharded, ome_zarr]
BY_ITK = [by_itk(name) for name in ("a.nii", "a.nii.gz", "a.hdr", "a.nhdr", "a.mhd")] + [by_itk("a.nrrd", True)]
FILES = [
    nd2,
    deflated_nd2,
    lif,
    b2nd,
    tiff,
    tiled_tiff,
    ome_tiff,
    npy,
    npz,
    hdf5,
    chunked_hdf5,
    hdf5_after_a_block,
    fits,
    mrc,
    *BY_ITK,
]
