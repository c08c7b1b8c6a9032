"""Where voxfeed keeps things on disk."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """The home of indexes and caches. It may not exist yet, and may not be writable."""
    if chosen := os.environ.get("VOXFEED_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "voxfeed"
