import collections
import datetime
import pathlib
import pickle
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from tests.batching.same import assert_same
from voxfeed.batching.collate import Layout, collate, uncollate
from voxfeed.batching.ragged import Ragged, padding_mask
from voxfeed.errors import UsageError

Pair = collections.namedtuple("Pair", "image label")


class Tagged(torch.Tensor):
    pass


def batch_of(samples, *rules, **named):
    return collate(samples, range(10, 10 + len(samples)), Ragged(*rules, **named))[0]


def batch_in_buffers(samples, *rules):
    layout = Layout(samples, range(len(samples)), Ragged(*rules), small=0)
    assembly = layout.bind([np.full(size, 0xAB, np.uint8) for size in layout.sizes])
    assert not assembly.write(range(len(samples)), None)
    return assembly.batch


def arrays(shape, dtypes, convert):
    return lambda rng: convert(rng.integers(0, 100, shape).astype(rng.choice(dtypes)))


def containers(inner):
    def filled(build, makers):
        return lambda rng: build([make(rng) for make in makers])

    def mapping(kind):
        return lambda values: kind(dict(zip("abc", values, strict=False)))

    kinds = [dict, collections.OrderedDict, collections.UserDict, types.MappingProxyType]
    builds = st.sampled_from([list, tuple, collections.deque, *map(mapping, kinds)])
    pairs = st.builds(filled, st.just(Pair._make), st.tuples(inner, inner))
    return st.builds(filled, builds, st.lists(inner, max_size=3)) | pairs


ARRAYS = st.builds(
    arrays,
    st.sampled_from([(), (0,), (2,), (3,), (2, 3), (2, 4), (3, 1, 2)]),
    st.lists(st.sampled_from(["?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8"]), min_size=1, max_size=3)
    | st.just(["u2"]),
    st.sampled_from([np.asarray, torch.from_numpy, lambda a: torch.from_numpy(a).as_subclass(Tagged)]),
)
SCALARS = st.sampled_from([int, float, bool, str, np.float32, np.float64, np.int16, np.uint8, np.bool_, np.str_]).map(
    lambda kind: lambda rng: kind(rng.integers(100))
)
BFLOAT16 = st.just(lambda rng: torch.tensor(rng.random((2, 5))).bfloat16())
SAMPLE_MAKERS = st.recursive(ARRAYS | SCALARS | BFLOAT16, containers, max_leaves=6)


@settings(max_examples=300)
@given(SAMPLE_MAKERS, st.integers(1, 4), st.sampled_from(["error", "pad"]))
def test_equals_torch(make, count, mode):
    rng = np.random.default_rng(count)
    samples = [make(rng) for _ in range(count)]
    assert_same(batch_of(samples, mode), default_collate(samples))
    assert_same(batch_in_buffers(samples, mode), default_collate(samples))


@settings(max_examples=200)
@given(SAMPLE_MAKERS, st.integers(1, 3))
def test_uncollate_gives_samples_that_collate_to_the_batch(make, count):
    rng = np.random.default_rng(count)
    batch = batch_of([{"field": (make(rng), n)} for n in range(count)])
    again = batch_of(uncollate(batch, count))
    assert_same(again, batch)


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3), min_size=1, max_size=4), st.sampled_from([1, 12]), st.booleans())
def test_padding_equals_numpy(shapes, factor, subclass):
    rng = np.random.default_rng(0)
    images = [rng.random(np.multiply(shape, factor)) for shape in shapes]
    samples = [{"image": torch.from_numpy(image).as_subclass(Tagged) if subclass else image} for image in images]
    batch, sizes = collate(samples, range(len(samples)), Ragged("pad", -1))
    largest = np.max(shapes, 0) * factor
    expected = np.stack([np.pad(a, [(0, n) for n in largest - a.shape], constant_values=-1) for a in images])
    np.testing.assert_array_equal(batch["image"], expected, strict=True)
    assert type(batch["image"]) is (Tagged if subclass else torch.Tensor)
    np.testing.assert_array_equal(padding_mask(sizes["image"]), expected != -1, strict=True)


