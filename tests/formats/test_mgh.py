import gzip
import struct

import nibabel
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import voxfeed as vf
from tests.formats.conformance import check_reader
from tests.formats.samples import noise, opened, refusal
from tests.platforms import skip_before

AFFINE = nibabel.affines.from_matvec(Rotation.from_rotvec([0.3, -1, 2]).as_matrix() * [0.5, 1, 2.5], [10, -20, 30])


@pytest.mark.parametrize("name", ["brain.mgh", "brain.mgz"])
@pytest.mark.parametrize(("dtype", "frames"), [("u1", 1), ("i2", 3), ("i4", 1), ("f4", 2), ("u2", 1)])
def test_values_and_affine_are_nibabels(tmp_path, name, dtype, frames):
    if dtype == "u2":
        skip_before("nibabel", "5.4", "MGH of uint16")
    values = noise((frames, 5, 18, 21), dtype)
    nibabel.save(nibabel.MGHImage(values.T.squeeze(), AFFINE), tmp_path / name)
    header = check_reader(tmp_path / name, values).header
    np.testing.assert_allclose(header.affine, AFFINE, atol=1e-5)
    assert header.spacing == pytest.approx((2.5, 1, 0.5))
    assert (header.meta["format"], header.meta["unit"], header.doubt) == ("mgh", "mm", None)


def edited(path, at, replacement, tail=b""):
    data = bytearray(nibabel.MGHImage(noise((4, 5, 6), "i2").T, AFFINE).to_bytes())
    data[at : at + len(replacement)] = replacement
    path.write_bytes(gzip.compress(data + tail) if path.suffix == ".mgz" else data + tail)
    return path


@pytest.mark.parametrize("name", ["no suffix", "tagged.mgz"])
def test_an_intent_and_a_long_footer_change_nothing(tmp_path, name):
    path = edited(tmp_path / name, 2, b"\1", tail=b"colour table" * 20_000)
    np.testing.assert_array_equal(vf.open(path).read()[0], noise((4, 5, 6), "i2"))


@pytest.mark.parametrize("flag", [0, -1])
def test_a_header_without_geometry_is_doubted(tmp_path, flag):
    header = opened(edited(tmp_path / "a.mgh", 28, struct.pack(">h", flag))).header
    assert header.spacing == (1, 1, 1) and "no orientation" in header.doubt and "unit" not in header.meta


def test_refusals(tmp_path):
    refusal(edited(tmp_path / "tensor.mgh", 20, struct.pack(">i", 6)), "mri_convert")
    refusal(edited(tmp_path / "vast.mgh", 4, struct.pack(">i", 2**30)), "truncated")
    refusal(edited(tmp_path / "vast.mgz", 4, struct.pack(">i", 2**30)), "declares")
