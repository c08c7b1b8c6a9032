"""Units, calibration and axes of TIFF, Zarr, pictures and arrays."""

import warnings

import numpy as np
import pytest
import tensorstore
import tifffile
import torch
import zarr
from PIL import Image

import voxfeed as vf
from tests.formats.conformance import check_reader
from tests.formats.samples import noise, opened
from voxfeed.errors import ReadError

pytestmark = pytest.mark.filterwarnings("error::voxfeed.errors.VoxfeedWarning")
STACK = noise((5, 6, 8))


@pytest.mark.parametrize(
    ("described", "spacing", "unit"),
    [
        ({"unit": "micron", "yunit": "mm", "zunit": "nm", "spacing": 300}, (0.3, 500, 0.25), "um"),
        ({"unit": "\\u00B5m", "spacing": -2}, (2, 0.5, 0.25), "um"),
        ({"unit": "cm"}, (10, 5, 2.5), "mm"),
        ({"unit": "pixel"}, (1, 0.5, 0.25), None),
    ],
)
def test_imagejs_units(tmp_path, described, spacing, unit):
    tifffile.imwrite(tmp_path / "a.tif", STACK, imagej=True, resolution=(4, 2), metadata={"axes": "ZYX"} | described)
    volume = vf.open(tmp_path / "a.tif")
    assert volume.spacing == pytest.approx(spacing) and volume.meta.get("unit") == unit


def test_ome_tiffs_units(tmp_path):
    sizes = {"PhysicalSizeX": 2, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5, "PhysicalSizeZ": 30}
    tifffile.imwrite(tmp_path / "a.ome.tif", STACK, metadata={"axes": "ZYX", "PhysicalSizeZUnit": "Å"} | sizes)
    volume = vf.open(tmp_path / "a.ome.tif")
    assert volume.spacing == pytest.approx((3, 500, 2)) and volume.meta["unit"] == "nm"


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ({"c0": -32768.0, "c1": 1.0}, (STACK.astype(int) - 32768).astype("i2")),
        ({"c0": -900, "c1": 0.5}, STACK.astype("f4") / 2 - 900),
        ({"c0": -9000, "c1": 0.5, "zeroclip": "true"}, np.maximum(STACK.astype("f4") / 2 - 9000, 0)),
    ],
)
def test_imagejs_calibration(tmp_path, line, expected, compression):
    described = {"axes": "ZYX", "cf": 0, "vunit": "HU"} | line
    tifffile.imwrite(tmp_path / "a.tif", STACK, imagej=True, metadata=described, compression=compression)
    assert check_reader(tmp_path / "a.tif", expected[None]).header.dtype == expected.dtype


