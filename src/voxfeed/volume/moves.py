"""A geometric step with its parameters drawn, and how it moves volumes and annotations."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from voxfeed.errors import UsageError
from voxfeed.kernels import rows
from voxfeed.util.windows import Shape
from voxfeed.volume.annotations import Annotations, Motion
from voxfeed.volume.displacement import DisplacementField
from voxfeed.volume.plan.steps import FLOAT32, Plan, extended, numbers_of, sealed
from voxfeed.volume.volume import Volume

Fill = float | str
FILL_MODES = ("edge", "reflect")


@dataclasses.dataclass(frozen=True)
class Move:
    """Each of `matrices`, (patches, 4, 4), takes a (z, y, x) index of the result, of size `size`, to one of the input.

    exact: voxels move whole, as in a crop, pad, flip or quarter turn. Otherwise they are interpolated.
    edge: what lies beyond the frame of an exact move: fill ("wall"), the input's surroundings if it is a patch
    ("kept"), or the rest of the input ("view").
    bend: displaces the index first.
    acts: for a random move, whether it acts on each patch. Where it does not, its matrix is the identity.
    orders, label_orders: for a resize, of the interpolation along each axis. None is linear, and nearest for labels.
    """

    matrices: np.ndarray
    size: Shape
    exact: bool = False
    edge: str = "kept"
    resize: bool = False
    antialias: bool = False
    bend: DisplacementField | None = None
    acts: np.ndarray | None = None
    orders: Shape | None = None
    label_orders: Shape | None = None

    @property
    def matrix(self) -> np.ndarray:
        return self.matrices[0]

    @cached_property
    def in_plane(self) -> "Move":
        """The same move for a 2D field. It must not tilt the plane."""
        matrices = self.matrices.copy()
        matrices[:, 0] = (1, 0, 0, 0)
        bend = self.bend and self.bend.in_plane
        return dataclasses.replace(self, matrices=matrices, size=(1, *self.size[1:]), bend=bend)

    @cached_property
    def _numbers(self) -> np.ndarray:
        parameters = self.matrices[:, :3].reshape(-1, 12)
        if self.bend:
            parameters = np.hstack([parameters, self.bend.numbers])
        return numbers_of(parameters, self.acts)

    @cached_property
    def _rows(self) -> list[list[float]]:
        """Of the first matrix. Plain Python is quicker than NumPy for so few numbers, and this holds the GIL."""
        return self.matrices[0, :3].tolist()

    def volume(self, volume: Volume, fill: Fill = 0, step: Hashable | None = None) -> Volume:
        """`step` describes the move for the volume's key, or is None for a random one."""
        move = self.in_plane if volume._planar else self
        plan = move._shifted(volume, fill) if move.exact else move._warped(volume, fill)
        key = None if step is None or volume._key is None else (volume._key, step, fill)
        geometry = volume._geometry
        if move.resize:
            geometry = geometry.before_resize(move._rows, volume._plan.shape[1:], move.size)
        geometry = geometry.moved(move.matrices, plan.count > 1)
        kept = (volume._meta, volume._label_map, key, volume._target)
        return Volume._of(plan, volume._name, volume._planar, geometry, *kept)

    def _grain(self, plan: Plan) -> Shape | None:
        """A random move keeps it, so that sums over a patch are rounded alike in any block."""
        if plan.grain is None or self.acts is not None:
            return plan.grain
        slopes = [[abs(entry) for entry in line[:3]] for line in self._rows]
        if self.exact:
            return (plan.grain[0], *[plan.grain[1 + column.index(1)] for column in zip(*slopes, strict=True)])
        return (plan.grain[0], *[max(1, round(n / max(s))) for n, *s in zip(plan.grain[1:], *slopes, strict=True)])

    def _shifted(self, volume: Volume, fill: Fill) -> Plan:
        plan = volume._plan
        view, pads, is_whole = self.edge == "view" or (self.edge == "kept" and plan.is_view), False, True
        for (*signs, start), length in zip(self._rows, plan.shape[1:], strict=True):
            end = start + signs[0] * (self.size[0] - 1) + signs[1] * (self.size[1] - 1) + signs[2] * (self.size[2] - 1)
            pads |= not view and (min(start, end) < 0 or max(start, end) >= length)
            is_whole &= abs(end - start) + 1 == length
        if pads and isinstance(fill, str):
            plan, shape = extended(sealed(plan), fill == "reflect"), (plan.shape[0], *self.size)
            return sealed(plan.then(rows.MOVE_STEP, self._numbers, shape=shape, grain=self._grain(plan)))
        # Whether a wall pads can differ by sample, and the dtype must not.
        dtype = _dtype_holding(volume, fill) if pads or (fill and self.edge == "wall") else plan.dtype
        return plan.then(
            rows.MOVE_STEP,
            self._numbers,
            rows.PADS * pads,
            shape=(plan.shape[0], *self.size),
            dtype=dtype,
            grain=self._grain(plan),
            is_view=view and (plan.is_view or not is_whole),
            fill=fill if pads else 0,
        )

    def _warped(self, volume: Volume, fill: Fill) -> Plan:
        plan, is_nearest = volume._plan, volume._label_map
        orders = self.label_orders if is_nearest else self.orders
        if orders and (turn := self._turn(plan.shape[1:])):
            rest = dataclasses.replace(self, matrices=np.linalg.inv(turn.matrix).round() @ self.matrices)
            return rest._warped(turn.volume(volume), fill)
        flags = rows.NEAREST_VOXEL if is_nearest else rows.ANTIALIAS * self.antialias
        is_view, detail = plan.is_view, (0, 0)
        if isinstance(fill, str):  # which a resize shows only around a patch
            plan, fill = extended(plan, fill == "reflect", self.acts) if is_view or not self.resize else plan, 0
        if orders:
            flags, detail = rows.BY_ORDER | rows.LARGE_TILES * (3 in orders), self._by_order(volume, orders)
        return plan.then(
            rows.WARP_STEP,
            self._numbers,
            flags | rows.RESIZE * self.resize | rows.BENDS * bool(self.bend),
            shape=(plan.shape[0], *self.size),
            dtype=_dtype_holding(volume, fill) if is_nearest else FLOAT32,
            grain=self._grain(plan),
            is_view=is_view,
            detail=detail,
            fill=fill,
        )

    @property
    def _is_oblique(self) -> bool:
        return int(np.count_nonzero(self.matrix[:3, :3])) > 3

    def _turn(self, space: Shape) -> "Move | None":
        """The flips and quarter turns after which it only scales each axis, if it has some and is not oblique."""
        if self._is_oblique or (self.matrix.diagonal() > 0).all():
            return None
        axes = np.abs(self.matrix[:3, :3]).argmax(axis=0).tolist()
        signs, size = np.sign(self.matrix[axes, (0, 1, 2)]), tuple([space[axis] for axis in axes])
        return shift((signs < 0) * np.subtract(size, 1), size, "kept", signs, axes)

    def _by_order(self, volume: Volume, orders: Shape) -> tuple[int, int]:
        """The operation, and the orders as it takes them. An axis that moves by whole voxels keeps their values."""
        if not self._is_oblique:
            blends = [line[axis] != 1 or line[3] % 1 != 0 for axis, line in enumerate(self._rows)]
            packed = sum(orders[axis] << 2 * axis for axis in range(3) if blends[axis])
            return rows.BLEND_LABELS if volume._label_map else rows.RESIZE_BY_ORDER, packed
        if any(orders[volume._planar :]):
            raise UsageError(
                f"{volume._name} lies at an angle to the new grid, so it cannot be resampled axis by axis. Use "
                "order=1 or order=0 for all axes, and label_order=0."
            )
        return rows.NEAREST, 0

    def annotations(self, annotations: Annotations, grid: Volume) -> Annotations:
        if grid._planar and annotations._axes == 3 and len(annotations._coordinates):
            raise UsageError(f"{annotations} are 3D, but {grid._name} is a 2D image. Give only their x and y.")
        view = self.edge == "view" or (self.edge == "kept" and grid._plan.is_view)
        motion = Motion(self.matrix[3 - annotations._axes :, 3 - annotations._axes :], self.bend)
        return annotations._moved(motion, grid._plan.shape[1:], self.size, view)

    def fields(self, sample: dict[Any, Any], grid: Volume, fills: Mapping[Any, Fill] | None = None) -> dict[Any, Any]:
        """Moves the Volumes and annotations of a sample, with an entry of `fills` or else 0 as the fill."""
        moved = dict(sample)
        for key, value in sample.items():
            if isinstance(value, Volume):
                moved[key] = self.volume(value, fills.get(key, 0) if fills else 0)
            elif isinstance(value, Annotations):
                moved[key] = self.annotations(value, grid)
        return moved


def shift(starts: Any, size: Shape, edge: str = "kept", signs: Any = 1, axes: Sequence[int] = (0, 1, 2)) -> Move:
    """Index `i` along result axis `a` is index `starts[a] + signs[a] * i` along input axis `axes[a]`.

    `starts` and `signs` may have a row for each patch.
    """
    starts = np.array(starts, ndmin=2)
    matrices = np.zeros((len(starts), 4, 4))
    matrices[:, axes, 3], matrices[:, axes, (0, 1, 2)], matrices[:, 3, 3] = starts, signs, 1
    return Move(matrices, size, True, edge)


def _dtype_holding(volume: Volume, fill: Fill) -> np.dtype:
    """An image becomes float32 rather than have its fill wrap around."""
    dtype = volume.dtype
    if (
        not fill
        or isinstance(fill, str)
        or dtype.kind == "f"
        or (float(fill).is_integer() and np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max)
    ):
        return dtype
    if volume._label_map:
        raise UsageError(
            f"{volume._name}: a {dtype} label map cannot hold the fill {fill}. Choose another label_fill=."
        )
    return FLOAT32
