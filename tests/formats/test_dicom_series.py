"""Choosing a series, its order and its geometry."""

import json
import shutil
import warnings

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import uid
from pydicom.pixels import pack_bits
from scipy.spatial.transform import Rotation

from tests.formats.conformance import check_reader, read_all
from tests.formats.dicom_files import SERIES, item, noise, write, write_series
from voxfeed.errors import ReadError, VoxfeedWarning
from voxfeed.formats.opening import open_reader
from voxfeed.formats.reader import Options

pytestmark = pytest.mark.filterwarnings("error::voxfeed.errors.VoxfeedWarning")
VOLUME = noise()
UNPLACED = {"ImagePositionPatient": None, "ImageOrientationPatient": None}


def opened(source, **options):
    return open_reader(source, Options(**options))


def assert_reads(source, expected, **options):
    np.testing.assert_array_equal(read_all(opened(source, **options)), expected, strict=True)


def itk_affine(path):
    found = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path)
    affine = np.eye(4)
    affine[:3] = np.column_stack([np.reshape(found.GetDirection(), (3, 3)) * found.GetSpacing(), found.GetOrigin()])
    return np.diag([-1, -1, 1, 1]) @ affine


@pytest.mark.parametrize("seed", range(4))
def test_oblique_geometry_is_simpleitks(tmp_path, seed):
    axes = Rotation.random(random_state=seed).as_matrix()
    write_series(
        tmp_path,
        VOLUME,
        each=lambda z: {"ImagePositionPatient": list((axes[2] * 3 * z + [5, -7, 11]).round(6))},
        ImageOrientationPatient=list(axes[:2].ravel().round(8)),
    )
    header = check_reader(tmp_path, VOLUME[None]).header
    np.testing.assert_allclose(header.affine, itk_affine(tmp_path), atol=1e-4)
    np.testing.assert_allclose(header.spacing, (3, 0.5, 0.75), atol=1e-4)
    described = {"format": "dicom", "modality": "CT", "photometric_interpretation": "MONOCHROME2"}
    assert header.meta == described | {"unit": "mm", "file_order": "opposite"}


def test_gantry_tilt_shears_the_affine(tmp_path):
    write_series(tmp_path, VOLUME, ImageOrientationPatient=[1, 0, 0, 0, 0.8, -0.6])
    header = opened(tmp_path).header
    np.testing.assert_allclose(header.affine @ [2, 10, 4, 1], [10 - 1.5, -20 - 4, 10 - 3, 1])
    assert header.spacing[0] == pytest.approx(2.5 * 0.8)


def test_dose_grid_is_simpleitks(tmp_path):
    elements = {"GridFrameOffsetVector": [0, 4, 8, 12, 16], "FrameIncrementPointer": 0x3004000C, "Modality": "RTDOSE"}
    path = write(tmp_path / "dose", VOLUME, SOPClassUID=uid.RTDoseStorage, DoseGridScaling=0.5, **elements)
    np.testing.assert_allclose(check_reader(path, VOLUME[None] * 0.5).header.affine, itk_affine(path))


def test_folders_globs_and_lists_are_all_ordered_by_position(tmp_path):
    paths = write_series(tmp_path, VOLUME, name="study/{0}/IM{0}")
    write(tmp_path / "report", VOLUME[0], SOPClassUID=uid.BasicTextSRStorage, PixelData=None)
    (tmp_path / "notes.txt").write_text("not an image")
    (tmp_path / "study" / "loop").symlink_to(tmp_path)
    for source in (tmp_path, f"{tmp_path}/study/*/IM*", [paths[i] for i in (3, 0, 4, 1, 2)]):
        assert_reads(source, VOLUME[None])
    with pytest.raises(ReadError, match=r"notes\.txt"):
        opened([*paths, tmp_path / "notes.txt"])
    with pytest.warns(VoxfeedWarning, match="report"):
        opened([*paths, tmp_path / "report"])


def test_without_positions_instance_numbers_decide_then_names(tmp_path):
    volume = noise((11, 4, 4))
    paths = write_series(tmp_path / "a", volume, each=lambda z: {"InstanceNumber": z}, **UNPLACED)
    assert_reads(tmp_path / "a", volume[None])
    assert_reads(paths[::-1], volume[None, ::-1])
    assert opened(tmp_path / "a").header.affine is None
    paths[4].unlink()
    with pytest.raises(ReadError, match="slice is missing"):
        opened(tmp_path / "a")
    write_series(tmp_path / "b", volume, InstanceNumber=None, **UNPLACED)
    assert_reads(tmp_path / "b", volume[None, ::-1])


