"""Small valid files of every format and variant. Each writer takes the path to write, in a folder of its own."""

import gzip
import re
import shutil
from functools import partial

import blosc2
import h5py
import imagecodecs
import mrcfile
import nibabel
import nrrd
import numpy as np
import pyarrow.parquet
import SimpleITK
import tifffile
import zarr
from astropy.io import fits
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

import voxfeed as vf
from tests.formats import dicom_files
from tests.formats.dicom_files import item
from tests.formats.microscope_files import write_czi, write_lif, write_n5, write_nd2
from tests.formats.samples import noise, oblique_itk_image

# Few distinct values, so that compressed files are mostly header.
VOLUME = (noise((5, 18, 20)) % 4 * 300).astype(np.uint16)
GREY = (VOLUME[0] // 5).astype(np.uint8)
RGB = np.moveaxis(VOLUME[:3] // 5, 0, -1).astype(np.uint8, order="C")
AFFINE = np.diag([0.5, 0.75, 2.5, 1])


def _gzipped(write):
    def written(path):
        write(plain := path.with_suffix(""))
        path.write_bytes(gzip.compress(plain.read_bytes(), mtime=0))
        plain.unlink()

    return written


def _tiff(array=VOLUME, **options):
    return lambda path: tifffile.imwrite(path, array, **options)


def _ome(**metadata):
    return {"ome": True, "metadata": {"axes": "ZYX", "UUID": "urn:uuid:0", **metadata}}


def _pyramid(path):
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(VOLUME[0], subifds=1, tile=(16, 16), compression="zlib")
        tiff.write(VOLUME[0, ::2, ::2], subfiletype=1)


def _stack(path):
    path.mkdir()
    for z in range(2):
        tifffile.imwrite(path / f"{z}.tif", VOLUME[z])


def _saved(path):
    vf.open(VOLUME[:2], affine=AFFINE).save(path)


def _nifti(kind, slope=None):
    def write(path):
        image = kind(VOLUME[:2].T.astype(np.int16), AFFINE)
        if slope:
            image.header.set_slope_inter(slope, 1)
            image.set_qform(AFFINE, 1)
            image.set_sform(None, 0)
        nibabel.save(image, path)

    return write


def _picture(array=RGB, mode=None, **options):
    return lambda path: Image.fromarray(array).convert(mode).save(path, **options)


def _dicom(pixels=VOLUME[0], syntax=uid.ExplicitVRLittleEndian, encode=None, **elements):
    def write(path):
        coded = {"PixelData": encapsulate([bytes(encode(frame)) for frame in pixels])} if encode else {}
        dicom_files.write(path, pixels, syntax, SOPInstanceUID="1.2.3", **elements | coded)

    return write


def _dicom_rle(path):
    dataset = dicom_files.image(VOLUME[:2], SOPInstanceUID="1.2.3")
    dataset.compress(uid.RLELossless, generate_instance_uid=False)
    dicom_files.save(path, dataset)


def _dicom_series(path):
    dicom_files.write_series(path, VOLUME[:3, :6], each=lambda z: {"SOPInstanceUID": f"1.2.{z}"}, RescaleSlope=2)


_ENHANCED = {
    "SharedFunctionalGroupsSequence": [item(PixelMeasuresSequence=[item(PixelSpacing=[1, 2], SliceThickness=3)])],
    "PerFrameFunctionalGroupsSequence": [
        item(PlanePositionSequence=[item(ImagePositionPatient=[0, 0, 3 * z])]) for z in range(3)
    ],
}
_COLOUR = {"SamplesPerPixel": 3, "PlanarConfiguration": 0, "PhotometricInterpretation": "YBR_FULL"}
_PALETTE = {"PhotometricInterpretation": "PALETTE COLOR"} | {
    f"{colour}PaletteColorLookupTable{part}": value
    for colour in ("Red", "Green", "Blue")
    for part, value in (("Descriptor", [16, 0, 16]), ("Data", bytes(range(32))))
}


def _zarr(**options):
    return lambda path: zarr.create_array(path, data=VOLUME, **{"chunks": (5, 9, 20)} | options)


def _hdf5(libver=None, **options):
    def write(path):
        with h5py.File(path, "w", libver=libver) as file:
            dataset = file.create_dataset("scan/image", data=VOLUME[:2], track_times=False, **options)
            dataset.attrs.update(element_size_um=[2.5, 0.75, 0.5], axes="zyx")

    return write


def _nrrd(encoding):
    header = {"encoding": encoding, "space": "RAS", "space directions": AFFINE[:3, :3], "space origin": [1, 2, 3]}

    def write(path):
        nrrd.write(str(path), VOLUME[:2, :6], header, index_order="C")
        path.write_bytes(re.sub(rb"#.*\n", b"", path.read_bytes(), count=4))  # they hold the time

    return write


def _metaimage(compressed):
    return lambda path: SimpleITK.WriteImage(oblique_itk_image(VOLUME[:2, :6]), path, compressed)


def _mgh(path):
    nibabel.save(nibabel.MGHImage(VOLUME[:2, :6].T.astype(np.int16), AFFINE), path)


def _mrc(path):
    with mrcfile.new(path, VOLUME[:2, :6]) as file:
        file.voxel_size = 1.5
        file.header.label[0] = b""


def _fits(array=VOLUME[:2], compression=None):
    image = partial(fits.CompImageHDU, compression_type=compression, tile_shape=(1, 9, 20), dither_seed=1)
    return lambda path: (image if compression else fits.PrimaryHDU)(array).writeto(path)


def _parquet(columns, **options):
    return lambda path: pyarrow.parquet.write_table(pyarrow.table(columns), path, **options)


_CELLS = VOLUME[:4].reshape(2, 2, 18, 20, 1)
_COLUMNS = {str(x): VOLUME[0, :, x] for x in range(3)}

WRITERS = {
    "raw.tif": _tiff(),
    "bare.tif": _tiff(metadata=None, byteorder=">", rowsperstrip=7),
    "big.tif": _tiff(bigtiff=True, compression="zlib", predictor=True),
    "lzw.tif": _tiff(VOLUME[0], compression="lzw", rowsperstrip=7),
    "packbits.tif": _tiff(GREY, compression="packbits", metadata=None),
    "tiles.tif": _tiff(VOLUME[:2], compression="zstd", tile=(16, 16)),
    "bits.tif": _tiff(GREY > 60),
    "rgb.tif": _tiff(RGB),
    "palette.tif": _tiff(GREY, colormap=noise((3, 256))),
    "jpeg.tif": _tiff(RGB, compression="jpeg", tile=(16, 16)),
    "jpeg2000.tif": _tiff(VOLUME[0], compression="jpeg2000"),
    "png.tif": _tiff(GREY, compression="png"),
    "fax.tif": _picture(mode="1", compression="group4"),
    "imagej.tif": _tiff(imagej=True, resolution=(2, 2), metadata={"axes": "ZYX", "spacing": 2.5}),
    "one.ome.tif": _tiff(**_ome(PhysicalSizeX=0.5)),
    "pyramid.tif": _pyramid,
    "saved.tif": _saved,
    "stack": _stack,
    "one.nii": _nifti(nibabel.Nifti1Image),
    "two.nii": _nifti(nibabel.Nifti2Image),
    "scaled.nii.gz": _gzipped(_nifti(nibabel.Nifti1Image, slope=2)),
    "pair.hdr": _nifti(nibabel.Nifti1Pair),
    "analyze.hdr": _nifti(nibabel.AnalyzeImage),
    "plain.mgh": _mgh,
    "packed.mgz": _mgh,
    "c.npy": lambda path: np.save(path, VOLUME[:2]),
    "fortran.npy": lambda path: np.save(path, VOLUME[:2].T.astype(">f4")),
    "stored.npz": lambda path: np.savez(path, image=VOLUME[:1], affine=AFFINE),
    "deflated.npz": lambda path: np.savez_compressed(path, image=VOLUME),
    "grey.png": _picture(VOLUME[0]),
    "rgb.png": _picture(),
    "palette.png": _picture(mode="P", bits=4),
    "baseline.jpg": _picture(),
    "progressive.jpg": _picture(progressive=True),
    "palette.bmp": _picture(mode="P"),
    "palette.gif": _picture(GREY),
    "lossy.webp": _picture(),
    "lossless.webp": _picture(lossless=True),
    "explicit.dcm": _dicom(RescaleSlope=0.5, RescaleIntercept=-1024),
    "implicit.dcm": _dicom(VOLUME[:2], uid.ImplicitVRLittleEndian, SpacingBetweenSlices=2),
    "big-endian.dcm": _dicom(syntax=uid.ExplicitVRBigEndian),
    "deflated.dcm": _dicom(VOLUME, uid.DeflatedExplicitVRLittleEndian),
    "enhanced.dcm": _dicom(VOLUME[:3, :4], **_ENHANCED),
    "palette.dcm": _dicom(GREY // 16, **_PALETTE),
    "rle.dcm": _dicom_rle,
    "jpeg.dcm": _dicom(GREY[None], uid.JPEGBaseline8Bit, lambda _: imagecodecs.jpeg8_encode(RGB), **_COLOUR),
    "jpeg-lossless.dcm": _dicom(VOLUME[:2], uid.JPEGLosslessSV1, imagecodecs.ljpeg_encode),
    "jpeg-ls.dcm": _dicom(VOLUME[:2], uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    "jpeg-2000.dcm": _dicom(VOLUME[:2], uid.JPEG2000Lossless, partial(imagecodecs.jpeg2k_encode, codecformat="j2k")),
    "series": _dicom_series,
    "v2.zarr": _zarr(zarr_format=2, compressors={"id": "blosc"}),
    "v3.zarr": _zarr(dimension_names=["z", "y", "x"]),
    "sharded.zarr": _zarr(shards=(5, 18, 20)),
    "saved.ome.zarr": _saved,
    "contiguous.h5": _hdf5(),
    "gzip.h5": _hdf5(chunks=(1, 9, 20), compression="gzip", shuffle=True, fletcher32=True),
    "latest.h5": _hdf5("latest", chunks=(1, 9, 20), compression="lzf"),
    "raw.nrrd": _nrrd("raw"),
    "gzip.nrrd": _nrrd("gzip"),
    "bzip2.nrrd": _nrrd("bzip2"),
    "text.nrrd": _nrrd("ascii"),
    "detached.nhdr": _nrrd("raw"),
    "raw.mha": _metaimage(False),
    "zlib.mha": _metaimage(True),
    "detached.mhd": _metaimage(False),
    "plain.mrc": _mrc,
    "packed.mrc.gz": _gzipped(_mrc),
    "plain.fits": _fits(),
    "packed.fits.gz": _gzipped(_fits()),
    "rice.fits": _fits(compression="RICE_1"),
    "gzip.fits": _fits(noise((2, 18, 20), "f4"), "GZIP_2"),
    "plio.fits": _fits(VOLUME[:2].astype(np.int16), "PLIO_1"),
    "hcompress.fits": _fits(compression="HCOMPRESS_1"),
    "tiles.czi": lambda path: write_czi(path, [_CELLS[None]], tile=12, overlap=2),
    "zstd.czi": lambda path: write_czi(path, [_CELLS[None]], compression="zstd1:"),
    "raw.nd2": lambda path: write_nd2(path, _CELLS.reshape(2, 1, 36, 10, 2), "TZ"),
    "deflated.nd2": lambda path: write_nd2(path, _CELLS.reshape(2, 36, 10, 2), "Z", deflated=True),
    "planes.lif": lambda path: write_lif(path, {"scan": (_CELLS[..., 0], "CZYX")}),
    "colour.lif": lambda path: write_lif(path, {"scan": (RGB, "YXS")}, padding=1),
    "gzip.n5": lambda path: write_n5(path, VOLUME, (5, 10, 20), resolution=[4, 4, 40], offset=[0, 0, 8]),
    "zstd.b2nd": lambda path: blosc2.asarray(VOLUME, urlpath=str(path), chunks=(5, 10, 20), blocks=(2, 10, 20)),
    "columns.parquet": _parquet(_COLUMNS),
    "groups.parquet": _parquet(_COLUMNS, row_group_size=9, compression="zstd", store_schema=False),
    "rows.parquet": _parquet({"rows": list(VOLUME[0].astype("f4"))}, use_dictionary=False, compression="none"),
}


def write_all(root):
    """Each sample lies at root/NAME/NAME, with any partner files beside it."""
    for name, write in WRITERS.items():
        (root / name).mkdir()
        write(root / name / name)


def copy_of(root, name, folder):
    """The sample's path in a new folder, and all of its files."""
    shutil.copytree(root / name, folder, copy_function=shutil.copyfile)
    return folder / name, sorted(path for path in folder.rglob("*") if path.is_file())
