import collections
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from voxfeed.batching.collate import collate, uncollate
from voxfeed.batching.device import Transfer, arrived, move, pin, resolve_device
from voxfeed.batching.ragged import Ragged
from voxfeed.errors import UsageError

Pair = collections.namedtuple("Pair", "image name")


@dataclasses.dataclass(frozen=True)
class Record:
    image: torch.Tensor


class Custom:
    def pin_memory(self):
        return "pinned"


def test_devices_are_resolved(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert resolve_device("auto") == torch.device("cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert [str(resolve_device(name)) for name in ("auto", "cuda", 1)] == ["cuda:3", "cuda:3", "cuda:1"]


@pytest.mark.parametrize("name", ["gpu", "cuda:99", 1.5, None])
def test_devices_that_are_not_here(name):
    with pytest.raises(UsageError, match='"auto"'):
        resolve_device(name)


def test_move_reaches_every_tensor_and_leaves_the_original():
    x = torch.ones(2)
    batch = collections.OrderedDict(
        pair=Pair(x, ("a", "b")), boxes=[x, None], record=Record(x), text=pack_sequence([x])
    )
    moved = move(batch, "meta")
    assert type(moved) is collections.OrderedDict and moved["pair"].name == ("a", "b")
    assert all(t.is_meta for t in (moved["pair"].image, moved["boxes"][0], moved["record"].image, moved["text"].data))
    assert moved["text"].batch_sizes.is_cpu and batch["boxes"][0] is x and batch["record"].image is x


def test_a_transferred_batch_still_splits_into_its_samples():
    batch, _ = collate([{"pair": (torch.ones(2, 5), torch.ones(2, 7))}] * 2, [0, 1], Ragged())
    sample = uncollate(arrived(batch, torch.device("meta")), 2)[0]
    assert [(t.shape, t.is_meta) for t in sample["pair"]] == [((2, 5), True), ((2, 7), True)]


def test_pin_needs_an_accelerator_and_asks_custom_objects(monkeypatch):
    batch = {"custom": Custom(), "name": "a"}
    monkeypatch.setattr(torch.xpu, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert pin(batch) is batch
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert pin(batch) == {"custom": "pinned", "name": "a"}


@pytest.mark.cuda
def test_pin_on_cuda():
    batch = pin([torch.ones(3), torch.ones(1).expand(3)], resolve_device("cuda"))
    assert all(tensor.is_pinned() and tensor.tolist() == [1, 1, 1] for tensor in batch)


@pytest.mark.cuda
def test_batches_arrive_whole_while_the_gpu_is_busy():
    gpu = resolve_device("cuda")
    transfer, source, sums = Transfer(gpu), torch.empty(1 << 22), []
    with ThreadPoolExecutor(1) as pool:
        for n in range(20):
            pinned = pool.submit(transfer.pin, {"x": source.fill_(n)}).result()
            batch = arrived(pool.submit(transfer.start, pinned).result(), gpu)
            torch.cuda._sleep(5_000_000)
            sums.append((batch["x"] == n).sum())
    assert torch.stack(sums).tolist() == [len(source)] * 20
