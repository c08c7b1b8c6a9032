"""What the examples share: their arguments, a small network and a training loop. Put your own in their place."""

import argparse
import atexit
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import voxfeed as vf

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def arguments(doc: str, generate: Callable[[Path], None] | None, epochs: int, out: str = "") -> argparse.Namespace:
    """Reads the command line. Without a folder, `generate` fills a temporary one."""
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    if generate:
        parser.add_argument("folder", nargs="?", type=Path, help="your data (default: generated)")
    parser.add_argument("--epochs", type=int, default=epochs)
    if out:
        parser.add_argument("--out", type=Path, default=Path(out), help=f"where the result goes (default: {out})")
    options = parser.parse_args()
    torch.manual_seed(0)
    if generate and options.folder is None:
        options.folder = Path(tempfile.mkdtemp(prefix="voxfeed-example-"))
        atexit.register(shutil.rmtree, options.folder, ignore_errors=True)
        generate(options.folder)
    return options


def network(dimensions: int, channels: int, classes: int, width: int = 8) -> nn.Module:
    convolution, norm = (nn.Conv2d, nn.BatchNorm2d) if dimensions == 2 else (nn.Conv3d, nn.BatchNorm3d)
    return nn.Sequential(
        *(convolution(channels, width, 3, padding=1), norm(width), nn.ReLU()),
        *(convolution(width, width, 3, padding=2, dilation=2), norm(width), nn.ReLU()),
        convolution(width, classes, 1),
    ).to(DEVICE)


def train(model: nn.Module, loader: vf.DataLoader, loss_of: Callable[[dict], torch.Tensor], epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    for epoch in range(epochs):
        total = 0.0
        for batch in loader:
            optimizer.zero_grad()
            loss = loss_of(batch)
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")


def segmentation_loss(logits: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
    """Cross-entropy plus soft Dice, in which a rare class counts as much as a common one."""
    target = label[:, 0].long()
    truth, guess = functional.one_hot(target, logits.shape[1]).flatten(0, -2), logits.softmax(1).movedim(1, -1)
    guess = guess.flatten(0, -2)
    overlap = (2 * (truth * guess).sum(0) + 1) / ((truth + guess).sum(0) + 1)
    return functional.cross_entropy(logits, target) + 1 - overlap[1:].mean()


def dice(guess: np.ndarray, truth: np.ndarray) -> float:
    return 2 * np.count_nonzero(guess & truth) / max(1, np.count_nonzero(guess) + np.count_nonzero(truth))
