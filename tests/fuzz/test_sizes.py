"""Anything given as a size is a positive count of bytes or a UsageError."""

import contextlib
from fractions import Fraction

import pytest
from hypothesis import strategies as st

from tests.fuzz.effort import for_all, untimed_in_a_soak
from voxfeed.errors import UsageError
from voxfeed.memory.sizes import format_size, parse_size

pytestmark = untimed_in_a_soak

UNITS = {"": 1, "b": 1, "kB": 10**3, "KiB": 2**10, "M": 10**6, "mib": 2**20, "GB": 10**9, "Gi": 2**30, "TiB": 2**40}


def test_anything_is_a_size_or_refused():
    def check(size):
        with contextlib.suppress(UsageError):
            count = parse_size(size)
            assert type(count) is int and count >= 1 and format_size(count)

    near_sizes = st.text("0123456789.,-+e _kKmMgGtTiIbB\n٣\N{KELVIN SIGN}İ", max_size=8)
    numbers = st.one_of(
        st.integers(), st.floats(), st.fractions(), st.decimals(), st.integers(0, 999).map((10).__pow__)
    )
    for_all(check, st.one_of(near_sizes, numbers, st.binary(), st.none(), st.booleans()), examples=200, share=0.01)


def test_a_written_size_is_its_number_times_its_unit():
    def check(number, gap, unit):
        assert abs(parse_size(f"{number}{gap}{unit}") - Fraction(number) * UNITS[unit]) <= 1

    numbers = st.decimals(1, 4096, places=3)
    for_all(check, numbers, st.sampled_from(["", " "]), st.sampled_from(list(UNITS)), examples=100, share=0.01)


def test_an_integer_too_large_for_a_float_is_refused():
    with pytest.raises(UsageError, match="is not a size"):
        parse_size(10**400)
