"""Figures that voxfeed must reach."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from benchmarks.results import MIB, Failure, Result


@dataclass(frozen=True)
class Outcome:
    """A line of a table of targets. `met` is None where there is no goal or no value."""

    name: str
    goal: str
    value: float | None
    shown: str
    met: bool | None


@dataclass(frozen=True)
class Target:
    """`measure` gets the results of `sides`, in that order."""

    name: str
    sides: tuple[str, ...]
    measure: Callable[..., float]
    template: str = "{:.2f}x"
    at_least: float = -math.inf
    at_most: float = math.inf

    def outcome(self, results: Mapping[str, Result | Failure]) -> Outcome:
        """Not measured unless every side ran: the best of the peers that happened to run would flatter."""
        needed = [results.get(side) for side in self.sides]
        if not all(isinstance(result, Result) for result in needed):
            return Outcome(self.name, self.goal, None, "not measured", None)
        value = self.measure(*needed)
        return Outcome(self.name, self.goal, value, self.template.format(value), self.at_least <= value <= self.at_most)

    @property
    def goal(self) -> str:
        if self.at_most == math.inf:
            return "at least " + self.template.format(self.at_least)
        return "at most " + self.template.format(self.at_most)


def faster(times: float, *peers: str, side: str = "voxfeed") -> Target:
    def ratio(ours: Result, *theirs: Result) -> float:
        return ours.rate / max(peer.rate for peer in theirs)

    return Target(f"{side}: rate over {_best(peers)}", (side, *peers), ratio, at_least=times)


def aim(target: Target) -> Target:
    """A target beyond the floor that the same figure already has."""
    return replace(target, name=f"{target.name} (aim)")


def first_epoch_within(times: float, *peers: str, side: str = "voxfeed") -> Target:
    def ratio(ours: Result, *theirs: Result) -> float:
        return ours.first_epoch / min(peer.first_epoch for peer in theirs)

    return Target(f"{side}: first epoch's time over {_best(peers)}", (side, *peers), ratio, at_most=times)


def smaller(share: float, peer: str) -> Target:
    return Target(
        f"voxfeed: peak over {peer}", ("voxfeed", peer), lambda ours, theirs: ours.peak / theirs.peak, at_most=share
    )


def peak_within(limit: float, reason: str, side: str = "voxfeed") -> Target:
    return Target(f"{side}: peak ({reason})", (side,), lambda ours: ours.peak / MIB, "{:.0f} MiB", at_most=limit / MIB)


def _best(peers: tuple[str, ...]) -> str:
    return peers[0] if len(peers) == 1 else "the best peer"
