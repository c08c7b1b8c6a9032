"""Accelerate's skip_first_batches, and the Hugging Face Trainer that resumes with it, give the rest of the epoch."""

import pytest
import torch
from accelerate import skip_first_batches
from accelerate.state import AcceleratorState

import voxfeed as vf
from tests.loading.test_resume import LOADERS, epochs_of, patches


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def with_noise(batch):
    return {"image": batch["image"] + torch.rand(())}


KINDS = {
    **LOADERS,
    "transformed": lambda **more: LOADERS["patches"](batch_transform=with_noise, **more),
    "unbatched": lambda **more: vf.DataLoader(patches((2, 3)), None, shuffle=True, **more),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_rest_of_the_epoch_comes_and_then_the_next(kind):
    _, second, third = epochs_of(KINDS[kind](seed=3, num_workers=0), 3)
    for count in (0, 2, len(second)):
        loader = KINDS[kind](seed=3, num_workers=2 * (kind == "patches"), timeout=60, persistent_workers=True)
        loader.set_epoch(1)
        rest, before = skip_first_batches(loader, count), torch.get_rng_state()
        assert kind == "iterable" or len(rest) == len(second) - count
        assert epochs_of(rest, 1) + epochs_of(loader, 1) == [second[count:], third]
        assert torch.equal(before, torch.get_rng_state())


def test_a_restored_state_and_skipping_do_not_add_up():
    unbroken, resumed = (LOADERS["patches"](seed=seed) for seed in (1, 2))
    steps = [(batch["image"].tolist(), unbroken.state_dict()) for batch in unbroken]
    resumed.load_state_dict(steps[1][1])
    found = [(batch["image"].tolist(), resumed.state_dict()) for batch in skip_first_batches(resumed, 2)]
    assert found == steps[2:] and resumed.report()["batches"] == len(found)


def test_a_trainer_that_resumes_in_mid_epoch_ends_as_an_unbroken_one(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(8)), []

        def forward(self, image, **others):
            self.seen.append(image.tolist())
            return {"loss": (image.flatten(1) @ self.weight / 1000 - 1).square().mean()}

    class PatchTrainer(transformers.Trainer):
        def get_train_dataloader(self):
            return vf.DataLoader(patches(), self.args.train_batch_size, shuffle=True, mix=2, seed=self.args.seed)

    def train(checkpoint=None):
        options = {"num_train_epochs": 3, "per_device_train_batch_size": 4, "save_steps": 4, "learning_rate": 0.01}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, report_to=[], **options)
        PatchTrainer(model := Model(), arguments).train(checkpoint and str(tmp_path / checkpoint))
        return model

    unbroken = train()
    assert len(unbroken.seen) == 18
    for step in (4, 8, 12):  # in the first epoch, in the second, and between two
        resumed = train(f"checkpoint-{step}")
        assert resumed.seen == unbroken.seen[step:]
        assert torch.equal(resumed.weight, unbroken.weight)
