"""The memory and CPU limits of this process's Linux control groups, v1 and v2."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

ROOT = Path("/")  # Where proc/ and sys/ lie.


class MemoryLimit(NamedTuple):
    total: int
    free: int


def memory_limits() -> Iterator[MemoryLimit]:
    """The limit of each group above this process that has one. File cache counts as free: the kernel gives it up."""
    for folder in _folders("memory"):
        stat = dict(line.split(" ", 1) for line in _read(folder / "memory.stat").splitlines() if " " in line)
        limits = positive_numbers(
            _read(folder / "memory.max"),
            _read(folder / "memory.high"),
            _read(folder / "memory.limit_in_bytes"),
            stat.get("hierarchical_memory_limit", ""),  # Covers the v1 ancestors that a container cannot see.
        )
        if limits:
            used = sum(positive_numbers(_read(folder / "memory.current"), _read(folder / "memory.usage_in_bytes")))
            lists = ("active_file", "inactive_file")
            cache = sum(positive_numbers(*(stat.get(f"total_{name}", stat.get(name, "")) for name in lists)))
            yield MemoryLimit(min(limits), max(0, min(limits) - max(0, used - cache)))


def core_limits() -> Iterator[int]:
    """The CPU quota, in cores rounded up, of each group above this process that has one."""
    for folder in _folders("cpu"):
        texts = _read(folder / "cpu.max").split() or [_read(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        match positive_numbers(*texts):
            case [quota, period]:
                yield math.ceil(quota / period)


def _folders(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its visible ancestors."""
    memberships = [line.split(":", 2) for line in _read(ROOT / "proc/self/cgroup").splitlines()]
    for _, controllers, path in (fields for fields in memberships if len(fields) == 3):
        if controllers and controller not in controllers.split(","):
            continue
        group = PurePosixPath(path)
        for top, mount in _mounts(controller if controllers else None):
            # A container may see its own group at the mount point, under a path that names it on the host.
            inside = group.relative_to(top) if group.is_relative_to(top) and ".." not in group.parts else Path()
            yield from (ROOT / mount.lstrip("/") / part for part in (inside, *inside.parents))


def _mounts(controller: str | None) -> list[tuple[str, str]]:
    """(The group at its top, the mount point) for each mount of a v1 controller, or of v2 for None."""
    found = []
    for line in _read(ROOT / "proc/self/mountinfo").splitlines():
        before, _, after = line.partition(" - ")
        match before.split(), after.split():
            case [_, _, _, top, mount, *_], ["cgroup2", *_] if controller is None:
                found.append((top, mount))
            case [_, _, _, top, mount, *_], ["cgroup", *_, options] if controller in options.split(","):
                found.append((top, mount))
    return found or [("/", f"/sys/fs/cgroup/{controller or ''}")]


def positive_numbers(*texts: str) -> list[int]:
    """The positive numbers among the texts. "max", -1 and a missing file all mean no limit."""
    return [int(text) for text in texts if text.isdecimal() and int(text)]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
