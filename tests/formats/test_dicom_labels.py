"""SEG and RTSTRUCT on an image's grid."""

import pickle
import random
import shutil
import warnings

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import skimage.draw
from pydicom import uid
from scipy import ndimage
from scipy.spatial.transform import Rotation

import voxfeed as vf
from tests.formats.conformance import _check_scratch, read_all
from tests.formats.dicom_files import noise, write_segmentation, write_series, write_structures
from tests.fuzz.mutations import mutated
from voxfeed.errors import ReadError, UsageError
from voxfeed.volume.opening import reader_of

pytestmark = pytest.mark.filterwarnings("error::voxfeed.errors.VoxfeedWarning")
SEEDS = 100
SIZE, HEIGHTS = (9, 24, 32), np.arange(9) * 2.5


@pytest.fixture
def ct(tmp_path):
    write_series(tmp_path / "ct", noise(SIZE))
    return vf.open(tmp_path / "ct")


def in_lps(image, points, z):
    indices = np.column_stack([points, np.full(len(points), z)])
    return nibabel.affines.apply_affine(image.affine, indices) * [-1, -1, 1]


def star(seed):
    rng = np.random.default_rng(seed)
    angles, radii = np.linspace(0, 2 * np.pi, 11)[1:], rng.uniform(5, 15, 10)
    return np.column_stack([np.cos(angles), np.sin(angles)]) * radii[:, None] + np.array([16.3, 11.7])


def filled(points):
    return skimage.draw.polygon2mask(SIZE[1:], points[:, ::-1])


def structures(path, image, **options):
    """A liver with a hole, and a tumour on one slice. Returns the path and their masks."""
    masks, hole = np.zeros((2, *SIZE), np.uint8), (star(0) - 14) / 4 + 13
    liver = [in_lps(image, ring, z) for z in range(2, 6) for ring in (star(z), hole)]
    masks[0, 2:6] = [filled(star(z)) ^ filled(hole) for z in range(2, 6)]
    masks[1, 7] = filled(star(7))
    rois = {"GTV": [in_lps(image, star(7), 7)] * 2, "Empty": [], "Liver": liver}
    return write_structures(path, rois, **options), masks


def segmentation(path, image, **options):
    masks = np.zeros((2, *SIZE), np.uint8)
    masks[0, 2:6], masks[1, 7] = [filled(star(z)) for z in range(2, 6)], filled(star(7))
    stored = np.stack([masks[1], 0 * masks[1], masks[0]])
    return write_segmentation(path, stored, HEIGHTS, ["GTV", "Empty", "Liver"], **options), masks


@pytest.mark.parametrize("write", [structures, segmentation])
@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_one_channel_a_name_in_that_order(tmp_path, ct, write, syntax):
    path, masks = write(tmp_path / "labels/a.dcm", ct, syntax=syntax)
    labels = vf.open(path.parent, like=ct, key=["liver", "Kidney", "GTV", "Empty"])
    expected = np.stack([masks[0], 0 * masks[0], masks[1], 0 * masks[0]])
    np.testing.assert_array_equal(labels[1:3, 6:8, 5:, :20], expected[1:3, 6:8, 5:, :20])
    np.testing.assert_array_equal(labels.read(), expected)
    assert labels.dtype == np.uint8 and labels.spacing == ct.spacing and np.array_equal(labels.affine, ct.affine)
    assert labels.meta["absent"] == ["Kidney"] and labels.meta["unit"] == "mm"
    np.testing.assert_array_equal(vf.Normalize()(labels).read(), expected)  # it is a label map
    np.testing.assert_array_equal(read_all(pickle.loads(pickle.dumps(reader_of(labels)))), expected)
    _check_scratch(reader_of(labels), tuple(slice(0, n) for n in reader_of(labels).header.unit))
    assert vf.open(path, like=ct).meta["channel_names"] == ["GTV", "Empty", "Liver"]
    assert not vf.open(path, like=ct, key="Kidney").read().any()


