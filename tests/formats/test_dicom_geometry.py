"""What DICOM headers leave out, round or say twice: omitted frames, time, positions, pixel sizes and mosaics."""

import gzip
import json
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import uid

import voxfeed as vf
from tests.formats.conformance import check_reader, read_all
from tests.formats.dicom_files import image, item, noise, save, write, write_segmentation, write_series
from voxfeed.errors import ReadError, VoxfeedWarning
from voxfeed.formats.dicom import index, reader
from voxfeed.formats.opening import open_reader
from voxfeed.formats.reader import Options

pytestmark = pytest.mark.filterwarnings("error::voxfeed.errors.VoxfeedWarning")


def opened(source, **options):
    return open_reader(source, Options(**options))


def masks_on(*slices_by_segment):
    masks = np.zeros((len(slices_by_segment), 12, 6, 5), np.uint8)
    for segment, slices in enumerate(slices_by_segment):
        masks[segment, slices, segment : segment + 2, 1:4] = 1
    return masks


@pytest.mark.parametrize(
    ("slices", "measures"),
    [
        ([[2, 9]], {"SpacingBetweenSlices": 0.625}),
        ([[5]], {"SpacingBetweenSlices": 0.625}),
        ([[1, 4, 7]], {"SliceThickness": 0.625}),
        ([[1, 4, 7]], {"SpacingBetweenSlices": -0.625, "SliceThickness": 1.875}),
        ([[2, 3], [], [8, 9], []], {"SliceThickness": 1.5}),
        ([[], [0, 1, 11]], {}),
    ],
)
def test_a_segmentation_lands_on_the_slices_of_its_image(tmp_path, slices, measures):
    masks, heights = masks_on(*slices), (np.arange(12) * 0.625 - 100).round(2)
    write_series(tmp_path / "ct", noise((12, 6, 5)), heights)
    path = write_segmentation(tmp_path / "seg.dcm", masks, heights, measures=measures)
    used = np.flatnonzero(masks.any(axis=(0, 2, 3)))
    check_reader(path, masks[:, used[0] : used[-1] + 1])
    placed = vf.Resample(like=vf.open(tmp_path / "ct"))(vf.open(path, label_map=True))
    np.testing.assert_array_equal(placed.read(), masks)


def test_segments_are_named_and_need_no_positions(tmp_path):
    masks = masks_on([0], [], [0])[:, :1]
    volume = vf.open(write_segmentation(tmp_path / "a", masks, None, ["Lunge", "Hüfte", "Herz"]))
    np.testing.assert_array_equal(volume.read(), masks[:, 0])
    assert volume.meta["channel_names"] == ["Lunge", "Hüfte", "Herz"]
    with pytest.raises(ReadError, match="different numbers of frames and no positions"):
        vf.open(write_segmentation(tmp_path / "b", masks_on([0, 1], [1]), None))


def test_a_segmentation_on_no_grid_is_refused(tmp_path):
    path = write_segmentation(tmp_path / "a", masks_on([0, 1, 2]), [0, 2, 5.3], measures={"SliceThickness": 2})
    with pytest.raises(ReadError, match="uneven"):
        opened(path)
    assert "unevenly" in opened(path, allow_uneven=True).header.doubt


def test_omitted_frames_of_a_label_map_hold_its_background(tmp_path):
    groups = [item(PlanePositionSequence=[item(ImagePositionPatient=[0, 0, z])]) for z in (0, 4)]
    elements = {"Modality": "SEG", "SegmentationType": "LABELMAP", "SpacingBetweenSlices": 2}
    segments = [item(SegmentNumber=number) for number in (0, 7)]
    frames = np.zeros((2, 4, 4), np.uint8)
    dataset = image(frames, SegmentSequence=segments, PerFrameFunctionalGroupsSequence=groups, **elements)
    dataset.add_new("PixelPaddingValue", "US", 7)
    assert vf.open(save(tmp_path / "a", dataset))[0, :, 0, 0].tolist() == [0, 7, 0]


@pytest.mark.parametrize("name", ["sparse/seg.dcm", "overlap_with_gaps.dcm"])
def test_each_frame_of_a_public_segmentation_is_at_its_position(corpus, name):
    dataset, volume = pydicom.dcmread(corpus / "seg" / name), vf.open(corpus / "seg" / name)
    values = volume.read()
    assert values.sum() == dataset.pixel_array.sum()
    for frame, group in zip(dataset.pixel_array, dataset.PerFrameFunctionalGroupsSequence, strict=True):
        x, y, z = group.PlanePositionSequence[0].ImagePositionPatient
        at = np.linalg.solve(volume.affine, [-x, -y, z, 1])
        np.testing.assert_allclose(at, [0, 0, round(at[2]), 1], atol=1e-3)
        segments = group.get("SegmentIdentificationSequence")
        channel = segments[0].ReferencedSegmentNumber - 1 if segments else 0
        np.testing.assert_array_equal(values[channel, round(at[2])], frame)