@pytest.mark.parametrize("batch_of", [batch_of, batch_in_buffers])
def test_arrays_that_torch_refuses(batch_of):
    size = 6
    values = np.arange(size, dtype=np.uint16)
    frozen = np.broadcast_to(np.uint16(7), size)
    batch = batch_of([values[::-1], values.astype(">u2"), frozen])
    assert_same(batch, torch.from_numpy(np.stack([values[::-1], values, frozen])))
    assert_same(batch_of([values.astype(">u2")] * 2), torch.from_numpy(np.stack([values] * 2)))
    assert_same(batch_of([np.full(2, 0.5), torch.ones(2).bfloat16()]), torch.tensor([[0.5, 0.5], [1, 1]]).double())
    assert_same(batch_of([values, np.full(size, -1, np.int16)]), torch.tensor([range(size), [-1] * size]).int())


@pytest.mark.parametrize("make", [np.zeros, torch.zeros, lambda n: torch.zeros(n, requires_grad=True)])
def test_the_ragged_error_names_samples_field_shapes_and_ways_out(make):
    samples = [{"scan": {"image": make(n)}} for n in (160, 160, 163)]
    message = r"\['scan'\]\['image'\].*\(160,\) in sample 10.*\(163,\) in sample 12.*\"pad\".*\"bucket\".*\"list\""
    with pytest.raises(UsageError, match=message):
        batch_of(samples)


def test_padding_cannot_add_axes():
    with pytest.raises(UsageError, match="cannot add axes"):
        batch_of([np.zeros((2, 2)), np.zeros((2, 2, 3))], "pad")


@pytest.mark.parametrize("lengths", [(2, 2), (2, 30000)])
def test_list_mode_keeps_its_structure_and_copies(lengths):
    samples = [{"x": np.ones(n), "tags": [1] * n, "y": n, "z": torch.tensor(n)} for n in lengths]
    batch, shapes = collate(samples, [0, 1], Ragged("list"))
    expected = {"x": [torch.ones(n).double() for n in lengths], "tags": [[1] * n for n in lengths]}
    assert_same(batch, expected | {"y": torch.tensor(lengths), "z": torch.tensor(lengths)})
    assert shapes["x"].tolist() == [[n] for n in lengths] and shapes["y"] is None
    batch["x"][1].zero_()
    assert samples[1]["x"].all()


def test_rules_by_name_position_and_path():
    def sample(n):
        return np.ones(n), {"mask": np.ones(n), "points": np.ones(n)}, Pair(np.ones(n), np.ones(n))

    rules = Ragged({0: "pad", 1: "pad", "points": "list", 2: "bucket"}, {1: 5, "label": 6, (2, 0): 7})
    rules = pickle.loads(pickle.dumps(rules))
    first, named, pair = collate([sample(1), sample(2)], [0, 1], rules)[0]
    assert [t[0].tolist() for t in (first, named["mask"], named["points"], *pair)] == [
        [1, 0],
        [1, 5],
        [1],
        [1, 7],
        [1, 6],
    ]
    assert rules.buckets and rules.bucket_key(sample(3)) == ((3,), (3,))
    assert not Ragged("pad").buckets
    with pytest.raises(UsageError, match=r"Cannot stack sample\[1\]\['mask'\]"):
        batch_of([sample(1), sample(2)], {0: "pad"})


def test_a_key_must_match_once():
    with pytest.raises(UsageError, match=r"pad_value names 'lable'.*'image', 'label'"):
        batch_of([{"image": np.ones(2), "label": 1}], "pad", {"lable": -1})
    rules = Ragged({"optional": "list"})
    collate([{"y": 1, "optional": np.ones(2)}], [0], rules)
    assert list(collate([{"y": 1}], [1], rules)[0]) == ["y"]


@pytest.mark.parametrize(
    "rules", [("padd",), (True,), ({"x": None},), ("pad", "0"), ("pad", {"x": [0]}), ("pad", None)]
)
def test_bad_rules(rules):
    with pytest.raises(UsageError, match=r"ragged=|pad_value="):
        Ragged(*rules)


