"""NumPy's .npy, in the shape that `Volume.read` gives."""

from pathlib import Path

import numpy as np

from voxfeed.formats.reader import Header
from voxfeed.formats.writers.stream import Read, public_shape, write_array


def write(path: Path, header: Header, read: Read) -> None:
    description = {"descr": header.dtype.str, "fortran_order": False, "shape": public_shape(header)}
    with open(path, "wb") as stream:
        np.lib.format.write_array_header_1_0(stream, description)
        write_array(stream, stream.tell(), header, read)