def write_in_time(folder, number, timing):
    volumes = noise((3, 2, 4, 4))
    for t, volume in enumerate(volumes):
        each = lambda z, t=t: {"InstanceNumber": number(t, z)} | timing(t, z)  # noqa: E731
        write_series(folder, volume, name=f"{9 - t}-{{}}", each=each)
    return volumes


@pytest.mark.parametrize(
    "timing",
    [
        lambda t, z: {"TriggerTime": 40 * t + z, "AcquisitionTime": f"10000{z}"},
        lambda t, z: {"FrameReferenceTime": 9000 * t + 500},
        lambda t, z: {"AcquisitionTime": ["0959", "100000.5", "10"][[0, 2, 1][t]], "TriggerTime": 5 - t % 2},
        lambda t, z: {"AcquisitionTime": ["235958", "235959", "000001"][t]},
        lambda t, z: {"AcquisitionDate": ["20191231", "20200101", "20200102"][t], "AcquisitionTime": f"1{5 - t}00"},
        lambda t, z: {"AcquisitionDateTime": f"2020010110000{t}.25+0100"},
        lambda t, z: {"NominalPercentageOfCardiacPhase": 10.0 * t},
    ],
)
@pytest.mark.parametrize(
    "number", [lambda t, z: 1 + 3 * z + (t + z + 1) % 3, lambda t, z: 1 + z], ids=["mixed", "alike"]
)
def test_time_points_follow_the_clock_and_not_the_numbering(tmp_path, timing, number):
    volumes = write_in_time(tmp_path, number, timing)
    np.testing.assert_array_equal(read_all(opened(tmp_path)), volumes)


def test_a_numbering_that_one_clock_confirms_stands(tmp_path):
    jitter = lambda t, z: {"TriggerTime": 120 - (t + z) % 3, "AcquisitionTime": f"10000{t}"}  # noqa: E731
    volumes = write_in_time(tmp_path, lambda t, z: 1 + 2 * t + z, jitter)
    np.testing.assert_array_equal(read_all(opened(tmp_path)), volumes)


def test_enhanced_frames_follow_their_trigger_delays(tmp_path):
    volumes, order = noise((3, 1, 4, 4)), [2, 0, 1]
    groups = [item(CardiacSynchronizationSequence=[item(NominalCardiacTriggerDelayTime=50.0 * t)]) for t in order]
    check_reader(write(tmp_path / "a", volumes[order, 0], PerFrameFunctionalGroupsSequence=groups), volumes)


