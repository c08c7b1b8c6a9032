"""Rendering a plan into a buffer, and what that will cost."""

import numpy as np

from voxfeed.formats.chunks import ChunkCache
from voxfeed.memory.budget import Budget
from voxfeed.memory.limits import require_memory
from voxfeed.memory.sizes import MIB
from voxfeed.util.windows import Shape, Window, size_of, whole
from voxfeed.volume.node import Node, fill_as
from voxfeed.volume.workspace import LARGEST_TILE, Workspace, common_cache


def working_bytes(node: Node, size: Shape, tile_bytes: int, chunks: ChunkCache) -> int:
    """The most that rendering a window of this size allocates, if the cache has room for nothing new."""
    decoding = [
        source.decode_bytes
        for source in node.sources()
        if source.grain and not (source.grain == source.shape and chunks.is_held(source.unit_key(whole(source.shape))))
    ]
    return node.scratch(size, tile_bytes) + max(decoding, default=0)


def render(node: Node, window: Window, name: str, out: np.ndarray | None, dtype: np.dtype) -> np.ndarray:
    """Renders outside a loader, into `out` or a new array, after checking that there is memory for it."""
    size = size_of(window)
    nbytes = int(np.prod(size, dtype=object)) * dtype.itemsize
    # A whole read visits each unit about once, so it leaves nothing behind in the common cache.
    chunks = ChunkCache(Budget(max(nbytes // 8, 8 * MIB))) if size == node.shape else common_cache.chunks
    work = Workspace(chunks, min(max(nbytes // 16, 2 * MIB), LARGEST_TILE))
    needed = working_bytes(node, size, work.tile_bytes, chunks) + (nbytes if out is None else 0)
    require_memory(needed, f"Reading {name}")
    if out is None:
        out = np.empty(size, dtype)
    try:
        if out.size:
            fill_as(node, window, out, work)
    finally:
        if size == node.shape:
            chunks.close()
    return out
