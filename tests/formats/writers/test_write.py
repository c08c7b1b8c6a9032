import os
import stat
import subprocess
import sys
import tracemalloc

import imagecodecs
import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.formats.conformance import read_all
from tests.formats.samples import assert_geometry_is_itks, noise, opened
from voxfeed.errors import WriteError
from voxfeed.formats.reader import Header
from voxfeed.formats.writers import write
from voxfeed.util.windows import size_of

VOLUME = noise((2, 5, 20, 30))
SPACING = (2.5, 0.75, 0.5)
AFFINE = np.array([[0, 0.75, 0, -10], [-0.4, 0, 1.5, 20], [0.3, 0, 2, 30.5], [0, 0, 0, 1]])
SUFFIXES = ["nii", "nii.gz", "tif", "ome.tif", "ome.zarr", "npy"]


def save(path, array, read=None, **description):
    write(path, Header(array.shape, array.dtype, **description), read or array.__getitem__)
    return path


def load(path):
    """Through the format's own library."""
    if ".nii" in path.name:
        return np.asarray(nibabel.load(path).dataobj).T
    loaders = {".tif": tifffile.imread, ".npy": np.load, ".zarr": lambda path: zarr.open_group(path, mode="r")["0"][:]}
    return loaders[path.suffix](path)


@pytest.fixture
def window_bytes(monkeypatch):
    def limit(nbytes):
        for module in ("stream", "zarr", "png"):
            monkeypatch.setattr(f"voxfeed.formats.writers.{module}.WINDOW_BYTES", nbytes)

    return limit


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("shape", "planar"),
    [
        ((1, 5, 20, 30), False),
        ((3, 4, 20, 3), False),
        ((2, 1, 20, 30), False),
        ((1, 1, 20, 30), True),
        ((3, 1, 20, 30), True),
    ],
)
def test_shape_values_and_geometry_come_back(tmp_path, suffix, shape, planar):
    array, spacing = noise(shape), (1.0, *SPACING[1:]) if planar else SPACING
    path = save(tmp_path / f"a.{suffix}", array, planar=planar, spacing=spacing, affine=AFFINE)
    np.testing.assert_array_equal(load(path).squeeze(), array.squeeze())
    header = (reader := opened(path)).header
    assert (header.shape, header.planar, header.dtype) == (shape, planar, array.dtype)
    np.testing.assert_array_equal(read_all(reader), array)
    if suffix != "npy":
        assert header.spacing[planar:] == spacing[planar:]
        np.testing.assert_allclose(header.affine, AFFINE, atol=1e-6)


@pytest.mark.parametrize("suffix", ["nii.gz", "tif", "zarr", "npy"])
@pytest.mark.parametrize("dtype", ["i1", "u4", "i8", "u8", "f2", "f8"])
def test_dtypes_and_spacing_without_an_affine(tmp_path, suffix, dtype):
    array = noise(VOLUME.shape, dtype)
    path = save(tmp_path / f"a.{suffix}", array, spacing=SPACING, meta={"label_map": True})
    np.testing.assert_array_equal(load(path), array)
    header = (reader := opened(path)).header
    np.testing.assert_array_equal(read_all(reader), array)
    assert header.dtype == ("f4" if (dtype, suffix) == ("f2", "nii.gz") else dtype)
    assert header.spacing == SPACING or suffix == "npy"
    assert header.affine is None or suffix == "nii.gz"


def test_other_programs_see_the_geometry(tmp_path):
    geometry = {"spacing": SPACING, "affine": AFFINE}
    path = save(tmp_path / "a.nii", VOLUME[:1], **geometry)
    for affine in (nibabel.load(path).get_sform(), nibabel.load(path).get_qform()):
        np.testing.assert_allclose(affine, AFFINE, atol=1e-5)
    assert_geometry_is_itks(Header(VOLUME.shape, VOLUME.dtype, **geometry), path)
    assert SimpleITK.ReadImage(path).GetSize() == (30, 20, 5)
    with tifffile.TiffFile(save(tmp_path / "a.tif", VOLUME, **geometry)) as tiff:
        pixels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
    assert tuple(pixels[f"PhysicalSize{axis}"] for axis in "ZYX") == SPACING
    group = zarr.open_group(save(tmp_path / "a.zarr", VOLUME, **geometry), mode="r")
    scale, translation = group.attrs["multiscales"][0]["datasets"][0]["coordinateTransformations"]
    assert (scale["scale"], translation["translation"]) == ([1, *SPACING], [0, 30.5, 20, -10])


