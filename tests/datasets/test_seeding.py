import functools
import random
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest
import torch

from voxfeed.datasets.seeding import globals_restored, own_generators, seed_globals

GLOBAL_GENERATOR = np.random.default_rng(0)


def draw():
    return [random.random(), random.gauss(0, 1), np.random.rand(), np.random.randn(), torch.randn(1).item()]


def each_kind():
    return [
        np.random.RandomState(0),
        np.random.RandomState(np.random.PCG64(0)),
        np.random.default_rng(0),
        np.random.Generator(np.random.Philox(0)),
        random.Random(0),
        torch.Generator(),
    ]


def draw_from(generators):
    return [
        torch.randn(1, generator=g).item()
        if isinstance(g, torch.Generator)
        else (g.gauss(0, 1) if isinstance(g, random.Random) else g.standard_normal())
        for g in generators
    ]


@pytest.fixture(autouse=True)
def untouched_generators():
    with globals_restored():
        yield


def test_a_seed_repeats_its_draws_though_a_gaussian_was_cached():
    generators = each_kind()
    runs = []
    for number in (2**63 - 1, 2**63 - 1, 0):
        seed_globals(number, generators)
        runs.append(draw() + draw_from(generators))
    assert runs[0] == runs[1]
    assert len(set(runs[0] + runs[2])) == 2 * len(runs[0])


def test_another_process_draws_the_same_and_imports_torch_late():
    script = (
        "import sys, random, numpy as np; from voxfeed.datasets.seeding import seed_globals;"
        "assert 'torch' not in sys.modules; seed_globals(7); import torch;"
        "print([random.random(), np.random.rand(), torch.rand(1).item()])"
    )
    seed_globals(7)
    expected = [random.random(), np.random.rand(), torch.rand(1).item()]
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(expected)


@pytest.mark.parametrize("shift", [0, 32, 50])
def test_streams_of_neighbouring_numbers_are_uniform_and_unrelated(shift):
    bits = []
    for number in range(3000):
        seed_globals(number << shift)
        bits.append([random.getrandbits(8), np.random.randint(256), torch.randint(256, ()).item()])
    bits = np.array(bits)
    assert np.abs(bits.mean(axis=0) - 127.5).max() < 6
    assert np.abs(np.corrcoef(np.hstack([bits[1:], bits[:-1]]).T) - np.eye(6)).max() < 0.08


def test_restoring_continues_every_stream_even_after_an_error():
    generators = each_kind()
    runs = []
    for disturb in (False, True):
        seed_globals(1, generators)
        draw(), draw_from(generators)  # leaves gaussians cached
        if disturb:
            with pytest.raises(KeyError), globals_restored(generators):
                seed_globals(2, generators)
                draw(), draw_from(generators)
                raise KeyError
        runs.append(draw() + draw_from(generators))
    assert runs[0] == runs[1]


def test_generators_are_found_wherever_code_keeps_them():
    class Randomizable:
        R = np.random.RandomState(1)

    class Slotted:
        __slots__ = ("rng", "unset")

    class Dataset(Randomizable):
        def __getitem__(self, index):
            return GLOBAL_GENERATOR.random()

    captured, bound = random.Random(), torch.Generator()
    dataset, slotted = Dataset(), Slotted()
    slotted.rng = np.random.default_rng()
    dataset.steps = {"a": [lambda: captured, functools.partial(print, g=bound)], "b": (slotted, dataset)}
    dataset.unwanted = [np.random.rand, random.randint, torch.default_generator, random.SystemRandom()]
    expected = [Randomizable.R, GLOBAL_GENERATOR, captured, bound, slotted.rng]
    assert sorted(map(id, own_generators(dataset))) == sorted(map(id, expected))


def test_the_walk_skips_data_and_runs_none_of_its_code():
    class Touchy:
        def __getattribute__(self, name):
            raise RuntimeError(name)

    kept = np.random.RandomState()
    records = [{"id": index} for index in range(100_000)] + [np.random.RandomState()]
    assert own_generators([records, Touchy(), [[[kept]]]]) == [kept]


def test_monai_transforms_follow_the_seed_in_any_copy():
    transforms = pytest.importorskip("monai.transforms")
    chain = transforms.Compose([transforms.RandGaussianNoise(prob=1), transforms.RandShiftIntensity(1.0, prob=1)])
    copy = cloudpickle.loads(cloudpickle.dumps(chain))
    copy(torch.zeros(1, 4))

    def run(code, number):
        seed_globals(number, own_generators(code))
        return code(torch.zeros(1, 4)).tolist()

    assert run(chain, 5) == run(copy, 5) != run(copy, 6)
