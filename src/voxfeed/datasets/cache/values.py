"""A sample as plain JSON data beside its arrays and Volumes, and back. Nothing here runs code from a file."""

import collections
import datetime
import decimal
import functools
import pathlib
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from voxfeed.errors import UsageError
from voxfeed.formats.array import is_tensor
from voxfeed.formats.reader import Header
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.boxes import Boxes
from voxfeed.volume.geometry import Geometry
from voxfeed.volume.plan.steps import Plan, sealed
from voxfeed.volume.points import Points
from voxfeed.volume.volume import Volume

# A kind's type, how it is written, and how it is read. A subclass comes before its base.
_AS_TEXT: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "path": (pathlib.Path, str, pathlib.Path),
    "posix path": (pathlib.PurePosixPath, str, pathlib.PurePosixPath),
    "windows path": (pathlib.PureWindowsPath, str, pathlib.PureWindowsPath),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "duration": (datetime.timedelta, lambda t: [t.days, t.seconds, t.microseconds], lambda t: datetime.timedelta(*t)),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "complex": (complex, repr, complex),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
}
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_ANNOTATIONS: dict[str, type[Annotations]] = {kind._kind: kind for kind in (Boxes, Points)}
_PLAIN = (type(None), bool, int, float, str)


class Packed:
    """`tree` is JSON data. In it, a list is a kind and its parts, and numbers refer to `arrays` and `volumes`."""

    def __init__(self, sample: Any) -> None:
        self.arrays: list[np.ndarray] = []  # the bytes of each
        self.volumes: list[Volume] = []
        self.tree = self._pack(sample, "sample")

    def _pack(self, value: Any, where: str) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Volume):
            self.volumes.append(value)
            number = len(self.volumes) - 1
            geometry = value._geometry
            fields = (value._name, value._planar, geometry.spacing, geometry.affine, value._meta, value._label_map)
            return ["target" if value._target else "volume", number, self._pack((*fields, geometry.stored()), where)]
        if isinstance(value, Annotations):
            return [value._kind, self._pack(value._state(), where)]
        if isinstance(value, np.ma.MaskedArray):
            return ["masked", self._pack((value.data, np.ma.getmaskarray(value)), where)]
        if isinstance(value, np.ndarray | np.generic):
            return self._pack_array(value, where)
        if is_tensor(value) and (tensor := tensor_bytes(value)) is not None:
            self.arrays.append(tensor)
            return ["tensor", len(self.arrays) - 1, str(value.dtype).removeprefix("torch."), list(value.shape)]
        if isinstance(value, Mapping):
            pairs = [[self._pack(key, where), self._pack(item, f"{where}[{key!r}]")] for key, item in value.items()]
            return ["ordered" if isinstance(value, collections.OrderedDict) else "dict", pairs]
        for kind, container in _SEQUENCES.items():
            if isinstance(value, container):
                items = [self._pack(item, f"{where}[{n}]") for n, item in enumerate(value)]  # type: ignore[arg-type,var-annotated]
                if fields := getattr(value, "_fields", ()):
                    return ["named", items, type(value).__module__, type(value).__name__, list(fields)]
                return [kind, items]
        for kind, (base, write, _) in _AS_TEXT.items():
            if isinstance(value, base):
                return [kind, write(value)]
        if isinstance(value, int | float | str):
            return str.__str__(value) if isinstance(value, str) else (int if isinstance(value, int) else float)(value)
        raise UsageError(
            f"cache cannot store {where}, a {type(value).__name__}. It stores volumes, boxes, points, dense "
            "arrays and tensors, numbers, text, paths, dates and None, in dicts, lists and tuples. Convert it "
            "before .cache, or add it after."
        )

    def _pack_array(self, value: Any, where: str) -> Any:
        array = np.asarray(value)
        if array.dtype.hasobject:
            return ["objects", self._pack(array.reshape(-1).tolist(), where), list(array.shape)]
        self.arrays.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        dtype = self._pack(np.lib.format.dtype_to_descr(array.dtype), where)
        return ["scalar" if isinstance(value, np.generic) else "array", len(self.arrays) - 1, dtype, list(array.shape)]


def tensor_bytes(tensor: Any) -> np.ndarray | None:
    """The bytes of a dense tensor of any dtype, in C order."""
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        return None
    plain = tensor.detach().as_subclass(torch.Tensor).cpu().resolve_conj().resolve_neg().contiguous()
    return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8).numpy()


def unpacked(tree: Any, arrays: Sequence[np.ndarray], voxels: Callable[[int, str], tuple[Plan, Hashable]]) -> Any:
    """`voxels` gives the plan and the key of a Volume, from its number and name."""
    if type(tree) is not list:
        return tree
    unpack = functools.partial(unpacked, arrays=arrays, voxels=voxels)
    match tree:
        case ["dict" | "ordered" as kind, pairs]:
            fields = {unpack(key): unpack(item) for key, item in pairs}
            return fields if kind == "dict" else collections.OrderedDict(fields)
        case ["array" | "scalar" as kind, number, dtype, shape]:
            array = np.ndarray(shape, np.lib.format.descr_to_dtype(unpack(dtype)), arrays[number])
            return array if kind == "array" else array[()]
        case ["volume" | "target" as kind, number, fields]:
            name, planar, spacing, affine, meta, label_map, *later = unpack(fields)
            plan, key = voxels(number, name)
            geometry = Geometry.of(Header(plan.shape, plan.dtype, planar, spacing, affine, meta), key).restored(*later)
            return Volume._of(plan, name, planar, geometry, meta, label_map, key, kind == "target")
        case ["tensor", number, dtype, shape]:
            import torch

            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            tensor.view(-1).view(torch.uint8).numpy()[:] = arrays[number]
            return tensor
        case [kind, fields] if kind in _ANNOTATIONS:
            return _ANNOTATIONS[kind]._from_state(*unpack(fields))
        case ["masked", fields]:
            return np.ma.MaskedArray(*unpack(fields))
        case ["objects", items, shape]:
            return np.fromiter(unpack(items), object).reshape(shape)
        case ["named", items, module, name, fields]:
            return _named_tuple(module, name, tuple(fields))._make(map(unpack, items))
        case [kind, items] if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(unpack, items))
    return _AS_TEXT[tree[0]][2](tree[1])


def as_if_stored(sample: Any) -> Any:
    """What storing and loading would give, for a sample that finds no room on disk."""
    packed = Packed(sample)

    def voxels(number: int, name: str) -> tuple[Plan, Hashable]:
        volume = packed.volumes[number]
        return sealed(volume._plan), volume._key and (volume._key, "sealed")

    return unpacked(packed.tree, packed.arrays, voxels)


def _named_tuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    known = getattr(sys.modules.get(module), name, None)
    is_same = isinstance(known, type) and issubclass(known, tuple) and getattr(known, "_fields", None) == fields
    return known if is_same else _look_alike(name, fields)


@functools.cache
def _look_alike(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)
