"""What each header says of units, origins and scaling, and what a save keeps of it."""

import json
import re

import h5py
import mrcfile
import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from astropy.io import fits
from scipy.spatial.transform import Rotation

import voxfeed as vf
from tests.formats.conformance import check_reader
from voxfeed.errors import ReadError, VoxfeedWarning
from voxfeed.formats import saved_geometry
from voxfeed.formats.opening import open_reader
from voxfeed.formats.reader import Header, Options
from voxfeed.formats.writers import write

pytestmark = pytest.mark.filterwarnings("error::voxfeed.errors.VoxfeedWarning")
VOXELS = np.arange(120, dtype=np.uint8).reshape(4, 5, 6)
AFFINE = np.array([[0, -0.5, 0, 9], [0.75, 0, 0, -4], [0, 0, 2, 1], [0, 0, 0, 1]])
SPACING = (2, 0.5, 0.75)
MILLIMETRES = {"m": 1e3, "mm": 1, "um": 1e-3, "nm": 1e-6, "angstrom": 1e-7}


def header_of(path, **options):
    return open_reader(path, Options(**options)).header


def nifti(path, sform=None, qform=None, zooms=None, unit=None, voxels=VOXELS):
    header = nibabel.Nifti1Header()
    header.set_data_shape(voxels.shape[::-1])
    header.set_data_dtype(voxels.dtype)
    header.set_qform(qform, int(qform is not None))
    header.set_sform(sform, int(sform is not None))
    header.set_xyzt_units(unit, "msec")
    if zooms:
        header.set_zooms(zooms)
    with open(path, "wb") as stream:
        header.write_to(stream)
        stream.write(voxels.tobytes())
    return header_of(path)


@pytest.mark.parametrize(("stored", "unit"), [("meter", "m"), ("mm", "mm"), ("micron", "um"), (None, None)])
def test_nifti_units(tmp_path, stored, unit):
    header = nifti(tmp_path / "a.nii", AFFINE, AFFINE, unit=stored)
    assert (header.meta.get("unit"), header.spacing, header.doubt) == (unit, SPACING, None)


def test_nifti_spacing_follows_the_sform_and_a_conflict_is_doubted(tmp_path):
    header = nifti(tmp_path / "a.nii", AFFINE, zooms=(1, 1, 3))
    assert header.spacing == SPACING and header.meta["pixdim"] == (3, 1, 1)
    assert "(3, 1, 1)" in header.doubt and "(2, 0.5, 0.75)" in header.doubt


@pytest.mark.parametrize("change", [np.diag([-1, 1, 1, 1]), np.eye(4) + 0.3 * np.eye(4, k=3)], ids=["flip", "shift"])
def test_a_qform_against_its_sform_is_doubted(tmp_path, change):
    header = nifti(tmp_path / "a.nii", AFFINE, AFFINE @ change)
    assert "qform and its sform" in header.doubt
    np.testing.assert_array_equal(header.affine, AFFINE)


def test_a_qform_that_is_only_rounded_or_lacks_the_shear_is_not(tmp_path):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        axis = rng.normal(size=3)
        affine = AFFINE.copy()
        turn = Rotation.from_rotvec(axis / np.linalg.norm(axis) * (np.pi - 10 ** rng.uniform(-6, 0)))
        affine[:3, :3] = turn.as_matrix() @ [[0.75, 0, 0], [0, 0.5, 0.6 * (seed % 2)], [0, 0, 2]]
        assert nifti(tmp_path / "a.nii", affine, affine).doubt is None


def test_nifti_without_a_usable_sform(tmp_path):
    assert nifti(tmp_path / "a.nii", zooms=(1, 1, 3)).doubt == "its header gives no orientation"
    np.testing.assert_allclose(nifti(tmp_path / "b.nii", np.zeros((4, 4)), AFFINE).affine, AFFINE, atol=1e-6)
    with pytest.warns(VoxfeedWarning, match="geometry is damaged"):
        assert nifti(tmp_path / "c.nii", np.zeros((4, 4))).affine is None
    flat = nifti(tmp_path / "d.nii", np.diag([2, 3, 0, 1]), zooms=(2, 3), voxels=VOXELS[0])
    assert flat.doubt is None and flat.affine.tolist() == np.diag([2, 3, 1, 1]).tolist()


