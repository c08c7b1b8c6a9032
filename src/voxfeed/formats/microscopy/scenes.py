"""What the microscopes' formats have in common, such as scenes, of which `series=` picks one."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from voxfeed.errors import ReadError
from voxfeed.formats.length_units import unit_meta

EXTRA = "microscopy"
COLOURS = ("R", "G", "B")
_MOST_SHOWN = 20
_MOST_PLANES = 2**21


class BoundedStream:
    """A stream whose reads allocate no more than the file holds, whatever a damaged length asks for."""

    def __init__(self, stream: Any, size: int) -> None:
        self._stream, self._size = stream, size
        self.seek, self.tell, self.closed = stream.seek, stream.tell, False

    def read(self, count: int = -1) -> bytes:
        return self._stream.read(min(count, self._size))

    def close(self) -> None:
        self.closed = True


def chosen_scene(name: str, scenes: Sequence[str], series: Any) -> tuple[int, dict[str, Any]]:
    """The number of the scene that is meant, and what `meta` says of it."""
    if not scenes:
        raise ReadError(f"{name}: holds no image. If it is damaged or truncated, copy it again.")
    if series is None:
        found, problem = list(range(len(scenes))), f"holds {len(scenes)} scenes"
    elif isinstance(series, str):
        found = [number for number, scene in enumerate(scenes) if scene == series]
        problem = f"has {len(found) or 'no'} scenes named {series!r}"
    else:
        is_there = hasattr(series, "__index__") and 0 <= operator.index(series) < len(scenes)
        found, problem = [operator.index(series)] if is_there else [], f"has no series={series!r}"
    if len(found) != 1:
        shown = ", ".join(f"{number} {scene!r}" for number, scene in enumerate(scenes[:_MOST_SHOWN]))
        more = " and more" if len(scenes) > _MOST_SHOWN else ""
        raise ReadError(f"{name}: {problem}. Pick one by number or name, as in series=0. They are {shown}{more}.")
    return found[0], {"scenes": len(scenes)} | ({"scene": scenes[found[0]]} if scenes[found[0]] else {})


def spacing_of(micrometres: Mapping[str, float]) -> tuple[tuple[float, ...], dict[str, str]]:
    """The spacing from the steps that are known, by letter, and its unit for `meta`."""
    known = {letter: abs(step) for letter in "ZYX" if 0 < abs(step := micrometres.get(letter, 0.0)) < math.inf}
    return tuple([known.get(letter, 1.0) for letter in "ZYX"]), unit_meta("um" if known else None)


def require_plane_count(name: str, count: int) -> None:
    if not 0 < count <= _MOST_PLANES:
        raise ReadError(
            f"{name}: declares {count:,} planes in one scene, and there must be 1 to {_MOST_PLANES:,}. If it is "
            "damaged, copy it again."
        )
