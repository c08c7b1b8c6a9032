"""Which pages of which files make the image that was asked for.

tifffile reads past damage: it logs it, drops pages or fills them with zeros. Here each of those is an error.
"""

import contextlib
import contextvars
import json
import logging
import math
import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from voxfeed.errors import ReadError
from voxfeed.formats.reader import naming_errors
from voxfeed.formats.sources import file_source
from voxfeed.formats.tiff import ome
from voxfeed.io.files import File
from voxfeed.io.listing import some_names
from voxfeed.util.windows import Shape

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SIDE_PICTURES = ("thumbnail", "label", "macro", "overview")
# Sample size and format, the description, and where strips, tiles, JPEG tables and the palette are.
_VITAL_TAGS = {258, 270, 273, 279, 320, 324, 325, 339, 347}
_parsing = contextvars.ContextVar("parsing", default=False)
# While it parses for voxfeed, tifffile's log would only repeat our errors, or quote tags that are not used.
logging.getLogger("tifffile").addFilter(lambda record: not _parsing.get())


class Choice(NamedTuple):
    """An image of a TIFF file. `alone` ignores the other files of an OME set."""

    file: File
    series: str | int | None
    level: int
    alone: bool


class Level(NamedTuple):
    """tifffile's pages, in the C order of `shape`. In a `run`, there is one page, and the others' data follows its."""

    pages: list[Any]
    shape: Shape
    axes: str
    run: bool = False


class Image(NamedTuple):
    """number: its place among the file's series. full: its first page at level 0."""

    tiff: Any
    number: int
    levels: int
    full: Any
    level: Level


@contextlib.contextmanager
def chosen_image(choice: Choice) -> Iterator[Image]:
    with naming_errors(choice.file.path), contextlib.ExitStack() as stack:
        stack.callback(_parsing.reset, _parsing.set(True))
        follows_set = not choice.alone and not choice.file.is_remote  # tifffile looks for the others on disk
        tiff = _parse(stack, choice.file, _multifile=follows_set)
        if follows_set and (described_in := ome.metadata_file(tiff)):
            source = file_source(described_in)
            assert source.file
            if source.head.startswith(SIGNATURES):
                tiff = _parse(stack, source.file)
            else:
                tiff = _parse(stack, choice.file, omexml=ome.for_member(source.file, choice.file))
        ome.refuse_vast_counts(choice.file.path, tiff)
        groups = _groups(tiff)
        number = _chosen_number(choice, groups)
        group = groups[number]
        levels = min(len(series.levels) for series in group)
        if choice.level >= levels:
            raise ReadError(f"{choice.file.path}: has no level={choice.level}. Its levels run from 0 to {levels - 1}.")
        level = _level(choice, tiff, [series.levels[choice.level] for series in group])
        yield Image(tiff, number, levels, group[0].keyframe, level)


def is_lone_page(image: Image) -> bool:
    """Whether the image is the file's only page, and would be whatever else the file held."""
    tiff, page = image.tiff, image.full
    if len(tiff.pages) > 1 or page.subifds or page.is_ndpi or tiff.is_ome or image.level.pages != [page]:
        return False
    series = tiff.series[0]
    is_plain = series.kind in ("generic", "uniform", "shaped", "imagej") and series.size == page.size
    return is_plain and _declared_pages(tiff, series) <= 1


def _parse(stack: contextlib.ExitStack, file: File, **options: Any) -> Any:
    import tifffile

    stream = stack.enter_context(file.open())
    stack.enter_context(naming_errors(file.path))  # or an OSError of the parser would pass for one of the disk
    tiff = stack.enter_context(tifffile.TiffFile(stream, **options))
    if not tiff.pages or not _directories_are_whole(tiff):
        raise _truncated(file)
    return tiff


