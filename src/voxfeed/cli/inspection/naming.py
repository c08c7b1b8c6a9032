"""What the words of a path say."""

import re

_SUFFIX = re.compile(r"(\.ome)?\.[a-z][a-z0-9]{0,6}(\.gz)?$", re.IGNORECASE)
_LABEL = re.compile(
    r"(?<![a-z])(?:(?:ink)?labels?|seg(?:mentation)?s?|gt|ground_?truth|annotations?|masks?)(tr|ts|val?)?(?![a-z])"
)
_IMAGE = re.compile(r"(?<![a-z])(?:images?|imgs?|imaging|(?:surface_)?volumes?|scans?|raw)(tr|ts|val?)?(?![a-z])")
_WORD = re.compile(r"[^\W\d_]+|\d+")
MODALITY = r"t[12][a-z]{0,2}|flair|ct|mri?|pe?t|suv|adc|dwi|hbv"
VOLUME_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd")
Words = tuple[str, ...]


def suffix_of(path: str) -> str:
    found = _SUFFIX.search(path)
    return found.group().lower() if found else ""


def without_suffix(path: str) -> str:
    return _SUFFIX.sub("", path)


def words_of(path: str) -> Words:
    """What is left of a path without its suffix and the words for "image" and "label"."""
    return tuple(_WORD.findall(_IMAGE.sub(r"\1", _LABEL.sub(r"\1", without_suffix(path).lower()))))


def label_words(path: str) -> int:
    return len(_LABEL.findall(path.lower()))
