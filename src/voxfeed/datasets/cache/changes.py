"""What calls of the user's code change, such as counters and lazily filled tables, found by looking before and after.

A fingerprint sees each such place as it was before the calls, so it stays what a new process would find. A place that
anything else has changed since counts as it is now. A change that is overlooked costs a miss, and never a stale hit.
"""

import contextlib
import itertools
import os
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from voxfeed.datasets.cache.fingerprint import digest_of
from voxfeed.datasets.cache.stamps import checksums
from voxfeed.formats.array import is_tensor
from voxfeed.util.introspect import attributes_of, is_users, reachable

ABSENT: Any = object()
LONG = 256  # items of a container, or KiB of an array
_MOST_SPOTS = 1000
_MOST_NEW = 64  # of the objects that calls make, the first so many are looked into
_VALUES = (int, float, str, bytes)

State = dict[Any, Any]


def items(holder: Any) -> State:
    if isinstance(holder, dict):
        return dict(list(holder.items()))
    return dict.fromkeys(list(holder)) if isinstance(holder, set) else dict(enumerate(list(holder)))


def contents(cell: types.CellType) -> State:
    try:
        return {None: cell.cell_contents}
    except ValueError:  # not assigned yet
        return {}


def data(array: Any) -> State:
    return {None: digest_of(array) if is_tensor(array) else np.array(checksums(np.asarray(array)), "u4").tobytes()}


