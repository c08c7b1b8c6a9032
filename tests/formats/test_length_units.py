import pytest

from voxfeed.formats.length_units import common_unit, conversion, parse_length


@pytest.mark.parametrize(
    ("spellings", "unit", "factor"),
    [
        (["mm", "MM", " millimetres ", "Millimeter"], "mm", 1),
        (["um", "\u00b5m", "\u03bcm", "\\u00B5m", "micron", "Microns", "micrometer"], "um", 1),
        (["nm", "nanometers"], "nm", 1),
        (["\u00c5", "\u212b", "Angstroms", "\u00c5ngstr\u00f6m"], "angstrom", 1),
        (["m", "metre", "meters"], "m", 1),
        (["cm", "centimeter"], "mm", 10),
        (["inch", "inches", "in"], "mm", 25.4),
        (["pm"], "angstrom", 0.01),
        (["Mm"], "m", 1e6),
    ],
)
def test_spellings_of_a_length(spellings, unit, factor):
    assert {parse_length(spelling) for spelling in spellings} == {(unit, factor)}


@pytest.mark.parametrize("spelling", ["pixel", "", "ms", "s", "mas", "deg", "second", None, 3])
def test_other_units_are_no_length(spelling):
    assert parse_length(spelling) is None


def test_axes_are_brought_to_the_first_known_unit():
    assert common_unit(["nm", "nm", "micron"]) == ("nm", (1, 1, 1000))
    assert common_unit([None, "cm", "um"]) == ("mm", (1, 10, 0.001))
    assert common_unit(["pixel", None]) == (None, (1, 1))
    assert conversion("m", "angstrom") == 1e10
