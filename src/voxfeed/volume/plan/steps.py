"""A plan is a flat tuple of step records, each after its inputs. These functions add one step to a plan.

A plan can stand for a block of patches that differ only in their numbers. One sample is a block of one.
"""

import dataclasses
import functools
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from voxfeed import kernels
from voxfeed.kernels import rows
from voxfeed.util.windows import Shape
from voxfeed.volume.plan.functions import Function
from voxfeed.volume.plan.sources import Source

if TYPE_CHECKING:
    from voxfeed.volume.plan.measurement import Measurement

FLOAT32 = np.dtype(np.float32)
_NO_NUMBERS = np.ones((1, rows.PARAMETERS))
_WORDS = struct.Struct(f"=8q8s9q{8 * (rows.STEP_WORDS - rows.MAPS)}x")


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    """Every step has four axes, (C, Z, Y, X); a 2D image has one slice. `kernels/rows.py` has its kinds and flags.

    grain: the block in which the data beneath is decoded, so that passes over it can finish one at a time.
    length: how many steps make up its plan.
    numbers: a row for each patch, or one for all. Only a measurement ever writes to them.
    """

    kind: int
    shape: Shape
    dtype: np.dtype
    grain: Shape | None
    length: int
    flags: int
    numbers: np.ndarray
    detail: tuple[int, int] = (0, 0)
    fill: float = 0
    source: Source | None = None
    function: Function | None = None
    measurement: "Measurement | None" = None
    _words: bytes = b""

    def __reduce__(self) -> tuple:
        return Step, tuple([getattr(self, field.name) for field in dataclasses.fields(self)[:-1]])

    def words(self) -> bytes:
        """As the kernels take it."""
        if not self._words:
            raw, memory = self.source.direct() if self.source else (self.detail[0], (0,) * 5)
            if self.kind == rows.EXTEND_STEP:
                raw = kernels.extend.lower_extend.address()
            fill = np.array(self.fill, self.dtype).tobytes() if self.fill else b""
            table = rows.address(self.numbers), self.numbers.strides[0] if len(self.numbers) > 1 else 0
            described = self.kind, rows.TYPES[self.dtype], *self.shape, self.length, self.flags
            self._words = _WORDS.pack(*described, fill, *table, raw, self.detail[1], *memory)
        return self._words


class Plan:
    """Immutable. `shape` is the frame that the user sees. A view, such as a patch, can also be read beyond it."""

    __slots__ = ("count", "dtype", "grain", "is_remote", "is_view", "shape", "steps")

    def __init__(self, steps: tuple[Step, ...], count: int = 1, is_remote: bool = False) -> None:
        last = steps[-1]
        self.steps, self.count, self.is_remote = steps, count, is_remote
        self.shape, self.dtype, self.grain = last.shape, last.dtype, last.grain
        self.is_view = last.flags & rows.VIEW != 0

    def sources(self) -> list[Source]:
        return [step.source for step in self.steps if step.source]

    @property
    def reader(self) -> Any:
        """The reader of a plan that is only a source, and otherwise None."""
        source = self.steps[-1].source
        return source and source.reader

    def with_sources(self, change: Callable[[Source], Source]) -> "Plan":
        steps = [dataclasses.replace(s, source=change(s.source), _words=b"") if s.source else s for s in self.steps]
        return Plan(tuple(steps), self.count, self.is_remote)

    def then(self, kind: int, numbers: np.ndarray = _NO_NUMBERS, flags: int = 0, **changes: Any) -> "Plan":
        """With one more step. Its shape, dtype, grain and `is_view` are the plan's, unless they are among `changes`."""
        shape, dtype = changes.pop("shape", self.shape), changes.pop("dtype", self.dtype)
        flags |= rows.VIEW * changes.pop("is_view", self.is_view) | rows.LARGE_TILES * self.is_remote
        if dtype == FLOAT32 and self.dtype.itemsize > 2 and self.dtype != FLOAT32:
            flags |= rows.ROUNDS
        step = Step(
            kind, shape, dtype, changes.pop("grain", self.grain), len(self.steps) + 1, flags, numbers, **changes
        )
        return Plan((*self.steps, step), max(self.count, len(numbers)), self.is_remote)


