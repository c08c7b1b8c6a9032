import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from voxfeed.errors import MemoryBudgetError
from voxfeed.memory import cgroups, limits
from voxfeed.memory.limits import auto_budget, available_memory, require_memory, usable_cores
from voxfeed.memory.sizes import GIB, MIB

V2_MOUNT = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine of 64 cores and 256 GiB, 200 of them free. Call it to add files and environment variables."""
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=256 * GIB, available=200 * GIB))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    for name in list(os.environ):
        if name.startswith(("SLURM", "LOCAL_", "WORLD_SIZE", "OMPI", "MPI", "MV2", "PMI")):
            monkeypatch.delenv(name)

    def configure(files=(), affinity=64, **variables):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)), raising=False)
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    configure()
    return configure


def test_a_bare_machine(machine):
    assert (available_memory(), auto_budget(), usable_cores()) == (200 * GIB, 64 * GIB, 64)


def test_v2_takes_the_tightest_ancestor_and_counts_file_cache_as_free(machine):
    machine(
        {
            "proc/self/cgroup": "0::/pod/app",
            "proc/self/mountinfo": V2_MOUNT,
            "sys/fs/cgroup/pod/app/memory.max": "max",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000",
            "sys/fs/cgroup/pod/memory.max": 8 * GIB,
            "sys/fs/cgroup/pod/memory.current": 7 * GIB,
            "sys/fs/cgroup/pod/memory.stat": f"file {5 * GIB}\nshmem {GIB}\nactive_file {GIB}\ninactive_file {3 * GIB}",
        }
    )
    assert (available_memory(), auto_budget(), usable_cores()) == (5 * GIB, 2 * GIB, 3)


@pytest.mark.parametrize("group", ["/", "/../other", "/on/the/host"])
def test_v2_in_a_container_that_sees_its_group_at_the_top(machine, group):
    files = {"sys/fs/cgroup/memory.max": 8 * GIB, "sys/fs/cgroup/memory.high": 4 * GIB}
    machine({"proc/self/cgroup": f"0::{group}", **files})
    assert auto_budget() == GIB


def test_v1_in_a_container(machine):
    machine(
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc/job\n3:cpuset:/\n0::/",
            "proc/self/mountinfo": "40 36 0:36 /docker/abc /groups/mem ro - cgroup cgroup rw,memory\n"
            "41 36 0:37 /docker/abc /groups/cpu,cpuacct ro master:9 - cgroup cgroup rw,cpu,cpuacct",
            "groups/mem/memory.limit_in_bytes": 9223372036854771712,
            "groups/mem/job/memory.limit_in_bytes": 4 * GIB,
            "groups/mem/job/memory.usage_in_bytes": 3 * GIB,
            "groups/mem/job/memory.stat": f"inactive_file 5\ntotal_inactive_file {GIB}\ntotal_active_file 0",
            "groups/cpu,cpuacct/cpu.cfs_quota_us": 400000,
            "groups/cpu,cpuacct/cpu.cfs_period_us": 100000,
        }
    )
    assert (available_memory(), auto_budget(), usable_cores()) == (2 * GIB, GIB, 4)


def test_v1_sees_the_limit_of_a_hidden_ancestor_and_no_quota(machine):
    machine(
        {
            "proc/self/cgroup": "4:memory:/\n1:cpu:/\nnonsense",
            "sys/fs/cgroup/memory/memory.stat": f"hierarchical_memory_limit {16 * GIB}",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
        }
    )
    assert (auto_budget(), usable_cores()) == (4 * GIB, 64)


@pytest.mark.parametrize(
    ("variables", "gibibytes", "cores"),
    [
        ({"LOCAL_WORLD_SIZE": 8}, 8, 8),
        ({"LOCAL_WORLD_SIZE": 4, "affinity": 16}, 16, 4),
        ({"LOCAL_WORLD_SIZE": 128}, 0.5, 1),
        ({"LOCAL_WORLD_SIZE": "many", "SLURM_MEM_PER_NODE": 0}, 64, 64),
        ({"LOCAL_RANK": 0, "WORLD_SIZE": 2}, 32, 32),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": 4}, 16, 16),
        ({"MPI_LOCALNRANKS": 4, "affinity": 16}, 16, 16),
        ({"SLURM_MEM_PER_NODE": 32768, "SLURM_CPUS_ON_NODE": 6}, 8, 6),
        ({"SLURM_MEM_PER_CPU": 2048, "SLURM_CPUS_ON_NODE": 16, "SLURM_STEP_TASKS_PER_NODE": "4(x16),3"}, 2, 4),
        ({"SLURM_MEM_PER_CPU": 1024, "SLURM_CPUS_PER_TASK": 8, "SLURM_NTASKS_PER_NODE": 2}, 2, 8),
        ({"SLURM_MEM_PER_GPU": 8192, "SLURM_GPUS_ON_NODE": 2}, 4, 64),
        # torchrun inside one task of srun.
        ({"SLURM_MEM_PER_NODE": 65536, "SLURM_CPUS_PER_TASK": 32, "LOCAL_WORLD_SIZE": 4}, 4, 8),
    ],
)
def test_jobs_and_ranks(machine, variables, gibibytes, cores):
    machine(**variables)
    assert (auto_budget(), usable_cores()) == (gibibytes * GIB, cores)


def test_a_slurm_job_has_its_limit_less_what_is_in_use(machine):
    machine(SLURM_MEM_PER_NODE=32768)
    assert available_memory() == pytest.approx(32 * GIB - psutil.Process().memory_info().rss, abs=4 * MIB)


def test_refusal_gives_both_numbers(machine):
    require_memory(200 * GIB, "Reading scan.nii")
    with pytest.raises(MemoryBudgetError, match=r"scan.nii needs 300.0 GiB, but only 200.0 GiB .* vf.Crop"):
        require_memory(300 * GIB, "Reading scan.nii")


def test_small_sizes_skip_the_look_up(monkeypatch):
    monkeypatch.setattr(limits, "available_memory", lambda: 0)
    require_memory(MIB, "A patch")
    with pytest.raises(MemoryBudgetError):
        require_memory(GIB, "A volume")


@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced RLIMIT_AS")
def test_a_real_address_space_limit():
    script = """
import psutil, resource
from voxfeed.memory.limits import available_memory
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (100 << 20), -1))
print(len(bytes(available_memory() - (4 << 20))) >> 20)
"""
    assert 85 <= int(subprocess.check_output([sys.executable, "-c", script])) <= 96
