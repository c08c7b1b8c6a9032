"""Small trainings under Lightning and Accelerate. As a program: `FOLDER first|second`, alone or under torchrun.

The first run trains unbroken, then trains again and is killed in mid-epoch. The second resumes.
"""

import logging
import os
import signal
import sys
import warnings
from pathlib import Path

import lightning
import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint

import voxfeed as vf

EPOCHS, SAMPLES, HELD_OUT = 3, 24, 7


def patches():
    rng = np.random.default_rng(0)
    records = [{"image": rng.random((4, 8, 8), "f4"), "count": count} for count in (9, 2, 7, 6)]
    dataset = vf.Dataset(records, volumes=["image"]).patches(2, lambda record: record["count"])
    return dataset.map(vf.RandomFlip())


def training_loader(num_workers=0, **more):
    return vf.DataLoader(patches(), 4, shuffle="sampler" not in more, mix=2, num_workers=num_workers, **more)


def validation_loader():
    return vf.DataLoader(vf.Dataset([{"id": number} for number in range(HELD_OUT)]), 2, num_workers=0, shard="exact")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-1, 1, 8))
        self.trained, self.validated = [], []

    def forward(self, batch):
        self.trained.append(batch["image"].flatten(1).tolist())
        return (batch["image"].flatten(1) @ self.weight - 1).square().mean()

    def training_step(self, batch):
        return self(batch)

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated += batch["id"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)

    def outcome(self):
        return {"weight": self.weight.tolist(), "trained": self.trained, "validated": self.validated}


def fit(loader, *callbacks, start=None, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        max_epochs=EPOCHS,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(model := Model(), loader, validation_loader(), ckpt_path=start)
    return model.outcome()


def every_step(folder):
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1, auto_insert_metric_name=False)


def accelerate(loader, folder, resumes=False, stop=None):
    accelerator, bare = Accelerator(cpu=True), Model()
    model, optimizer, loader, held_out = accelerator.prepare(
        bare, bare.configure_optimizers(), loader, validation_loader()
    )
    accelerator.register_for_checkpointing(loader)
    if resumes:
        accelerator.load_state(folder)
    for _ in range(loader.state_dict()["epoch"], EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(batch))
            optimizer.step()
            if stop and len(bare.trained) == stop:
                accelerator.save_state(folder)
                accelerator.wait_for_everyone()
                return None
        bare.validated += [number for batch in held_out for number in batch["id"].tolist()]
    return bare.outcome()


def main(folder, run):
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    stop = SAMPLES // 4 // world + 2  # two steps into the second epoch
    torch.manual_seed(rank + 10 * (run == "second"))
    if run == "second":
        outcomes = {
            "lightning": fit(training_loader(3), start=folder / f"{stop}.ckpt"),
            "accelerate": accelerate(training_loader(3), folder / "state", resumes=True),
        }
        return torch.save(outcomes, folder / f"second-{rank}.pt")

    outcomes = {
        "lightning": fit(training_loader(seed=rank)),
        "accelerate": accelerate(training_loader(seed=rank), folder),
    }
    torch.save(outcomes, folder / f"first-{rank}.pt")
    accelerate(training_loader(2, seed=rank), folder / "state", stop=stop)

    class Kill(lightning.Callback):
        def on_train_batch_start(self, trainer, *batch):
            if trainer.global_step == stop:
                if world > 1:
                    dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)

    return fit(training_loader(2, seed=rank), every_step(folder), Kill())


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    main(Path(sys.argv[1]), sys.argv[2])