@pytest.mark.parametrize("write", [structures, segmentation])
@pytest.mark.parametrize("through_nifti", [False, True])
def test_on_other_grids(tmp_path, ct, write, through_nifti):
    path, masks = write(tmp_path / "a.dcm", ct)
    truth = vf.open(masks, affine=ct.affine, label_map=True)
    steps = [vf.Reorient("SAR"), vf.Reorient("PIL"), vf.Crop(z=(3, 8), x=(5, 20))]
    for step in [*steps, vf.Resample((0.5, 0.5, 0.75)), vf.Resample((7.5, 0.5, 0.75))]:
        like = step(ct)
        if through_nifti:
            like.save(tmp_path / "ct.nii")
            like = vf.open(tmp_path / "ct.nii")
        np.testing.assert_array_equal(vf.open(path, like=like, key=["Liver", "GTV"]).read(), step(truth).read(), step)


def test_a_segmentation_on_an_oblique_grid_takes_the_nearest_voxel(tmp_path, ct):
    path, masks = segmentation(tmp_path / "a.dcm", ct)
    to_ct = nibabel.affines.from_matvec(Rotation.from_rotvec([0.1, 0.2, 0.4]).as_matrix() * 0.77, [6.13, 1.21, 1.07])
    like = vf.open(np.zeros(SIZE), affine=ct.affine @ to_ct)
    expected = ndimage.affine_transform(masks[0].T, to_ct, order=0, mode="grid-constant").T
    assert expected.any() and (vf.open(path, like=like, key="Liver").read()[0] != expected).sum() <= 3  # ties


@pytest.mark.parametrize(
    "each",
    [
        lambda z: {"ImageOrientationPatient": [0, 1, 0, 0, 0, -1], "ImagePositionPatient": [-3 * z, 5, 9]},
        lambda z: {"ImageOrientationPatient": [1, 0, 0, 0, 0.96, 0.28]},
    ],
    ids=["sagittal", "tilted gantry"],
)
def test_contours_on_slices_that_are_not_axial(tmp_path, each):
    write_series(tmp_path / "ct", noise(SIZE), each=each)
    path, masks = structures(tmp_path / "a.dcm", image := vf.open(tmp_path / "ct"))
    np.testing.assert_array_equal(vf.open(path, like=image, key=["Liver", "GTV"]).read(), masks)


@pytest.mark.parametrize("slices", [[4], [1, 5], [1, 3, 5]])
def test_slices_between_the_labelled_ones_stay_empty(tmp_path, ct, slices):
    masks = np.zeros((1, *SIZE), np.uint8)
    masks[0, slices] = filled(star(1))
    write_segmentation(tmp_path / "seg.dcm", masks, HEIGHTS, measures={"SliceThickness": 7})
    write_structures(tmp_path / "rt.dcm", {"a": [in_lps(ct, star(1), z) for z in slices]})
    for name in ("seg.dcm", "rt.dcm"):
        np.testing.assert_array_equal(vf.open(tmp_path / name, like=ct).read(), masks)


@pytest.mark.parametrize("heights", [[0, 5, 10, 12, 14, 16, 19, 22, 30], HEIGHTS], ids=["thickness varies", "even"])
def test_an_uneven_series_has_labels_on_the_slices_that_they_were_drawn_on(tmp_path, heights):
    paths = write_series(tmp_path / "ct", noise(SIZE), heights)
    masks = np.array([[filled(star(z)) * (z not in (0, 6)) for z in range(9)]], np.uint8)
    outlines = [np.column_stack([star(z) * [0.75, 0.5] + np.array([-10, 20]), [heights[z]] * 10]) for z in range(9)]
    write_structures(tmp_path / "rt.dcm", {"a": outlines[1:6] + outlines[7:]})
    write_segmentation(tmp_path / "seg.dcm", masks, heights, measures={"SliceThickness": 2.5})
    paths[3].unlink()
    image, expected = vf.open(tmp_path / "ct", allow_uneven=True), np.delete(masks, 3, axis=1)
    assert [z for _, _, z in image.meta["slice_positions"]] == np.delete(heights, 3).tolist()
    for name in ("rt.dcm", "seg.dcm"):
        np.testing.assert_array_equal(vf.open(tmp_path / name, like=image).read(), expected)
        np.testing.assert_array_equal(vf.open(tmp_path / name, like=vf.Crop(z=(2, 7))(image)).read(), expected[:, 2:7])


