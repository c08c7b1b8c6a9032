"""Bytes from local files and servers, and the cache of decoded chunks."""
