"""Label maps from polygons and from run lengths, which are painted only where they are read; and the way back."""

import math
import operator
import os
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from voxfeed.errors import ReadError, UsageError, VoxfeedWarning
from voxfeed.formats.array import as_numpy
from voxfeed.formats.drawn import DrawnReader, Shapes
from voxfeed.formats.geojson import Feature, features_in, read_json
from voxfeed.formats.polygons import Polygons
from voxfeed.formats.reader import Header
from voxfeed.formats.runs import Runs, edges_of_bands, edges_of_pairs, text_of_edges
from voxfeed.io.files import File
from voxfeed.memory.sizes import MIB
from voxfeed.util.windows import Shape
from voxfeed.volume.annotations import LARGEST_SHARE
from voxfeed.volume.opening import from_reader, open
from voxfeed.volume.volume import Volume

_BAND_BYTES = 8 * MIB
_LARGEST_LABEL = 2**31 - 1


def rasterize(polygons: Any, like: Volume | Sequence[int], labels: Any = 1, *, scale: float = 1.0) -> Volume:
    """A lazy label map on the grid of `like`, a Volume or a shape. Later polygons cover earlier ones.

    polygons: (N, 2) arrays of x, y, where pixel `i` spans `i` to `i + 1`; or GeoJSON, or the path of a file of it.
    labels: one number; one for each polygon; a dict by class; or the name of the property that holds the number.
    scale: multiplies the coordinates, as 0.25 does for a pyramid's level of a quarter of the width.
    """
    size = size_of_grid(like, "rasterize: like")
    if not (isinstance(scale, int | float | np.number) and 0 < scale < math.inf):
        raise UsageError(f"rasterize: scale= is a positive number, not {scale!r}.")
    file = File.at(os.path.expanduser(polygons)) if isinstance(polygons, str | os.PathLike) else None
    name = file.path if file else "rasterize"
    features = features_in(read_json(file) if file else polygons, name)
    if flat := [feature.place for feature in features if not feature.polygons]:
        _warn(f"{flat[0]}: a point or a line has no area, so it is left out ({len(flat)} in all). Outline it instead.")
    parts = [
        (rings, checked_label(value, feature.place), _plane(feature, size[0]), feature.place)
        for feature, value in zip(features, _labels(features, labels, name), strict=True)
        for rings in (() if value is None else feature.polygons)
    ]
    outlines, values, planes, places = zip(*parts, strict=True) if parts else ((), (), (), ())
    shapes = Polygons(outlines, values, planes, places.__getitem__, scale)
    _warn_if_misplaced(shapes, like, size, name)
    return drawn(file.path if file else "polygons", like, [shapes], (file,) if file and not file.is_remote else ())


def _labels(features: list[Feature], labels: Any, name: str) -> list[Any]:
    if isinstance(labels, str):
        if lacking := [feature for feature in features if feature.polygons and labels not in feature.properties]:
            raise UsageError(f"{lacking[0].place}: has no property {labels!r}, only {list(lacking[0].properties)}.")
        return [feature.properties.get(labels) for feature in features]
    if isinstance(labels, Mapping):
        classes = dict.fromkeys(feature.class_name for feature in features if feature.polygons)
        if unknown := [each for each in classes if each not in labels]:
            _warn(
                f"{name}: labels= lacks the classes {unknown[:20]}, so their polygons are left out. Give each a "
                f"number, or confirm it with labels={{{unknown[0]!r}: None, ...}}."
            )
        return [labels.get(feature.class_name) for feature in features]
    values = np.asarray(as_numpy(labels), object)
    if labels is None or values.shape not in ((), (len(features),)):
        raise UsageError(f"{name}: labels= is one number, or one for each of {len(features)} polygons: {labels!r:.80}.")
    return np.broadcast_to(values, len(features)).tolist()


def checked_label(value: Any, place: str) -> int:
    if not (isinstance(value, int | float | np.number) and 0 <= value <= _LARGEST_LABEL and int(value) == value):
        raise UsageError(
            f"{place}: its label, {value!r:.80}, is no whole number from 0 to {_LARGEST_LABEL}. Number the classes."
        )
    return int(value)


def _plane(feature: Feature, depth: int) -> int:
    if feature.plane is None and depth > 1:
        raise UsageError(
            f"{feature.place}: x, y do not say which of the {depth} slices it lies in. Rasterize like one slice, or "
            'give GeoJSON whose geometries have a "plane": {"z": 3}.'
        )
    z, t = ((feature.plane or {}).get(axis, 0) for axis in "zt")
    if z not in range(depth) or t:
        raise ReadError(
            f"{feature.place}: lies at z={z!r}, t={t!r}, but the image has {depth} along z and one time point. Give "
            "like= the image that it was drawn on, or leave it out."
        )
    return int(z)


def _warn_if_misplaced(shapes: Polygons, like: Any, size: Shape, name: str) -> None:
    if not len(shapes):
        return
    outside = ((shapes.bounds[:, 1:3] >= size[1:]) | (shapes.bounds[:, 4:] < 0)).any(axis=1)
    x, y = shapes.points.max(axis=0)
    is_pyramid = isinstance(like, Volume) and like.meta.get("levels", 1) != 1
    if np.abs(shapes.points).max() < LARGEST_SHARE < min(size[1:]) / 2:
        _warn(f"{name}: the coordinates look like shares of the image, but are taken as pixels. Multiply by its size.")
    elif outside.all() or (is_pyramid and max(x / size[2], y / size[1]) > 1.1):
        _warn(
            f"{name}: the polygons reach x={x:.0f}, y={y:.0f}, outside an image {size[2]} wide and {size[1]} high. "
            "Coordinates are x, y in the pixels of like=. If they were drawn at another size, give scale=."
        )


