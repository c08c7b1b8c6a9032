import pickle

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

import voxfeed as vf
from tests.formats.conformance import check_reader, fill
from tests.platforms import needs
from voxfeed.errors import ReadError
from voxfeed.io.raw import RawPlanes

VALUES = np.random.default_rng(0).integers(0, 60000, (12, 40, 50), np.uint16)
WRITERS = {
    "tif": tifffile.imwrite,
    "TIFF": lambda path, plane: tifffile.imwrite(path, plane, compression="zlib", tile=(16, 16)),
    "png": lambda path, plane: Image.fromarray(plane).save(path),
    "npy": np.save,
    "nii.gz": lambda path, plane: nibabel.Nifti1Image(plane.T, None).to_filename(path),
    "hdr": lambda path, plane: nibabel.Nifti1Pair(plane.T[..., None], None).to_filename(path),
}


def write(folder, names, writer=tifffile.imwrite):
    for name, plane in zip(names, VALUES, strict=False):
        writer(folder / name, plane)
    return [folder / name for name in names]


@pytest.fixture
def slices(tmp_path):
    return write(tmp_path, [f"slice{z}.tif" for z in range(12)])


@pytest.mark.parametrize("suffix", WRITERS)
def test_folder_glob_and_list(tmp_path, suffix):
    paths = write(tmp_path, [f"slice{z}.{suffix}" for z in range(12)], WRITERS[suffix])
    assert not check_reader(tmp_path, VALUES[None]).header.planar
    np.testing.assert_array_equal(vf.open(tmp_path / "slice*").read()[0], VALUES)
    check_reader([paths[z] for z in (7, 2, 2, 3)], VALUES[None, [7, 2, 2, 3]])


def test_raw_slices_take_one_read(tmp_path, slices, monkeypatch):
    tifffile.imwrite(slices[3], VALUES[3], description="moves the pixels along" * 9)
    reader = check_reader(tmp_path, VALUES[None])
    assert len(pickle.dumps(reader)) < 1000 + 12 * (len(str(slices[0])) + 40)
    calls, read = [], RawPlanes.read
    monkeypatch.setattr(RawPlanes, "read", lambda *given: calls.append(read(*given)))
    window = np.s_[0:1, 2:11, 5:30, 7:20]
    np.testing.assert_array_equal(fill(reader, window), VALUES[None][window])
    assert len(calls) == 1


@pytest.mark.parametrize(
    "odd",
    [
        [{"byteorder": ">"}],
        [{"compression": "lzw"}],
        [{"compression": "lzw", "rowsperstrip": 3}, {"tile": (16, 16)}, {"byteorder": ">"}],
    ],
)
@pytest.mark.parametrize("planar", [None, "contig", "separate"])
def test_slices_stored_in_different_ways(tmp_path, odd, planar):
    values = np.random.default_rng(1).integers(0, 60000, (3 if planar else 1, 5, 150, 130), np.uint16)
    for z, written in enumerate([{}, *odd, {}, {}, {}][:5]):
        plane = np.moveaxis(values[:, z], 0, -1) if planar == "contig" else values[:, z].squeeze()
        tifffile.imwrite(tmp_path / f"{z}.tif", plane, photometric=planar and "rgb", planarconfig=planar, **written)
    check_reader(tmp_path, values)


@pytest.mark.parametrize(
    "written", [{}, {"bigtiff": True, "byteorder": ">"}, {"compression": "zlib"}, {"tile": (16, 16)}]
)
def test_like_slices_are_parsed_once_and_each_is_checked(tmp_path, monkeypatch, written):
    values = VALUES >> np.arange(12, dtype="u2")[:, None, None]  # so they compress to different lengths
    for z, plane in enumerate(values):
        notes = {"description": f"exposure {10**z}", "datetime": f"2020:01:01 10:00:{z:02}", "metadata": None}
        tifffile.imwrite(tmp_path / f"{z}.tif", plane, rowsperstrip=7, **notes, **written)
    parsed, parse = [], tifffile.TiffFile.__init__
    monkeypatch.setattr(tifffile.TiffFile, "__init__", lambda *given, **more: parsed.append(parse(*given, **more)))
    np.testing.assert_array_equal(vf.open(tmp_path).read()[0], values)
    assert len(parsed) <= 1
    (tmp_path / "5.tif").write_bytes((tmp_path / "5.tif").read_bytes()[:-1])
    with pytest.raises(ReadError, match=r"5\.tif.*truncated"):
        vf.open(tmp_path)
    tifffile.imwrite(tmp_path / "5.tif", values[5].view("i2"), rowsperstrip=7, **notes, **written)
    with pytest.raises(ReadError, match=r"5\.tif is int16"):
        vf.open(tmp_path)
    tifffile.imwrite(tmp_path / "5.tif", values[5:7], rowsperstrip=7, **notes, **written)
    with pytest.raises(ReadError, match=r"3D are 5\.tif"):
        vf.open(tmp_path)