def save(path, unit, affine=AFFINE, spacing=SPACING, dtype=np.uint8, doubt=None):
    voxels = VOXELS[None].astype(dtype)
    meta = {"unit": unit} if unit else {}
    write(path, Header(voxels.shape, voxels.dtype, False, spacing, affine, meta, doubt=doubt), voxels.__getitem__)
    return path


@pytest.mark.parametrize("unit", [*MILLIMETRES, None])
@pytest.mark.parametrize(("name", "dtype"), [("a.nii", "u1"), ("a.tif", "u1"), ("a.tif", "i8"), ("a.zarr", "u1")])
def test_a_save_keeps_the_unit(tmp_path, name, dtype, unit):
    vf.open(save(tmp_path / name, unit, dtype=dtype)).save(tmp_path / f"again-{name}")
    header = header_of(tmp_path / f"again-{name}")
    assert (header.meta.get("unit"), header.doubt) == (unit, None)
    np.testing.assert_allclose(header.spacing, SPACING, rtol=1e-6)
    np.testing.assert_allclose(header.affine, AFFINE, rtol=1e-6)


@pytest.mark.parametrize(
    ("unit", "in_tiff", "in_zarr"),
    [("m", "m", "meter"), ("um", "µm", "micrometer"), ("nm", "nm", "nanometer"), ("angstrom", "Å", "angstrom")],
)
def test_other_programs_see_the_unit(tmp_path, unit, in_tiff, in_zarr):
    seen = sitk.ReadImage(save(tmp_path / "a.nii", unit)).GetSpacing()
    np.testing.assert_allclose(seen[::-1], np.multiply(SPACING, MILLIMETRES[unit]), rtol=1e-5)
    pixels = tifffile.xml2dict(tifffile.tiffcomment(save(tmp_path / "a.tif", unit)))["OME"]["Image"]["Pixels"]
    assert [pixels[f"PhysicalSize{axis}Unit"] for axis in "ZYX"] == [in_tiff] * 3
    axes = json.loads((save(tmp_path / "a.zarr", unit) / ".zattrs").read_text())["multiscales"][0]["axes"]
    assert [axis.get("unit") for axis in axes] == [None, *[in_zarr] * 3]


@pytest.mark.parametrize("name", ["a.nii", "a.tif", "a.zarr"])
def test_a_tilted_scan_keeps_the_distance_between_its_planes(tmp_path, name):
    tilted = AFFINE + 0.7 * np.eye(4, k=2) * [0, 0, 1, 0]
    header = header_of(save(tmp_path / name, "mm", tilted))
    assert header.spacing == SPACING and header.doubt is None


@pytest.mark.parametrize("name", ["a.tif", "a.zarr"])
def test_saved_geometry_keeps_a_doubt_and_its_first_version_opens(tmp_path, monkeypatch, name):
    assert header_of(save(tmp_path / name, "mm", doubt="it is made up")).doubt == "it is made up"
    first = {
        "voxfeed_version": 1,
        "shape": [1, 4, 5, 6],
        "planar": False,
        "spacing": SPACING,
        "affine": AFFINE.tolist(),
    }
    monkeypatch.setattr(saved_geometry, "describe", lambda header: first)
    header = header_of(save(tmp_path / f"old-{name}", None))
    assert header.affine.tolist() == AFFINE.tolist() and "unit" not in header.meta and header.doubt is None


def test_nrrd_space_units_are_brought_to_one(tmp_path):
    fields = {"space": "RAS", "space directions": np.diag([1, 2, 3.0]), "space origin": [4, 5, 6]}
    nrrd.write(str(tmp_path / "a.nrrd"), VOXELS.T, fields | {"space units": ["nm", "nm", "microns"]})
    header = header_of(tmp_path / "a.nrrd")
    assert (header.meta["unit"], header.spacing, header.doubt) == ("nm", (3000, 2, 1), None)
    assert header.affine[:3, 3].tolist() == [4, 5, 6000]


