"""CZI, ND2 and LIF, against the arrays that were written and against the libraries' own reading."""

import sys

import liffile
import nd2
import numpy as np
import pytest
from pylibCZIrw import czi

import voxfeed as vf
from tests.formats.conformance import check_reader
from tests.formats.microscope_files import write_czi, write_lif, write_nd2
from tests.formats.samples import noise, opened, refusal

pytestmark = pytest.mark.filterwarnings("error::voxfeed.VoxfeedWarning")


def folded(array, letters, order):
    """As (C, Z, Y, X), with the axes of `order` joined in C."""
    for letter in set("ZY") - set(letters):
        array, letters = array[None], letter + letters
    array = array.transpose([letters.index(letter) for letter in order + "ZYX"])
    return array.reshape(-1, *array.shape[-3:])


@pytest.mark.parametrize(
    ("dtype", "samples", "options"),
    [
        ("u2", 1, {}),
        ("u2", 1, {"tile": 16, "overlap": 3, "compression": "zstd1:", "first": 5}),
        ("f4", 1, {"compression": "zstd0:"}),
        ("u1", 3, {"tile": 16}),
    ],
)
def test_czi(tmp_path, dtype, samples, options):
    array = noise((2, 2, 3, 21, 37, samples), dtype)
    write_czi(path := tmp_path / "scan.czi", [array], **options)
    header = check_reader(path, folded(array, "TCZYXS", "TCS")).header
    assert header.spacing == pytest.approx((2, 0.5, 0.25)) and header.meta["unit"] == "um"
    assert header.meta["sizes"] == {"T": 2, "C": 2} | ({"S": 3} if samples == 3 else {})
    name = "GFP B" if samples == 3 else "GFP"
    check_reader(path, array[1:, 1, ..., -1], c=name, t=-1)


def test_a_czi_mosaic_is_read_by_tile(tmp_path):
    array = noise((1, 1, 1, 700, 900, 1))
    write_czi(path := tmp_path / "slide.czi", [array], tile=300, overlap=20, names=["DAPI"])
    assert check_reader(path, array[0, ..., 0]).header.unit == (1, 1, 320, 320)
    assert vf.open(path).shape == (1, 700, 900)


