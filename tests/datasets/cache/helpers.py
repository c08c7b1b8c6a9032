import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from voxfeed.datasets.cache.stage import CacheStage


def scans(folder, count=4, shape=(5, 12, 16)):
    folder.mkdir(parents=True, exist_ok=True)
    arrays = [np.random.default_rng(n).integers(0, 1000, shape).astype(np.int16) for n in range(count)]
    for number, array in enumerate(arrays):
        np.save(folder / f"{number}.npy", array)
    return arrays


def counts(dataset):
    return next(stage.counts for stage in dataset._stage.walk() if isinstance(stage, CacheStage))


def misses(dataset):
    """How many samples one round of `.sample` has to compute."""
    before = counts(dataset)["misses"]
    for index in range(len(dataset)):
        dataset.sample(index)
    return counts(dataset)["misses"] - before


def entries(folder):
    return sorted(Path(folder).rglob("*.entry"))


def bytes_in(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def rewritten(path, write):
    """Changes a file in place, a clear second later, whatever the file system's clock does."""
    before = os.stat(path).st_mtime_ns
    write(path)
    os.utime(path, ns=(before + 10**9,) * 2)


def start(script, *arguments, hash_seed=0):
    return subprocess.Popen(
        [sys.executable, str(script), *map(str, arguments)],
        env=os.environ | {"PYTHONHASHSEED": str(hash_seed)},
        stdout=subprocess.PIPE,
        text=True,
    )


def output(process):
    text = process.communicate(timeout=120)[0]
    assert process.returncode == 0
    return text.strip()
