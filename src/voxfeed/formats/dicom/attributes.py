"""Any attribute of a frame, for `tags=` and `display=`. They may identify a patient, so the index never holds them."""

import difflib
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

from voxfeed.errors import UsageError
from voxfeed.formats.channel_meta import ByPlane
from voxfeed.formats.dicom import tags
from voxfeed.formats.dicom.decoding import read_dataset
from voxfeed.formats.dicom.encoding import Encoding
from voxfeed.io.files import File

_HEX = re.compile(r"\(?([0-9a-f]{4})[,|]? *([0-9a-f]{4})\)?", re.IGNORECASE)


def tags_of(asked: Any) -> tuple[int, ...]:
    """What the user gave for `tags=`, in one form, since it goes into the keys of caches."""
    if asked is None:
        return ()
    is_one = isinstance(asked, str) or not isinstance(asked, Iterable)
    is_pair = isinstance(asked, tuple) and len(asked) == 2 and all(type(n) is int and n <= 0xFFFF for n in asked)
    return tuple(sorted(set(map(_tag_of, [asked] if is_one or is_pair else asked))))


def _tag_of(asked: Any) -> int:
    from pydicom.datadict import keyword_dict
    from pydicom.tag import Tag

    if isinstance(asked, str) and (digits := _HEX.fullmatch(asked)):
        return int(digits[1] + digits[2], 16)
    try:
        tag = keyword_dict[asked] if isinstance(asked, str) else operator.index(Tag(asked))
    except (KeyError, ValueError, TypeError, OverflowError):
        near = difflib.get_close_matches(str(asked), list(keyword_dict), 1)
        raise UsageError(
            f"tags= has {asked!r}, which is no DICOM attribute. {f'Did you mean {near[0]!r}? ' if near else ''}"
            'Give a keyword such as "SliceThickness", or a number such as (0x0018, 0x0050).'
        ) from None
    if tag in tags.PIXELS:
        raise UsageError(f"tags= has {asked!r}, which are the voxels. Leave it out, and use .read().")
    return int(tag)


def name_of(tag: int) -> str:
    from pydicom.datadict import keyword_for_tag

    return keyword_for_tag(tag) or f"{tag:08X}"


def frame_attributes(
    file: File, encoding: Encoding, frames: Iterable[int], wanted: Sequence[int]
) -> dict[int, dict[int, Any]]:
    """Plain values, by frame and then by tag. A frame's own come before those that all share."""
    # Other elements say what a private one means, and whether a number has a sign.
    creators = [tag & 0xFFFF_0000 | tag >> 8 & 0xFF for tag in wanted if tag >> 16 & 1]
    needed = [*wanted, *creators, tags.PIXEL_REPRESENTATION, tags.SHARED_GROUPS, tags.FRAME_GROUPS]
    dataset = read_dataset(file, encoding, needed)
    common = _found([dataset.file_meta, dataset], wanted)
    for shared in dataset.get("SharedFunctionalGroupsSequence") or ():
        common |= _found(_groups(shared), wanted)
    own = dataset.get("PerFrameFunctionalGroupsSequence")
    return {frame: common | _found(_groups(own[frame]), wanted) if own else common for frame in frames}


def _groups(item: Any) -> list[Any]:
    inner = [element.value[0] for element in item if element.VR == "SQ" and len(element.value) == 1]
    return [*[nested for group in inner for nested in _groups(group)], item]


def _found(datasets: list[Any], wanted: Sequence[int]) -> dict[int, Any]:
    return {tag: _plain(own[tag].value) for own in datasets for tag in wanted if tag in own and not own[tag].is_empty}


def _plain(value: Any) -> Any:
    from pydicom import Dataset

    if isinstance(value, Dataset):
        return {name_of(element.tag): None if element.is_empty else _plain(element.value) for element in value}
    kind: Any
    for kind in (str, bytes, int, float):
        if isinstance(value, kind):
            return kind(value)
    return list(map(_plain, value)) if isinstance(value, Sequence) else str(value)


def attribute_meta(planes: list[dict[int, Any] | None], depth: int, wanted: Sequence[int]) -> dict[str, Any]:
    """One value, or one for each slice where they differ, or one for each plane where channels differ too."""
    meta = {}
    for tag in wanted:
        values = [plane.get(tag) for plane in planes if plane is not None]
        if all(value == values[0] for value in values):
            meta[name_of(tag)] = values[0]
        else:
            values = [None if plane is None else plane.get(tag) for plane in planes]
            is_by_slice = values == values[:depth] * (len(planes) // depth)
            meta[name_of(tag)] = values[:depth] if is_by_slice else ByPlane(values)
    return meta
