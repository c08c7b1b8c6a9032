"""Random numbers for a block of samples at once. Each sample has a stream of its own, as if it were drawn alone."""

import copy
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from voxfeed import kernels
from voxfeed.kernels.rows import address

_REQUEST = struct.Struct("=5q")
_HALF = (1 << 64) - 1


class Streams:
    """What a random step draws from. Results have a row for each sample, with zeros for those that do not draw."""

    def __init__(self, source: np.random.Generator | np.ndarray) -> None:
        """From the generator of one sample, or from the int64 seeds of `np.random.PCG64` for many."""
        self._generator = source if isinstance(source, np.random.Generator) else None
        self.count = 1 if isinstance(source, np.random.Generator) else len(source)
        self.acts = np.ones(self.count, np.int32)  # whether each sample draws
        if isinstance(source, np.ndarray):
            self._states = np.empty((self.count, kernels.streams.STREAM_WORDS), np.int64)
            kernels.streams.seed(self._request(0, 0), address(source), brief=True)

    def __bool__(self) -> bool:
        return bool(np.count_nonzero(self.acts))

    def where(self, mask: np.ndarray) -> "Streams":
        """The same streams, of which only these draw."""
        chosen = copy.copy(self)
        chosen.acts = self.acts & mask
        return chosen

    def chance(self, p: float) -> "Streams":
        """Those that act, each with that probability."""
        return self if p == 1 else self.where(self.random() < p)

    def random(self, *size: int) -> np.ndarray:
        out = np.zeros((self.count, *size))
        if self._generator is None:
            kernels.streams.draw(self._request(out[0].size, 0), address(out), brief=True)
        elif self.acts[0]:
            self._generator.random(out=out)
        return out

    def uniform(self, low: Any, high: Any, *size: int) -> np.ndarray:
        return low + (high - low) * self.random(*size)

    def integers(self, limit: int) -> np.ndarray:
        """From 0 to below the limit."""
        out = np.zeros(self.count, np.int64)
        if self._generator is None and limit < 1 << 32:
            kernels.streams.draw(self._request(0, limit), address(out), brief=True)
        else:
            out[self.acts > 0] = self.each(lambda rng: rng.integers(limit))
        return out

    def each(self, draw: Callable[[np.random.Generator], Any]) -> list[Any]:
        """What a function draws from NumPy's own generator, for each sample that draws."""
        if self._generator is not None:
            return [draw(self._generator)] if self.acts[0] else []
        bits, states, drawn = np.random.PCG64(0), self._states.view(np.uint64), []
        rng = np.random.Generator(bits)
        for number in np.flatnonzero(self.acts).tolist():
            high, low, step_high, step_low, has_spare, spare = states[number].tolist()
            inner = {"state": high << 64 | low, "inc": step_high << 64 | step_low}
            bits.state = {"bit_generator": "PCG64", "state": inner, "has_uint32": has_spare, "uinteger": spare}  # type: ignore[typeddict-item]
            drawn.append(draw(rng))
            after = bits.state
            state = after["state"]["state"]
            states[number] = state >> 64, state & _HALF, step_high, step_low, after["has_uint32"], after["uinteger"]
        return drawn

    def _request(self, floats: int, limit: int) -> bytes:
        return _REQUEST.pack(address(self._states), self.count, address(self.acts), floats, limit)