@pytest.mark.parametrize(
    ("dtype", "value"), [("u1", -1), ("u1", 256), ("i8", 0.5), ("i2", np.nan), ("?", 2), ("f2", 1e9)]
)
def test_a_pad_value_that_does_not_fit(dtype, value):
    even, uneven = ([{"label": np.ones(n, dtype)} for n in lengths] for lengths in ((2, 2), (1, 2)))
    assert batch_of(even, "pad", value)["label"].all()  # This field may never need padding.
    for samples, pad_value in ((uneven, value), (even, {"label": value})):
        with pytest.raises(UsageError, match=r"\['label'\] is \w+, which cannot hold"):
            batch_of(samples, "pad", pad_value)


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.uint16, 65535), (torch.bfloat16, -2), (torch.float16, -np.inf), (torch.int8, -1.0)]
)
def test_pad_values_that_fit(dtype, value):
    assert batch_of([torch.ones(n, dtype=dtype) for n in (1, 2)], "pad", value).tolist() == [[1, value], [1, 1]]


@pytest.mark.parametrize(
    "values",
    [
        [None, None],
        [1.5, None],
        [None, "a"],
        [1, "a"],
        [1, 2**70],
        [Path("a"), Path("b")],
        [datetime.date(2020, 1, 1)] * 2,
        [np.datetime64("2020")] * 2,
        [object(), object()],
        [[1, 2], [3]],
        [{"a": 1}, None],
        [["a"], "b"],
    ],
)
def test_what_torch_cannot_collate_is_a_plain_list(values):
    assert_same(batch_of([{"meta": value} for value in values]), {"meta": values})


def test_missing_keys_are_none():
    samples = [collections.defaultdict(int, y=1), collections.defaultdict(int, y=2, age=70, mask=np.ones(1))]
    expected = {"y": torch.tensor([1, 2]), "age": [None, 70], "mask": [None, torch.ones(1).double()]}
    assert_same(dict(batch_of(samples)), expected)


def test_registered_types_and_graphs_go_through_torch(monkeypatch):
    for kind in (Path, Tagged, range):
        monkeypatch.setitem(default_collate_fn_map, kind, lambda values, collate_fn_map: len(values))
    weight = torch.ones(20000, requires_grad=True)
    samples = [(Path("a"), torch.ones(n).as_subclass(Tagged), range(n), weight * n) for n in (1, 2)]
    *counts, stacked = batch_of(samples)
    stacked.sum().backward()
    assert counts == [2, 2, 2] and weight.grad[0] == 3


def test_monai_tensors_keep_their_metadata():
    data = pytest.importorskip("monai.data")
    samples = [data.MetaTensor(torch.ones(1, n, 200), meta={"id": n}) for n in (100, 100, 120)]
    ours, theirs = batch_of(samples[:2]), default_collate(samples[:2])
    assert_same(ours, theirs)
    assert_same(ours.meta, theirs.meta)
    padded = batch_of(samples, "pad")
    assert isinstance(padded, data.MetaTensor) and padded.sum((1, 2, 3)).tolist() == [20000, 20000, 24000]


def test_uncollate_splits_a_model_s_results():
    result = {"features": (torch.eye(2), np.arange(2)), "scores": [torch.ones(2), torch.zeros(2)], "name": ["a", "b"]}
    expected = {"features": (torch.tensor([0.0, 1.0]), np.int64(1)), "scores": torch.zeros(2), "name": "b"}
    assert_same(uncollate(result, 2)[1], expected)


@pytest.mark.parametrize(
    "result", [{"x": torch.ones(18, 5)}, {"x": ["a"]}, (torch.ones(2), torch.ones(3)), {"x": torch.tensor(1)}, None]
)
def test_uncollate_refuses_other_lengths(result):
    with pytest.raises(UsageError, match="2 samples"):
        uncollate(result, 2)


@pytest.mark.parametrize("shapes", [{"image": torch.ones(2, 2)}, torch.ones(2, 2), torch.tensor([1, 2]), None])
def test_padding_mask_refuses_other_things(shapes):
    with pytest.raises(UsageError, match="return_shapes"):
        padding_mask(shapes)


@pytest.mark.parametrize("kind", [str, pathlib.Path])
def test_unequal_shapes_name_the_files_that_samples_mention(kind):
    samples = [{"id": "1.5", "image": np.zeros(size), "path": kind(f"scans/{size}.nii.gz")} for size in (2, 3)]
    with pytest.raises(
        UsageError, match=r"\(2,\) in sample 0 \(scans.2.nii.gz\).*\(3,\) in sample 1 \(scans.3.nii.gz\)"
    ):
        collate(samples, [0, 1], Ragged())