def _directories_are_whole(tiff: Any) -> bool:
    """Follows the chain of page directories to its proper end."""
    if tiff.is_ndpi or (tiff.is_scanimage and not tiff.is_bigtiff):
        return True  # their offsets overflow by design
    form, handle, first = tiff.tiff, tiff.filehandle, tiff.pages.first
    offset, seen = first.offset, set()
    while offset:
        if offset in seen or offset + form.tagnosize > handle.size:
            return False
        seen.add(offset)
        handle.seek(offset)
        size = struct.unpack(form.tagnoformat, handle.read(form.tagnosize))[0] * form.tagsize
        if offset + form.tagnosize + size + form.offsetsize > handle.size:
            return False
        entries = handle.read(size)
        if offset == first.offset:
            codes = {code for (code,) in struct.iter_unpack(f"{tiff.byteorder}H{form.tagsize - 2}x", entries)}
            if any(code not in first.tags for code in codes & _VITAL_TAGS):
                return False
        (offset,) = struct.unpack(form.offsetformat, handle.read(form.offsetsize))
    return True


def _groups(tiff: Any) -> list[list[Any]]:
    """tifffile's series, with those joined that are only pages of one size, written or compressed one by one."""
    if pile := _pile(tiff):
        return [[pile]]
    groups: dict[Any, list[Any]] = {}
    for number, series in enumerate(tiff.series):
        page = series.keyframe
        loose = series.kind == "generic" or (series.kind == "shaped" and not series.name and series.size == page.size)
        key = _kind_of(page) if loose else number
        groups.setdefault(key, []).append(series)
    return list(groups.values())


def _pile(tiff: Any) -> Any:
    """Many pages of one size and without metadata, as one series.

    tifffile takes quadratic time for these, or looks at three pages and decodes the others as if they were alike.
    """
    import tifffile

    first = tiff.pages.first
    if len(tiff.pages) == 1 or first.subifds:
        return None
    if first.is_shaped:
        second = tiff.pages[1].aspage()
        if second.description != first.description or first.description != json.dumps({"shape": first.shape}):
            return None
    else:
        with contextlib.suppress(RuntimeError):  # what it took for uniform has a page of another size
            if tiff.series[0].kind != "uniform":
                return None
    tiff.pages.useframes = False
    pages = [page.aspage() for page in tiff.pages]
    if len({(_kind_of(page), page.shaped_description) for page in pages}) == 1:
        return tifffile.TiffPageSeries(pages, (len(pages), *first.shape), first.dtype, "I" + first.axes, kind="pile")
    tiff.is_uniform = False
    vars(tiff).pop("series", None)
    return None


def _kind_of(page: Any) -> tuple:
    return page.shape, page.axes, page.dtype, page.is_reduced, page.is_mask


def _chosen_number(choice: Choice, groups: list[list[Any]]) -> int:
    names = [group[0].name for group in groups]
    wanted = choice.series
    if wanted is None:
        largest = max(groups, key=lambda group: group[0].keyframe.size)
        main = [number for number, group in enumerate(groups) if group is largest or not _is_aside(group, largest)]
        if len(main) == 1:
            return main[0]
    elif wanted and names.count(wanted) == 1:
        return names.index(wanted)
    elif str(wanted).isdecimal() and int(wanted) < len(groups):
        return int(wanted)
    listing = [
        f"{number}: {f'{group[0].name!r} ' if group[0].name else ''}{_shape_of(group)} {group[0].dtype}"
        for number, group in enumerate(groups[:12])
    ]
    problem = "holds" if wanted is None else f"has no series={wanted!r}. It holds"
    raise ReadError(
        f"{choice.file.path}: {problem} {len(groups)} series ({'; '.join(listing)}). Pick one, as in series=0."
    )


def _shape_of(group: list[Any]) -> Shape:
    return group[0].shape if len(group) == 1 else (sum(map(len, group)), *group[0].keyframe.shape)


def _is_aside(group: list[Any], largest: list[Any]) -> bool:
    """Whether it is a thumbnail, a slide's label, a transparency mask or the like."""
    series, page, main = group[0], group[0].keyframe, largest[0].keyframe
    if page.is_reduced or page.is_mask or (series.name.lower() in _SIDE_PICTURES and page.size < main.size):
        return True
    small = 4 * page.imagewidth <= main.imagewidth and 4 * page.imagelength <= main.imagelength
    at_an_end = page.index in (0, len(page.parent.pages) - 1)
    return small and at_an_end and page.bitspersample == 8 and not series.name and len(group) == len(series) == 1


