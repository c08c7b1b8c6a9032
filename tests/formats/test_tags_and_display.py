import warnings

import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image, ImageOps
from pydicom import uid
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi_lut

import voxfeed as vf
from tests.formats.conformance import check_reader
from tests.formats.dicom_files import PATIENT, image, item, noise, save, write, write_series
from voxfeed.errors import UsageError

RAY = noise((40, 30)) >> 4
TWELVE_BITS = {"BitsStored": 12, "Modality": "DX"}


def test_tags_give_one_value_or_one_a_slice(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXFEED_CACHE", str(tmp_path / "cache"))
    write_series(tmp_path / "ct", noise((3, 4, 5)), KVP=120, each=lambda z: {"XRayTubeCurrent": z or None})
    asked = ["KVP", "PatientName", (0x0018, 0x1151), 0x0020_0032, "0028,0030", "PatientAge", "TransferSyntaxUID"]
    for _ in ("cold", "from the index"):
        plain, meta = vf.open(tmp_path / "ct").meta, vf.open(tmp_path / "ct", tags=asked).meta
        added = {name: value for name, value in meta.items() if name not in plain}
        assert added == {
            "KVP": 120,
            "PatientName": PATIENT,
            "XRayTubeCurrent": [None, 1, 2],
            "ImagePositionPatient": [[-10, 20, 0], [-10, 20, 2.5], [-10, 20, 5]],
            "PixelSpacing": [0.5, 0.75],
            "PatientAge": None,
            "TransferSyntaxUID": uid.ExplicitVRLittleEndian,
        }
        assert {type(value) for value in added.values()} == {float, str, list, type(None)}
    assert not any(b"Zebedee" in path.read_bytes() for path in (tmp_path / "cache").rglob("*.v*"))


def enhanced(path):
    """Frames that are stored from the top down, each with a window of its own."""
    own = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=[0, 0, -z])],
            FrameVOILUTSequence=[item(WindowCenter=1000 + 500 * z, WindowWidth=2001)],
        )
        for z in range(3)
    ]
    shared = [item(MRTimingAndRelatedParametersSequence=[item(RepetitionTime=9)])]
    dataset = image(np.stack([RAY] * 3), PerFrameFunctionalGroupsSequence=own, SharedFunctionalGroupsSequence=shared)
    dataset.private_block(0x0019, "ACME", create=True).add_new(0x0C, "IS", 800)
    return save(path, dataset)


def test_frames_have_attributes_and_windows_of_their_own(tmp_path):
    path = enhanced(tmp_path / "a.dcm")
    meta = vf.open(path, tags=["WindowCenter", "RepetitionTime", (0x0019, 0x100C)]).meta
    assert (meta["WindowCenter"], meta["RepetitionTime"], meta["0019100C"]) == ([2000, 1500, 1000], 9, 800)
    expected = [((RAY - (center - 0.5)) / 2000 + 0.5).clip(0, 1) for center in meta["WindowCenter"]]
    np.testing.assert_allclose(vf.open(path, display=True).read()[0], expected, atol=1e-6)


def test_tags_that_cannot_be_given_are_refused(tmp_path):
    path = write(tmp_path / "a.dcm", RAY)
    np.save(tmp_path / "a.npy", RAY)
    for source, tags, words in [
        (path, ["SliceThicknes"], "Did you mean 'SliceThickness'"),
        (path, "PixelData", "the voxels"),
        (tmp_path / "a.npy", ["KVP"], "tags= has no meaning"),
    ]:
        with pytest.raises(UsageError, match=words):
            vf.open(source, tags=tags)


