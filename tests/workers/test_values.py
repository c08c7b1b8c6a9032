"""What passes to a worker and back."""

import collections
import dataclasses
import enum
import json
import operator
import re
import subprocess
import threading
import traceback

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from voxfeed.errors import UsageError, WorkerError
from voxfeed.workers.pickling import NotPortable
from voxfeed.workers.pool import allocate_freely

Pair = collections.namedtuple("Pair", "image label")
SCALE = [1]


class Side(enum.Enum):
    LEFT = 1


@dataclasses.dataclass
class Record:
    side: Side

    def scale(self):
        return SCALE


def echo(value):
    return value


def recording(buffers):
    def allocate(sizes):
        buffers.append([np.empty(size, np.uint8) for size in sizes])
        return buffers[-1]

    return allocate


def test_any_view_of_any_dtype_returns_equal_and_writable(make_pool):
    pool = make_pool(echo)

    @settings(max_examples=100)
    @given(st.data(), hnp.scalar_dtypes() | hnp.array_dtypes() | hnp.unicode_string_dtypes(), st.sampled_from([3, 40]))
    def check(data, dtype, side):
        noise = np.random.default_rng(0).integers(0, 2, side**3 * dtype.itemsize, np.uint8)
        array = (noise if dtype.kind != "U" else noise.astype("U3")[: side**3].astype(dtype)).view(dtype)
        array = array.reshape((side,) * 3).transpose(data.draw(st.permutations(range(3))))
        step = st.sampled_from([slice(None)] * 4 + [slice(None, None, -1), slice(1, None, 2), slice(0), 1])
        view = array[(*data.draw(st.tuples(step, step, step)), ...)]
        view.flags.writeable = False
        result = pool.call(operator.call, view).value
        assert (result.dtype, result.shape, result.tobytes()) == (view.dtype, view.shape, view.tobytes())
        assert result.flags.writeable

    check()


def test_tensors_of_every_kind(run):
    values = torch.randn(60, 50, 40) * 3
    dtypes = [torch.bfloat16, torch.float16, torch.bool, torch.int64, torch.complex64, torch.float8_e4m3fn]
    tensors = [
        view
        for whole in (values.to(dtype) for dtype in dtypes)
        for view in (
            whole,
            whole.permute(2, 0, 1),
            whole[::2, 1],
            whole[:0],
            whole[1, 1, 1],
            whole[0].expand(9, -1, -1),
        )
    ]
    tensors += [(values * 1j).conj(), values.clone().requires_grad_(), torch.nn.Parameter(values)]
    for sent, received in zip(tensors, run(echo, tensors), strict=True):
        assert (type(received), received.dtype, received.requires_grad) == (type(sent), sent.dtype, sent.requires_grad)
        assert torch.equal(received.to(torch.complex64), sent.to(torch.complex64))
    assert torch.equal(run(echo, values[0].to_sparse()).to_dense(), values[0])


def test_arrays_that_are_more_than_bytes(run):
    ragged = np.array([np.arange(9000), "text"], dtype=object)
    masked = np.ma.masked_less(np.arange(9000.0), 5)
    ragged_back, masked_back = run(echo, (ragged, masked))
    assert ragged_back[0].tolist() == list(range(9000)) and ragged_back[1] == "text"
    assert masked_back.tolist() == masked.tolist()


def test_a_meta_tensor_keeps_its_attributes_and_travels_out_of_band(run):
    monai = pytest.importorskip("monai")
    whole = monai.data.MetaTensor(torch.rand(4, 99, 99), affine=torch.eye(4) * 2, meta={"name": "knee"})
    buffers = []
    result = run(lambda image: image[:1], whole, allocate=recording(buffers))
    assert type(result) is monai.data.MetaTensor and result.meta["name"] == "knee"
    assert torch.equal(result.affine, whole.affine) and torch.equal(result, whole[:1])
    assert [len(buffer) for buffer in buffers[0]] == [99 * 99 * 4]


def test_a_view_sends_its_own_elements_into_the_allocated_buffers(run):
    buffers = []
    tensor, array = run(lambda _: (torch.ones(100, 9000)[3], np.ones((9000, 100))[:, 3]), allocate=recording(buffers))
    ((first, second),) = buffers
    assert (len(first), len(second)) == (36_000, 72_000)
    assert np.shares_memory(first, tensor.numpy()) and np.shares_memory(second, array)


