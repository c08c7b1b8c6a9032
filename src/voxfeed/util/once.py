"""Doing a thing once while the other threads that want it wait.

A thread waits only for a thread of its own team, which is one scheduler's threads, or all that belong to none. Another
team's work may be paused, dropped, or waiting for this very thread, so it is done again rather than awaited. That is
why no wait here needs a timeout.
"""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, Literal, Protocol, TypeVar

from voxfeed.errors import Cancelled

T = TypeVar("T")
_Outcome = tuple[Any, BaseException | None]  # a result, or a traceback and its error


class Team(Protocol):
    """Threads that have their own way to wait, so that other work goes on meanwhile."""

    def wait_until(self, happened: Callable[[], bool]) -> None: ...

    def notify(self) -> None:
        """Says that something waited for may have happened."""


class _ThisThread(threading.local):
    team: Team | None = None


this_thread = _ThisThread()


class _Attempt:
    def __init__(self) -> None:
        self.outcome: _Outcome | None = None  # stays None if the attempt is interrupted
        self.thread = threading.get_ident()
        self.under_way = threading.Lock()
        self.under_way.acquire()

    def wait(self, team: Team | None) -> None:
        if team is None:
            with self.under_way:
                pass
        else:
            team.wait_until(lambda: not self.under_way.locked())


class Once:
    """Outcomes by key. Those who wait share the result or the error; `keep` says what later callers get too."""

    def __init__(self, keep: Literal["all", "results", "nothing"] = "all") -> None:
        self._keep = keep
        self.clear()

    def clear(self) -> None:
        """What is under way is forgotten too."""
        self._kept: dict[Hashable, _Outcome] = {}
        self._attempts: dict[tuple[Any, ...], _Attempt] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        outcome = self._kept.get(key)
        while outcome is None:
            outcome = self._make_or_await(key, make)
        result, error = outcome
        if error is None:
            return result
        try:
            raise error.with_traceback(result)  # or each caller that meets it would lengthen the traceback
        finally:
            del outcome, result, error  # or the traceback would keep itself alive through this frame

    def _make_or_await(self, key: Hashable, make: Callable[[], Any]) -> _Outcome | None:
        kept, attempts, team = self._kept, self._attempts, this_thread.team
        place, mine = (key, team, os.getpid()), _Attempt()  # a fork has none of the other threads
        try:
            attempt = attempts.setdefault(place, mine)
            if attempt is mine:
                mine.outcome = outcome = kept.get(key) or _outcome_of(make)
                if self._keep == "all" or (self._keep == "results" and outcome[1] is None):
                    kept[key] = outcome
        finally:
            mine.under_way.release()
            if attempts.get(place) is mine:
                attempts.pop(place, None)
                if team is not None:
                    team.notify()
        if attempt is not mine and attempt.thread == mine.thread and attempt.under_way.locked():
            return _outcome_of(make)  # it is asked for from within its own making
        attempt.wait(team)
        if attempts.get(place) is attempt:  # Ctrl-C kept its maker from tidying up
            attempts.pop(place, None)
        return attempt.outcome


def _outcome_of(make: Callable[[], Any]) -> _Outcome:
    try:
        return make(), None
    except (Cancelled, KeyboardInterrupt):
        raise
    except BaseException as error:
        return error.__traceback__, error
