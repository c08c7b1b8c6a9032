"""DICOM files and series.

`finding` lists the files, `headers` parses each, `choosing` picks one series and `arranging` puts its frames in order,
by `positions` and `timing`. `index` keeps that result on disk, and `reader` reads pixels by it.
`attributes` and `display` serve `tags=` and `display=`. `segments` picks labels by name, `structures` fills an
RTSTRUCT's contours, and `placing` gives either on an image's grid.
"""

from voxfeed.formats.dicom.attributes import tags_of
from voxfeed.formats.dicom.placing import PlacedReader
from voxfeed.formats.dicom.reader import DicomReader
from voxfeed.formats.dicom.segments import holds_segments, open_segments

__all__ = ["DicomReader", "PlacedReader", "holds_segments", "open_segments", "tags_of"]
