"""Room to read in, for steps that must look at voxels while a sample is being planned."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from voxfeed.memory.limits import require_memory
from voxfeed.util.windows import Shape
from voxfeed.volume.plan.execute import working_bytes
from voxfeed.volume.plan.workspace import Workspace, common_cache
from voxfeed.volume.volume import Volume

Room = Callable[[list[tuple[Volume, Shape]], int], contextlib.AbstractContextManager[Workspace]]


@contextlib.contextmanager
def plain_room(reads: list[tuple[Volume, Shape]], nbytes: int = 0) -> Iterator[Workspace]:
    """For `nbytes`, and to read windows of these sizes one at a time, outside a loader."""
    work = Workspace(common_cache.chunks)
    scratch = max([working_bytes(v._plan, size, work.tile_bytes, work.chunks) for v, size in reads], default=0)
    require_memory(nbytes + scratch, f"Reading {', '.join(volume._name for volume, _ in reads[:3])}")
    yield work


current_room: ContextVar[Room] = ContextVar("room to read in", default=plain_room)


@contextlib.contextmanager
def reading_in(room: Room) -> Iterator[None]:
    """A stage hands its runner's to a step, so that in a loader the room comes out of the budget."""
    outer = current_room.set(room)
    try:
        yield
    finally:
        current_room.reset(outer)
