"""Keeping a Dataset's samples on disk, under keys that change whenever the samples would."""

from voxfeed.datasets.cache.shelves import Usage, clear, default_folder, usage

__all__ = ["Usage", "clear", "default_folder", "usage"]