@pytest.mark.parametrize("write", [structures, segmentation])
def test_a_damaged_file_gives_labels_or_an_error_that_names_it(tmp_path, ct, write):
    path, _ = write(tmp_path / "a.dcm", ct)
    data, refused = path.read_bytes(), 0
    for seed in range(SEEDS):
        path = tmp_path / f"{seed}.dcm"
        path.write_bytes(mutated(data, random.Random(seed))[0])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                assert vf.open(path, like=ct, key=["Liver", "GTV"]).read().shape == (2, *SIZE)
            except vf.VoxfeedError as error:
                assert path.name in str(error) and not isinstance(error.__cause__, MemoryError)
                refused += 1
    assert 0 < refused < SEEDS


def test_like_in_another_unit(tmp_path, ct):
    path, masks = structures(tmp_path / "a.dcm", ct)
    in_metres = nibabel.Nifti1Image(ct.read()[0].T, np.diag([1e-3, 1e-3, 1e-3, 1]) @ ct.affine)
    in_metres.header.set_xyzt_units("meter")
    in_metres.to_filename(tmp_path / "ct.nii")
    labels = vf.open(path, like=vf.open(tmp_path / "ct.nii"), key=["Liver", "GTV"])
    assert np.array_equal(labels.read(), masks) and labels.meta["unit"] == "m"


def test_a_public_structure_set_against_scikit_image(corpus):
    image = vf.open([corpus / "rtstruct/ct_1.dcm", corpus / "rtstruct/ct_2.dcm"])
    expected = np.zeros(image.shape[1:], bool)
    for contour in pydicom.dcmread(corpus / "rtstruct/rt.dcm").ROIContourSequence[0].ContourSequence:
        points = np.reshape(contour.ContourData, (-1, 3))
        expected[round((points[0, 2] - 60) / 5)] ^= skimage.draw.polygon2mask(
            (512, 512), (points[:, 1::-1] + 125) / 0.488281
        )
    assert expected.sum() > 1000
    np.testing.assert_array_equal(vf.open(corpus / "rtstruct", like=image, key=["ROI-1"]).read()[0], expected)


@pytest.mark.filterwarnings("ignore::UserWarning:pydicom", "ignore::DeprecationWarning")
def test_against_rt_utils(corpus, tmp_path):
    # It is no dependency: its wheel installs a package named `tests`, which hides this one.
    builder = pytest.importorskip("rt_utils").RTStructBuilder
    shutil.copytree(corpus / "rtstruct", tmp_path / "ct", ignore=shutil.ignore_patterns("rt.dcm"))
    image = vf.open(tmp_path / "ct")
    theirs = builder.create_from(str(tmp_path / "ct"), str(corpus / "rtstruct/rt.dcm")).get_roi_mask_by_name("ROI-1")
    ours = vf.open(corpus / "rtstruct/rt.dcm", like=image).read()[0]
    # rt-utils rounds the corners to pixels and fills the outline too, so only pixels on it may differ.
    inner = ndimage.binary_erosion(theirs := np.moveaxis(theirs, 2, 0), np.ones((1, 3, 3)))
    assert (inner <= ours).all() and (ours <= theirs).all()
    blobs = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(2, 512, 512)), (0, 9, 9)) > 0.02
    traced = builder.create_new(str(tmp_path / "ct"))
    traced.add_roi(mask=np.moveaxis(blobs, 0, 2), name="Blobs")
    traced.save(str(tmp_path / "traced.dcm"))
    np.testing.assert_array_equal(vf.open(tmp_path / "traced.dcm", like=image).read()[0], blobs)


