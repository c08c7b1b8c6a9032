import ast
import gc
import itertools
import sys

import numpy as np
import pytest

import voxfeed as vf
from tests.formats.conformance import check_reader
from voxfeed.errors import ReadError

SAVERS = {"a.npy": np.save, "a.npz": np.savez, "packed.npz": np.savez_compressed}


def noise(*shape, dtype="i2"):
    return np.random.default_rng(0).integers(0, 2 if dtype == "?" else 1000, shape).astype(dtype)


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("shape", "dtype"), [((30, 20), "?"), ((50, 60, 70), ">i2"), ((2, 9, 8, 7), "f2"), ((2, 3, 9, 8, 7), ">f8")]
)
def test_orders_and_types(tmp_path, name, order, shape, dtype):
    values = noise(*shape, dtype=dtype)
    SAVERS[name](tmp_path / name, np.asarray(values, order=order))
    reader = check_reader(tmp_path / name, values.reshape(-1, *(1, *shape)[-3:]))
    assert (reader.header.unit is None) == (name != "packed.npz")


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("order", "CF")
def test_axes(tmp_path, name, order):
    values = noise(70, 60, 50, 2)
    SAVERS[name](tmp_path / name, np.asarray(values, order=order))
    check_reader(tmp_path / name, values.T, axes="XYZC")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_keys(tmp_path, save):
    path, image = tmp_path / "a.npz", noise(5, 6, 7)
    save(path, affine=np.eye(4), spacing=[1, 2, 3], notes={"by": "me"}, image=image)
    check_reader(path, image[None])
    save(path, image=image, label=image + 1)
    check_reader(path, image[None] + 1, key="label")
    for key in (None, "mask"):
        with pytest.raises(ReadError, match=r"a\.npz(?=.*key=).*'image', 'label'"):
            vf.open(path, key=key)


class Loud:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize(
    ("values", "cause"),
    [(np.array([[Loud()]]), "pickled"), (np.ones(5), "2 to 5 axes"), (np.ones((0, 3)), "empty"), ([["a"]], "U1")],
)
def test_what_is_no_image(tmp_path, name, values, cause):
    SAVERS[name](tmp_path / name, values)
    with pytest.raises(ReadError, match=f"{name}.*{cause}"):
        vf.open(tmp_path / name)


def test_header_that_declares_too_much(tmp_path):
    with open(tmp_path / "a.npy", "wb") as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": "<f8", "fortran_order": False, "shape": (10**7,) * 3})
    with pytest.raises(ReadError, match=r"a\.npy.*declares"):
        vf.open(tmp_path / "a.npy")


def test_flipped_bit_in_a_deflated_member(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", np.random.default_rng(0).integers(0, 256, (300, 300), np.uint8))
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[60_000] ^= 1
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(ReadError, match=r"a\.npz.*checksum"):
        vf.open(tmp_path / "a.npz").read()


def test_a_header_is_read_though_other_code_is_parsed_meanwhile(tmp_path):
    """Another thread can get its turn in any collection. Here the collector itself does the parsing."""
    np.save(tmp_path / "a.npy", np.zeros((2, 3, 4)))
    vf.open(tmp_path / "a.npy")
    thresholds = gc.get_threshold()

    def parse(phase, info):
        if sys._getframe(1).f_code is ast.parse.__code__ and next(collections) == moment:
            ast.parse("1")

    gc.callbacks.append(parse)
    gc.set_threshold(1)
    try:
        for moment in range(12):  # noqa: B007  `parse` reads it
            collections = itertools.count()
            assert vf.open(tmp_path / "a.npy").shape == (1, 2, 3, 4)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(parse)