def from_rle(runs: Any, shape: Volume | Sequence[int], *, order: str) -> Volume:
    """A lazy label map of 0 and 1 from pairs of a 1-based start and a length, as text or numbers.

    shape: (Y, X), (Z, Y, X), or a Volume whose grid it takes. For a stack, `runs` is a list with an entry a slice.
    order: "rows" if pixel 2 is to the right of pixel 1, "columns" if it is below.
    """
    by_columns, size = is_by_columns(order), size_of_grid(shape, "from_rle: shape")
    if _is_one_a_slice(runs):
        if len(runs) != size[0]:
            raise UsageError(f"from_rle: there are runs for {len(runs)} slices, but (Z, Y, X) is {size}.")
        masks = [edges_of_pairs(each, size[1] * size[2], f"from_rle, slice {z}") for z, each in enumerate(runs)]
    elif size[0] > 1 and isinstance(runs, list | tuple) and len(runs) == size[0] and np.ndim(runs[0]):
        raise UsageError("from_rle: these pairs could be one mask or one run a slice. Give the runs as text.")
    else:
        masks = [edges_of_pairs(runs, math.prod(size), "from_rle")]
    return drawn("runs", shape, [Runs(masks, size, by_columns, planes=np.arange(len(masks)))])


def _is_one_a_slice(runs: Any) -> bool:
    """A list of texts and empty cells, or of lists of pairs. Numbers, or pairs of them, are one mask."""
    if getattr(runs, "ndim", 1) != 1 or isinstance(runs, str | bytes) or not isinstance(runs, Collection):
        return False

    def is_mask(entry: Any) -> bool:
        if isinstance(entry, str | bytes):
            return True
        if isinstance(entry, list | tuple) or getattr(entry, "shape", ()) != ():
            return len(entry) != 2 or np.ndim(entry[0]) > 0
        return entry is None or entry != entry

    return any(map(is_mask, runs))


def to_rle(mask: Any, *, order: str) -> Any:
    """The runs of all that is not 0, as text; for a stack, a list with a text a slice. It reads band by band."""
    by_columns = is_by_columns(order)
    volume = mask if isinstance(mask, Volume) else open(mask)
    if volume.shape[0] != 1:
        raise UsageError(f"to_rle takes a mask with one channel, not {volume}. Give each channel on its own.")
    *outer, height, width = volume.shape[1:]
    rows = max(1, _BAND_BYTES // (width * volume.dtype.itemsize))

    def bands(*z: int) -> Iterator[np.ndarray]:
        for top in range(0, height, rows):
            band = volume[0, *z, top : top + rows]
            if band.dtype.kind == "f" and (np.rint(band) != band).any():
                raise UsageError(f"to_rle: {volume} holds fractions or NaN. Threshold the scores first.")
            yield band != 0

    texts = [text_of_edges(edges_of_bands(bands(*z), (height, width), by_columns)) for z in np.ndindex(*outer)]
    return texts if outer and (len(texts) > 1 or isinstance(mask, Volume)) else texts[0]


def is_by_columns(order: Any) -> bool:
    if order not in ("rows", "columns"):
        raise UsageError(f'order= is "rows" if pixel 2 is right of pixel 1, or "columns" if below it; not {order!r}.')
    return order == "columns"


def size_of_grid(like: Any, argument: str = "like") -> Shape:
    """(Z, Y, X), of a Volume or a shape."""
    try:
        size = like.shape[1:] if isinstance(like, Volume) else tuple([operator.index(n) for n in like])
    except TypeError:
        size = ()
    if len(size) not in (2, 3) or min(size) < 1 or math.prod(size) > 1e18:
        raise UsageError(f"{argument} is a Volume, (Y, X) or (Z, Y, X), not {like!r:.80}.")
    return (1, *size)[-3:]


def label_dtype(largest: int) -> np.dtype:
    """Not uint16, on which torch does little."""
    return np.dtype(np.uint8 if largest < 2**8 else np.int16 if largest < 2**15 else np.int32)


def drawn(name: str, like: Any, layers: Sequence[Shapes], files: tuple[File, ...] = (), largest: int = 0) -> Volume:
    """A label map on the grid of a Volume or a shape, of the smallest dtype that holds its labels and `largest`."""
    size = size_of_grid(like)
    dtype = label_dtype(max([largest, *(int(layer.values.max(initial=0)) for layer in layers)]))
    scratch = max([layer.scratch(size[2]) for layer in layers], default=0)
    meta = {"format": "shapes"}
    if isinstance(like, Volume):
        meta |= {key: value for key, value in like.meta.items() if key == "unit"}
        header = Header((1, *size), dtype, like.ndim == 3, like._spacing, like.affine, meta, scratch=scratch)
    else:
        header = Header((1, *size), dtype, len(like) == 2, meta=meta, scratch=scratch)
    reader = DrawnReader(name, header, [layers], files)
    geometry = (dtype.str, header.planar, header.spacing, None if header.affine is None else header.affine.tobytes())
    volume = from_reader(reader, ("shapes", reader.digest, geometry), label_map=True)
    return volume._but(geometry=like._geometry) if isinstance(like, Volume) else volume


def _warn(message: str) -> None:
    warnings.warn(message, VoxfeedWarning, stacklevel=3)