def test_czi_scenes_that_overlap_stay_apart(tmp_path):
    scenes = [noise((1, 2, 2, 9, 12, 1)), noise((2, 2, 1, 20, 8, 1)) // 2]
    write_czi(path := tmp_path / "plate.czi", scenes)
    refusal(path, "holds 2 scenes.*series=0")
    refusal(path, "no series=2", series=2)
    for number, array in enumerate(scenes):
        assert check_reader(path, folded(array[..., 0], "TCZYX", "TC"), series=number).header.meta["scenes"] == 2


def test_czi_channels_of_two_types_keep_their_values_and_absent_planes_are_told(tmp_path):
    narrow, wide = noise((6, 8, 1), "u1"), noise((6, 8, 1))
    with czi.create_czi(str(path := tmp_path / "mixed.czi")) as writer:
        for plane, c, z in [(narrow, 0, 0), (wide, 1, 0), (wide, 1, 1)]:
            writer.write(plane, plane={"C": c, "Z": z})
    with pytest.warns(vf.VoxfeedWarning, match="1 of its 4 planes were not taken"):
        np.testing.assert_array_equal(vf.open(path).read()[..., None], [[narrow, 0 * narrow], [wide, wide]])
    with czi.create_czi(str(path := tmp_path / "colour.czi")) as writer:
        writer.write(narrow, plane={"C": 0})
        writer.write(noise((6, 8, 3), "u1"), plane={"C": 1})
    refusal(path, "Bgr24 and Gray8")


@pytest.mark.parametrize("options", [{}, {"padding": 2}, {"deflated": True, "padding": 6}])
@pytest.mark.parametrize(("loops", "names"), [("TZ", "ab"), ("ZT", "a"), ("T", "abc"), ("", "ab")])
def test_nd2(tmp_path, loops, names, options):
    array = noise((*[{"T": 3, "Z": 4}[loop] for loop in loops], 9, 11, len(names)))
    write_nd2(path := tmp_path / "scan.nd2", array, loops, names=names, **options)
    np.testing.assert_array_equal(nd2.imread(path), np.moveaxis(array, -1, -3).squeeze())
    expected = folded(array, loops + "YXC", "TC" if loops else "C")
    header = check_reader(path, expected).header
    assert header.spacing == (2 if "Z" in loops else 1, 0.25, 0.25) and header.planar == ("Z" not in loops)
    assert header.meta["channel_names"] == list(names) and header.meta["unit"] == "um"
    check_reader(path, expected[-1:], c=names[-1], t=-1)


@pytest.mark.parametrize("deflated", [False, True])
def test_nd2_positions_are_scenes_and_colours_are_rgb(tmp_path, deflated):
    array = noise((2, 3, 4, 5, 7, 3), "u1")
    write_nd2(path := tmp_path / "wells.nd2", array, "TPZ", names=["bright"], padding=3, deflated=deflated)
    refusal(path, "holds 3 scenes.*'well 2'")
    header = check_reader(path, folded(array[:, 1, ..., ::-1], "TZYXS", "TS"), series="well 1").header
    assert (header.meta["scene"], header.meta["channel_names"]) == ("well 1", ["R", "G", "B"])


def test_an_nd2_that_lacks_frames_never_gives_zeros_for_them(tmp_path):
    array = noise((3, 2, 5, 7, 2))
    write_nd2(path := tmp_path / "stopped.nd2", array, "TZ", absent=[5])
    with pytest.warns(vf.VoxfeedWarning, match="only 2 of its 3 time points"):
        np.testing.assert_array_equal(vf.open(path).read(), folded(array[:2], "TZYXC", "TC"))
    write_nd2(path, array, "TZ", absent=[2])
    refusal(path, "frames of time point 1 are missing")


@pytest.mark.parametrize(
    ("letters", "order"), [("TZCYX", "TC"), ("CTZYX", "TC"), ("ZTECYX", "TEC"), ("YXS", "S"), ("ZX", ""), ("YX", "")]
)
def test_lif(tmp_path, letters, order):
    array = noise([{"T": 2, "C": 2, "S": 3, "E": 3, "Z": 4, "Y": 9, "X": 11}[letter] for letter in letters])
    write_lif(path := tmp_path / "scan.lif", {"one": (array, letters)}, padding="S" in letters)
    array = array[..., ::-1] if "S" in letters else array
    with liffile.LifFile(path) as lif:
        assert lif.images[0].shape == array.shape
        np.testing.assert_array_equal(lif.images[0].asarray(), array)
    header = check_reader(path, folded(array, letters, order)).header
    assert header.spacing == pytest.approx((2 if "Z" in letters else 1, 0.25 if "Y" in letters else 1, 0.25))
    assert header.unit is None and header.meta["unit"] == "um"
    if "E" in letters:
        check_reader(path, array[None, :, 1, 2, 1], c="520 nm Green", t=1)


def test_lif_images_and_the_tiles_of_a_mosaic_are_scenes(tmp_path):
    overview, tiles = noise((5, 6), "u1"), noise((3, 2, 5, 6))
    write_lif(path := tmp_path / "project.lif", {"overview": (overview, "YX"), "scan": (tiles, "MZYX")})
    refusal(path, "holds 4 scenes.*0 'overview', 1 'scan/tile 0'")
    refusal(path, "no scenes named 'scan'", series="scan")
    check_reader(path, tiles[2:], series="scan/tile 2")
    check_reader(path, overview[None, None], series=0)
    path.write_bytes(path.read_bytes().replace('Elements="3"'.encode("utf-16-le"), 'Elements="4"'.encode("utf-16-le")))
    refusal(path, "stopped early", series=4)


def test_real_czi(corpus):
    for name, shape, names in [("tiles_z", (2, 2, 512, 510), ["Ch1", "T PMT"]), ("single_plane", (1, 1), ["Bright"])]:
        with czi.open_czi(str(path := corpus / "microscopy" / f"{name}.czi")) as file:
            planes = [[file.read(plane={"C": c, "Z": z})[..., 0] for z in range(shape[1])] for c in range(shape[0])]
        assert check_reader(path, np.array(planes)).header.meta["channel_names"] == names
    assert vf.open(path).spacing == pytest.approx((13 / 12, 13 / 12))


def test_real_nd2(corpus):
    path = corpus / "microscopy/cluster.nd2"
    header = check_reader(path, folded(nd2.imread(path), "TZCYX", "TC")).header
    assert header.spacing == pytest.approx((0.5, 0.167809, 0.167809)) and header.meta["sizes"] == {"T": 3, "C": 2}
    assert header.meta["channel_names"] == ["5-FAM/pH 9.0", "FM 4-64/2% CHAPS"]


def test_real_wavelength_sweeps(corpus):
    path = corpus / "microscopy/wavelength_sweep.lif"
    refusal(path, "x_y_lambdaEmi")
    for number, letters, last in [(0, "EYX", "740 nm"), (1, "EYX", "560 nm"), (2, "TEZYX", "595 nm")]:
        expected = folded(liffile.imread(path, image=number), letters, letters.rstrip("ZYX"))
        assert check_reader(path, expected, series=number).header.meta["channel_names"][-1] == last
    assert opened(path, series=2).header.spacing == pytest.approx((0.5002, 0.1048, 0.1048), abs=1e-4)


@pytest.mark.parametrize(
    ("module", "head"), [("pylibCZIrw.czi", b"ZISRAWFILE"), ("nd2", b"\xda\xce\xbe\n"), ("liffile", b"p\0\0\0....*")]
)
def test_a_missing_library_names_the_extra(tmp_path, monkeypatch, module, head):
    monkeypatch.setitem(sys.modules, module, None)
    (path := tmp_path / "scan").write_bytes(head + bytes(100))
    refusal(path, r'pip install "voxfeed\[microscopy\]"')
