"""Lightning and Accelerate end a broken run with the weights of an unbroken one."""

import itertools

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import WeightedRandomSampler

from tests.loading.distributed import trainers
from tests.loading.distributed.launching import run, torchrun
from tests.loading.distributed.trainers import EPOCHS, HELD_OUT, SAMPLES, every_step, fit, patches, training_loader

pytestmark = [pytest.mark.timeout(450), pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")]


@pytest.mark.parametrize("world", [1, 2])
def test_kill_in_mid_epoch_and_resume(tmp_path, world):
    def launch(name):
        arguments = (trainers.__name__, tmp_path, name)
        return torchrun(world, *arguments) if world > 1 else run(["-m", *arguments])

    killed = launch("first")
    assert killed.returncode == -9 or "SIGKILL" in killed.stdout, killed.stdout
    if world == 1:  # this is another process too, and has the slow imports behind it
        trainers.main(tmp_path, "second")
    else:
        resumed = launch("second")
        assert resumed.returncode == 0, resumed.stdout

    steps = SAMPLES // 4 // world
    for framework in ("lightning", "accelerate"):
        unbroken, broken = (
            [torch.load(tmp_path / f"{name}-{rank}.pt")[framework] for rank in range(world)]
            for name in ("first", "second")
        )
        for whole, rest in zip(unbroken, broken, strict=True):
            assert rest["trained"] == whole["trained"][steps + 2 :]
            assert rest["weight"] == whole["weight"] == unbroken[0]["weight"]
        for epoch in range(EPOCHS):  # between them, the ranks see each sample of the epoch once
            seen = [x for rank in unbroken for batch in rank["trained"][epoch * steps :][:steps] for x in batch]
            expected = [patches().sample(index, 0, epoch)["image"].ravel().tolist() for index in range(SAMPLES)]
            assert sorted(seen) == sorted(expected)
        validated = itertools.chain(*(rank["validated"] for rank in unbroken))
        assert sorted(validated) == sorted([*range(HELD_OUT)] * EPOCHS)


@pytest.mark.parametrize("more", [{}, {"sampler": WeightedRandomSampler([1, 3] * 12, SAMPLES)}], ids=["own", "sampler"])
@pytest.mark.parametrize("options", [{}, {"limit_train_batches": 4}], ids=["whole", "limited"])
def test_lightning_resumes_from_any_step_and_from_the_end_of_an_epoch(tmp_path, more, options):
    ends = ModelCheckpoint(tmp_path, "end-{step}", save_top_k=-1, auto_insert_metric_name=False)
    unbroken = fit(training_loader(2, seed=0, **more), every_step(tmp_path), ends, **options)
    steps = options.get("limit_train_batches", 6)
    assert len(unbroken["trained"]) == EPOCHS * steps
    for name, step in [*((step, step) for step in range(steps - 1, 2 * steps + 1)), (f"end-{steps}", steps)]:
        # From an epoch's end Lightning restores only the epoch's number, so the seed has to be given again.
        loader = training_loader(seed=1 if name == step else 0, **more)
        resumed = fit(loader, start=tmp_path / f"{name}.ckpt", **options)
        assert resumed["trained"] == unbroken["trained"][step:], name
        assert resumed["weight"] == unbroken["weight"]
