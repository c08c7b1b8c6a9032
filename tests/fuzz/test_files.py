"""A damaged file of any format gives an array or an error that names it: no crash, hang or vast allocation."""

import random
import re
import shutil
import warnings
from collections import Counter

from tests.fuzz.child import FINE
from tests.fuzz.effort import seeds, untimed_in_a_soak
from tests.fuzz.mutations import mutated
from tests.fuzz.samples import WRITERS, copy_of

pytestmark = untimed_in_a_soak

# The HDF5 library loops on a damaged heap of strings. docs/formats.md lists it under Limits.
_INSIDE_HDF5 = re.compile(r"most recent call first\):\s+File \S+/h5py/_hl/attrs\.py")


def damaged(samples, name, seed, folder):
    """The path to open, the options to open it with, and what was done to it."""
    rng = random.Random(f"{name} {seed}")
    path, files = copy_of(samples, name, folder)
    victim = rng.choice(files)
    data, how = mutated(victim.read_bytes(), rng)
    victim.write_bytes(data)
    return path, rng.choice([{}, {}, {"channels": 3}]), f"{victim.relative_to(folder)}: {how}"


def test_mutated_files(samples, child, tmp_path):
    for name in WRITERS:
        assert child.read(samples / name / name, {}, trusted=True) == ("read", ""), name
    faults, kinds = [], Counter()
    for seed in seeds(12, share=0.78):
        for name in WRITERS:
            path, options, how = damaged(samples, name, seed, tmp_path / f"{name}-{seed}")
            kind, detail = child.read(path, options)
            kinds[kind] += 1
            report = f"{kind}: {name}, seed {seed}, {options}, {how}. Kept as {path}\n{detail}"
            if kind in FINE:
                shutil.rmtree(path.parent)
            elif kind == "hang" and _INSIDE_HDF5.search(detail):
                warnings.warn(report, stacklevel=1)
            else:
                faults.append(report)
    print(dict(kinds))
    assert not faults, "\n\n".join(faults)
    assert min(kinds["read"], kinds["refused"]) > kinds.total() / 5, "the mutations are too mild or too harsh"