def test_each_slice_has_its_own_calibration_and_a_curve_is_told(tmp_path):
    for z, plane in enumerate(STACK):
        tifffile.imwrite(tmp_path / f"{z}.tif", plane, imagej=True, metadata={"cf": 0, "c0": z // 2, "c1": 2})
    np.testing.assert_array_equal(vf.open(tmp_path).read()[0], STACK * 2.0 + np.arange(5)[:, None, None] // 2)
    tifffile.imwrite(tmp_path / "0.tif", STACK[0], imagej=True, metadata={"cf": 4, "c0": 1, "c1": 2})
    with pytest.warns(vf.VoxfeedWarning, match="curve"):
        np.testing.assert_array_equal(vf.open(tmp_path / "0.tif").read(), STACK[:1])


PHILIPS = '<Attribute Name="DICOM_PIXEL_SPACING" Group="0x0028">&quot;0.00025&quot; &quot;0.0005&quot;</Attribute>'


@pytest.mark.parametrize(
    ("written", "spacing", "unit"),
    [
        ({"description": "Aperio Image Library v12\n64x64 (16x16) |AppMag = 20|MPP = 0.4990|Left = 2"}, 0.499, "um"),
        ({"description": PHILIPS}, (0.00025, 0.0005), "mm"),
        ({"extratags": [(700, "B", 40, b'<iScan Magnification="4" ScanRes="0.25">', True)]}, 0.25, "um"),
        ({"resolution": (40000, 20000), "resolutionunit": "centimeter"}, (0.5, 0.25), "um"),
        ({"resolution": (1200, 1200), "resolutionunit": "inch"}, 1, None),
    ],
)
def test_the_pixel_size_of_a_slide(tmp_path, written, spacing, unit):
    tifffile.imwrite(tmp_path / "a.tif", noise((64, 64, 3), "u1"), tile=(16, 16), metadata=None, **written)
    volume = vf.open(tmp_path / "a.tif")
    assert volume.spacing == pytest.approx(np.broadcast_to(spacing, 2)) and volume.meta.get("unit") == unit


def space(names, units=("micrometer",) * 3):
    return [{"name": name, "type": "space", "unit": unit} for name, unit in zip(names, units, strict=False)]


def save_ome(path, steps, **multiscale):
    group = zarr.create_group(path)
    group.create_array("0", data=STACK)
    datasets = [{"path": "0", "coordinateTransformations": steps}]
    group.attrs["ome"] = {"multiscales": [{"datasets": datasets} | multiscale]}
    return path


def test_ome_zarrs_axes_come_to_one_unit(tmp_path):
    steps = [{"type": "scale", "scale": [0.04, 8, 4]}, {"type": "translation", "translation": [1, 2, 3]}]
    volume = vf.open(save_ome(tmp_path, steps, axes=space("zyx", ["micrometer", "nanometer", "nanometer"])))
    assert volume.spacing == (40, 8, 4) and volume.meta["unit"] == "nm"
    assert volume.affine[:3, 3].tolist() == [3, 2, 1000]


@pytest.mark.parametrize(
    ("onward", "corner"),
    [
        (None, [31.5, 21, 12]),
        ({"type": "translation", "translation": [1, 2, 3]}, [34.5, 23, 13]),
        ({"type": "rotation", "rotation": [[1, 0, 0], [0, 0, -1], [0, 1, 0]]}, [21, -31.5, 12]),
        ({"type": "affine", "affine": [[2, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 5]]}, [36.5, 21, 25]),
        ({"type": "displacements", "path": "field"}, [31.5, 21, 12]),
    ],
)
def test_ome_zarr_0_6(tmp_path, onward, corner):
    inner = [{"type": "scale", "scale": [2, 0.5, 0.5]}, {"type": "translation", "translation": [10, 20, 30]}]
    steps = [{"type": "sequence", "transformations": inner, "input": {"path": "0"}, "output": {"name": "own"}}]
    systems = [{"name": "stage", "axes": space("zyx")}, {"name": "own", "axes": space("zyx")}]
    ways = [onward | {"input": {"name": "own"}, "output": {"name": "stage"}}] if onward else []
    volume = vf.open(save_ome(tmp_path, steps, coordinateSystems=systems, coordinateTransformations=ways))
    assert (volume.affine @ [3, 2, 1, 1])[:3].tolist() == corner and volume.meta["unit"] == "um"


def test_ome_zarr_0_6_with_channels_and_what_is_no_evidence(tmp_path):
    systems = [{"name": "own", "axes": [{"name": "c", "type": "channel"}, *space("yx")]}]
    steps = [{"type": "scale", "scale": [1, 2, 3], "input": "0", "output": "own"}]
    volume = vf.open(save_ome(tmp_path / "a", steps, coordinateSystems=systems))
    assert (volume.shape, volume.spacing) == ((5, 6, 8), (2, 3))
    assert opened(save_ome(tmp_path / "b", [{"type": "scale", "scale": [1, 1, 1]}], axes=list("zyx"))).header.doubt
    with pytest.warns(vf.VoxfeedWarning, match="another array"):
        assert vf.open(save_ome(tmp_path / "c", [{"type": "scale", "path": "s"}], axes=space("zyx"))).affine is None


@pytest.mark.parametrize(("shape", "axes"), [((64, 48, 2), "YXC"), ((40, 48, 6), "YXC"), ((5, 40, 48, 2), "ZYXC")])
def test_channels_that_may_be_last_are_told(tmp_path, shape, axes):
    tifffile.imwrite(tmp_path / "a.tif", values := noise(shape))
    zarr.create_array(tmp_path / "a.zarr", data=values)
    for source in (tmp_path / "a.tif", tmp_path / "a.zarr", values):
        with pytest.warns(vf.VoxfeedWarning, match=f'axes="{axes}"'):
            assert vf.open(source).shape[-1] == shape[-1]
        np.testing.assert_array_equal(vf.open(source, axes=axes).read(), np.moveaxis(values, -1, 0))


def test_three_planes_are_told_once_for_a_dataset():
    records = [{"image": torch.zeros(3, 32, 40 + n)} for n in range(3)]
    with pytest.warns(vf.VoxfeedWarning, match='axes="CYX"') as caught:
        dataset = vf.Dataset(records, volumes=["image"])
        assert [dataset.sample(n)["image"].shape[:2] for n in range(3)] == [(1, 3)] * 3
    assert len(caught) == 1
    assert vf.Dataset(records, volumes=["image"], axes="ZYX").map(dict).sample(0)["image"].shape == (1, 3, 32, 40)


def test_a_view_of_a_tensorstore_with_named_axes():
    store = tensorstore.array(STACK)[1:4, 2:]
    np.testing.assert_array_equal(vf.open(store).read()[0], STACK[1:4, 2:])
    np.testing.assert_array_equal(vf.open(store.label["x", "y", "z"])[0, 1:], STACK[1:4, 2:].T[1:])


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"])
def test_a_pillow_image(mode):
    image = Image.fromarray(noise((20, 30, 3), "u1")).convert(mode)
    for channels, expected in ((None, image), (3, image.convert("RGB")), (1, image.convert("L"))):
        values = np.moveaxis(np.atleast_3d(np.asarray(expected) * np.uint8(1)), -1, 0)
        np.testing.assert_array_equal(vf.open(image, channels=channels).read(), values, strict=True)


def test_masks_that_are_grey_in_colour(tmp_path):
    ink = noise((20, 30), "u1") // 128 * 255
    black, white = np.zeros_like(ink), np.full_like(ink, 255)
    grey = [[ink], [ink, white], [ink] * 3, [ink, ink, ink, white], [ink] * 4]
    for number, planes in enumerate([*grey, [ink, black, black], [white, white, white, ink]]):
        Image.fromarray(np.dstack(planes).squeeze()).save(tmp_path / f"{number}.png")
    masks = vf.from_files({"label": "{id}.png"}, root=tmp_path, label_maps=["label"], channels=1)
    for number in range(len(grey)):
        np.testing.assert_array_equal(masks.sample(number)["label"], ink[None])
    np.testing.assert_array_equal(masks.sample(5)["label"], [ink, black, black])
    with pytest.warns(vf.VoxfeedWarning, match="alpha"):
        np.testing.assert_array_equal(masks.sample(6)["label"][3], ink)
    masks = vf.from_files({"label": "{id}.png"}, root=tmp_path, label_maps=["label"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [len(masks.sample(number)["label"]) for number in range(5)] == [1, 2, 3, 4, 4]
    assert ["channels=1" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize("options", [{}, {"lossless": True}, {"save_all": True}], ids=str)
@pytest.mark.parametrize("turn", [None, 6])
def test_a_webp_header_says_what_pillow_finds(tmp_path, mode, options, turn):
    first, second = (Image.fromarray(values) for values in noise((2, 77, 301, len(mode)), "u1"))
    exif = Image.Exif()
    exif[274] = turn or 1
    first.save(path := tmp_path / "a.webp", append_images=[second], exif=exif if turn else b"", **options)
    with Image.open(path) as saved:
        np.testing.assert_array_equal(vf.open(path).read(), np.moveaxis(np.asarray(saved), -1, 0), strict=True)
    assert vf.open(path).meta.get("exif_orientation") == turn
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ReadError, match="truncated"):
        vf.open(path)
