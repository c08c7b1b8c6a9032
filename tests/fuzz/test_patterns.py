"""Any pattern gives samples or a VoxfeedError, and finds what glob finds."""

import contextlib
import glob
import os
import re

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st

import voxfeed as vf
from tests.fuzz.effort import for_all, untimed_in_a_soak
from voxfeed.datasets.records.patterns import Pattern, list_folder

pytestmark = [*untimed_in_a_soak, pytest.mark.filterwarnings("ignore::voxfeed.VoxfeedWarning")]

FILES = ["7.npy", "007.npy", "a_7.npy", "%s.npy", "{a}.npy", "é.npy", "a/7.npy", "a/a/-1.npy", "7/a_a.npy", "a" * 200]
SPECS = [
    "d",
    "03d",
    ".1f",
    "s",
    ">4",
    "x",
    "c",
    "%",
    ",d",
    "{b}",
    "999999999999d",
    ".999999999999f",
    "\0>9",
    "nonsense",
]
FIELDS = ["{a}", "{b}", "{}", "{0}", "{a!r}", "{a.b}", "{a[", *(f"{{a:{spec}}}" for spec in SPECS)]
PLAIN = ["/", "a", "7", "_", ".npy", "%s", "é", "*", "?"]
ODD = ["**", "{", "}", "{{", "}}", "[", "\\", "\0", "\n", "\ud800", "\udc80", "x" * 300, "*a" * 12]
VALUES = [
    7,
    -1,
    10**30,
    7.0,
    1e300,
    float("inf"),
    True,
    None,
    "007",
    "a",
    "a/7",
    "*",
    "\0",
    "\ud800",
    b"7",
    [7],
    "x" * 300,
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("patterns")
    for name in FILES:
        (path := root / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        with open(path, "wb") as stream:
            np.save(stream, np.zeros((2, 2)))
    return root


def patterns(*pieces):
    """All stay under the root."""
    piece = st.one_of(*map(st.sampled_from, pieces))
    return st.lists(piece, min_size=1, max_size=6).map(lambda pieces: "data/" + "".join(pieces))


def test_any_pattern_gives_samples_or_an_error(root):
    def check(pattern, partner, value):
        for source in (
            lambda: vf.from_files({"image": pattern}, root=root),
            lambda: vf.from_files({"image": "data/{a}.npy", "mask": partner}, root=root),
            lambda: vf.from_table({"a": [value], "b": [7]}, {"image": pattern}, root=root),
        ):
            with contextlib.suppress(vf.VoxfeedError):
                assert source().lazy(0)["image"].shape[-2:] == (2, 2)

    anything = patterns(PLAIN, PLAIN, FIELDS, ODD)
    for_all(check, anything, anything, st.sampled_from(VALUES), examples=150)


def test_wildcards_match_as_in_glob(root):
    def check(pattern):
        assume("**" not in pattern and "//" not in pattern and not pattern.endswith("/"))
        found = [path for _, path in Pattern(pattern, os.path.join(root, "")).matches(list_folder)]
        assert sorted(found) == sorted(path.replace("/", os.sep) for path in glob.glob(os.path.join(root, pattern)))

    for_all(check, patterns(PLAIN, ["*", "*/", "?*"]), examples=100)


def test_the_fields_of_a_match_give_its_path_again(root):
    def check(text):
        pattern = Pattern(text, os.path.join(root, ""))
        for values, path in pattern.matches(list_folder):
            assert pattern.fill(values) == path and os.path.exists(path)

    for_all(check, patterns(["/", "a", "7", "_", ".npy", "%s", "{{a}}"], ["{a}", "{b}"]), examples=100)


def test_many_wildcards_do_not_backtrack(root):
    with pytest.raises(vf.VoxfeedError, match="matches nothing"):
        vf.from_files({"image": "data/" + "*a" * 30 + "*b"}, root=root)


@pytest.mark.parametrize("spec", ["03d", "%", "999999999999d"])
def test_a_format_that_a_partner_cannot_take(root, spec):
    with pytest.raises(vf.VoxfeedError, match=re.escape(f":{spec}")):
        vf.from_files({"image": "data/{a}.npy", "mask": f"data/{{a:{spec}}}.npy"}, root=root)
