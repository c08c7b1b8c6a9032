import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.batching.same import assert_same
from voxfeed.batching.collate import Layout, collate, uncollate
from voxfeed.batching.ragged import Ragged
from voxfeed.errors import UsageError
from voxfeed.volume.boxes import Boxes
from voxfeed.volume.opening import open as open_volume
from voxfeed.volume.plan.workspace import Workspace, common_cache


class Unreadable:
    dtype = np.dtype("u2")

    def __init__(self, *shape):
        self.shape = shape

    def __getitem__(self, window):
        raise AssertionError("voxels were read")


def voxels(depth, dtype="u2"):
    return np.random.default_rng(depth).integers(1, 30000, (1, depth, 100, 100 + depth)).astype(dtype)


def write(assembly, number):
    assert not assembly.write(range(number, number + 1), Workspace(common_cache.chunks))


def dirty(layout):
    return [np.full(size, 0xAB, np.uint8) for size in layout.sizes]


def test_planning_reads_nothing():
    samples = [{"image": open_volume(Unreadable(n, 4, 5)), "y": n} for n in (2, 3)]
    rules = Ragged("bucket")
    layout = Layout(samples, [0, 1], rules)
    assert layout.sizes == [2 * 3 * 4 * 5 * 2]
    assert layout.bind(dirty(layout)).shapes["image"].tolist() == [[1, 2, 4, 5], [1, 3, 4, 5]]
    assert rules.bucket_key(samples[0]) == ((2, 4, 5),)
    with pytest.raises(UsageError, match=r"\(1, 2, 4, 5\) in sample 7.*\(1, 3, 4, 5\) in sample 9"):
        Layout(samples, [7, 9], Ragged())


def test_threads_write_volumes_and_padding_into_dirty_buffers():
    arrays = [voxels(depth) for depth in (3, 5, 1, 4)]
    samples = [{"volume": open_volume(a), "array": a, "tensor": torch.from_numpy(a), "y": 1} for a in arrays]
    layout = Layout(samples, range(4), Ragged("pad", 7))
    buffers = dirty(layout)
    assembly = layout.bind(buffers)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda k: write(assembly, k), range(4)))
    expected = np.stack(
        [np.pad(a, [(0, n) for n in np.subtract(arrays[1].shape, a.shape)], constant_values=7) for a in arrays]
    )
    for name, buffer in zip(("volume", "array", "tensor"), buffers, strict=True):
        np.testing.assert_array_equal(assembly.batch[name], expected, strict=True)
        assert assembly.batch[name].data_ptr() == buffer.ctypes.data


def test_writing_touches_only_its_own_row_and_makes_no_copy():
    layout = Layout([open_volume(voxels(depth)) for depth in (20, 30)], [0, 1], Ragged("pad"))
    write(layout.bind(dirty(layout)), 0)  # loads the kernels
    assembly = layout.bind(dirty(layout))
    tracemalloc.start()
    write(assembly, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20000
    assert np.count_nonzero(assembly.batch.numpy() == 0xABAB) == voxels(30).size


def test_only_the_batch_keeps_a_buffer_alive():
    layout = Layout([{"image": open_volume(voxels(2))}], [0], Ragged())
    buffers = dirty(layout)
    alive = weakref.ref(buffers[0])
    view = layout.bind(buffers).batch["image"][0, 0]
    del buffers
    assert alive() is not None
    del view
    assert alive() is None


def test_volumes_of_different_dtypes_are_promoted():
    arrays = [voxels(2, "u2") * 2, -voxels(2, "i2")]
    batch, _ = collate([open_volume(a) for a in arrays], [0, 1], Ragged())
    np.testing.assert_array_equal(batch, np.stack(arrays), strict=True)


def test_listed_optional_and_nested_volumes_are_read():
    a, b = voxels(1), voxels(2)
    first, second = open_volume(a), open_volume(b)
    samples = [{"image": first, "views": [first, second]}, {"image": second, "views": [second], "mask": first}]
    batch, shapes = collate(samples, [0, 1], Ragged({"image": "list"}))
    a, b = torch.from_numpy(a), torch.from_numpy(b)
    assert_same(batch, {"image": [a, b], "views": [[a, b], [b]], "mask": [None, a]})
    assert shapes["image"].tolist() == [list(a.shape), list(b.shape)]


@pytest.mark.parametrize("mode", ["error", "pad", "list"])
@pytest.mark.parametrize("counts", [(2, 2), (1, 3), (0, 2)])
def test_boxes_are_always_lists(mode, counts):
    def boxes(n):
        return Boxes([[0, 1, 2, 3]] * n, label=np.arange(n), name=["cat"] * n) if n else Boxes(np.zeros((0, 4)))

    batch, shapes = collate([{"boxes": boxes(n)} for n in counts], [0, 1], Ragged(mode))
    expected = {
        "boxes": [torch.arange(4.0).repeat(n, 1) for n in counts],
        "boxes_label": [torch.arange(n) for n in counts],
        "boxes_name": [["cat"] * n for n in counts],
    }
    assert_same(batch, expected)
    assert shapes["boxes"].tolist() == [[n, 4] for n in counts]
    assert_same(uncollate(batch, 2)[0], {name: entries[0] for name, entries in expected.items()})


def test_boxes_in_a_tuple_keep_their_columns():
    (batch,), _ = collate([(Boxes([[0, 1, 2, 3]], label=[4]),)], [0], Ragged())
    assert_same(batch, [{"boxes": torch.arange(4.0)[None], "boxes_label": torch.tensor([4])}])


def test_a_column_never_replaces_a_field():
    with pytest.raises(UsageError, match="'boxes_label' has the same name"):
        collate([{"boxes": Boxes([[0, 1, 2, 3]], label=[4]), "boxes_label": 1}], [0], Ragged())
