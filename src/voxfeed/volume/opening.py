"""Making Volumes: from a source, or from other Volumes."""

import hashlib
import os
import uuid
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from voxfeed.errors import ReadError, UsageError
from voxfeed.formats.affines import disagreement, is_of_spacing, is_usable, spacing_of
from voxfeed.formats.array import as_numpy
from voxfeed.formats.channel_meta import joined_channel_meta, picks_of, without_channel_meta
from voxfeed.formats.dicom import PlacedReader, tags_of
from voxfeed.formats.length_units import unit_meta, unit_of
from voxfeed.formats.like import Like
from voxfeed.formats.opening import open_reader
from voxfeed.formats.picked import unpicked
from voxfeed.formats.reader import Header, Options, Reader
from voxfeed.io.files import any_remote
from voxfeed.io.paths import absolute
from voxfeed.memory.memo import Memo
from voxfeed.memory.sizes import MIB
from voxfeed.util.tags import tag_name
from voxfeed.util.warning import warn_once
from voxfeed.volume.geometry import Geometry
from voxfeed.volume.grids import common_grid
from voxfeed.volume.masks import warn_of_alpha
from voxfeed.volume.plan.remote import RemoteSource
from voxfeed.volume.plan.sources import Source
from voxfeed.volume.plan.steps import from_source, joined
from voxfeed.volume.plan.workspace import common_cache
from voxfeed.volume.volume import Volume