def numbers_of(parameters: np.ndarray, acts: np.ndarray | None = None, measured_for: int = 0) -> np.ndarray:
    """A step's numbers, from a row of parameters for each patch or one for all.

    A step that is yet to be measured has a row for each of `measured_for` patches.
    """
    count = max(len(parameters), measured_for, 1 if acts is None else len(acts))
    numbers = np.empty((count, rows.PARAMETERS + parameters.shape[1]))
    numbers[:, rows.ACTS], numbers[:, rows.KNOWN] = 1 if acts is None else acts, not measured_for
    numbers[:, rows.PARAMETERS :] = parameters
    return numbers


def from_source(source: Source) -> Plan:
    flags = rows.LARGE_TILES * source.is_remote  # tile by tile, the requests for a window would wait for each other
    step = Step(rows.SOURCE_STEP, source.shape, source.dtype, source.grain, 1, flags, _NO_NUMBERS, source=source)
    return Plan((step,), 1, source.is_remote)


def as_float32(plan: Plan) -> Plan:
    return plan if plan.dtype == FLOAT32 else plan.then(rows.PASS_STEP, dtype=FLOAT32)


def sealed(plan: Plan) -> Plan:
    """Later steps neither fuse with it nor see past its frame."""
    return plan.then(rows.SEAL_STEP, is_view=False)


def extended(plan: Plan, mirrors: bool, acts: np.ndarray | None = None) -> Plan:
    """A view that goes on for ever past what the plan can read, as by NumPy's `pad` with "reflect" or "edge"."""
    return plan.then(rows.EXTEND_STEP, numbers_of(np.array([[mirrors]]), acts), is_view=True)


def joined(plans: Sequence[Plan]) -> Plan:
    """Plans of one size, along C."""
    dtype = np.result_type(*[plan.dtype for plan in plans])

    def join(first: Plan, second: Plan) -> Plan:
        both = Plan(first.steps + second.steps, max(first.count, second.count), first.is_remote or second.is_remote)
        shape, is_view = (first.shape[0] + second.shape[0], *first.shape[1:]), first.is_view and second.is_view
        return both.then(rows.JOIN_STEP, shape=shape, dtype=dtype, grain=first.grain, is_view=is_view)

    return functools.reduce(join, plans)


def picked(plan: Plan, channels: Sequence[int], slices: np.ndarray | None = None) -> Plan:
    """Those channels, which may repeat, and zeros for -1.

    With `slices`, of shape (patches, channels), just that slice of each.
    """
    parameters = np.zeros((1 if slices is None else len(slices), len(channels), 2))
    parameters[..., 0], parameters[..., 1] = channels, 0 if slices is None else slices
    shape = (len(channels), plan.shape[1] if slices is None else 1, *plan.shape[2:])
    numbers = numbers_of(parameters.reshape(len(parameters), -1))
    return plan.then(rows.PICK_STEP, numbers, shape=shape, detail=(int(slices is not None), 0))


def gain_terms(scale: Any = 1.0, offset: Any = 0.0, low: Any = -np.inf, high: Any = np.inf) -> np.ndarray:
    """The terms of `clip(value * scale + offset, low, high)`, from what broadcasts to (patches, C, Z).

    With `low` above `high`, nothing is clipped, and zeros stay zeros.
    """
    terms = np.empty((*(1, 1, 1, *np.broadcast(scale, offset, low, high).shape)[-3:], 4))
    terms[..., 0], terms[..., 1], terms[..., 2], terms[..., 3] = scale, offset, low, high
    return terms


def gained(plan: Plan, terms: np.ndarray, acts: np.ndarray | None = None, *, clips: bool) -> Plan:
    """Through `gain_terms`, to float32."""
    return _gained(plan, numbers_of(terms.reshape(len(terms), -1), acts), terms.shape[1:3], clips, None)


def gained_by(
    plan: Plan, measurement: "Measurement", acts: np.ndarray | None = None, given: Any = 0.0, *, clips: bool
) -> Plan:
    """Through the `gain_terms` that a measurement derives. `given` has, for each patch, what it is handed."""
    groups = plan.shape[0], plan.shape[1] if measurement.scope.per_slice else 1
    return _gained(plan, numbers_to_measure(plan, 4 * groups[0] * groups[1], given, acts), groups, clips, measurement)