def has_plain_data(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.flags.writeable and value.dtype.kind not in "OU"


class Spot(NamedTuple):
    """Some places in an object: `read` gives them all by key, and `keys` picks the ones that matter in a dict."""

    holder: Any
    read: Callable[[Any], State]
    keys: tuple[Any, ...] | None = None

    @property
    def name(self) -> tuple[int, Any]:
        return id(self.holder), self.read

    @property
    def is_large(self) -> bool:
        if self.read is data:
            return is_tensor(self.holder) or self.holder.nbytes > LONG * 1024
        return self.read is items and self.keys is None and len(self.holder) > LONG

    def state(self) -> State:
        if self.keys is None:
            return self.read(self.holder)
        return {key: value for key in self.keys if (value := self.holder.get(key, ABSENT)) is not ABSENT}

    def added_since(self, length: int) -> State:
        """Without going through the items that a dict or a list had already."""
        holder = self.holder
        newest = reversed(holder.items() if isinstance(holder, dict) else holder)
        added = list(itertools.islice(newest, max(len(holder) - length, 0)))[::-1]
        return dict(added if isinstance(holder, dict) else enumerate(added, length))


class _Change(NamedTuple):
    before: Any
    after: Any
    within: list[tuple[Spot, State]]  # what `after` held when the call ended
    counts: bool  # it went as a counter or a log does, so it holds nothing that was worked out from settings


class History:
    """The changes that calls have made in one object."""

    _serials = itertools.count()

    def __init__(self, spot: Spot) -> None:
        self.serial, self.changes = next(self._serials), dict[Any, _Change]()
        self.made_under: set[str] = set()  # the fingerprints of the code that made them
        self.only_grew = True
        name = spot.name
        try:
            self._holder: Any = weakref.ref(spot.holder, lambda _: _histories.pop(name, None))
        except TypeError:
            self._holder = spot.holder

    @property
    def is_orphan(self) -> bool:
        """Dicts and lists take no weak references, so their count has to say that only this holds them."""
        return type(self._holder) is not weakref.ref and sys.getrefcount(self._holder) <= 2

    @property
    def only_counts(self) -> bool:
        return all(change.counts for change in list(self.changes.values()))

    def record(self, key: Any, before: Any, after: Any, counts: bool) -> None:
        if earlier := self.changes.get(key):
            if _same(earlier.after, after):  # a call within this one has seen it
                return
            if _same(earlier.after, before):
                before, counts = earlier.before, counts and earlier.counts
        within = _spots_in(after) if len(self.changes) < _MOST_NEW else []
        self.changes[key] = _Change(before, after, [(spot, spot.state()) for spot in within], counts and not within)


_histories: dict[tuple[int, Any], History] = {}


def history_of(spot: Spot) -> History | None:
    return _histories.get(spot.name)


def as_found(spot: Spot) -> State:
    """Its state without the changes that calls have made."""
    state = spot.state()
    if (history := history_of(spot)) is None:
        return state
    for key, change in list(history.changes.items()):
        if spot.keys is not None and key not in spot.keys:
            continue
        del history.changes[key]  # also so that a value which refers back to its holder ends the search
        if _same(state.get(key, ABSENT), change.after) and all(_is_as_left(*each) for each in change.within):
            history.changes[key], state[key] = change, change.before
    if isinstance(spot.holder, list | deque) and spot.read is items:
        state = dict(sorted(state.items()))
    return {key: value for key, value in state.items() if value is not ABSENT}


def _is_as_left(spot: Spot, left: State) -> bool:
    return not _differing(left, spot.state()) or not _differing(left, as_found(spot))


class Watch:
    """The spots that some code reaches, the nearest first. Its calls are observed for as long as this lives."""

    def __init__(self) -> None:
        self.aim([], "")

    def aim(self, spots: list[Spot], fingerprint: str) -> None:
        self._spots, self._fingerprint, self._pid = spots[:_MOST_SPOTS], fingerprint, os.getpid()
        self._is_first = True

    @contextlib.contextmanager
    def around_a_call(self) -> Iterator[None]:
        """Large objects are data. After the first call they are only seen to grow, unless they changed otherwise."""
        spots, is_first, self._is_first = self._spots, self._is_first, False
        made = (spot for each in spots if (history := history_of(each)) for spot in _made_in(history))
        looks: list[tuple[Spot, State | int]] = []
        for spot in (*spots, *itertools.islice(made, _MOST_NEW)):
            if not spot.is_large or is_first or ((history := history_of(spot)) and not history.only_grew):
                looks.append((spot, spot.state()))
            elif isinstance(spot.holder, dict | list | deque):
                looks.append((spot, len(spot.holder)))
        try:
            yield
        finally:
            for spot, before in looks:
                self._note(
                    spot, *(({}, spot.added_since(before)) if isinstance(before, int) else (before, spot.state()))
                )

    def _note(self, spot: Spot, before: State, after: State) -> None:
        if not (keys := _differing(before, after)):
            return
        history = history_of(spot) or _histories.setdefault(spot.name, History(spot))
        history.made_under.add(self._fingerprint)
        history.only_grew &= not isinstance(spot.holder, set) and before.keys().isdisjoint(keys)
        for key in keys:
            old, new = before.get(key, ABSENT), after.get(key, ABSENT)
            if old is ABSENT:
                counts = len(keys) == 1 if isinstance(spot.holder, list | deque) else _same(new, 1)
            else:
                counts = type(old) in (int, float) and type(new) in (int, float) and new > old
            history.record(key, old, new, counts)


_watches: weakref.WeakValueDictionary[tuple[int, ...], Watch] = weakref.WeakValueDictionary()


def watch_for(code: Sequence[Any]) -> Watch:
    for name, history in list(_histories.items()):
        if history.is_orphan:
            _histories.pop(name, None)
    return _watches.setdefault(tuple(map(id, code)), Watch())


def observed(code: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
    """Goes around each call of these functions, in the thread that makes it. A worker's changes stay in the worker."""
    watch = _watches.get(tuple(map(id, code))) if _watches else None
    return watch.around_a_call() if watch and watch._pid == os.getpid() else contextlib.nullcontext()


def _made_in(history: History) -> Iterator[Spot]:
    changes = list(itertools.islice(history.changes.values(), _MOST_NEW))
    return (spot for change in changes for spot, _ in change.within if not is_tensor(spot.holder))


def _spots_in(value: Any) -> list[Spot]:
    if isinstance(value, types.ModuleType):  # imported by the call
        names = tuple(name for name in vars(value) if not name.startswith("__"))
        return [Spot(vars(value), items, names)] if is_users(value) else []
    if type(value) in _VALUES or value is None or value is ABSENT:
        return []
    spots = []
    for part in reachable(value, ends=(type, types.FunctionType, np.ndarray)):
        if is_tensor(part) or has_plain_data(part):
            spots.append(Spot(part, data))
        elif not isinstance(part, type | types.FunctionType | np.ndarray):
            spots += [Spot(part, items)] if isinstance(part, dict | list | set | deque) else []
            spots += [Spot(part, attributes_of)] if attributes_of(part) else []
    arrays = (each for spot in spots if spot.read is not data for each in spot.state().values() if has_plain_data(each))
    return [*spots, *(Spot(array, data) for array in itertools.islice(arrays, _MOST_NEW))]


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _VALUES and a == b)


def _differing(before: State, after: State) -> list[Any]:
    changed = [
        key for key, value in after.items() if (old := before.get(key, ABSENT)) is not value and not _same(old, value)
    ]
    return [*changed, *(before.keys() - after.keys())]