@pytest.mark.parametrize("series", [SERIES, 3, "3", "Knee left", "KNEE LEFT"])
def test_series_picks_by_uid_number_or_description(tmp_path, series):
    write_series(tmp_path, VOLUME)
    other = {"SeriesInstanceUID": "1.2.3", "SeriesNumber": 4, "SpecificCharacterSet": "ISO_IR 192"}
    write_series(tmp_path, VOLUME[:2], name="b{}", SeriesDescription="Hüfte #2", **other)
    assert_reads(tmp_path, VOLUME[None], series=series)
    assert_reads(tmp_path, VOLUME[None, :2], series="Hüfte #2")
    for wrong in (None, 9):
        with pytest.raises(ReadError, match=r"(?s)series=.*Knee left.*Hüfte"):
            opened(tmp_path, series=wrong)


def test_mixed_orientations_are_refused_and_can_be_picked(tmp_path):
    write_series(tmp_path, VOLUME)
    write(tmp_path / "side", VOLUME[0], ImageOrientationPatient=[0, 1, 0, 0, 0, -1])
    with pytest.raises(ReadError, match=r"(?s)orientations.*series='#2': 1 sagittal.*side"):
        opened(tmp_path)
    assert_reads(tmp_path, VOLUME[None], series="#axial")
    assert_reads(tmp_path, VOLUME[None, :1], series="3#2")


@pytest.mark.parametrize(
    ("heights", "cause"), [([0, 2, 4, 8, 10], "slice is missing.*3.dcm and 2.dcm"), ([0, 2, 4, 6, 8.2], "uneven")]
)
def test_uneven_steps_need_allow_uneven(tmp_path, heights, cause):
    write_series(tmp_path, VOLUME, heights)
    assert_reads(tmp_path, VOLUME[None], allow_uneven=True)
    assert opened(tmp_path, allow_uneven=True).header.spacing[0] == pytest.approx(heights[-1] / 4)
    with pytest.raises(ReadError, match=f"{cause}.*allow_uneven=True"):
        opened(tmp_path)


def test_rounded_positions_are_even_and_a_shifted_slice_is_not(tmp_path):
    write_series(tmp_path / "a", VOLUME, (np.arange(5) * 0.3125).round(2))
    assert_reads(tmp_path / "a", VOLUME[None])
    write_series(tmp_path / "b", VOLUME, each=lambda z: {"ImagePositionPatient": [3 * (z == 2), 0, z]})
    with pytest.raises(ReadError, match=r"3\.dcm lies 3 mm off"):
        opened(tmp_path / "b")


def test_only_exact_duplicates_are_left_out(tmp_path):
    paths = write_series(tmp_path, VOLUME, SOPInstanceUID="1.2.3")
    shutil.copy(paths[2], tmp_path / "copy")
    with pytest.warns(VoxfeedWarning, match="duplicates.*copy"):
        assert_reads(tmp_path, VOLUME[None])
    (tmp_path / "copy").write_bytes(paths[2].read_bytes()[:-2] + b"??")
    with pytest.raises(ReadError, match=r"3\.dcm, copy"):
        opened(tmp_path)


def test_a_second_export_with_other_pixels_is_no_channel(tmp_path):
    write_series(tmp_path / "a", VOLUME)
    write_series(tmp_path / "b", VOLUME + 1)
    with pytest.raises(ReadError, match="same position and InstanceNumber"):
        opened(tmp_path)


