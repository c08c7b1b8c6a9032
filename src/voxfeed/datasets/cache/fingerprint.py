"""A digest of plain values, arrays, Volumes and the files that they name, which is the same in every process."""

import datetime
import decimal
import enum
import functools
import hashlib
import os
import re
import sys
import uuid
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from voxfeed.datasets.cache.stamps import MOST_GUESSED, Stamp, checksums, dependency, guessed_stamps, source_stamps
from voxfeed.datasets.cache.values import tensor_bytes
from voxfeed.formats.array import ArrayReader, is_tensor
from voxfeed.formats.drawn import DrawnReader
from voxfeed.io.paths import absolute
from voxfeed.memory.sizes import MIB
from voxfeed.util.introspect import attributes_of
from voxfeed.util.tags import tag_name, tag_of
from voxfeed.util.tree import replaced
from voxfeed.util.windows import tiles, whole
from voxfeed.volume.plan.execute import render
from voxfeed.volume.plan.sources import Source
from voxfeed.volume.plan.steps import Plan, from_source
from voxfeed.volume.volume import Volume

_PLAIN = frozenset({type(None), bool, int, float, complex, bytes, type(...), range})
_BY_REPR = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, np.dtype, re.Pattern, uuid.UUID)
_LONGEST_PATH = 4096
_DEEPEST = 80  # what lies deeper waits until the stack has room
_MOST_DEFERRED = 10_000
_SHOWN_PATTERN = 200  # characters of a regular expression in its repr


