"""`python -m tests.soak.forking FILES` forks while a loader's threads first import libraries and load kernels."""

import sys
from pathlib import Path

import numpy as np
import torch

import voxfeed as vf

if __name__ == "__main__":
    files = Path(sys.argv[1])
    sources = [np.ones((1, 8, 8), np.float32), files / "frames/a/0.parquet", files / "packed/0.nii.gz"]
    dataset = vf.Dataset([{"image": source} for source in sources], volumes=["image"]).map(vf.Normalize())
    batches = iter(vf.DataLoader(dataset, num_workers=2))
    ours = [next(batches)]
    theirs = list(torch.utils.data.DataLoader(dataset, num_workers=2, multiprocessing_context="fork", timeout=100))
    assert all(torch.equal(a["image"], b["image"]) for a, b in zip([*ours, *batches], theirs, strict=True))
    print("right")
