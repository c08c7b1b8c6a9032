"""What each rank does under torchrun. Three ranks form a group, then all four do, which saves a launch."""

import json
import os
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, RandomSampler

import voxfeed as vf

SEVEN, TWO = [30, 1, 17, 50, 3, 22, 16], [9, 33]
computed = []


def slow(sample):
    computed.append(sample["volume"])
    time.sleep(0.2 * (sample["volume"] == 3))
    return sample


def numbered(counts, *steps):
    """Patches of one voxel, whose value is their index."""
    starts = np.cumsum([0, *counts])
    records = [
        {"image": np.arange(starts[v], starts[v + 1]).reshape(1, 1, -1), "volume": v} for v in range(len(counts))
    ]
    return vf.Dataset(records, volumes=["image"]).map(*steps).grid(1)


class Uneven(torch.utils.data.Dataset):
    def __init__(self, broken=()):
        self.broken = broken

    def __len__(self):
        return 50

    def __getitem__(self, index):
        if index in self.broken:
            raise OSError("a damaged file")
        return {"image": np.full(1 + index % 5, index), "noise": torch.rand(())}


def indices_of(batch):
    return batch["image"].flatten(1)[:, 0].tolist()


def train(loader):
    """A collective at each step, as in training, so that unequal steps would hang."""
    batches = []
    for batch in loader:
        dist.all_reduce(torch.ones(1))
        batches.append(indices_of(batch))
    dist.barrier()
    return {"batches": batches, "len": len(loader), "state": loader.state_dict()}


def resume(make):
    """From rank 0's state, which is all that frameworks keep."""
    loader = make()
    steps = [(indices_of(batch), batch["noise"].tolist(), loader.state_dict()) for batch in loader]
    state = [steps[1][2]]
    dist.broadcast_object_list(state)
    loader = make()
    loader.load_state_dict(state[0])
    rest = [(indices_of(batch), batch["noise"].tolist()) for batch in loader]
    return {"rest": rest, "expected": [step[:2] for step in steps[2:]], "state": steps[1][2]}


def shuffled(dataset, **more):
    return vf.DataLoader(dataset, 4, **{"shuffle": "sampler" not in more, "num_workers": 0, "mix": 2, **more})


def on_three(early):
    found = {"built early": train(early)}
    loader = shuffled(numbered(SEVEN), num_workers=2)
    found["seven"], found["seven again"] = train(loader), train(loader)
    found["own seeds"] = train(shuffled(numbered(SEVEN), seed=100 + dist.get_rank()))
    found["in order"] = train(shuffled(numbered(SEVEN), shuffle=False))
    found["drop_last"] = train(shuffled(numbered(SEVEN), drop_last=True))
    found["bucket"] = train(shuffled(Uneven(), ragged="bucket"))
    found["skip"] = train(shuffled(Uneven(range(10)), ragged="pad", on_error="skip", shuffle=False))
    found["exact"] = list(map(indices_of, shuffled(numbered(SEVEN), shard="exact")))
    found["unsharded"] = train(shuffled(numbered(SEVEN), shard=False))
    found["sampler"] = train(shuffled(Uneven(), ragged="pad", sampler=DistributedSampler(Uneven())))
    found["own sampler"] = train(shuffled(Uneven(), ragged="pad", sampler=RandomSampler(range(50)), seed=0))
    loader = shuffled(numbered(SEVEN, slow))
    computed.clear()  # counting the grid's patches has run the function
    found["slow"] = {**train(loader), "computed": computed}
    found["resume"] = resume(lambda: shuffled(Uneven(), ragged="pad"))
    found["resume sampler"] = resume(lambda: shuffled(Uneven(), ragged="pad", sampler=DistributedSampler(Uneven())))
    if dist.get_rank() == 0:
        found["alone"] = list(map(indices_of, shuffled(numbered([6]))))
    return found


def on_four():
    found = {"two": train(shuffled(numbered(TWO))), "few": train(shuffled(numbered([1, 1])))}
    found["few exact"] = list(map(indices_of, shuffled(numbered([1, 1]), shard="exact")))
    found["memory"] = shuffled(numbered(TWO)).memory
    dist.distributed_c10d._get_default_store().set_timeout(timedelta(seconds=1))
    if dist.get_rank() == 1:
        try:
            shuffled(numbered([5]))
        except vf.VoxfeedError as error:
            found["unmatched"] = str(error)
    dist.distributed_c10d._get_default_store().set_timeout(timedelta(seconds=90))
    dist.barrier()
    return found


def main(folder):
    rank, found, patience = int(os.environ["RANK"]), {}, timedelta(seconds=90)
    torch.manual_seed(rank)
    warnings.simplefilter("ignore", vf.VoxfeedWarning)
    if rank < 3:
        early = shuffled(numbered(SEVEN))
        dist.init_process_group("gloo", f"file://{folder}/store", patience, world_size=3, rank=rank)
        found |= on_three(early)
        dist.barrier()
        dist.destroy_process_group()
    dist.init_process_group("gloo", timeout=patience)
    found |= on_four()
    dist.destroy_process_group()
    Path(folder, f"{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
