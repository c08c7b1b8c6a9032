"""TIFF in all its forms. tifffile finds the pages and lends its decoders; the bytes are read here."""

from voxfeed.formats.tiff.reader import TiffReader

__all__ = ["TiffReader"]