def _gained(plan: Plan, numbers: np.ndarray, groups: Shape, clips: bool, measurement: "Measurement | None") -> Plan:
    flags = 0 if clips or (measurement and measurement.scope.per_slice) else rows.LINEAR
    detail = 32 * groups[1] if groups[0] > 1 else 0, groups[1]
    return plan.then(rows.GAIN_STEP, numbers, flags, dtype=FLOAT32, detail=detail, measurement=measurement)


def numbers_to_measure(plan: Plan, count: int, given: Any, acts: np.ndarray | None) -> np.ndarray:
    """Room for `count` parameters that a measurement derives, and then the number that each channel is given.

    `given` broadcasts to (patches, C).
    """
    parameters = np.zeros((len(np.atleast_2d(given)), count + plan.shape[0]))
    parameters[:, count:] = given
    return numbers_of(parameters, acts, plan.count)


def edited(
    plan: Plan, how: Function | int, numbers: np.ndarray = _NO_NUMBERS, dtype: np.dtype = FLOAT32, **more: Any
) -> Plan:
    """Changed in place, as `dtype`, by a function or by an operation of the kernels."""
    operation, function = (how, None) if isinstance(how, int) else (rows.CALL, how)
    return plan.then(rows.EDIT_STEP, numbers, dtype=dtype, detail=(operation, 0), function=function, **more)


def filtered(plan: Plan, function: Function, dtype: np.dtype, channels: int, halo: Shape = (0, 0, 0)) -> Plan:
    """Through a function that gets the window and a halo around it, as far as the plan can be read, in its own dtype.

    It makes `channels` channels: from all of the input's, or each from its own and as many more as it is short of them.
    """
    flags = rows.LARGE_TILES | rows.ALL_CHANNELS * function.mixes_channels
    numbers, detail = numbers_of(np.array([halo])), (rows.CALL, rows.TYPES[plan.dtype])
    shape = (channels, *plan.shape[1:])
    return plan.then(rows.FILTER_STEP, numbers, flags, shape=shape, dtype=dtype, detail=detail, function=function)


def blurred(plan: Plan, sigmas: np.ndarray, acts: np.ndarray | None = None) -> Plan:
    """As `scipy.ndimage.gaussian_filter`, with sigmas of shape (patches, C, 3). A patch sees its surroundings."""
    numbers = numbers_of(np.hstack([np.floor(4 * sigmas.max(axis=1) + 0.5), sigmas.reshape(len(sigmas), -1)]), acts)
    return plan.then(rows.FILTER_STEP, numbers, dtype=FLOAT32, detail=(rows.BLUR, rows.FLOAT32))


def coarsened(plan: Plan, sizes: np.ndarray, acts: np.ndarray | None = None) -> Plan:
    """Shrunk by the nearest voxel to `sizes`, of shape (patches, C, 3), and enlarged again linearly."""
    frame = np.broadcast_to(plan.shape[1:], (len(sizes), 3))
    steps = frame / sizes.min(axis=1)
    margins = np.where(steps > 1, np.ceil(steps) + 1, 0)
    numbers = numbers_of(np.hstack([margins, frame, sizes.reshape(len(sizes), -1)]), acts)
    return plan.then(rows.FILTER_STEP, numbers, dtype=FLOAT32, detail=(rows.COARSEN, rows.FLOAT32))


def noisy(plan: Plan, deviations: np.ndarray, seeds: np.ndarray, acts: np.ndarray | None = None) -> Plan:
    """`deviations` is (patches, C)."""
    return edited(plan, rows.NOISE, numbers_of(np.column_stack([seeds >> 32, seeds & 0xFFFFFFFF, deviations]), acts))


def within(plan: Plan, intervals: np.ndarray) -> Plan:
    """As uint8, whether a value lies in one of its channel's closed `intervals`, which are (C, any, 2).

    A plan of one channel may give several.
    """
    numbers = numbers_of(np.array([[0, 0, 0, intervals.shape[1], *intervals.ravel()]]))
    detail = rows.INTERVALS, rows.FLOAT32 if plan.dtype == np.float16 else rows.TYPES[plan.dtype]
    flags, shape = rows.ALL_CHANNELS * (plan.shape[0] == 1), (len(intervals), *plan.shape[1:])
    return plan.then(rows.FILTER_STEP, numbers, flags, shape=shape, dtype=np.dtype(np.uint8), detail=detail)
