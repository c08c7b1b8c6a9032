"""What goes to the device, and when."""

import numpy as np
import pytest
import torch

import voxfeed as vf
from tests.pretend_devices import pretend
from tests.workers.waiting import wait_until


def pictures(count=24, side=8):
    return vf.Dataset([{"image": vf.open(np.full((side, side), number, "f4"))} for number in range(count)])


def wait_for_the_work_ahead(loader):
    wait_until(lambda: all(job.is_done for job in list(loader._runtime.pipeline.jobs)[:8]), seconds=60)


@pytest.mark.parametrize("is_torch", [False, True])
def test_the_next_two_batches_and_no_more_wait_on_the_gpu(monkeypatch, is_torch):
    dataset = [{"image": torch.full((1, 8, 8), float(number))} for number in range(24)] if is_torch else pictures()
    on_gpu, _ = pretend(monkeypatch, "cuda")
    with vf.DataLoader(dataset, num_workers=6, workers="threads", device="cuda:0") as loader:
        for number, batch in zip(range(12), loader, strict=False):
            wait_for_the_work_ahead(loader)
            with loader._runtime.pipeline._handing_over:
                assert sorted(int(tensor.max()) for tensor in on_gpu.values()) == [number, number + 1, number + 2]
            assert id(batch["image"]) in on_gpu and batch["image"].max() == number


def test_a_failed_copy_is_raised_when_its_batch_is_due(monkeypatch):
    pretend(monkeypatch, "cuda")
    to = torch.Tensor.to

    def fail_on_five(tensor, *args, **kwargs):
        if tensor.max() == 5:
            raise torch.cuda.OutOfMemoryError("no room for 5")
        return to(tensor, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "to", fail_on_five)
    seen = []
    with vf.DataLoader(pictures(), num_workers=4, device="cuda:0") as loader, pytest.raises(RuntimeError, match="5"):
        seen.extend(int(batch["image"].max()) for batch in loader)
    assert seen == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("batch_size", [2, None])
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_collate_fn_works_on_the_cpu_and_its_result_is_moved(batch_size, device):
    def as_numbers(samples):
        return torch.tensor([sample["x"].numpy().sum() for sample in (samples if batch_size else [samples])])

    dataset = vf.Dataset([{"x": torch.ones(3)}] * 2)
    batch = next(iter(vf.DataLoader(dataset, batch_size, collate_fn=as_numbers, device=device, num_workers=1)))
    assert (batch.device.type, len(batch)) == (device, batch_size or 1)


@pytest.mark.cuda
def test_a_real_gpu_holds_three_batches():
    dataset, before = pictures(side=512), torch.cuda.memory_allocated()
    with vf.DataLoader(dataset, num_workers=6, device="cuda") as loader:
        for number, batch in zip(range(12), loader, strict=False):
            wait_for_the_work_ahead(loader)
            assert torch.cuda.memory_allocated() - before <= 3 * batch["image"].nbytes
            assert batch["image"].max().item() == number


def test_map_batch_casts_arrays_for_its_model_before_they_move_and_spoils_nothing_else(monkeypatch):
    _, sent = pretend(monkeypatch, "mps")
    model = torch.nn.Linear(2, 1).to(torch.bfloat16)
    record = {
        "x": np.ones(2),
        "corners": np.array([1001.5, 7.25], "f4"),
        "edited": np.ones(2, "f4"),
        "weight": np.float32(0.1234),
    }

    def embed(batch):
        return {**batch, "y": model(batch["x"]), "edited": batch["edited"].mul_(2), "weight": batch["weight"] * 1}

    sample = vf.Dataset([record]).map_batch(embed, device="mps").sample(0)
    assert sent == [torch.bfloat16] * 3 + [torch.float32]
    assert sample["y"] == model(torch.ones(2, dtype=torch.bfloat16)).item()
    assert (sample["corners"].tolist(), sample["edited"].tolist(), sample["weight"]) == (
        [1001.5, 7.25],
        [2, 2],
        record["weight"],
    )


@pytest.mark.parametrize("device", ["meta", "cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_map_batch_goes_where_its_model_is(device):
    model = torch.nn.Linear(2, 1, device=device)
    places = vf.Dataset([{"x": np.ones(2, "f4")}]).map_batch(lambda batch: {"at": [batch["x"].device.type, model][:1]})
    assert places.sample(0)["at"] == device