class Fingerprint:
    """Values are added one after another. Objects count by their tag, or else their class's name and attributes."""

    def __init__(self, *, guesses_paths: bool = False) -> None:
        self.covered: set[str] = set()  # the files and folders whose state has gone in
        self._guesses_left = MOST_GUESSED if guesses_paths else 0
        self._tokens: list[Any] = []
        self._seen: dict[int, tuple[int, Any]] = {}
        self._depth = 0
        self._deferred, self._deferrals_left = deque[Any](), _MOST_DEFERRED
        self._plain_names: dict[str, None] = {}  # texts with no dot or slash, which may be paths all the same

    def digest(self) -> str:
        return hashlib.blake2b(ascii(self._tokens).encode(), digest_size=16).hexdigest()

    def add_source(self, source: Any) -> None:
        """Whatever `vf.open` takes."""
        if isinstance(source, list | tuple):
            for part in source:
                self.add_source(part)
        elif isinstance(source, str | os.PathLike):
            self._tokens.append(path := absolute(source))
            self.covered.add(path)
            self._add_stamps(source_stamps(os.fspath(source)))
        elif hasattr(source, "shape") and not (isinstance(source, np.ndarray | Volume) or is_tensor(source)):
            self._add_voxels(from_source(Source(ArrayReader(source), None)))
        else:
            self.add(source)

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind is str:
            self._tokens.append(value)
            if self._guesses_left and len(value) < _LONGEST_PATH:
                if "." in value or os.sep in value:
                    self._guess_path(value)
                elif value and len(self._plain_names) < MOST_GUESSED:
                    self._plain_names[value] = None
        elif kind in _PLAIN:
            self._tokens.append(value)
        elif id(value) in self._seen:
            self._tokens.append(("again", self._seen[id(value)][0]))
        elif self._depth < _DEEPEST:
            if kind not in (tuple, frozenset):  # whether equal constants are one object differs from run to run
                self._seen[id(value)] = (len(self._seen), value)
            self._depth += 1
            self._tokens.append((tag_name(kind),))
            self._add_contents(value)
            while self._depth == 1 and self._deferred:
                self.add(self._deferred.popleft())
            self._depth -= 1
        elif self._deferrals_left:
            self._deferrals_left -= 1
            self._deferred.append(value)

    def add_plain_names(self) -> None:
        """Adds, last, what lies under such a name. Not where a path inside it has gone in: that makes it a label."""
        for name in self._plain_names:
            if os.path.lexists(name):
                inside = os.path.join(os.path.abspath(name), "")
                if not any(path.startswith(inside) for path in self.covered) and (stamps := self._stamps_of(name)):
                    self._add_stamps(stamps)
        self._plain_names.clear()

    def _add_contents(self, value: Any) -> None:
        if type(value) is dict:
            self._add_items(self._members(value).items())
        elif type(value) in (list, tuple, deque):
            self._add_sequence(self._members(value))
        elif isinstance(value, set | frozenset):
            self._tokens.append(sorted(digest_of(member) for member in self._members(value)))
        elif isinstance(value, np.ndarray | np.generic):
            self._add_array(value)
        elif is_tensor(value):
            self._add_tensor(value)
        elif isinstance(value, Volume):
            self._add_volume(value)
        elif isinstance(value, os.PathLike):
            self._tokens.append(path := os.fsdecode(value))
            if self._guesses_left:
                self._guess_path(path)
        elif isinstance(value, enum.Enum):
            self.add((value.name, value.value))
        elif isinstance(value, _BY_REPR) or (type(value).__module__ == "torch" and not hasattr(value, "get_state")):
            self._tokens.append(re.sub(r" at 0x\w+", "", repr(value)))
            if isinstance(value, re.Pattern) and len(repr(value.pattern)) > _SHOWN_PATTERN:
                self._tokens.append(value.pattern)
        else:
            self._add_object(value)

    def _add_object(self, value: Any) -> None:
        for base in (int, float, str, bytes, bytearray):
            if isinstance(value, base):
                self._tokens.append(base.__repr__(value))  # type: ignore[arg-type]
        if isinstance(value, dict | type(type.__dict__)):
            self._add_items(self._members(value).items())
        elif isinstance(value, list | tuple):
            self._add_sequence(self._members(value))
        elif isinstance(value, slice):
            self.add((value.start, value.stop, value.step))
        self._add_items(self._attributes(value))

    def _members(self, container: Any) -> Any:
        return container

    def _checksums(self, array: Any) -> list[int]:
        return checksums(np.asarray(array))

    def _attributes(self, value: Any) -> list[tuple[str, Any]]:
        if tag := tag_of(type(value)):
            return sorted(tag.fields(value).items())
        lazy = cached_properties(value)
        return sorted(item for item in attributes_of(value).items() if item[0] not in lazy)

    def _add_items(self, items: Iterable[tuple[Any, Any]]) -> None:
        for key, value in list(items):
            if type(key) is str:
                self._tokens.append(key)
            else:
                self.add(key)
            self.add(value)
        self._tokens.append(())

    def _add_sequence(self, values: Any) -> None:
        if len(values) > 16 and _PLAIN.issuperset(map(type, values)):
            self._tokens.append(list(values))
        else:
            self._add_items(enumerate(values))

    def _add_array(self, value: Any) -> None:
        array = np.asarray(value)
        self._tokens.append((str(array.dtype), array.shape))
        if array.dtype.hasobject or array.dtype.kind == "U":
            self._add_sequence(array.reshape(-1).tolist())
        elif isinstance(value, np.memmap) and value.mode == "r" and value.filename and value.base is not None:
            root: Any = value
            while isinstance(root.base, np.memmap):
                root = root.base
            self._tokens.append((value.offset, value.strides, value.ctypes.data - root.ctypes.data))
            self.add_source(value.filename)
        else:
            self._tokens.append(self._checksums(value))
            self.add(getattr(value, "mask", None))

    def _add_tensor(self, tensor: Any) -> None:
        torch = sys.modules["torch"]
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return
        self._tokens.append((str(tensor.dtype), tuple(tensor.shape)))
        dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        # In the order of memory, so that channels-last weights are not copied.
        order = sorted(range(dense.ndim), key=lambda axis: -dense.stride(axis))
        self._tokens.append((order, checksums(tensor_bytes(dense.permute(order)))))

    def _add_volume(self, volume: Volume) -> None:
        """By its sources and steps where its key records them, and otherwise by its voxels."""
        self.add((volume._plan.shape, volume.dtype.str, volume._planar, volume._spacing, volume._label_map))
        self._tokens.append(None if volume._affine is None else volume._affine.tolist())
        if volume._key is None:
            self._tokens.extend(["target"] * volume._target)
            self._add_voxels(volume._plan)
            return
        in_memory: dict[Any, int] = {}  # an array's key is made afresh each time that it is opened
        for source in volume._plan.sources():
            self.add_source(list(dict.fromkeys(dependency(file.path) for file in source.reader.files)))
            is_known = source.reader.files or isinstance(source.reader, DrawnReader)  # whose key is its content
            if not is_known and source.key not in in_memory:
                in_memory[source.key] = len(in_memory)
                self._add_voxels(from_source(source))
        self.add(replaced(volume._key, lambda key: in_memory.get(key, key) if type(key) is str else key, _is_tuple))

    def _add_voxels(self, plan: Plan) -> None:
        reader = plan.reader
        stored = reader.as_stored() if isinstance(reader, ArrayReader) else None
        self._tokens.append((plan.shape, plan.dtype.str))
        for tile in tiles(whole(plan.shape), MIB, plan.grain):
            values = render(plan, tile, "a cached volume", None, plan.dtype) if stored is None else stored[tile]
            self._tokens.append(checksums(values))

    def _guess_path(self, text: str) -> None:
        if text not in self.covered:
            self._guesses_left -= 1
            self._add_stamps(self._stamps_of(text))

    def _stamps_of(self, text: str) -> list[Stamp]:
        return guessed_stamps(text, folders=bool(text.strip("./~")))

    def _add_stamps(self, stamps: list[Stamp]) -> None:
        self._tokens.append(stamps)
        self.covered.update([stamp[0] for stamp in stamps])


def digest_of(value: Any) -> str:
    fingerprint = Fingerprint()
    fingerprint.add(value)
    return fingerprint.digest()


def cached_properties(value: Any) -> frozenset[str]:
    kind: Any = type(value)
    return _cached_properties_of(kind)


@functools.lru_cache(maxsize=1024)
def _cached_properties_of(kind: type) -> frozenset[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return frozenset(name for name, member in members if isinstance(member, functools.cached_property))


def _is_tuple(value: Any) -> bool:
    return type(value) is tuple
