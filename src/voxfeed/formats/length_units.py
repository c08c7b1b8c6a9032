"""Units of length: from a file's spelling to one of the five that `meta["unit"]` may hold."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_ANGSTROMS = {"angstrom": 1, "nm": 10, "um": 10**4, "mm": 10**7, "m": 10**10}
UNITS = tuple(_ANGSTROMS)


class Length(NamedTuple):
    """One of a file's units is `factor` times `unit`, which is among UNITS."""

    unit: str
    factor: float


# Spellings are lower case and singular, with "meter" for "metre".
_SPELLINGS = {
    ("fm", "femtometer"): Length("angstrom", 1e-5),
    ("pm", "picometer"): Length("angstrom", 0.01),
    ("angstrom", "angstroem", "ångström", "ångstrom", "ang", "å", "a", "\\u00c5", "\\u212b"): Length("angstrom", 1.0),
    ("nm", "nanometer"): Length("nm", 1.0),
    # ImageJ writes the escape, as six characters. The letter is Greek mu, which NFKC makes of the micro sign.
    ("um", "\u03bcm", "\u03bc", "\\u00b5m", "\\u03bcm", "micron", "micrometer"): Length("um", 1.0),
    ("thou", "mil"): Length("um", 25.4),
    ("mm", "millimeter"): Length("mm", 1.0),
    ("cm", "centimeter"): Length("mm", 10.0),
    ("dm", "decimeter"): Length("mm", 100.0),
    ("in", "inch", "inche"): Length("mm", 25.4),
    ("ft", "foot", "feet"): Length("m", 0.3048),
    ("yd", "yard"): Length("m", 0.9144),
    ("m", "meter"): Length("m", 1.0),
    ("dam", "decameter"): Length("m", 10.0),
    ("hm", "hectometer"): Length("m", 100.0),
    ("km", "kilometer"): Length("m", 1e3),
    ("mi", "mile"): Length("m", 1609.344),
    ("megameter",): Length("m", 1e6),
}
_LENGTHS = {spelling: length for spellings, length in _SPELLINGS.items() for spelling in spellings}


def parse_length(spelling: Any) -> Length | None:
    """None for whatever is not a known unit of length, such as "pixel", "ms", "deg" or None."""
    if not isinstance(spelling, str):
        return None
    word = unicodedata.normalize("NFKC", spelling).strip().replace("Mm", "megameter").lower().replace("metre", "meter")
    return _LENGTHS.get(word.removesuffix("s") if len(word) > 4 else word)


def conversion(unit: str, into: str) -> float:
    """What a length in `unit` is multiplied by to be in `into`. Both are among UNITS."""
    return _ANGSTROMS[unit] / _ANGSTROMS[into]


def common_unit(spellings: Sequence[Any]) -> tuple[str | None, tuple[float, ...]]:
    """One unit for several axes, and what each axis's lengths are multiplied by to be in it.

    The first axis with a known unit decides, so give X first. An axis without one keeps its numbers.
    """
    lengths = [parse_length(spelling) for spelling in spellings]
    if (unit := next((length.unit for length in lengths if length), None)) is None:
        return None, (1.0,) * len(lengths)
    return unit, tuple([length.factor * conversion(length.unit, unit) if length else 1.0 for length in lengths])


def unit_of(meta: Mapping[str, Any]) -> str | None:
    """A reader of the user's own may put anything there."""
    return unit if (unit := meta.get("unit")) in UNITS else None


def unit_meta(unit: str | None) -> dict[str, str]:
    """To be joined to a header's meta, where an unknown unit is absent."""
    return {"unit": unit} if unit else {}
