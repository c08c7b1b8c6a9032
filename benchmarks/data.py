"""Generated data: where it is kept, and the look of a scan."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).parent / "data"


@dataclass(frozen=True)
class Data:
    """A folder that `write` fills once, from a fixed seed."""

    name: str
    write: Callable[[Path, np.random.Generator], None]

    def folder(self) -> Path:
        folder = ROOT / self.name
        if not folder.exists():
            print(f"Generating {folder}", file=sys.stderr)
            partial = ROOT / f"{self.name}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            self.write(partial, np.random.default_rng(0))
            partial.rename(folder)
        return folder

    def drop_page_cache(self) -> None:
        """Of these files only."""
        for file in self._open_files():
            os.fsync(file.fileno())  # dirty pages would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def fill_page_cache(self) -> None:
        """So that no side pays for the disk. Files are read afresh, since what is left by others varies in speed."""
        self.drop_page_cache()
        buffer = bytearray(1 << 22)
        for file in self._open_files():
            while file.readinto(buffer):
                pass

    def _open_files(self) -> Iterator[FileIO]:
        for path in self.folder().rglob("*"):
            if path.is_file():
                with FileIO(path) as file:
                    yield file


def smooth(rng: np.random.Generator, shape: tuple[int, ...], feature: int) -> np.ndarray:
    """A 2D or 3D float32 field, mostly within -1 to 1, whose blobs are about `feature` voxels wide."""
    coarse = torch.from_numpy(rng.standard_normal([length // feature + 2 for length in shape], dtype=np.float32))
    mode = {2: "bilinear", 3: "trilinear"}[len(shape)]
    return torch.nn.functional.interpolate(coarse[None, None], size=shape, mode=mode)[0, 0].numpy()


def noisy(rng: np.random.Generator, signal: np.ndarray, sigma: float, dtype: type[np.integer]) -> np.ndarray:
    """The signal as a detector records it. The noise is what makes a file as slow to inflate as a real one."""
    values = rng.standard_normal(signal.shape, dtype=np.float32)
    values *= sigma
    values += signal
    limits = np.iinfo(dtype)
    return values.clip(limits.min, limits.max, out=values).astype(dtype)