_opened = Memo(32 * MIB)
_option_texts = Memo(MIB // 4)


def open(
    source: Any,
    *,
    label_map: bool = False,
    target: bool = False,
    series: str | int | None = None,
    key: str | int | Sequence[str | int] | None = None,
    level: int = 0,
    axes: str | None = None,
    channels: int | None = None,
    c: int | str | Sequence[int | str] | slice | None = None,
    t: int | Sequence[int] | slice | None = None,
    spacing: Sequence[float] | float | None = None,
    affine: Any = None,
    allow_uneven: bool = False,
    tags: Any = None,
    display: bool = False,
    like: Volume | None = None,
) -> Volume:
    """Opens a file, a folder, a glob, a list of slice files, a URL or an array, reading only headers.

    label_map: values are classes, so geometry takes the nearest voxel and intensity steps leave them alone.
    target: a heat map, dose or clean image, which is interpolated as an image and left alone by intensity steps.
    series, key, level: pick one of several series, datasets or pyramid levels.
    axes: names the stored axes, such as "CYX", "YXC" or "XYZ".
    channels: 3 or 1 converts grey, palette and RGBA pictures.
    c, t: pick channels, by number or name, and time points. No others are read.
    spacing, affine: replace the geometry in the file. Spacing is in the order of the shape, without C. A Volume as
        `affine` lends all of its geometry.
    allow_uneven: accepts missing slices and uneven steps between slices.
    tags: DICOM attributes to put into `meta`, by keyword or number.
    display: applies DICOM's VOI and MONOCHROME1, which gives 0 to 1, or a picture's EXIF orientation.
    like: the image on whose grid a SEG or RTSTRUCT is given, with one channel for each name in `key`.
    """
    if label_map and target:
        raise UsageError("Write label_map=True for classes, or target=True for values to interpolate, but not both.")
    options = Options(
        series,
        _key_of(key),
        level,
        axes,
        channels,
        allow_uneven,
        tags=tags_of(tags),
        display=bool(display) and not label_map,
        upright=bool(display),
        like=_like(like),
        c=picks_of("c", c),
        t=picks_of("t", t),
    )
    if isinstance(source, Volume):
        if options not in (Options(), Options(channels=source.shape[0])):
            raise UsageError(f"{source._name} is open already. Give these options where it is first opened.")
        volume = _as_label_map(source) if label_map else source
    else:
        reader = open_reader(source, options)
        label_map = label_map or like is not None or isinstance(unpicked(reader), PlacedReader)
        volume = from_reader(reader, _identity(reader, options), label_map, _grid_name(reader, options))
        if label_map:
            _warn_of_fractional_labels(volume)
            warn_of_alpha(volume)
    volume = as_target(volume) if target else volume
    return volume if spacing is None and affine is None else _with_geometry(volume, spacing, affine)


def _key_of(key: Any) -> Any:
    if isinstance(key, str) or not isinstance(key, Iterable):
        return key
    keys = tuple([one.item() if isinstance(one, np.generic) else one for one in key])
    if isinstance(key, Set | Mapping) or not keys or not all(isinstance(one, str | int) for one in keys):
        raise UsageError(f"key={key!r} is no list of names. Give one for each channel, as in key=['Liver', 'GTV'].")
    return keys


def _like(image: Any) -> Like | None:
    if image is not None and not isinstance(image, Volume):
        raise UsageError(f"like= takes a Volume, as in like=vf.open(path), not {image!r:.80}.")
    return None if image is None else Like.of(image._name, header_of(image), reader_of(image))


def header_of(volume: Volume) -> Header:
    """Its grid and meta as they are now, after any steps."""
    shape = (volume.shape[0], *(1, *volume.shape[1:])[-3:])
    return Header(shape, volume.dtype, volume._planar, volume._spacing, volume._affine, volume._meta)


def reader_of(volume: Volume) -> Reader:
    """The first that it reads from."""
    return volume._plan.sources()[0].reader


def from_reader(reader: Reader, key: Hashable, label_map: bool, grid_name: str | None = None) -> Volume:
    header = reader.header
    if header.unit:
        common_cache.forget_with(reader, key)
    plan = from_source((RemoteSource if any_remote(reader.files) else Source)(reader, key))
    volume = Volume._of(
        plan, reader.name, header.planar, Geometry.of(header, grid_name or key), header.meta, False, key, False
    )
    return _as_label_map(volume) if label_map else volume


def _warn_of_fractional_labels(volume: Volume) -> None:
    """nibabel rescales floats that it saves as integers, so that the label 1 comes back as 0.996."""
    if any(term % 1 for term in volume._meta.get("rescale", ())):
        warn_once(
            "nearly whole labels",
            f"{volume._name}: its slope and intercept are {volume._meta['rescale']}, so its labels may not be whole "
            'numbers: 0.996 is not the class 1, and .long() makes it 0. Round them with vf.Cast("int16", keys=...).',
        )


def _as_label_map(volume: Volume) -> Volume:
    """Steps treat it differently from now on, so it gets a key of its own."""
    return volume._but(label_map=True, target=False, key=volume._key and (volume._key, "label map"))


def as_target(volume: Volume) -> Volume:
    if volume._target:
        return volume
    return volume._but(label_map=False, target=True, key=volume._key and (volume._key, "target"))


def open_remembered(source: Any, **options: Any) -> Volume:
    """As `open`, without parsing headers again while the files stay as they were."""
    paths = source if isinstance(source, tuple | list) else (source,)
    like = getattr(options.get("like"), "_key", ())
    if like is None or not all(isinstance(path, str | os.PathLike) for path in paths):
        return open(source, **options)
    names = tuple(map(absolute, paths))
    # A folder's time changes when a file is added or removed.
    folders = {path if os.path.isdir(path) else os.path.dirname(path) for path in names[:1]}
    key = (names, paths is source, repr(sorted(options.items())), like, *map(_modified, folders))
    volume = _opened.get(key)
    if volume is None or not _is_unchanged(volume):
        volume = open(source, **options)
        reader = reader_of(volume)
        _opened.put(key, volume, 4608 + 400 * len(reader.files) + reader._held_bytes)
    return volume


def forget_opened() -> None:
    """Makes `open_remembered` look afresh. A Zarr chunk can change without any sign that is cheap to check."""
    _opened.clear()


def concat(volumes: Iterable[Volume]) -> Volume:
    """Joins volumes that lie on one grid along C, without reading them."""
    parts = list(volumes) if isinstance(volumes, Iterable) else []
    if not parts or not all(isinstance(part, Volume) for part in parts):
        raise UsageError("concat takes a list of Volumes, as in vf.concat([vf.open(a), vf.open(b)]).")
    unlike = {"_planar": "a 2D image to a 3D one", "_label_map": "a label map to an image"}
    for differs, kinds in (unlike | {"_target": "a target to an image"}).items():
        if len({getattr(part, differs) for part in parts}) > 1:
            raise UsageError(f"concat cannot join {kinds}: {parts}.")
    reference = common_grid(dict(enumerate(parts)), "concat")
    keys = tuple(part._key for part in parts)
    return reference._but(
        plan=joined([part._plan for part in parts]),
        name=" + ".join(dict.fromkeys(part._name for part in parts)),
        meta=without_channel_meta(reference._meta) | joined_channel_meta([(p.shape[0], p._meta) for p in parts]),
        key=None if None in keys else ("concat", keys),
    )


def _identity(reader: Reader, options: Options) -> str:
    """It goes into the keys of caches, so its form is fixed."""
    if not reader.files or (reader.has_unlisted_files and not reader.files[0].is_remote):
        return uuid.uuid4().hex
    if (text := _option_texts.get(given := repr(vars(options)))) is None:  # it costs a fifth of opening a picture
        _option_texts.put(given, text := Options._tag.text(options), 0)
    files: list[tuple] = list(map(tuple, reader.files))
    described = f"({tag_name(type(reader))!r}, {reader.name!r}, {files!r}, {text})"
    return hashlib.blake2b(described.encode(errors="surrogateescape"), digest_size=16).hexdigest()


def _grid_name(reader: Reader, options: Options) -> str | None:
    """The same however a file's channels and values are read, so that it is known again when it is opened anew."""
    if not reader.files or options.like:
        return None
    chosen = options.series, options.key, options.level, options.axes, options.upright, reader.header.shape[1:]
    return f"{reader.files[0].path} {chosen}"


def _modified(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None


def _is_unchanged(volume: Volume) -> bool:
    """Of remote files only the first is asked about. Each read checks its own, and says so if that has changed."""
    files = reader_of(volume).files
    try:
        for file in files[:1] if files and files[0].is_remote else files:
            file.check()
    except ReadError:
        return False
    return True


def _numbers(value: Any) -> np.ndarray:
    """NaN for what is not numbers, which the caller then refuses."""
    try:
        return np.array(as_numpy(value), np.float64)
    except (TypeError, ValueError):
        return np.array(np.nan)


def _with_geometry(volume: Volume, spacing: Any, affine: Any) -> Volume:
    """What the user gives is evidence, whatever was doubted or lost."""
    geometry, meta = volume._geometry, volume._meta
    if isinstance(affine, Volume):
        if affine.shape[1:] != volume.shape[1:]:
            raise UsageError(
                f"{volume._name}: cannot take the geometry of {affine._name}, since their shapes are "
                f"{volume.shape} and {affine.shape}. Give affine= a 4 x 4 matrix."
            )
        geometry = affine._geometry
        meta = {name: value for name, value in meta.items() if name != "unit"} | unit_meta(unit_of(affine._meta))
    elif affine is not None:
        matrix = _numbers(affine)
        if matrix.shape != (4, 4) or not is_usable(matrix):
            raise UsageError(f"{volume._name}: affine= must be an invertible 4 x 4 matrix, not {affine!r}.")
        steps = tuple(np.linalg.norm(matrix[:3, :3], axis=0)[::-1].tolist())
        geometry = geometry.but(spacing=steps, affine=matrix, has_spacing=True, doubt=None, is_given=True, lost=None)
    if spacing is not None:
        geometry = _with_spacing(volume, geometry, spacing, affine is not None)
    matrix_bytes = None if geometry.affine is None else geometry.affine.tobytes()
    key = volume._key and (volume._key, "geometry", np.array(geometry.spacing).tobytes(), matrix_bytes)
    return volume._but(geometry=geometry, meta=meta, key=key)


def _with_spacing(volume: Volume, geometry: Geometry, spacing: Any, is_affine_given: bool) -> Geometry:
    given, steps, matrix = _numbers(spacing), np.array(geometry.spacing), geometry.affine
    if given.shape not in ((), (volume.ndim - 1,)) or not (np.isfinite(given) & (given > 0)).all():
        raise UsageError(
            f"{volume._name}: spacing={spacing!r} must be {volume.ndim - 1} positive numbers, in the order of "
            f"the shape {volume.shape} without C."
        )
    steps[volume._planar :] = given
    stated = tuple(steps.tolist())
    if matrix is not None and not (is_affine_given and disagreement(stated, spacing_of(matrix, stated), 2) is None):
        if is_affine_given:
            warn_once(
                "spacing= against affine=",
                f"{volume._name}: spacing={spacing!r} is not that of affine=, {geometry.spacing[volume._planar :]} in "
                "the order of the shape, so the affine is scaled to it. Give only one of the two.",
            )
        matrix = matrix * [*(steps / geometry.spacing)[::-1], 1]
    doubt = None if is_of_spacing(geometry.doubt) else geometry.doubt
    return geometry.but(spacing=stated, affine=matrix, has_spacing=True, doubt=doubt, lost=None)
