"""The demo's three measured phases: the libraries, the loader alone, and training."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from rich.progress import BarColumn, Progress, TextColumn

import voxfeed as vf
from voxfeed.cli import terminal
from voxfeed.cli.demo.network import Classes, Network, codes_of
from voxfeed.cli.meter import Peak
from voxfeed.memory.limits import usable_cores

_PATCH_3D, _PATCH_2D = (16, 48, 48), (96, 96)
_BATCH_SIZE = 4
_BATCHES_ALONE, _SECONDS_ALONE = 100, 5
_REPORTS = 6
_FEWEST_STEPS = 2 * _REPORTS
Batch = dict[str, Any]


def _loader(sample: dict[str, vf.Volume], budget: int, seed: int) -> vf.DataLoader:
    image = sample["image"]
    largest = _PATCH_3D if image.ndim == 4 else _PATCH_2D
    size = [min(most, length + length % 2) for most, length in zip(largest, image.shape[1:], strict=True)]
    patches = (
        vf.Dataset([sample])
        .map(vf.Normalize())
        .patches(size, per_volume=4000, foreground="label" if "label" in sample else None, foreground_share=0.7)
        .map(vf.RandomFlip(axes="yx"), vf.RandomAffine(degrees=15, scale=0.1, axes="yx", p=0.5))
    )
    return vf.DataLoader(patches, batch_size=_BATCH_SIZE, shuffle=True, memory=budget, seed=seed)


def _endless(loader: vf.DataLoader) -> Iterator[Batch]:
    while True:
        yield from loader


def _load_kernels(sample: dict[str, vf.Volume]) -> None:
    """Runs the steps on a speck of the same dtypes, so that Numba's own memory is not put down to the loader."""
    speck = {
        key: vf.open(
            np.ones((1, *[8] * (v.ndim - 1)), v.dtype), axes="CZYX" if v.ndim == 4 else "CYX", label_map=v.label_map
        )
        for key, v in sample.items()
    }
    with _loader(speck, 1 << 24, 0) as loader:
        for batch in itertools.islice(loader, 8):
            codes_of(batch)


def train(
    sample: dict[str, vf.Volume], budget: int, seconds: float, seed: int, say: Callable[..., None]
) -> tuple[dict[str, Any], Image]:
    torch.manual_seed(seed)
    torch.set_num_threads(min(4, max(1, usable_cores() - 1)))  # the loader needs a core too
    say("Loading the kernels. They are compiled on the first run, and kept.")
    _load_kernels(sample)
    with _loader(sample, budget, seed) as loader:
        batches, seen = _endless(loader), set()
        say("Running the loader alone, to measure it.")
        with Peak() as alone:
            first = next(batches)  # which waits for the volume's statistics
            deadline = time.monotonic() + _SECONDS_ALONE
            in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, batches)
            for batch in itertools.chain([first], itertools.islice(in_time, _BATCHES_ALONE - 1)):
                seen.update(np.unique(codes_of(batch))[:256].tolist())
        classes = Classes(seen)
        if seen == {0}:
            say("  No patch holds a label other than 0, so there is little to learn.")
        labels = "foreground and background" if classes.is_merged else ", ".join(f"{v:g}" for v in classes.values)
        say(f"Training on batches of {tuple(batch['image'].shape)}. Labels: {labels}.")
        with Peak() as training:
            network = Network(sample["image"].shape[0], len(classes.values), sample["image"].ndim == 3)
            result = _fit(network, batches, classes, seconds, say)
        picture = _picture(network, list(itertools.islice(batches, 2)), classes, sample["image"].spacing)
        counted = loader.report()["peak_bytes"]
    peak = max(alone.most, training.most)
    return result | {
        "labels": classes.values.tolist(),
        "libraries_bytes": alone.start,
        "loader_bytes": alone.most - alone.start,
        "loader_counted_bytes": counted,
        "network_bytes": peak - alone.most,
        "peak_bytes": peak,
    }, picture


def _fit(
    network: Network, batches: Iterator[Batch], classes: Classes, seconds: float, say: Callable[..., None]
) -> dict[str, Any]:
    optimizer = torch.optim.Adam(network.parameters(), 5e-3)
    columns = TextColumn("  training"), BarColumn(), TextColumn("{task.percentage:3.0f}% {task.description}")
    means: list[float] = []
    losses: list[float] = []
    started, waited, done, step = time.perf_counter(), 0.0, 0.0, 0
    with Progress(
        *columns, console=terminal.console(stderr=True), redirect_stdout=terminal.console().is_terminal
    ) as bar:
        task = bar.add_task("", total=1)
        while done < 1:
            asked = time.perf_counter()
            batch = next(batches)
            waited += time.perf_counter() - asked
            target = classes.target(batch)
            loss = torch.nn.functional.cross_entropy(network(batch["image"], target.ndim == 3), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            step += 1
            done = min(1, (time.perf_counter() - started) / max(seconds, 1e-9), step / _FEWEST_STEPS)
            bar.update(task, completed=done, description=f"loss {losses[-1]:.3f}")
            if done * _REPORTS >= len(means) or done == 1:
                means.append(float(np.mean(losses)))
                losses.clear()
                say(f"  step {step:5d}   loss {means[-1]:.3f}")
    return {"steps": step, "losses": means, "waiting_share": waited / (time.perf_counter() - started)}


def _picture(network: Network, batches: list[Batch], classes: Classes, spacing: tuple[float, ...]) -> Image:
    image = torch.cat([batch["image"] for batch in batches])
    target = torch.cat([classes.target(batch) for batch in batches]).clamp(min=0)
    with torch.no_grad():
        predicted = network(image, target.ndim == 3).argmax(dim=1)
    fields = {"image": image, "label": target[:, None].byte(), "prediction": predicted[:, None].byte()}
    is_colour = image.ndim == 4 and image.shape[1] == 3
    return vf.show(fields, spacing=spacing, batched=True, channel=None if is_colour else 0)
