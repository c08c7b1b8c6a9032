"""Trains a tiny segmenter on generated volumes under Ray Train, with a loader in each worker.

Run `python examples/ray_train.py FOLDER`. On a cluster, FOLDER must be shared by all nodes.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import ray.train
import torch
from ray.train.torch import TorchTrainer, get_device, prepare_model

import voxfeed as vf
from voxfeed.cluster import fill_cache

EPOCHS = 3


def generate(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for number in range(6):
        mask = np.zeros((16, 48, 48), np.uint8)
        mask[4:12, 8 + 4 * number : 20 + 4 * number, 10:34] = 1
        (folder / str(number)).mkdir(parents=True, exist_ok=True)
        np.save(folder / str(number) / "mask.npy", mask)
        np.save(folder / str(number) / "image.npy", rng.normal(100 + 80.0 * mask, 10).astype(np.int16))


def train_on_each_worker(config: dict) -> None:
    # Ray Train has set up torch.distributed, so the loader takes this rank's share by itself.
    loader = vf.DataLoader(config["patches"], batch_size=4, shuffle=True, memory="256MB", device=get_device())
    model = torch.nn.Conv3d(1, 1, 3, padding=1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    parallel = prepare_model(model)
    if checkpoint := ray.train.get_checkpoint():  # Ray has restarted the workers after a failure
        with checkpoint.as_directory() as folder:
            for name, state in torch.load(Path(folder, "state.pt"), map_location="cpu").items():
                parts[name].load_state_dict(state)

    for epoch in range(loader.state_dict()["epoch"], EPOCHS):
        losses = []
        for batch in loader:
            loss = torch.nn.functional.binary_cross_entropy_with_logits(parallel(batch["image"]), batch["mask"].float())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if ray.train.get_context().get_world_rank() == 0:  # the loader's state is the same on all ranks
                torch.save({name: part.state_dict() for name, part in parts.items()}, Path(folder, "state.pt"))
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            ray.train.report({"epoch": epoch, "steps": len(losses), "loss": float(np.mean(losses))}, checkpoint)


def main(folder: Path) -> dict:
    generate(folder / "data")
    volumes = vf.from_files(
        {"image": "{id}/image.npy", "mask": "{id}/mask.npy"}, root=folder / "data", label_maps=["mask"]
    )
    cached = fill_cache(volumes.map(vf.Normalize()).cache(folder / "cache"))
    patches = cached.patches((8, 16, 16), per_volume=16, foreground="mask", foreground_share=0.5).map(vf.RandomFlip())
    trainer = TorchTrainer(
        train_on_each_worker,
        train_loop_config={"patches": patches},
        scaling_config=ray.train.ScalingConfig(num_workers=2, use_gpu=False),
        run_config=ray.train.RunConfig(
            storage_path=str(folder / "runs"), failure_config=ray.train.FailureConfig(max_failures=2)
        ),
    )
    return trainer.fit().metrics


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(main(Path(sys.argv[1]).resolve()))
