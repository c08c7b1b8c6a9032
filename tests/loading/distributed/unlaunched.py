"""Three ranks that no launcher describes, of which the last claims another machine. As a program: `FOLDER`."""

import json
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import voxfeed as vf
from voxfeed.loading import ranks


def share_of(loader):
    indices = torch.cat(list(loader)).tolist()
    return {"memory": loader.report()["budget_bytes"], "indices": indices}


def train(rank, folder, early):
    socket.gethostname = lambda: "second" if rank == 2 else "first"
    ranks._ROLL_CALL_SECONDS = 60  # for a busy machine
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    found = {"early": share_of(early), "late": share_of(vf.DataLoader(range(12), num_workers=0))}
    found["given"] = share_of(vf.DataLoader(range(12), num_workers=0, memory=10**6))
    dist.barrier()
    dist.destroy_process_group()

    # As torch sets MPI up: the ranks can run collectives, but the store can do nothing.
    gloo = dist.ProcessGroupGloo(dist.FileStore(f"{folder}/other", 3), rank, 3)
    dist.Backend.register_backend("storeless", lambda *_: gloo, devices=["cpu"])
    dist.init_process_group("storeless", store=dist.Store(), rank=rank, world_size=3)
    found["storeless"] = share_of(vf.DataLoader(range(12), shuffle=True, num_workers=0))
    try:
        vf.DataLoader(range(12 + rank))
    except vf.VoxfeedError as error:
        found["unlike"] = str(error)
    Path(folder, f"{rank}.json").write_text(json.dumps(found))
    dist.barrier()


if __name__ == "__main__":
    loader = vf.DataLoader(range(12), num_workers=0)
    next(iter(loader))  # a look at a batch must not fix the share
    torch.multiprocessing.start_processes(train, (sys.argv[1], loader), nprocs=3, start_method="fork")
