"""How long the fuzzing goes on: a few fixed cases, or new ones for SOAK_SECONDS in all."""

import itertools
import os
import secrets
import time

import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

SOAK_SECONDS = float(os.environ.get("SOAK_SECONDS") or 0)
untimed_in_a_soak = [pytest.mark.timeout(0)] if SOAK_SECONDS else []


def seeds(count, share):
    """The first `count` seeds; in a soak, new ones for that share of its time."""
    if not SOAK_SECONDS:
        yield from range(count)
        return
    end = time.monotonic() + share * SOAK_SECONDS
    for number in itertools.count(secrets.randbelow(10**9)):
        yield number
        if time.monotonic() > end:
            return


def for_all(check, *strategies, examples, share=0.02):
    """Hypothesis prints the example that fails. They are small, so none is shrunk."""
    for number in seeds(1, share):

        @seed(number)
        @settings(max_examples=examples, phases=[Phase.generate])
        @given(st.tuples(*strategies))
        def holds(drawn):
            check(*drawn)

        holds()
