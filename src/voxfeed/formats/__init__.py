"""One file a format, behind one Reader protocol, and the cache of decoded chunks."""