def test_a_shear_goes_to_the_sform_only(tmp_path):
    sheared = np.eye(4) + np.diag([0, 0.3, 0], 1)
    image = nibabel.load(save(tmp_path / "a.nii", VOLUME, affine=sheared))
    np.testing.assert_allclose(image.affine, sheared)
    assert image.header["qform_code"] == 0


def test_long_axes_and_large_files_switch_to_the_wider_format(tmp_path, monkeypatch):
    array = noise((1, 1, 2, 40000))
    path = save(tmp_path / "a.nii.gz", array)
    assert isinstance(nibabel.load(path), nibabel.Nifti2Image)
    np.testing.assert_array_equal(load(path), array[0])
    monkeypatch.setattr("voxfeed.formats.writers.tiff._LARGEST_CLASSIC_TIFF", array.nbytes)
    for source, big in ((VOLUME, False), (array, True)):
        with tifffile.TiffFile(save(tmp_path / "a.tif", source)) as tiff:
            assert tiff.is_bigtiff == big
            np.testing.assert_array_equal(tiff.asarray(), source.squeeze())


def test_a_scale_edited_later_wins_over_the_saved_affine(tmp_path):
    attributes = save(tmp_path / "a.zarr", VOLUME, spacing=SPACING, affine=AFFINE) / ".zattrs"
    attributes.write_text(attributes.read_text().replace("2.5", "9"))
    assert opened(tmp_path / "a.zarr").header.affine[2, 2] == 9


@pytest.mark.parametrize("suffix", ["nii.gz", "tif", "zarr", "npy"])
@settings(max_examples=15)
@given(st.tuples(*[st.integers(1, 7)] * 4), st.none() | st.tuples(*[st.integers(1, 7)] * 4), st.integers(4, 400))
def test_each_voxel_is_read_once_in_small_windows(tmp_path, window_bytes, suffix, shape, unit, most):
    window_bytes(most)
    array, reads, depths = noise(shape), np.zeros(shape, int), []

    def read(window):
        assert array[window].nbytes <= most
        reads[window] += 1
        depths.append(window[1].start)
        return array[window]

    path = save(tmp_path / f"a.{suffix}", array, read, unit=unit)
    np.testing.assert_array_equal(load(path).squeeze(), array.squeeze())
    assert (reads == 1).all() and (unit or depths == sorted(depths))


def test_whole_planes_are_decoded_once_on_their_way_to_chunks(tmp_path, window_bytes):
    window_bytes(2**18)
    array, windows = noise((1, 70, 200, 200), "u1"), []
    save(tmp_path / "a.zarr", array, lambda window: windows.append(window) or array[window], unit=(1, 1, 200, 200))
    assert {size_of(window)[2:] for window in windows} == {(200, 200)}
    np.testing.assert_array_equal(load(tmp_path / "a.zarr"), array)


@pytest.mark.parametrize("suffix", ["nii.gz", "tif", "zarr", "npy", "png"])
def test_memory_is_bounded(tmp_path, window_bytes, suffix):
    window_bytes(2**19)
    array = np.broadcast_to(np.uint8(7), (1, 1, 4096, 4096))
    save(tmp_path / f"warm.{suffix}", VOLUME[:, :1])
    tracemalloc.start()
    try:
        save(tmp_path / f"a.{suffix}", array, lambda window: array[window].copy())
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_png(tmp_path, window_bytes, dtype, channels):
    window_bytes(2000)
    array = noise((channels, 1, 21, 31), dtype)
    path = save(tmp_path / "a.PNG", array, planar=True)
    np.testing.assert_array_equal(imagecodecs.png_decode(path.read_bytes()), np.moveaxis(array, 0, -1).squeeze())
    np.testing.assert_array_equal(read_all(opened(path)), array, strict=True)
    with Image.open(path) as picture:
        picture.verify()