def test_times_and_echoes_go_to_channels(tmp_path):
    volumes = noise((4, 3, 6, 5))
    for channel, volume in enumerate(volumes):
        labels = {"TemporalPositionIdentifier": channel // 2 + 1, "EchoTime": [9.5, 12][channel % 2]}
        paths = write_series(tmp_path, volume, name=f"{9 - channel}-{{}}", **labels)
    check_reader(tmp_path, volumes)
    paths[1].unlink()
    with pytest.raises(ReadError, match="missing or extra"):
        opened(tmp_path)


def test_magnitude_and_phase_keep_their_channels_whatever_the_numbering(tmp_path):
    volumes = noise((2, 4, 6, 5))
    for channel, kind in enumerate("MP"):
        numbering = lambda z, channel=channel: {"InstanceNumber": 2 * z + (z + channel) % 2}  # noqa: E731
        write_series(tmp_path, volumes[channel], name=kind + "{}", each=numbering, ImageType=["ORIGINAL", kind])
    assert_reads(tmp_path, volumes)


def _frame_group(height, **groups):
    return item(PlanePositionSequence=[item(ImagePositionPatient=[0, 0, height])], **groups)


def test_enhanced_frames_follow_their_functional_groups(tmp_path):
    volumes = noise((2, 3, 6, 5))
    order = [(1, 2), (0, 0), (0, 2), (1, 1), (1, 0), (0, 1)]
    groups = [
        _frame_group(
            4 * z,
            FrameContentSequence=[item(TemporalPositionIndex=time + 1)],
            PixelValueTransformationSequence=[item(RescaleSlope=z + 0.5, RescaleIntercept=time)],
        )
        for time, z in order
    ]
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
        PixelMeasuresSequence=[item(PixelSpacing=[2, 3])],
    )
    elements = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": groups, **UNPLACED}
    path = write(tmp_path / "a", np.stack([volumes[at] for at in order]), **elements)
    expected = volumes * np.reshape([0.5, 1.5, 2.5], (3, 1, 1)) + np.reshape([0, 1], (2, 1, 1, 1))
    assert check_reader(path, expected).header.spacing == (4, 2, 3)


def test_segments_go_to_channels_and_omitted_frames_are_empty(tmp_path):
    masks = noise((2, 3, 6, 5), np.uint8) & 1
    masks[0, 2] = masks[1, 0] = 0
    kept = [(0, 0), (0, 1), (1, 1), (1, 2)]
    groups = [_frame_group(z, SegmentIdentificationSequence=[item(ReferencedSegmentNumber=s + 1)]) for s, z in kept]
    frames = np.stack([masks[at] for at in kept])
    elements = {"BitsAllocated": 1, "BitsStored": 1, "PixelData": pack_bits(frames)}
    check_reader(write(tmp_path / "a", frames, PerFrameFunctionalGroupsSequence=groups, **elements), masks)


def test_corpus_cases_hold_warm_as_well_as_cold(corpus):
    listing = json.loads((corpus / "cases.json").read_text())
    cases = [case for case in listing if case["path"].startswith("dicom/")]
    assert cases
    for case in cases * 2:
        if case["expect"] == "refusal":
            with pytest.raises(ReadError, match=r"series=|allow_uneven=True"):
                opened(corpus / case["path"])
            continue
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            reader = opened(corpus / case["path"])
        assert len(caught) == ("localizer" in case["path"])
        values = read_all(reader).reshape(case["shape"])
        assert [values[tuple(at)] for at, _ in case["probes"]] == pytest.approx([value for _, value in case["probes"]])


@pytest.mark.parametrize(
    "name",
    ["ct_no_extension", "ct_jpeg2000_descending", "pet_per_slice_rescale", "mr_signed_12bit_implicit", "mr_jpeg_ls"],
)
def test_corpus_affines_are_simpleitks(corpus, name):
    path = corpus / "dicom" / name
    np.testing.assert_allclose(opened(path).header.affine, itk_affine(path), atol=1e-3)


def test_slices_that_each_have_their_own_series_uid(tmp_path):
    paths = write_series(tmp_path, VOLUME, each=lambda z: {"SeriesInstanceUID": f"{SERIES}.{z}"})
    with pytest.raises(ReadError, match=r"5 DICOM series.*series='\*' joins them"):
        opened(tmp_path)
    assert_reads(tmp_path, VOLUME[None], series="*")
    assert_reads(tmp_path, VOLUME[None], series="*#axial")
    paths[2].unlink()
    with pytest.raises(ReadError, match="a slice is missing"):
        opened(tmp_path, series="*")


def test_series_without_uids_are_told_apart_by_number(tmp_path):
    write_series(tmp_path, VOLUME, SeriesInstanceUID=None)
    heights = np.arange(5, 10) * 2.5
    write_series(tmp_path, VOLUME[::-1], heights, "b{}.dcm", SeriesInstanceUID=None, SeriesNumber=4)
    with pytest.raises(ReadError, match=r"(?s)2 DICOM series.*series='4'"):
        opened(tmp_path)
    assert_reads(tmp_path, VOLUME[None, ::-1], series=4)