def test_the_index_orders_by_date_and_holds_none(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXFEED_CACHE", str(tmp_path / "cache"))
    timing = lambda t, z: {"AcquisitionDate": f"1987060{t + 1}", "AcquisitionTime": "10"}  # noqa: E731
    volumes = write_in_time(tmp_path / "a", lambda t, z: 9 - 2 * t - z, timing)
    opened(tmp_path / "a", series=3)
    monkeypatch.delattr(reader, "read_image")
    np.testing.assert_array_equal(read_all(opened(tmp_path / "a")), volumes)
    assert "1987060" not in "".join([path.read_text() for path in (tmp_path / "cache" / "dicom").iterdir()])


def test_an_index_of_the_first_version_is_not_believed(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXFEED_CACHE", str(tmp_path / "cache"))
    masks = masks_on([0, 11])
    path = write_segmentation(tmp_path / "a", masks, np.arange(12), measures={"SpacingBetweenSlices": 1})
    files = opened(path).files
    (entry,) = (tmp_path / "cache" / "dicom").iterdir()
    encodings = json.loads(entry.read_bytes().partition(b"\n")[2])[6]
    entry.unlink()
    with monkeypatch.context() as released:
        released.setattr(index, "VERSION", 1)
        two_slices = [2, [11, 0.5, 0.75], None, "SEG", encodings, [[0, 0]] * 6, {}]
        index.Index(None, files).save(two_slices, "stack", None, False, False)
    np.testing.assert_array_equal(read_all(opened(path)), masks)


@pytest.mark.parametrize(("step", "decimals"), [(0.625, 1), (1.25, 1), (0.25, 1), (0.3125, 2)])
@pytest.mark.parametrize("normal", [(0, 0, 1), (0, 0.6, 0.8)])
def test_rounded_positions_are_even_unless_one_is_missing(tmp_path, step, decimals, normal):
    step = step / min(filter(None, normal))
    positions = (np.outer(np.arange(13) * step, normal) + np.array([3.21, -40.04, -101.25])).round(decimals)
    orientation = [1, 0, 0, 0, normal[2], -normal[1]]
    each = lambda z: {"ImagePositionPatient": positions[z].tolist(), "ImageOrientationPatient": orientation}  # noqa: E731
    paths = write_series(tmp_path, noise((13, 2, 2)), each=each)
    header = opened(tmp_path).header
    assert header.spacing[0] == pytest.approx(step, abs=0.012) and header.doubt is None
    paths[5].unlink()
    with pytest.raises(ReadError, match="uneven"):
        opened(tmp_path)


def test_a_step_that_changes_is_no_rounding(tmp_path):
    write_series(tmp_path, noise((13, 2, 2)), np.cumsum([1.2] * 7 + [1.3] * 6).round(1))
    with pytest.raises(ReadError, match="uneven"):
        opened(tmp_path)


def test_rounded_directions_do_not_change_the_pixel_size(tmp_path):
    header = opened(write(tmp_path / "a", noise((4, 4)), ImageOrientationPatient=[0.71, 0.71, 0, 0, 0, -1])).header
    assert header.spacing[1:] == (0.5, 0.75) and header.doubt is None
    np.testing.assert_allclose(np.linalg.norm(header.affine[:3, :2], axis=0), [0.75, 0.5])


def _region(unit, delta):
    units = {"PhysicalUnitsXDirection": unit, "PhysicalUnitsYDirection": 3}
    return item(PhysicalDeltaX=delta, PhysicalDeltaY=0.02, **units)


@pytest.mark.parametrize(
    ("elements", "spacing"),
    [
        ({"ImagePlanePixelSpacing": [0.2, 0.3]}, (0.2, 0.3)),
        ({"NominalScannedPixelSpacing": [0.2, 0.3]}, (0.2, 0.3)),
        ({"PixelSpacing": [0, 0], "ImagerPixelSpacing": [0.2, 0.3]}, (0.2, 0.3)),
        ({"SequenceOfUltrasoundRegions": [_region(4, 9.0), _region(3, 0.03)]}, (0.2, 0.3)),
        ({"SequenceOfUltrasoundRegions": [_region(3, 0.01), _region(3, 0.03)]}, None),
    ],
)
def test_other_places_for_the_pixel_size(tmp_path, elements, spacing):
    volume = vf.open(write(tmp_path / "a", noise((4, 4)), **{"PixelSpacing": None} | elements))
    assert volume.spacing == pytest.approx(spacing or (1, 1))
    assert volume.meta.get("unit") == (spacing and "mm")


@pytest.mark.parametrize("missing", ["ImageOrientationPatient", "PixelSpacing"])
def test_an_affine_that_is_partly_made_up_is_doubted(tmp_path, missing):
    write_series(tmp_path, noise((2, 4, 4)), **{missing: None})
    assert missing in opened(tmp_path).header.doubt


def test_meta_says_how_z_runs_against_the_files(tmp_path):
    paths = write_series(tmp_path, noise((11, 2, 2)))
    orders = [vf.open(source).meta.get("file_order") for source in (tmp_path, paths, paths[3:] + paths[:3], paths[0])]
    assert orders == ["opposite", "same", "mixed", None]


def test_slices_of_both_polarities_get_a_warning(tmp_path):
    write_series(tmp_path, noise((2, 4, 4)), each=lambda z: {"PhotometricInterpretation": f"MONOCHROME{z + 1}"})
    with pytest.warns(VoxfeedWarning, match="negatives"):
        opened(tmp_path)


@pytest.mark.parametrize("lut", [item(), item(LUTExplanation="none")])
def test_a_modality_lut_without_a_table_is_none(tmp_path, lut):
    pixels = noise((4, 4), np.uint8)
    path = write(tmp_path / "a", pixels, RescaleIntercept=-100, ModalityLUTSequence=[lut])
    np.testing.assert_array_equal(vf.open(path).read()[0], pixels.astype(int) - 100)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize(
    ("mark", "private", "acquired", "refusal"),
    [
        ("VFRAME", None, None, "United Imaging.*many"),
        ("NONE", (0x65, "Image Private Header", 0x50, "DS", "6"), 8, "United Imaging.* 6 slices"),
        ("VFRAME", (0x65, "Image Private Header", 0x50, "DS", "1"), None, None),
        ("NONE", (0x19, "SIEMENS MR HEADER", 0x0A, "US", 9), 8, "Siemens.* 9 slices"),
        ("NONE", (0x19, "ANOTHER MAKER", 0x0A, "US", 9), 8, None),
        ("MOSAIC", None, 24, None),
        ("DEMOSAICED", None, None, None),
    ],
)
def test_a_mosaic_is_known_by_its_tiles(tmp_path, syntax, mark, private, acquired, refusal):
    matrix = acquired and [acquired, 0, 0, acquired]
    dataset = image(noise((24, 24)), syntax, ImageType=["ORIGINAL", "PRIMARY", mark], AcquisitionMatrix=matrix)
    if private:
        dataset.private_block(*private[:2], create=True).add_new(*private[2:])
    path = save(tmp_path / "a", dataset)
    if refusal:
        with pytest.raises(ReadError, match=f"{refusal}.*dcm2niix"):
            opened(path)
    else:
        assert vf.open(path).shape == (1, 24, 24)


def test_a_scanners_mosaic_is_known_by_its_csa_header_alone(tmp_path):
    with gzip.open(Path(nibabel.__file__).parent / "nicom/tests/data/siemens_dwi_0.dcm.gz") as stream:
        dataset = pydicom.dcmread(stream)
    dataset.ImageType = ["ORIGINAL", "PRIMARY"]
    dataset.pop(0x0019_100A)
    dataset.save_as(tmp_path / "a")
    with pytest.raises(ReadError, match="Siemens mosaic, 48 slices"):
        opened(tmp_path / "a")
