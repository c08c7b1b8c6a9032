"""The files of microscopes' own software: Zeiss CZI, Nikon ND2 and Leica LIF. Their libraries are an extra."""

from voxfeed.formats.microscopy.czi import CziReader
from voxfeed.formats.microscopy.lif import open_lif
from voxfeed.formats.microscopy.nd2 import open_nd2

__all__ = ["CziReader", "open_lif", "open_nd2"]