@pytest.mark.parametrize("centre", ["cell", "node"])
def test_nrrd_axes_with_ends_and_units(tmp_path, centre):
    ends = {"axis mins": [1, 2, 3], "axis maxs": [4, 12, 9], "centerings": [centre] * 3}
    nrrd.write(str(tmp_path / "a.nrrd"), VOXELS.T, ends | {"units": ["cm"] * 3})
    header, is_cell = header_of(tmp_path / "a.nrrd"), centre == "cell"
    first, last = np.array([0, 0, 0]) - is_cell / 2, np.array([5, 4, 3]) + is_cell / 2
    np.testing.assert_allclose(
        [header.affine @ [*at, 1] for at in (first, last)], [[-10, -20, 30, 1], [-40, -120, 90, 1]]
    )
    assert header.meta["unit"] == "mm" and "no orientation" in header.doubt


def metaimage(path, *lines):
    start = ["NDims = 3", "DimSize = 6 5 4", "ElementType = MET_UCHAR", "ElementSpacing = 1 2 3"]
    path.write_bytes("\n".join([*start, *lines, "ElementDataFile = LOCAL", ""]).encode() + VOXELS.tobytes())
    return path


def test_metaimage_units_doubts_and_intensities(tmp_path):
    header = header_of(metaimage(tmp_path / "a.mha", "DistanceUnits = cm", "Offset = 1 2 3"))
    assert (header.meta["unit"], header.spacing, header.doubt) == ("mm", (30, 20, 10), None)
    assert header.affine[:3, 3].tolist() == [-10, -20, 30]
    assert "no orientation" in header_of(metaimage(tmp_path / "b.mha")).doubt
    assert "LPS" in header_of(metaimage(tmp_path / "c.mha", "Offset = 1 2 3", "AnatomicalOrientation = LPS")).doubt
    function = ["ElementToIntensityFunctionSlope = 0.5", "ElementToIntensityFunctionOffset = -7"]
    check_reader(metaimage(tmp_path / "d.mha", *function), VOXELS[None] * 0.5 - 7)


def mrc(path, size=(2, 3, 4), **fields):
    with mrcfile.new(path, VOXELS.astype("f4")) as file:
        file.voxel_size = size
        for field, value in fields.items():
            file.header[field] = value
    return header_of(path)


def test_mrc_start_indices_count_along_columns_rows_and_sections(tmp_path):
    start = {"nxstart": 1, "nystart": -2, "nzstart": 5, "mapc": 3, "mapr": 1, "maps": 2}
    header = mrc(tmp_path / "a.mrc", **start)
    assert header.affine[:3, 3].tolist() == [2 * 2, -5 * 3, 1 * 4]  # X and Y change sign from LPS
    assert (header.meta["unit"], header.doubt) == ("angstrom", None)
    agreeing = mrc(tmp_path / "b.mrc", origin=(-4, 15, 4), **start)
    assert agreeing.affine.tolist() == header.affine.tolist() and agreeing.doubt is None
    other = mrc(tmp_path / "c.mrc", origin=(0, 0, 50), **start)
    assert other.affine[:3, 3].tolist() == [0, 0, 50] and "disagree" in other.doubt
    unmeasured = mrc(tmp_path / "d.mrc", size=0)
    assert "unit" not in unmeasured.meta and "no voxel size" in unmeasured.doubt


LENGTHS = {"CUNIT1": "um", "CUNIT2": "um"}