@pytest.mark.parametrize("polarity", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
@pytest.mark.parametrize(
    "voi",
    [
        {},
        {"WindowCenter": [1800, 5], "WindowWidth": [900, 5]},
        {"WindowCenter": 1800, "WindowWidth": 1},
        {"WindowCenter": 1800, "WindowWidth": 900, "VOILUTFunction": "SIGMOID"},
        {"WindowCenter": 1800, "WindowWidth": 900, "VOILUTFunction": "LINEAR_EXACT"},
        {"WindowCenter": 40, "WindowWidth": 400, "RescaleSlope": 1, "RescaleIntercept": -1024},
        {"WindowCenter": 5, "WindowWidth": 5, "VOILUTSequence": "a table"},
    ],
)
def test_display_is_pydicoms_from_0_to_1(tmp_path, polarity, syntax, voi):
    if "VOILUTSequence" in voi:
        table = item()
        table.add_new("LUTDescriptor", "US", [2000, 500, 12])
        table.add_new("LUTData", "OW", (np.linspace(0, 1, 2000) ** 2 * 4095).astype("<u2").tobytes())
        voi = voi | {"VOILUTSequence": [table]}
    path = write(tmp_path / "a.dcm", RAY, syntax, PhotometricInterpretation=polarity, **TWELVE_BITS, **voi)
    dataset = pydicom.dcmread(path)
    expected = (apply_voi_lut(apply_modality_lut(RAY, dataset), dataset) - voi.get("RescaleIntercept", 0)) / 4095
    shown = vf.open(path, display=True)
    assert shown.dtype == np.float32 and shown.meta["photometric_interpretation"] == "MONOCHROME2"
    np.testing.assert_allclose(shown.read()[0], 1 - expected if polarity == "MONOCHROME1" else expected, atol=1e-6)
    np.testing.assert_array_equal(vf.open(path, display=True, label_map=True).read(), vf.open(path).read())


def test_a_displayed_series_conforms(tmp_path):
    values = noise((3, 300, 280))
    each = lambda z: {"PhotometricInterpretation": "MONOCHROME1" if z == 1 else "MONOCHROME2"}  # noqa: E731
    write_series(tmp_path, values, each=each)
    values[1] = ~values[1]
    check_reader(tmp_path, values[None] / 65535, display=True)


def test_display_gives_a_palettes_colours():
    path = pydicom.examples.get_path("palette_color")
    dataset = pydicom.dcmread(path)
    expected = apply_color_lut(dataset.pixel_array, dataset) >> 8
    np.testing.assert_array_equal(vf.open(path, display=True).read(), np.moveaxis(expected, 2, 0))


def photo(path, pixels, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(path, exif=exif)
    return path


@pytest.mark.parametrize("orientation", range(1, 9))
def test_display_turns_pictures_as_pillow_does(tmp_path, orientation):
    pixels = noise((37, 50, 3), np.uint8)
    for name in ("a.jpg", "a.png"):
        turned = ImageOps.exif_transpose(Image.open(photo(tmp_path / name, pixels, orientation)))
        expected = np.moveaxis(np.asarray(turned), 2, 0)
        shown = vf.open(tmp_path / name, display=True)
        np.testing.assert_array_equal(shown.read(), expected)
        assert "exif_orientation" not in shown.meta
    for options in ({}, {"tile": (16, 16), "compression": "zlib"}):
        tifffile.imwrite(tmp_path / "a.tif", pixels, extratags=[(274, "H", 1, orientation)], **options)
        np.testing.assert_array_equal(vf.open(tmp_path / "a.tif", display=True).read(), expected)


def warnings_of(dataset):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        samples = [dataset.sample(index) for index in [*range(len(dataset))] * 2]
    return samples, [str(warning.message) for warning in caught]


def test_a_set_of_both_polarities_gets_one_warning_that_display_settles(tmp_path):
    for name in "ac":
        write(tmp_path / f"{name}.dcm", RAY, **TWELVE_BITS)
    assert not warnings_of(vf.from_files({"image": "{id}.dcm"}, root=tmp_path))[1]
    write(tmp_path / "b.dcm", 4095 - RAY, PhotometricInterpretation="MONOCHROME1", **TWELVE_BITS)
    records = [{"image": path} for path in sorted(tmp_path.iterdir())]
    opened = vf.Dataset([{"image": vf.open(record["image"])} for record in records])
    for dataset in (vf.from_files({"image": "{id}.dcm"}, root=tmp_path), vf.Dataset(records, volumes="image"), opened):
        (message,) = warnings_of(dataset)[1]
        assert "b.dcm" in message and "display=True" in message
    samples, messages = warnings_of(vf.from_files({"image": "{id}.dcm"}, root=tmp_path, display=True))
    np.testing.assert_allclose(samples[0]["image"], samples[1]["image"], atol=1e-6)
    assert not messages


def test_a_turned_photo_beside_an_upright_mask(tmp_path):
    pixels = noise((16, 16), np.uint8)
    ImageOps.exif_transpose(Image.open(photo(tmp_path / "a.png", pixels, 6))).save(tmp_path / "a.bmp")
    source = {"patterns": {"image": "{id}.png", "label": "{id}.bmp"}, "root": tmp_path, "label_maps": ["label"]}
    (message,) = warnings_of(vf.from_files(**source))[1]
    assert "display=True" in message
    samples, messages = warnings_of(vf.from_files(**source, display=True))
    assert np.array_equal(samples[0]["image"], samples[0]["label"]) and not messages


def test_the_cache_tells_these_options_apart_and_masks_ignore_tags(tmp_path):
    write(tmp_path / "a.dcm", RAY, KVP=70, **TWELVE_BITS)
    Image.fromarray((RAY > 9).astype(np.uint8)).save(tmp_path / "a.png")
    for options in [{}, {"display": True}, {"tags": ["KVP"]}] * 2:
        pairs = vf.from_files(
            {"image": "{id}.dcm", "label": "{id}.png"}, root=tmp_path, label_maps=["label"], **options
        )
        cached = pairs.cache(tmp_path / "cache").lazy(0)["image"]
        assert ("KVP" in cached.meta, cached.read().max() <= 1) == ("tags" in options, "display" in options)


@pytest.mark.parametrize(
    ("slices", "masks", "numbers"),
    [
        ("{}.dcm", "{}.png", [4, 3, 2, 1]),
        ("IM-0001-{:04}.dcm", "case7_mask_{}.png", [11, 10, 9, 8]),
        ("1.2.840.{}", "1.2.840.{}.png", [2, 4, 1, 3]),
        ("{}.dcm", "{}.dcm.png", [1, 2, 3, 4]),
    ],
)
def test_masks_named_after_slices(tmp_path, slices, masks, numbers):
    values = noise((4, 6, 5), np.uint8)
    (tmp_path / "a/masks").mkdir(parents=True)
    for z, number in enumerate(numbers):
        write(tmp_path / "a/ct" / slices.format(number), values[z], ImagePositionPatient=[0, 0, z])
        Image.fromarray(values[z]).save(tmp_path / "a/masks" / masks.format(number))
    source = {"patterns": {"label": "{id}/masks", "image": "{id}/ct"}, "root": tmp_path, "label_maps": ["label"]}
    messages = warnings_of(vf.from_files(**source))[1]
    assert ["like={'label': 'image'}" in message for message in messages] == [True] * (numbers != sorted(numbers))
    for like in ("image", {"label": "image"}):
        samples, messages = warnings_of(vf.from_files(**source, like=like))
        assert np.array_equal(samples[0]["label"][0], values) and not messages
    scan = vf.open(tmp_path / "a/ct")
    np.testing.assert_array_equal(vf.open(tmp_path / "a/masks", like=scan).affine, scan.affine)
    with pytest.raises(UsageError, match="Resample"):
        vf.open(tmp_path / "a/masks", like=vf.Crop(z=(1, 3))(scan))