def _level(choice: Choice, tiff: Any, parts: list[Any]) -> Level:
    series, page = parts[0], parts[0].keyframe
    if len(parts) > 1:
        return _plain(sorted((page for part in parts for page in part), key=lambda page: page.treeindex))
    count = series.size // page.size
    declared = max(count, _declared_pages(tiff, series))
    if count == declared > 1 and _is_run(series):
        return Level([page], series.shape, series.axes, run=True)
    if series.is_truncated and len(tiff.series) > 1:
        raise _truncated(choice.file)
    present = []
    with contextlib.suppress(IndexError):
        for found in series if count == declared and not series.is_truncated else tiff.pages:
            present += [] if found is None else [found]
    if len(present) == declared == count and _ends_with(series.shape, page.shape):
        return Level(present, series.shape, series.axes)
    if len(present) < declared:
        if _is_cut_run(choice, tiff):
            raise _truncated(choice.file)
        if (len(present) > 1 or series.kind == "ome") and not choice.alone:
            read = {found.parent.filehandle.path for found in present}
            lost = [path for path in ome.member_files(tiff) if path not in read and os.path.realpath(path) not in read]
            raise _unfinished(choice.file, len(present), declared, lost)
    # The description was copied from another image, as tools do when they crop a stack or split it.
    return _plain([found.aspage() for found in present])


def _is_run(series: Any) -> bool:
    """Whether the data of all pages is one raw block, so that their directories need not be read, or exist."""
    if series.is_multifile or series.dataoffset is None:
        return False
    page = series.keyframe
    pages, end = page.parent.pages, series.dataoffset + series.nbytes
    interrupted = page.treeindex[0] + 1 < len(pages) and series.dataoffset < pages[page.treeindex[0] + 1].offset < end
    return end <= page.parent.filehandle.size and not interrupted


def _declared_pages(tiff: Any, series: Any) -> int:
    """What the description of a file's only series claims, where tifffile has had to make do with less."""
    page = series.keyframe
    if series.kind not in ("generic", "shaped") or len(tiff.series) > 1 or series is not tiff.series[0]:
        return 0
    if series.kind == "generic":
        return (tiff.imagej_metadata or {}).get("images", 0)
    shape = tuple(tiff.shaped_metadata[0]["shape"])
    return math.prod(shape) // page.size if _ends_with(shape, page.shape) else 0


def _is_cut_run(choice: Choice, tiff: Any) -> bool:
    """Whether a lone page that claims more planes is followed by part of them, rather than by nothing."""
    page = tiff.pages.first
    if len(tiff.pages) > 1 or not page.is_final:
        return False
    return page.offset < page.dataoffsets[0] and page.dataoffsets[0] + page.nbytes + 1 < choice.file.size


def _plain(pages: list[Any]) -> Level:
    page = pages[0].keyframe
    if len(pages) == 1:
        return Level(pages, page.shape, page.axes)
    return Level(pages, (len(pages), *page.shape), "I" + page.axes)


def _ends_with(shape: Shape, end: Shape) -> bool:
    shape, end = (tuple(n for n in sizes if n > 1) for sizes in (shape, end))
    return math.prod(end) == 1 or shape[-len(end) :] == end


def _unfinished(file: File, present: int, declared: int, lost: list[str]) -> ReadError:
    if file.is_remote and lost:
        return ReadError(
            f"{file.path}: is one file of an OME set, and a set is not followed on a server. "
            "Pass a list of the URLs to read their own pages, or download the set."
        )
    cause = f"{some_names(lost)} is missing or damaged" if lost else "the file is truncated or was left unfinished"
    return ReadError(
        f"{file.path}: has {present} of the {declared} planes that its metadata declares: {cause}. "
        "Restore them, or pass a list of files to read only their own pages."
    )


def _truncated(file: File) -> ReadError:
    return ReadError(f"{file.path}: the file is truncated or damaged: some of its pages are cut off. Copy it again.")