@pytest.mark.parametrize(
    ("name", "array", "cause"),
    [
        ("a.png", VOLUME, "5 slices"),
        ("a.png", noise((5, 1, 4, 4)), "1 to 4 channels"),
        ("a.png", noise((1, 1, 4, 4), "f4"), "float32.*Save as .tif"),
        ("a.ome.tif", noise((1, 1, 4, 4), "i8"), "no int64.*plain .tif"),
        ("a.jpg", VOLUME, "suffix"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_leave_nothing(tmp_path, name, array, cause):
    with pytest.raises(WriteError, match=f"{name}: .*{cause}"):
        save(tmp_path / "new" / "folder" / name, array)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("failure", [KeyboardInterrupt, ZeroDivisionError, OSError])
def test_a_failure_keeps_its_type_and_the_old_file(tmp_path, window_bytes, suffix, failure):
    def read(window):
        if window[1].start:
            raise failure
        return VOLUME[window] // 2

    path = save(tmp_path / f"a.{suffix}", VOLUME)
    window_bytes(3000)
    with pytest.raises(failure):
        save(path, VOLUME, read)
    assert os.listdir(tmp_path) == [path.name]
    np.testing.assert_array_equal(load(path), VOLUME)


def test_a_store_is_put_back_if_the_swap_is_interrupted(tmp_path, monkeypatch):
    def interrupt(*paths):
        raise KeyboardInterrupt

    path = save(tmp_path / "a.zarr", VOLUME)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", interrupt)
        save(path, VOLUME // 2)
    assert os.listdir(tmp_path) == [path.name]
    np.testing.assert_array_equal(load(path), VOLUME)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_saving_over_the_source_through_a_link(tmp_path, window_bytes, suffix):
    path = save(tmp_path / "deep" / "er" / f"a.{suffix}", VOLUME)
    (link := tmp_path / f"link.{suffix}").symlink_to(path)
    reader = opened(link)
    window_bytes(6000)
    save(link, VOLUME, lambda window: read_all(reader)[window] // 2)
    np.testing.assert_array_equal(load(path), VOLUME // 2)
    assert link.is_symlink() and os.listdir(path.parent) == [path.name]


def test_only_a_store_or_an_empty_folder_is_replaced(tmp_path):
    for name in ("a.zarr", "a.tif"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "thesis").touch()
        with pytest.raises(WriteError, match="folder is already there"):
            save(tmp_path / name, VOLUME)
        (tmp_path / name / "thesis").unlink()
    np.testing.assert_array_equal(load(save(tmp_path / "a.zarr", VOLUME)), VOLUME)
    with pytest.raises(WriteError, match="cannot be written"):
        save(save(tmp_path / "a.npy", VOLUME) / "b.npy", VOLUME)


def test_permissions_are_the_usual_ones_or_those_of_the_old_file(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    assert save(tmp_path / "a.zarr", VOLUME).stat().st_mode == (tmp_path / "folder").stat().st_mode
    path = save(tmp_path / "a.npy", VOLUME)
    assert path.stat().st_mode == (tmp_path / "file").stat().st_mode
    path.chmod(0o600)
    assert stat.S_IMODE(save(path, VOLUME).stat().st_mode) == 0o600


FILLING_THE_DISK = """
import resource, sys
import numpy as np
from voxfeed.errors import WriteError
from voxfeed.formats.reader import Header
from voxfeed.formats.writers import write

array = np.random.default_rng(0).random((1, 8, 200, 200))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
for path in sys.argv[1:]:
    try:
        write(path, Header(array.shape, array.dtype), array.__getitem__)
    except WriteError as error:
        print(repr(error))
"""


def test_running_out_of_room_is_a_write_error(tmp_path):
    paths = [tmp_path / f"a.{suffix}" for suffix in SUFFIXES]
    result = subprocess.run([sys.executable, "-Bc", FILLING_THE_DISK, *paths], capture_output=True, check=True)
    assert result.stdout.count(b"cannot be written") == len(paths) and not os.listdir(tmp_path)
