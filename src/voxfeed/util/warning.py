"""Warnings that every file of a dataset would give."""

import contextvars
import warnings

from voxfeed.errors import VoxfeedWarning

# A dataset sets this to its own set while it opens a sample.
warned_topics: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("warned topics", default=None)


def warn_once(topic: str, message: str) -> None:
    """Once for a dataset, and each time outside one."""
    if (warned := warned_topics.get()) is not None:
        if topic in warned:
            return
        warned.add(topic)
    warnings.warn(message, VoxfeedWarning, stacklevel=2)
