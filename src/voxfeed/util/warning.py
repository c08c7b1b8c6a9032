"""Warnings that every file of a dataset would give."""

import contextvars
import warnings

from voxfeed.errors import VoxfeedWarning

# A dataset sets this to its own set while it opens or makes a sample.
warned_topics: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("warned topics", default=None)


class once_among:
    """Within it, `warn_once` notes its topics in this set. A class, since a generator costs thrice as much."""

    __slots__ = ("_outer", "_topics")

    def __init__(self, topics: set[str]) -> None:
        self._topics = topics

    def __enter__(self) -> None:
        self._outer = warned_topics.set(self._topics)

    def __exit__(self, *_: object) -> None:
        warned_topics.reset(self._outer)


def warn_once(topic: str, message: str) -> None:
    """Once for a dataset, and each time outside one."""
    if (warned := warned_topics.get()) is not None:
        if topic in warned:
            return
        warned.add(topic)
    warnings.warn(message, VoxfeedWarning, stacklevel=2)
