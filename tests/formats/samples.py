"""Arrays, geometry and checks that the tests of several formats share."""

import json

import numpy as np
import pytest

from tests.formats.conformance import read_all
from voxfeed.errors import ReadError
from voxfeed.formats.opening import open_reader
from voxfeed.formats.reader import Options


def noise(shape, dtype="uint16"):
    """Values from the whole range of an integer type, so that sign and byte order show."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "f":
        return rng.normal(0, 100, shape).astype(dtype)
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype.newbyteorder("="), endpoint=True).astype(dtype)


def opened(path, **options):
    return open_reader(path, Options(**options))


def refusal(path, match, **options):
    """Opening or reading must fail, naming the file."""
    with pytest.raises(ReadError, match=match) as caught:
        read_all(opened(path, **options))
    assert path.stem in str(caught.value)


def oblique_itk_image(array, vector=False):
    import SimpleITK

    image = SimpleITK.GetImageFromArray(array, isVector=vector)
    rank = image.GetDimension()
    direction = np.eye(rank)
    space = min(rank, 3)
    direction[:space, :space] = np.linalg.qr(noise((space, space), "float64"))[0]
    image.SetDirection(direction.ravel())
    image.SetSpacing((0.5, 0.75, 2.5, 4.0)[:rank])
    image.SetOrigin((-10.0, 20.0, 30.5, 1.0)[:rank])
    return image


def assert_geometry_is_itks(header, path):
    import SimpleITK

    image = SimpleITK.ReadImage(path)
    rank = image.GetDimension()
    for index in ((0, 0, 0), (3, 0, 0), (0, 5, 0), (1, 2, 7)):
        index = index[:rank]
        lps = image.TransformIndexToPhysicalPoint([*index, 0][:rank])[:3]
        ras = header.affine @ [*[*index, 0][:3], 1]
        np.testing.assert_allclose((ras[:3] * (-1, -1, 1))[:rank], lps, atol=1e-4)
    np.testing.assert_allclose(header.spacing[::-1][:rank], image.GetSpacing()[:3], rtol=1e-6)


def save_without_separator(path, array, separator):
    """A Zarr v2 array as it was written before its metadata could name the separator."""
    import zarr

    encoding = {"name": "v2", "separator": separator}
    zarr.create_array(path, data=array, chunks=(2, 32, 32), zarr_format=2, chunk_key_encoding=encoding)
    metadata = json.loads((path / ".zarray").read_text())
    del metadata["dimension_separator"]
    (path / ".zarray").write_text(json.dumps(metadata))
    return path