def test_a_traced_outline_keeps_the_pixels_that_it_runs_through(tmp_path, ct):
    path = write_structures(tmp_path / "a.dcm", {"a": [in_lps(ct, [[-2, 3], [9, 3], [9, 8], [3, 8]], 1)]})
    y, x = np.indices(SIZE[1:])
    np.testing.assert_array_equal(vf.open(path, like=ct)[0, 1], (y >= 3) & (y <= 8) & (x <= 9) & (x >= y - 5))


@pytest.mark.filterwarnings("ignore::UserWarning:pydicom", "ignore::UserWarning:highdicom")
def test_public_segmentations_against_highdicom(corpus):
    image = vf.open(corpus / "seg/sparse/image")
    frames = highdicom.seg.segread(corpus / "seg/sparse/seg.dcm").pixel_array
    labels = vf.open(corpus / "seg/sparse/seg.dcm", like=image).read()
    assert labels.any() and np.array_equal(labels, [[frames[0] == 1, 0 * frames[0], frames[1] == 1]])
    path = corpus / "seg/overlap_with_gaps.dcm"
    theirs = highdicom.seg.segread(path).get_volume(segment_numbers=[2, 1])
    like = vf.open(theirs.array[..., 0], affine=np.diag([-1, -1, 1, 1]) @ theirs.affine[:, [2, 1, 0, 3]])
    labels = vf.open(path, like=like, key=["second segment", 1])
    np.testing.assert_array_equal(labels.read(), np.moveaxis(theirs.array, 3, 0))
    np.testing.assert_array_equal(vf.open(path, key=[2, 1]).read(), vf.open(path).read()[::-1])


@pytest.mark.filterwarnings("ignore::UserWarning:pydicom", "ignore::UserWarning:highdicom")
@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_what_highdicom_writes_comes_back(corpus, tmp_path, kind):
    paths = [corpus / "rtstruct/ct_1.dcm", corpus / "rtstruct/ct_2.dcm"]
    classes = noise((2, 512, 512), np.uint8) % 3
    classes[0] = 0
    masks = np.stack([classes == 1, classes == 2]) * np.float32(0.2 if kind == "FRACTIONAL" else 1)
    code = pydicom.sr.codes.SCT.Tissue
    segments = [highdicom.seg.SegmentDescription(n, name, code, code, "MANUAL") for n, name in enumerate("AB", 1)]
    pixels = np.moveaxis(masks, 0, 3) if kind == "FRACTIONAL" else classes
    sources = list(map(pydicom.dcmread, paths))
    highdicom.seg.Segmentation(sources, pixels, kind, segments, "1.2", 1, "1.3", 1, *"abcd").save_as(tmp_path / "a.dcm")
    np.testing.assert_allclose(vf.open(tmp_path / "a.dcm", like=vf.open(paths), key=["B", "A"]).read(), masks[::-1])


def test_segments_of_one_name_share_a_channel(tmp_path, ct):
    masks = noise((2, *SIZE), np.uint8) % 2
    path = write_segmentation(tmp_path / "a.dcm", masks, HEIGHTS, ["Läsion", "Läsion"])
    np.testing.assert_array_equal(vf.open(path, like=ct, key=["Läsion", 2]).read(), [masks.max(axis=0), masks[1]])