def test_allocate_is_called_once_even_for_nothing(run):
    buffers = []
    assert run(echo, 3, allocate=recording(buffers)) == 3
    assert buffers == [[]]


def test_many_small_arrays_do_not_escape_allocate(make_pool):
    pool = make_pool(lambda count: [np.full(1000, index) for index in range(count)])
    asked = []
    reply = pool.call(operator.call, 3000, allocate=lambda sizes: asked.extend(sizes) or allocate_freely(sizes))
    assert [int(array.sum()) for array in reply.value] == list(range(0, 3_000_000, 1000))
    assert sum(array.nbytes for array in reply.value) - sum(asked) < 500_000


@pytest.mark.parametrize(("allocate", "error"), [(lambda _: 1 / 0, ZeroDivisionError), (lambda _: [], UsageError)])
def test_a_failed_allocate_leaves_the_worker_and_its_state(make_pool, allocate, error):
    calls = []
    pool = make_pool(lambda _: calls.append(1) or np.full(1_000_000, len(calls)))
    with pytest.raises(error):
        pool.call(operator.call, None, allocate=allocate)
    assert (pool.call(operator.call, None).value == 2).all()


def test_classes_come_back_as_the_callers_own_and_unchanged(run):
    method = Record.scale
    pair = run(lambda _: Pair(Record(Side.LEFT), Record))
    assert type(pair) is Pair and pair == (Record(Side.LEFT), Record)
    assert run(echo, Record(Side.LEFT)) == Record(Side.LEFT)  # known from the argument alone
    assert Record.scale is method and pair.image.scale() is SCALE


def test_classes_that_have_no_importable_name_come_back_as_themselves(run):
    class Local:
        pass

    renamed = collections.namedtuple("Anonymous", "a")
    assert [type(value) for value in run(lambda _: (Local(), renamed(1)))] == [Local, renamed]


def test_a_class_made_in_the_worker(run):
    assert run(lambda _: collections.namedtuple("Fresh", "a")(1)).a == 1


def test_what_cannot_travel_is_an_error_that_leaves_the_worker_usable(make_pool):
    pool = make_pool(lambda value: value or threading.Lock())
    with pytest.raises(WorkerError, match=r"cannot be sent back.*lock"):
        pool.call(operator.call, None)
    with pytest.raises(NotPortable, match="sample 7"):
        pool.call(operator.call, threading.Lock(), label="sample 7")
    assert pool.call(operator.call, 1).value == 1


class Odd(Exception):
    def __init__(self, path, *, code):
        super().__init__(f"{path} gave {code}")
        self.code = code
        self.lock = threading.Lock()


class Prefixed(ValueError):
    def __init__(self, text):
        super().__init__(f"bad: {text}")


class Missing(FileNotFoundError):
    def __init__(self, path, reason):
        super().__init__(2, reason, path)


@pytest.mark.parametrize(
    "make",
    [
        lambda: KeyError("image"),
        lambda: StopIteration(4),
        lambda: Odd("a.nii", code=3),
        lambda: Prefixed("slice"),
        lambda: Missing("a.nii", "gone"),
        lambda: FileNotFoundError(2, "gone", "a.nii"),
        lambda: json.JSONDecodeError("no", "{}", 1),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        lambda: subprocess.CalledProcessError(1, ["ls"]),
        lambda: ExceptionGroup("several", [ValueError(1)]),
    ],
)
def test_an_exception_keeps_its_type_message_notes_and_traceback(run, make):
    def failing_step(_):
        error = make()
        error.add_note("a note")
        raise error

    expected = make()
    with pytest.raises(type(expected)) as caught:
        run(failing_step)
    assert (type(caught.value), str(caught.value)) == (type(expected), str(expected))
    assert caught.value.__notes__ == ["a note"]
    assert getattr(caught.value, "code", None) == getattr(expected, "code", None)
    assert re.search(r"in failing_step\n[ |]+raise error", "".join(traceback.format_exception(caught.value)))
