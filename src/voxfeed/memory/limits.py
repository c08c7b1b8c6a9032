"""How much memory and how many cores the machine, the container and the job give this process."""

import os
import re
import sys

import psutil

from voxfeed.errors import MemoryBudgetError
from voxfeed.memory import cgroups
from voxfeed.memory.sizes import MIB, format_size

AUTO_SHARE = 0.25  # The rest is for the model, the interpreters, batches handed over and the page cache.
UNCHECKED_BYTES = 64 * MIB  # A look-up costs about a millisecond, which only a larger allocation hides.
_USUAL_RANKS_ON_A_NODE = 8

_roll_call: tuple[int, int] | None = None


def available_memory() -> int:
    """Bytes that this process can still allocate, without swapping."""
    free = [psutil.virtual_memory().available, *(limit.free for limit in cgroups.memory_limits()), *_address_space()]
    free += [limit - psutil.Process().memory_info().rss for limit in _slurm_memory()]
    return max(0, min(free))


def auto_budget() -> int:
    """A quarter of the memory that the machine, container or job allows, divided among the ranks on this machine."""
    shared = min([psutil.virtual_memory().total, *(limit.total for limit in cgroups.memory_limits()), *_slurm_memory()])
    return max(1, int(AUTO_SHARE * min([shared // local_ranks(), *_address_space()])))


def usable_cores() -> int:
    """This rank's share of the cores that the machine, container or job allows."""
    machine = os.cpu_count() or 1
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    of_node = min([machine, *cgroups.core_limits(), *_counts("SLURM_CPUS_ON_NODE")])
    # srun and mpirun may bind each task to cores of its own, which only the ranks that this task starts share.
    of_task = min([affinity, *_counts("SLURM_CPUS_PER_TASK")])
    ranks = local_ranks()
    return max(1, min(of_node // ranks, of_task // max(1, ranks // _local_tasks())))


def require_memory(nbytes: int, what: str) -> None:
    """Refuse an allocation that cannot fit. `what` starts the message: "Reading scan.nii"."""
    if nbytes > UNCHECKED_BYTES and nbytes > (available := available_memory()):
        raise MemoryBudgetError(
            f"{what} needs {format_size(nbytes)}, but only {format_size(available)} of memory is left. Work on a part "
            "at a time (a window, vf.Crop or .patches), shrink it first (vf.Resize), or give the process more memory."
        )


def local_ranks() -> int:
    """The number of training processes on this machine. Those whose place is unknown are taken to be here."""
    if told := told_local_ranks():
        return told
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        world_size = dist.get_world_size()
        here, unheard = _roll_call or (0, world_size)
        return min(world_size, max(here, min(here + unheard, _USUAL_RANKS_ON_A_NODE)))
    if "LOCAL_RANK" in os.environ and (world := _counts("WORLD_SIZE")):  # Lightning tells only the whole job's size
        return min(world[0], _USUAL_RANKS_ON_A_NODE)
    return 1


def told_local_ranks() -> int | None:
    """What torchrun, mpirun or srun says. One task of the last two may yet start ranks of its own."""
    if told := _counts("LOCAL_WORLD_SIZE"):
        return told[0]
    return tasks if (tasks := _local_tasks()) > 1 else None


def note_ranks(here: int, unheard: int) -> None:
    """How many ranks have said that they are on this machine, and how many have not said where they are."""
    global _roll_call
    _roll_call = here, unheard


def _local_tasks() -> int:
    """The number of processes that mpirun or srun started on this machine."""
    mpi = _counts("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE", "PMI_LOCAL_SIZE")
    # "4(x2),3" is four tasks on each of two nodes and three on the last. The fullest node is a safe bound.
    step = re.findall(r"(?:^|,)([1-9][0-9]{0,5})", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return max(mpi or list(map(int, step)) or _counts("SLURM_NTASKS_PER_NODE") or [1])


def _slurm_memory() -> list[int]:
    """The job's memory on this node, if SLURM sets a limit."""
    mebibytes = _counts("SLURM_MEM_PER_NODE")
    for each in _counts("SLURM_MEM_PER_CPU"):
        cores = _counts("SLURM_CPUS_ON_NODE") or [n * _local_tasks() for n in _counts("SLURM_CPUS_PER_TASK") or [1]]
        mebibytes.append(each * cores[0])
    mebibytes += [each * gpus for each in _counts("SLURM_MEM_PER_GPU") for gpus in _counts("SLURM_GPUS_ON_NODE")]
    return [count * MIB for count in mebibytes]


def _address_space() -> list[int]:
    """What `ulimit -v` leaves this process, if it is set."""
    if not hasattr(psutil, "RLIMIT_AS"):
        return []
    process = psutil.Process()
    limit, _ = process.rlimit(psutil.RLIMIT_AS)
    return [] if limit == psutil.RLIM_INFINITY else [limit - process.memory_info().vms]


def _counts(*names: str) -> list[int]:
    """The values of those environment variables that hold a positive whole number."""
    return cgroups.positive_numbers(*(os.environ.get(name, "").strip() for name in names))