@pytest.mark.parametrize(
    ("cards", "spacing"),
    [
        (LENGTHS | {"CDELT1": -2, "CDELT2": 3, "CDELT3": 0.004, "CUNIT3": "mm"}, (4, 3, 2)),
        (LENGTHS | {"CDELT1": 2, "CDELT2": 3, "CDELT3": 9, "CUNIT3": "nm", "CTYPE3": "WAVE"}, (1, 3, 2)),
        (LENGTHS | {"CD1_1": 3, "CD2_1": 4, "CD1_2": -8, "CD2_2": 6}, (1, 10, 5)),
        (LENGTHS | {"CDELT1": 2, "CDELT2": 3, "PC1_1": 0, "PC1_2": 1, "PC2_1": -1, "PC2_2": 0}, (1, 2, 3)),
        ({"CDELT1": 2, "CDELT2": 3, "CDELT3": 9, "CUNIT1": "deg", "CUNIT2": "deg", "CUNIT3": "m"}, None),
        (LENGTHS, None),
    ],
)
def test_fits_lengths_are_a_spacing_and_angles_are_not(tmp_path, cards, spacing):
    fits.writeto(tmp_path / "a.fits", VOXELS, fits.Header(cards))
    volume = vf.open(tmp_path / "a.fits")
    assert volume.spacing == pytest.approx(spacing or (1, 1, 1))
    assert volume.meta.get("unit") == (spacing and "um")


@pytest.mark.parametrize("chunks", [(4, 4, 4), None])
def test_imaris_padding_is_cut_and_each_level_covers_the_extent(tmp_path, chunks):
    def describe(group, **attributes):
        for name, value in attributes.items():
            group.attrs[name] = np.frombuffer(str(value).encode(), "S1")

    keys = [f"DataSet/ResolutionLevel {level}/TimePoint 0/Channel 0/Data" for level in (0, 1)]
    levels = [VOXELS, VOXELS[::2, :, ::2]]
    with h5py.File(tmp_path / "a.ims", "w") as file:
        file["Thumbnail/Data"] = np.zeros((16, 64), "u1")
        for key, voxels in zip(keys, levels, strict=True):
            padded = np.pad(voxels, [(0, 8 - n) for n in voxels.shape], constant_values=255)
            data = file.create_dataset(key, data=padded, chunks=chunks)
            describe(data.parent, **{f"ImageSize{axis}": n for axis, n in zip("ZYX", voxels.shape, strict=True)})
        ends = {"ExtMin0": 10, "ExtMax0": 13, "ExtMin1": -5, "ExtMax1": 0, "ExtMin2": 0, "ExtMax2": 8}
        describe(file.create_group("DataSetInfo/Image"), Unit="nm", **ends)
    for key, voxels in zip([None, keys[1]], levels, strict=True):
        header = check_reader(tmp_path / "a.ims", voxels[None], key=key).header
        corners = [[-0.5, -0.5, -0.5, 1], [*np.subtract(voxels.shape[::-1], 0.5), 1]]
        np.testing.assert_allclose(corners @ header.affine.T, [[10, -5, 0, 1], [13, 0, 8, 1]])
        assert header.meta["unit"] == "nm"


def test_element_size_is_in_micrometres(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", data=VOXELS).attrs["element_size_um"] = SPACING
    assert vf.open(tmp_path / "a.h5").meta["unit"] == "um"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.mnc", b"CDF\x01", "MINC 1.*mnc2nii"),
        ("a.vtk", b"# vtk DataFile Version 3.0\n", "VTK.*SimpleITK"),
        ("a.mat", b"MATLAB 5.0 MAT-file", "MATLAB.*loadmat"),
        ("a.mp4", b"\0\0\0\x18ftypisom", "video.*ffmpeg"),
        ("a.heic", b"\0\0\0\x18ftypheic", "HEIF.*PNG"),
        ("a.DM4", b"\0\0\0\x04", "Gatan.*bfconvert"),
    ],
)
def test_a_known_format_that_is_not_read_is_named(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content + bytes(64))
    for source in (tmp_path / name, tmp_path):
        with pytest.raises(ReadError, match=f"{re.escape(name)}.*{words}"):
            vf.open(source)


@pytest.mark.parametrize("name", ["cluster.nd2", "tiles_z.czi", "wavelength_sweep.lif"])
def test_microscopes_files_are_known_by_their_content(corpus, tmp_path, name):
    (tmp_path / "image").symlink_to(corpus / "microscopy" / name)
    assert vf.open(tmp_path / "image", series=0).meta["format"] == name[-3:]
