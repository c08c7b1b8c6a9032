import gzip

import nibabel
import numpy as np
import pytest

import voxfeed as vf
from tests.formats.conformance import check_reader
from voxfeed.errors import ReadError

AFFINE = np.array([[0, -2, 0, 5], [1.5, 0, 0, -7], [0, 0, 3, 9], [0, 0, 0, 1]])


def noise(*shape, dtype="int16"):
    return np.random.default_rng(0).integers(0, 30000, shape).astype(dtype)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (nibabel.Nifti1Image, "a.nii"),
        (nibabel.Nifti1Image, "a.nii.gz"),
        (nibabel.Nifti2Image, "a.nii"),
        (nibabel.Nifti2Image, "a.nii.gz"),
        (nibabel.Nifti1Pair, "a.hdr"),
        (nibabel.Nifti1Pair, "A.IMG"),
        (nibabel.Nifti2Pair, "a.img.gz"),
        (nibabel.Nifti1Pair, "a.hdr.gz"),
        (nibabel.AnalyzeImage, "a.img"),
    ],
)
def test_forms(tmp_path, kind, name, order):
    values = noise(30, 20, 10)
    image = kind(values, AFFINE, kind.header_class(endianness=order))
    image.set_data_dtype("int16")
    image.to_filename(tmp_path / name)
    header = check_reader(tmp_path / name, values.T[None]).header
    np.testing.assert_allclose(header.affine, nibabel.load(tmp_path / name).affine)
    assert header.spacing == (3, 2, 1.5) and header.dtype == np.int16
    assert (header.unit is None) == (not name.endswith(".gz"))
    np.testing.assert_array_equal(vf.open(tmp_path).read(), values.T[None])


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("shape", [(30, 20), (30, 20, 1), (9, 8, 7, 3), (9, 8, 7, 1, 3), (9, 8, 7, 2, 3)])
def test_further_axes_go_to_channels(tmp_path, name, shape):
    values = noise(*shape)
    nibabel.Nifti1Image(values, AFFINE).to_filename(tmp_path / name)
    reader = check_reader(tmp_path / name, values.T.reshape(-1, *(*shape, 1)[2::-1]))
    assert reader.header.planar == (len(shape) == 2)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_rgb(tmp_path, name):
    values = noise(9, 8, 7, 3, dtype="uint8")
    nibabel.Nifti1Image(values.view([(band, "u1") for band in "RGB"])[..., 0], AFFINE).to_filename(tmp_path / name)
    check_reader(tmp_path / name, values.T)


def edit_header(path, **fields):
    data = path.read_bytes()
    header = nibabel.Nifti1Header(data[:348], check=False)
    for field, value in fields.items():
        header[field] = value
    path.write_bytes(header.binaryblock + data[348:])


def gzipped(path):
    path.write_bytes(gzip.compress(path.read_bytes(), 1))
    return path


@pytest.mark.parametrize("pack", [gzipped, lambda path: path])
@pytest.mark.parametrize(("stored", "given"), [("u1", "f4"), ("i2", "f4"), ("f4", "f4"), ("i4", "f8"), ("f8", "f8")])
def test_rescale(tmp_path, pack, stored, given):
    values, path = noise(70, 60, 40, dtype=stored), tmp_path / "a.nii"
    nibabel.Nifti1Image(values, AFFINE).to_filename(path)
    edit_header(path, scl_slope=0.37, scl_inter=-1024)
    expected = nibabel.load(path, mmap=False).get_fdata().T[None].astype(given)
    assert check_reader(pack(path), expected).header.dtype == given


def test_a_label_map_that_nibabel_rescaled_is_reported(tmp_path):
    labels = np.arange(24, dtype=np.float32).reshape(2, 3, 4) % 3
    nibabel.Nifti1Image(labels, AFFINE, dtype=np.uint8).to_filename(tmp_path / "a.nii")
    with pytest.warns(vf.VoxfeedWarning, match=r"a\.nii.*may not be whole"):
        assert vf.open(tmp_path / "a.nii", label_map=True)[0, 1, 0, 0] == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize("fields", [{"scl_slope": 0, "scl_inter": 5}, {"scl_slope": np.nan}, {"vox_offset": 0}])
def test_unset_fields(tmp_path, fields):
    values, path = noise(9, 8, 7), tmp_path / "a.nii"
    nibabel.Nifti1Image(values, AFFINE).to_filename(path)
    edit_header(path, **fields)
    assert check_reader(path, values.T[None]).header.dtype == np.int16


@pytest.mark.parametrize("codes", [{"sform_code": 0, "qform_code": 1}, {"sform_code": 0, "qform_code": 0}])
def test_affine_without_sform(tmp_path, codes):
    nibabel.Nifti1Image(noise(9, 8, 7), AFFINE).to_filename(tmp_path / "a.nii")
    edit_header(tmp_path / "a.nii", **codes)
    np.testing.assert_allclose(vf.open(tmp_path / "a.nii").affine, nibabel.load(tmp_path / "a.nii").affine)


@pytest.mark.parametrize(
    ("fields", "pack", "cause"),
    [
        ({"dim": [3, 30000, 30000, 30000, 1, 1, 1, 1]}, gzipped, "declares"),
        ({"dim": [3, 30000, 30000, 30000, 1, 1, 1, 1]}, lambda path: path, "declares"),
        ({"dim": [3, 30, 20, 2, 1, 1, 1, 1]}, gzipped, "inflates past"),
        ({"dim": [3, 30, 20, 11, 1, 1, 1, 1]}, gzipped, "truncated"),
        ({"dim": [3, 30, -20, 10, 1, 1, 1, 1]}, gzipped, "no image"),
        ({"datatype": 32, "bitpix": 64}, gzipped, "complex64"),
    ],
)
def test_refusals(tmp_path, fields, pack, cause):
    nibabel.Nifti1Image(noise(30, 20, 10), AFFINE).to_filename(tmp_path / "a.nii")
    edit_header(tmp_path / "a.nii", **fields)
    with pytest.raises(ReadError, match=rf"a\.nii.*{cause}"):
        vf.open(pack(tmp_path / "a.nii")).read()


def test_pair_without_its_data(tmp_path):
    nibabel.Nifti1Pair(noise(9, 8, 7), AFFINE).to_filename(tmp_path / "a.hdr")
    (tmp_path / "a.img").unlink()
    with pytest.raises(FileNotFoundError, match=r"a\.hdr.*a\.img"):
        vf.open(tmp_path / "a.hdr")
