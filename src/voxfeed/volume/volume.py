"""Volume: an image and the steps planned for it, without its voxels."""

import dataclasses
import math
import operator
import os
from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from voxfeed.errors import OutOfRangeError, UsageError
from voxfeed.formats.array import is_tensor
from voxfeed.formats.reader import Header
from voxfeed.memory.sizes import format_size
from voxfeed.util.warning import warn_once
from voxfeed.util.windows import Window, whole
from voxfeed.volume.geometry import Geometry
from voxfeed.volume.plan.execute import render
from voxfeed.volume.plan.steps import Plan, filtered
from voxfeed.volume.values import Narrowing, warn_of_nearly_whole

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

# Set while the user's code runs on a loader's thread, so that what it reads keeps the budget.
counted_reads: ContextVar[Callable[..., np.ndarray] | None] = ContextVar("counted_reads", default=None)


@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False, slots=True)
class Volume:
    """An image of shape (C, Z, Y, X), or (C, Y, X) in 2D, that is read only when and where it is asked for.

    Made by `vf.open` and by transforms. Immutable, small when pickled, and safe to read from many threads.
    """

    _plan: Plan
    _name: str
    _planar: bool
    _geometry: Geometry
    _meta: Mapping[str, Any]
    _label_map: bool
    _key: Hashable | None  # equal for volumes with equal voxels; None after a random step
    _target: bool  # interpolated as an image, and left alone by intensity steps

    def __init__(
        self,
        _node: Plan,
        _name: str,
        _planar: bool,
        _spacing: tuple[float, ...],
        _affine: np.ndarray | None,
        _meta: Mapping[str, Any],
        _label_map: bool,
        _key: Hashable | None,
    ) -> None:
        """The released signature, which stays. It has no room for a place in a source, so voxfeed itself uses `_of`."""
        geometry = Geometry(_spacing, _affine, has_spacing=True)
        self._set(_node, _name, _planar, geometry, _meta, _label_map, _key, False)

    @classmethod
    def _of(cls, *fields: Any) -> "Volume":
        """From all of its fields, in order."""
        (volume := object.__new__(cls))._set(*fields)
        return volume

    def _set(self, *fields: Any) -> None:
        for name, value in zip(_FIELDS, fields, strict=True):
            object.__setattr__(self, name, value)

    def _but(self, **changes: Any) -> "Volume":
        """With other values for some fields, which are named without their underscore."""
        fields = dict(zip(_FIELDS, _fields_of(self), strict=True)) | {f"_{name}": new for name, new in changes.items()}
        return self._of(*fields.values())

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self._plan.shape
        return (shape[0], *shape[2:]) if self._planar else shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._plan.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self._plan.shape) * self.dtype.itemsize

    @property
    def spacing(self) -> tuple[float, ...]:
        """The size of a voxel, in the order of the shape without C. 1.0 where it is unknown."""
        return self._spacing[self._planar :]

    @property
    def affine(self) -> np.ndarray | None:
        """From index (x, y, z) to RAS+ world coordinates, as nibabel's."""
        return None if self._affine is None else self._affine.copy()

    @property
    def meta(self) -> dict[str, Any]:
        return dict(self._meta)

    @property
    def label_map(self) -> bool:
        return self._label_map

    @property
    def target(self) -> bool:
        return self._target

    def read(self, out: np.ndarray | None = None, dtype: Any = None) -> np.ndarray:
        """All voxels, in a new array or in `out`. Values that an integer dtype cannot hold saturate, with a warning."""
        if out is None:
            chosen = self.dtype if dtype is None else _numpy_dtype(dtype)
            return self._read(None, chosen).reshape(self.shape)
        target = out.numpy() if is_tensor(out) else out  # type: ignore[attr-defined]
        if not isinstance(target, np.ndarray) or target.shape != self.shape or not target.flags.writeable:
            raise UsageError(f"{self._name}: out= must be a writable array of shape {self.shape}.")
        if dtype is not None and _numpy_dtype(dtype) != target.dtype:
            raise UsageError(f"{self._name}: out= holds {target.dtype}, not dtype={dtype}. Give only one of the two.")
        self._read(self._with_z(target), target.dtype)
        return out

    def tensor(self, dtype: Any = None) -> "torch.Tensor":
        """All voxels, as a tensor of their own dtype or of a torch or NumPy `dtype`."""
        import torch

        if dtype is torch.bfloat16:
            return torch.from_numpy(self.read(dtype=np.float32)).to(dtype)
        return torch.from_numpy(self.read(dtype=dtype))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise UsageError(f"{self._name}: a Volume holds no voxels, so they cannot be had without a copy.")
        return self.read(dtype=dtype)

    def __getitem__(self, key: Any) -> Any:
        """Reads just the window that ints and slices select."""
        window, picks = self._select(key if isinstance(key, tuple) else (key,))
        if self._planar:
            window = (window[0], slice(0, 1), *window[1:])
        values = self._render(window, None, self.dtype)
        picked = (values[:, 0] if self._planar else values)[picks]
        return picked.copy() if isinstance(picked, np.ndarray) and not picked.flags.c_contiguous else picked

    def save(self, path: str | os.PathLike[str]) -> None:
        """Streams to NIfTI, TIFF, OME-Zarr, .npy or PNG, as the suffix says. The file appears whole or not at all."""
        from voxfeed.formats.writers import write

        plan, meta = self._plan, {**self._meta, "label_map": self._label_map}
        geometry = self._geometry
        if geometry.lost and geometry.lost[1]:
            warn_once("saved without geometry", f"{path} gets no spacing or affine: {geometry.loss(self._name)}.")
        header = Header(
            plan.shape, plan.dtype, self._planar, self._spacing, self.affine, meta, plan.grain, doubt=geometry.doubt
        )
        write(path, header, lambda window: self._render(window, None, plan.dtype))

    def show(self, label: Any = None, **options: Any) -> "Image":
        """Its middle slices as a Pillow image, with a label map on top. `options` are those of `vf.show`."""
        from voxfeed.viz import show

        return show(self, label=label, **options)

    def __repr__(self) -> str:
        kind = ", label map" if self._label_map else ", target" if self._target else ""
        spacing = ", ".join(f"{step:.4g}" for step in self.spacing)
        return (
            f"Volume({self._name!r}, {self.shape} {self.dtype}{kind}, spacing ({spacing}), {format_size(self.nbytes)})"
        )

    @property
    def _spacing(self) -> tuple[float, ...]:
        """(z, y, x), in 2D too."""
        return self._geometry.spacing

    @property
    def _affine(self) -> np.ndarray | None:
        return self._geometry.affine

    def _read(self, out: np.ndarray | None, dtype: np.dtype) -> np.ndarray:
        plan = self._plan
        if dtype != plan.dtype and dtype.kind in "iu" and not np.can_cast(plan.dtype, dtype):
            narrowing = Narrowing(self._label_map)
            narrowed = self._changed(filtered(plan, narrowing, dtype.newbyteorder("="), plan.shape[0]), None)
            values = narrowed._render(whole(plan.shape), out, dtype)
            narrowing.warn(self._name, dtype)
            return values
        values = self._render(whole(plan.shape), out, dtype)
        if self._label_map and dtype.kind == plan.dtype.kind == "f":
            warn_of_nearly_whole(self._name, values)
        return values

    def _render(self, window: Window, out: np.ndarray | None, dtype: np.dtype) -> np.ndarray:
        counted = counted_reads.get()
        return counted(self, window, out, dtype) if counted else render(self._plan, window, self._name, out, dtype)

    def _with_z(self, array: np.ndarray) -> np.ndarray:
        return array[:, None] if self._planar else array

    def _changed(self, plan: Plan, step: Hashable | None) -> "Volume":
        """The same geometry with new values. `step` describes the change, or is None for a random one."""
        key = None if step is None or self._key is None else (self._key, step)
        return Volume._of(
            plan, self._name, self._planar, self._geometry, self._meta, self._label_map, key, self._target
        )

    def _select(self, key: tuple[Any, ...]) -> tuple[Window, tuple[Any, ...]]:
        """The window that an index touches, and the index into that window."""
        shape = self.shape
        dots = [position for position, entry in enumerate(key) if entry is Ellipsis]
        if len(dots) > 1 or len(key) - len(dots) > len(shape):
            raise OutOfRangeError(f"{self._name}: too many indices for shape {shape}.")
        at = dots[0] if dots else len(key)
        key = (*key[:at], *[slice(None)] * (len(shape) - len(key) + len(dots)), *key[at + 1 :])
        window, picks = [], list[Any]()
        for entry, length in zip(key, shape, strict=True):
            if isinstance(entry, slice):
                try:
                    chosen = range(length)[entry]
                except (TypeError, ValueError) as error:
                    raise UsageError(f"{self._name}: cannot take {entry}: {error}.") from None
                ends = sorted((chosen[0], chosen[-1])) if chosen else [0, -1]
                window.append(slice(ends[0], ends[1] + 1))
                picks.append(slice(None, None, chosen.step))
                continue
            if isinstance(entry, bool) or not hasattr(entry, "__index__") or np.ndim(entry):
                raise UsageError(f"{self._name}: a Volume takes ints and slices, not {entry!r}. Use .read() first.")
            index = operator.index(entry)
            if not -length <= index < length:
                raise OutOfRangeError(f"{self._name}: index {index} is outside shape {shape}, which starts with C.")
            window.append(slice(index % length, index % length + 1))
            picks.append(0)
        return tuple(window), tuple(picks)


_FIELDS = [field.name for field in dataclasses.fields(Volume)]
_fields_of = operator.attrgetter(*_FIELDS)


def _numpy_dtype(dtype: Any) -> np.dtype:
    try:
        return np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    except TypeError:
        raise UsageError(f'dtype={dtype!r} is not one that NumPy has, such as "float32".') from None
