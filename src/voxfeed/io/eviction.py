"""The order in which idle chunks leave the cache."""

import heapq
import itertools
import math
from collections.abc import Collection, Hashable, Iterable


class EvictionOrder:
    """First the oldest of those that are not expected again, then the one whose next use is furthest off.

    To take a key out, delete it from `idle`. Its entry stays in the heap, and is passed over.
    """

    def __init__(self) -> None:
        self.idle: dict[Hashable, int] = {}  # each with the serial of its entry in the heap
        self._heap: list[tuple[float, int, Hashable]] = []
        self._serials = itertools.count()
        # By key: the batches that are expected to read it, in order. Lists would bring on full collections.
        self._uses: dict[Hashable, tuple[int, ...]] = {}
        self._expected: dict[int, list[Hashable]] = {}  # the same, by batch

    def put(self, keys: Iterable[Hashable]) -> None:
        """Makes them idle, or moves them among those that are."""
        idle, uses = self.idle, self._uses
        if len(self._heap) > 4 * len(idle) + 64:
            self._heap = sorted([entry for entry in self._heap if idle.get(entry[2]) == entry[1]])
        for key, serial in zip(keys, self._serials, strict=False):
            heapq.heappush(self._heap, (-uses[key][0] if key in uses else -math.inf, serial, key))
            idle[key] = serial

    def first(self) -> Hashable | None:
        """The caller then deletes it."""
        while self._heap:
            _, serial, key = heapq.heappop(self._heap)
            if self.idle.get(key) == serial:
                return key
        return None

    def expect(self, keys: Collection[Hashable], number: int) -> None:
        uses, sooner, alone = self._uses, [], (number,)
        self._expected.setdefault(number, []).extend(keys)
        for key in keys:
            numbers = uses.get(key, ())
            uses[key] = tuple(sorted(numbers + alone)) if numbers and number < numbers[-1] else numbers + alone
            if key in self.idle and uses[key][0] == number:
                sooner.append(key)
        self.put(sooner)

    def done(self, number: int, head: int) -> None:
        uses = self._uses
        for past in [each for each in self._expected if each == number or each < head]:
            for key in (keys := self._expected.pop(past)):
                if len(numbers := uses.pop(key)) > 1:
                    place = numbers.index(past)
                    uses[key] = numbers[:place] + numbers[place + 1 :]
            self.put(filter(self.idle.__contains__, keys))
