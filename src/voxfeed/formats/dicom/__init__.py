"""DICOM files and series.

`finding` lists the files, `headers` parses each, `choosing` picks one series and `arranging` puts its frames in order,
by `positions` and `timing`. `index` keeps that result on disk, and `reader` reads pixels by it.
"""

from voxfeed.formats.dicom.reader import DicomReader

__all__ = ["DicomReader"]
