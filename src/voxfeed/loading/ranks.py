"""This process's place among the ranks of torch.distributed.

Ranks talk through the process group's store where there is one. A collective would hang a loader's only user.
"""

import socket
import time
import weakref
from collections import Counter
from typing import Any

import torch.distributed as dist

from voxfeed.errors import UsageError
from voxfeed.memory import limits
from voxfeed.util import compat

_ROLL_CALL_SECONDS = 3.0

_loaders_seen: Counter[str] = Counter()
_roll_calls: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # by group: whether it is over


def rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def rank_zeros_seed(seed: int, loader: str) -> int:
    """The seed of rank 0's matching loader: the first, second or later one with the same description."""
    advice = "Give every rank the same dataset and arguments, or pass shard=False for a loader that is this rank's own."
    if (store := _store()) is None:
        sent: list[Any] = [seed, loader]
        dist.broadcast_object_list(sent, src=0)
        if sent[1] != loader:
            raise UsageError(f"Rank {dist.get_rank()} built the loader {loader}, and rank 0 {sent[1]}. {advice}")
        return sent[0]
    _loaders_seen[loader] += 1
    key = f"voxfeed/seed/{loader}/{_loaders_seen[loader]}"
    if dist.get_rank() == 0:
        # The store may outlive a restart of the ranks, and then the others may have read the earlier seed already.
        return int(store.compare_set(key, "", str(seed)))
    try:
        return int(store.get(key))
    except RuntimeError as error:
        raise UsageError(
            f"Rank {dist.get_rank()} waited in vain for rank 0 to build a loader like its own, {loader}. {advice}"
        ) from error


def count_local_ranks(wait: bool) -> None:
    """Where no launcher tells how many ranks share this machine, each names its machine in the store.

    With `wait`, the others get a moment to do so, and then the count is final.
    """
    world_size = rank_and_world_size()[1]
    if world_size == 1 or limits.told_local_ranks() or _roll_calls.get(dist.group.WORLD) or (store := _store()) is None:
        return
    is_new = dist.group.WORLD not in _roll_calls
    _roll_calls[dist.group.WORLD] = wait
    here, anywhere = f"voxfeed/ranks/on/{socket.gethostname()}", "voxfeed/ranks/all"
    if is_new:
        store.add(here, 1)
        store.add(anywhere, 1)
    deadline = time.monotonic() + _ROLL_CALL_SECONDS * wait
    while (unheard := world_size - store.add(anywhere, 0)) > 0 and time.monotonic() < deadline:
        time.sleep(0.02)
    limits.note_ranks(here=store.add(here, 0), unheard=unheard)


def _store() -> Any:
    """None under MPI, whose store is an empty shell."""
    store = compat.default_store()
    try:
        store.add("voxfeed/ranks/all", 0)
    except dist.DistError:
        raise
    except RuntimeError:
        return None
    return store
