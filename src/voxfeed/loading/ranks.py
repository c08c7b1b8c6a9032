"""This process's place among the ranks of torch.distributed."""

from collections import Counter

import torch.distributed as dist

from voxfeed.errors import UsageError

_loaders_seen: Counter[str] = Counter()


def rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def rank_zeros_seed(seed: int, loader: str) -> int:
    """The seed of rank 0's matching loader: the first, second or later one with the same description.

    It goes through the process group's store. A collective would hang rank 0 if it alone used a loader.
    """
    _loaders_seen[loader] += 1
    key = f"voxfeed/seed/{loader}/{_loaders_seen[loader]}"
    store = dist.distributed_c10d._get_default_store()
    if dist.get_rank() == 0:
        # The store may outlive a restart of the ranks, and then the others may have read the earlier seed already.
        return int(store.compare_set(key, "", str(seed)))
    try:
        return int(store.get(key))
    except RuntimeError as error:
        raise UsageError(
            f"Rank {dist.get_rank()} waited in vain for rank 0 to build a loader like its own, {loader}. Give every "
            "rank the same dataset and arguments, or pass shard=False for a loader that is this rank's own."
        ) from error