def test_a_like_slice_whose_strips_lie_in_another_order(tmp_path):
    paths = write(tmp_path, ["0.tif", "1.tif"], lambda path, plane: tifffile.imwrite(path, plane, rowsperstrip=20))
    with tifffile.TiffFile(paths[1], mode="r+") as tiff:
        tiff.pages[0].tags["StripOffsets"].overwrite(tiff.pages[0].dataoffsets[::-1])
    np.testing.assert_array_equal(vf.open(tmp_path).read()[0], [VALUES[0], np.roll(VALUES[1], 20, 0)])


def test_clutter_and_notes_change_nothing(tmp_path, slices):
    slices[4].rename(tmp_path / "Slice4.TIF")
    for name in (".DS_Store", "._slice1.tif", "Thumbs.db", "README", "slice1.txt", "meta.json", "scan.log", "a.vgi"):
        (tmp_path / name).write_bytes(b"II*\0" if name.startswith("._") else b"notes")
    (tmp_path / "previews").mkdir()
    write(tmp_path / "previews", ["0.tif"])
    for source in (tmp_path, tmp_path / "*"):
        np.testing.assert_array_equal(vf.open(source).read()[0], VALUES)


@pytest.mark.parametrize(
    "names",
    [
        ["0.tif", "2.tif", "4.tif"],
        ["a.tif", "b.tif", "c.tif"],
        ["s7_z9_t120015.tif", "s7_z10_t120019.tif", "s7_z11_t120031.tif"],
        ["image.009", "image.010", "image.011"],
        ["z0.5.tif", "z1.0.tif", "z1.5.tif"],
        ["only.tif"],
    ],
)
def test_numberings_that_are_whole(tmp_path, names):
    write(tmp_path, names)
    np.testing.assert_array_equal(vf.open(tmp_path).read()[0], VALUES[: len(names)])


def test_decimals_that_sort_out_of_order_are_refused(tmp_path):
    write(tmp_path, ["z0.1.tif", "z0.15.tif", "z0.2.tif"])
    with pytest.raises(ReadError, match=r"decimals.*list of files"):
        vf.open(tmp_path, allow_uneven=True)


def test_hole_and_its_ways_out(tmp_path, slices):
    slices.pop(5).unlink()
    with pytest.raises(ReadError, match=r"missing.*slice4\.tif and slice6\.tif.*allow_uneven"):
        vf.open(tmp_path)
    for volume in (vf.open(tmp_path, allow_uneven=True), vf.open(slices)):
        np.testing.assert_array_equal(volume.read()[0], np.delete(VALUES, 5, 0))


@pytest.mark.parametrize("name", ["slice05.tif", "slice5.tiff", "slice5 (1).tif", "mask.tif", "label3.tif"])
def test_a_doubled_or_foreign_name(tmp_path, slices, name):
    write(tmp_path, [name])
    with pytest.raises(ReadError, match="doubled") as error:
        vf.open(tmp_path, allow_uneven=True)
    assert name in str(error.value)


def test_channels_interleaved_in_the_names_are_not_taken_for_slices(tmp_path):
    write(tmp_path, [f"z{z}_c{c}.tif" for z in range(3) for c in range(2)])
    with pytest.raises(ReadError, match=r"doubled: z0_c0\.tif and z0_c1\.tif.*glob"):
        vf.open(tmp_path)
    np.testing.assert_array_equal(vf.open(tmp_path / "*_c1.tif").read()[0], VALUES[1:6:2])


@pytest.mark.parametrize("z", [0, 5, 11])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: tifffile.imwrite(path, VALUES[0, :39]), r"sizes.*39, 50.*40, 50"),
        (lambda path: tifffile.imwrite(path, VALUES[0].astype("uint8")), "dtypes.*uint8.*uint16"),
        (lambda path: Image.fromarray(VALUES[0]).save(path, "png"), "kinds.*png.*tiff"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: path.write_bytes(bytes(5000)), "no known image format"),
        pytest.param(
            lambda path: (path.unlink(), path.symlink_to("gone")), "no such file", marks=needs("symbolic links")
        ),
    ],
)
def test_a_bad_slice_is_named(tmp_path, slices, z, spoil, cause):
    spoil(slices[z])
    with pytest.raises(ReadError, match=cause) as error:
        vf.open(tmp_path)
    assert slices[z].name in str(error.value)


def test_a_listed_note_is_not_left_out(tmp_path, slices):
    (tmp_path / "notes.txt").write_text("notes")
    with pytest.raises(ReadError, match=r"notes\.txt"):
        vf.open([*slices, tmp_path / "notes.txt"])


def test_one_volume_opens_and_several_are_refused(tmp_path):
    np.save(tmp_path / "t1.npy", VALUES)
    for source in (tmp_path, tmp_path / "*.npy", [tmp_path / "t1.npy"]):
        np.testing.assert_array_equal(vf.open(source).read()[0], VALUES)
    np.save(tmp_path / "t2.npy", VALUES)
    with pytest.raises(ReadError, match=r"t1\.npy, t2\.npy.*vf\.concat.*from_files"):
        vf.open(tmp_path)


def test_channels_makes_grey_and_colour_slices_alike(tmp_path):
    grey = VALUES[:2].astype("uint8")
    Image.fromarray(grey[0]).save(tmp_path / "0.png")
    Image.fromarray(grey[1]).convert("RGBA").save(tmp_path / "1.png")
    check_reader(tmp_path, np.stack([grey] * 3), channels=3)