@pytest.mark.parametrize(
    ("asked", "found", "warns"),
    [
        ("Esophagus", "Oesophagus", True),
        ("GTV", "GTV-1", True),
        ("Livr", "Liver", True),
        ("Lung_L", "Lung_R", False),
        ("GTV1", "GTV2", False),
        ("GTVp", "GTVn", False),
        ("GTV", "CTV", False),
    ],
)
def test_a_near_miss_of_a_name_gets_a_warning(tmp_path, ct, asked, found, warns):
    path = write_structures(tmp_path / "a.dcm", {found: [in_lps(ct, star(0), 1)]})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not vf.open(path, like=ct, key=[asked]).read().any()
    assert [repr(found) in str(warning.message) for warning in caught] == [True] * warns


@pytest.mark.parametrize("write", [structures, segmentation])
def test_what_cannot_be_placed(tmp_path, ct, write):
    path, _ = write(tmp_path / "a.dcm", ct)
    write_series(tmp_path / "other", noise(SIZE), HEIGHTS + 500)
    with pytest.warns(vf.VoxfeedWarning, match="wholly outside"):
        vf.open(path, like=vf.open(tmp_path / "other"))
    write_series(tmp_path / "uneven", noise(SIZE), (HEIGHTS + 1) ** 1.1)
    with pytest.raises(ReadError, match="Give like= the series"):
        vf.open(path, like=vf.open(tmp_path / "uneven", allow_uneven=True))
    for like, words in [
        (vf.open(np.zeros(SIZE)), "no affine"),
        (tmp_path / "ct", "takes a Volume"),
    ]:
        with pytest.raises(UsageError, match=words):
            vf.open(path, like=like)
    data = path.read_bytes()
    for length in np.linspace(200, len(data) - 2, 40).astype(int):
        path.write_bytes(data[:length])
        with pytest.raises(ReadError, match=r"a\.dcm"):
            vf.open(path, like=ct).read()


def test_refusals_name_the_way_out(tmp_path, ct):
    path, _ = structures(tmp_path / "sets/a.dcm", ct)
    for options in ({}, {"key": ["GTV"]}):
        with pytest.raises(vf.VoxfeedError, match="like="):
            vf.open(path, **options)
    with pytest.raises(UsageError, match="Resample"):
        vf.open(tmp_path / "ct", like=ct)
    write_structures(tmp_path / "sets/b.dcm", {"Bent": [in_lps(ct, star(0), np.arange(10) % 3 * 4)]})
    with pytest.raises(ReadError, match=r"b\.dcm.*'Bent' do not lie on parallel"):
        vf.open(tmp_path / "sets/b.dcm", like=ct)
    with pytest.raises(ReadError, match="several sets"):
        vf.open(tmp_path / "sets", like=ct)


@pytest.mark.parametrize("by_field", [False, True])
def test_a_dataset_in_which_a_patient_lacks_an_organ(tmp_path, by_field):
    for patient in "abc":
        write_series(tmp_path / patient / "ct", noise(SIZE))
    image = vf.open(tmp_path / "a/ct")
    expected = [structures(tmp_path / "a/l.dcm", image)[1], segmentation(tmp_path / "b/l.dcm", image)[1]]
    write_structures(tmp_path / "c/l.dcm", {"GTV": [in_lps(image, star(7), 7)]})
    expected.append(expected[0] * np.array([0, 1]).reshape(2, 1, 1, 1))
    for names, order in ((["Liver", "GTV"], 1), (["GTV", "Liver"], -1)):
        options = {"like": "image", "key": names, "label_maps": ["label"]}
        options = {"like": {"label": "image"}, "key": {"label": names}} if by_field else options
        scans = vf.from_files({"label": "{id}/l.dcm", "image": "{id}/ct"}, root=tmp_path, **options)
        (batch,) = vf.DataLoader(scans.cache(tmp_path / "cache"), batch_size=3, num_workers=2, memory="64MiB")
        np.testing.assert_array_equal(batch["label"], np.stack(expected)[:, ::order])
    with pytest.raises(UsageError, match="'scan' is no such field"):
        vf.from_files({"label": "{id}/l.dcm"}, root=tmp_path, like={"label": "scan"}).lazy(0)
