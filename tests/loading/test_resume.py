"""A restored state gives the very batches that would have come."""

import itertools
import json
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

import voxfeed as vf


def patches(counts=(5, 1, 7, 3, 6)):
    records = [
        {"image": np.arange(400, dtype="f4").reshape(4, 10, 10) + 1000 * volume, "volume": volume, "count": count}
        for volume, count in enumerate(counts)
    ]
    return vf.Dataset(records, volumes=["image"]).patches(2, lambda record: record["count"]).map(vf.RandomFlip())


def jitter(sample):
    return {**sample, "image": sample["image"] + np.float32(random.random() + np.random.rand() + torch.rand(1).item())}


class Noisy(torch.utils.data.Dataset):
    def __init__(self, length=11, ragged=False):
        self.length, self.ragged = length, ragged

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return jitter({"image": np.full(random.randint(1, 5) if self.ragged else 2, 10 * index, "f4")})


class Streamed(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        indices = range(worker.id, 13, worker.num_workers) if worker else range(13)
        return (Noisy()[index] for index in indices)


LOADERS = {
    "patches": lambda **more: vf.DataLoader(patches(), 4, shuffle=True, mix=2, **more),
    "uneven": lambda **more: vf.DataLoader(patches((1, 2, 11, 1, 2)), 4, shuffle=True, mix=3, **more),
    "in order": lambda **more: vf.DataLoader(patches(), 4, drop_last=True, **more),
    "function": lambda **more: vf.DataLoader(patches().map(jitter), 4, shuffle=True, mix="all", **more),
    "torch": lambda **more: vf.DataLoader(Noisy(), 3, shuffle=True, **more),
    "buckets": lambda **more: vf.DataLoader(Noisy(ragged=True), 3, shuffle=True, ragged="bucket", **more),
    "weighted": lambda **more: vf.DataLoader(patches(), 4, sampler=WeightedRandomSampler([9, 1] * 11, 18), **more),
    "batch sampler": lambda **more: vf.DataLoader(
        Noisy(), batch_sampler=BatchSampler(RandomSampler(range(11)), 3, False), **more
    ),
    "iterable": lambda **more: vf.DataLoader(Streamed(), 3, **more),
}


def through_json(state):
    return json.loads(json.dumps(state))


def epochs_of(loader, count):
    return [[batch["image"].tolist() for batch in loader] for _ in range(count)]


def checkpoints(loader):
    """Each state of two epochs, with the rest of its pass and the whole pass after that."""
    passes, places = [], []
    for epoch in range(4):
        passes.append([])
        places.append((through_json(loader.state_dict()), epoch, 0))
        for step, batch in enumerate(loader, 1):
            passes[-1].append(batch["image"].tolist())
            places.append((through_json(loader.state_dict()), epoch, step))
    assert passes[0] != passes[1]
    return [(state, [passes[e][step:], passes[e + 1]]) for state, e, step in places if e < 2 or (e, step) == (2, 0)]


@pytest.mark.parametrize("kind", LOADERS)
def test_at_every_step_at_the_last_batch_and_after_the_loop(kind):
    for number, (state, expected) in enumerate(checkpoints(LOADERS[kind](num_workers=0, seed=1))):
        torch.manual_seed(number)
        with LOADERS[kind](num_workers=2 * (kind in ("patches", "in order")), memory="8MB") as loader:
            loader.load_state_dict(state)
            assert loader.state_dict() == state
            assert epochs_of(loader, 2) == expected
        assert len(json.dumps(state)) < 400


def resumed(states):
    """Runs in a new process."""
    batches = {}
    for kind, state in states.items():
        with LOADERS[kind](num_workers=1 if kind == "iterable" else 3, memory="300MB") as loader:
            loader.load_state_dict(state)
            batches[kind] = epochs_of(loader, 2)
    return batches


def test_in_a_new_process_with_other_workers_and_another_budget():
    chosen = {kind: checkpoints(make(num_workers=0))[-4] for kind, make in LOADERS.items()}
    code = (
        "import json, sys; from tests.loading.test_resume import resumed; json.dump(resumed(json.load(sys.stdin)), "
        "sys.stdout)"
    )
    states = json.dumps({kind: state for kind, (state, _) in chosen.items()})
    printed = subprocess.check_output(
        [sys.executable, "-c", code], input=states, text=True, cwd=Path(__file__).parents[2]
    )
    assert json.loads(printed) == {kind: expected for kind, (_, expected) in chosen.items()}


def test_an_iterable_dataset_on_two_workers_replays_and_refuses_another_count():
    with vf.DataLoader(Streamed(), 2, num_workers=2, persistent_workers=True) as loader:
        state, expected = checkpoints(loader)[3]
        loader.load_state_dict(state)
        assert epochs_of(loader, 2) == expected
    with pytest.raises(vf.VoxfeedError, match="num_workers is 2 in the state and 3 here"):
        vf.DataLoader(Streamed(), 2, num_workers=3).load_state_dict(state)


def test_buckets_resume_in_any_pool():
    def make():
        return vf.DataLoader(Noisy(280, ragged=True), 2, shuffle=True, ragged="bucket", num_workers=0, seed=0)

    loader = make()
    steps = [(batch["image"].tolist(), loader.state_dict()) for batch in loader]
    for step in (63, 64, 65, 130):
        loader = make()
        loader.load_state_dict(steps[step - 1][1])
        assert epochs_of(loader, 1) == [[batch for batch, _ in steps[step:]]]


@pytest.mark.parametrize("ragged", ["error", "bucket"])
def test_only_volumes_that_still_owe_patches_are_computed(ragged):
    computed = []

    def note(sample):
        computed.append(sample["volume"])
        return sample

    records = [{"image": np.zeros((2, 4, 4), "f4"), "volume": volume} for volume in range(12)]
    dataset = vf.Dataset(records, volumes=["image"]).map(note).patches(2, 8)
    loader = vf.DataLoader(dataset, 1, shuffle=True, mix=3, num_workers=0, seed=0, ragged=ragged)
    state = [loader.state_dict() for _ in loader][63]
    loader = vf.DataLoader(dataset, 1, shuffle=True, mix=3, num_workers=0, ragged=ragged)
    loader.load_state_dict(state)
    computed.clear()
    owing = {batch["volume"].item() for batch in loader}
    assert len(owing) < 8
    assert sorted(computed) == sorted([*owing] * (2 if ragged == "bucket" else 1))  # once more to see its shapes


def test_deep_inside_a_hundred_million_patches():
    records = [{"image": np.arange(1000, dtype="f4").reshape(10, 10, 10)}] * 1000
    loader = vf.DataLoader(vf.Dataset(records, volumes=["image"]).patches(2, 10**5), 4, shuffle=True, num_workers=0)
    state = loader.state_dict()
    loader.load_state_dict({**state, "batch": len(loader) - 5})
    (tail,) = epochs_of(loader, 1)
    loader.load_state_dict({**state, "batch": len(loader) - 2})
    assert len(tail) == 5
    assert epochs_of(loader, 1) == [tail[3:]]


def test_set_epoch_after_restoring_keeps_the_place_in_that_epoch_only():
    def make():
        return vf.DataLoader(Noisy(), 3, sampler=DistributedSampler(Noisy(), 1, 0), num_workers=0, seed=0)

    def epoch(loader, number):
        loader.set_epoch(number)
        return epochs_of(loader, 1)[0]

    loader = make()
    third, fourth = epoch(loader, 3), epoch(loader, 4)
    loader.set_epoch(3)
    state = [loader.state_dict() for _ in itertools.islice(loader, 2)][-1]
    for number, expected in ((3, third[2:]), (4, fourth)):
        loader = make()
        loader.load_state_dict(state)
        assert epoch(loader, number) == expected


def test_a_sampler_leaves_the_global_generator_alone():
    loader = LOADERS["weighted"](num_workers=0)
    before = torch.get_rng_state()
    assert len(list(loader)) == 5
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset": patches((5, 1, 7, 3, 7))}, "length is 22 in the state and 23 here"),
        ({"dataset": patches((5, 1, 7, 4, 5))}, "volumes is '5 with counts"),
        ({"batch_size": 3, "mix": 5}, "batch_size is 4 in the state and 3 here; mix is 2 in the state and 5 here"),
        ({"shuffle": False}, "shuffle is True in the state and False here"),
        ({"shuffle": False, "sampler": range(22)}, "sampler is False in the state and True here"),
        ({"drop_last": True}, "drop_last is False in the state and True here"),
        ({"ragged": "bucket"}, "bucket is False in the state and True here"),
    ],
)
def test_another_loader_is_refused_with_what_differs(change, message):
    arguments = {"dataset": patches(), "batch_size": 4, "shuffle": True, "mix": 2}
    with pytest.raises(vf.VoxfeedError, match=message):
        vf.DataLoader(**{**arguments, **change}).load_state_dict(vf.DataLoader(**arguments).state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "format version 3"),
        ({"world_size": 8}, "world_size is 8 in the state and 1 here"),
        ({"batch": 7}, "no batch 7"),
        ({"batch": -1}, "no batch -1"),
        ({"seed": "1"}, "not the state of a vf.DataLoader"),
    ],
)
def test_a_foreign_state_is_refused_and_changes_nothing(change, message):
    loader = LOADERS["patches"]()
    state = loader.state_dict()
    with pytest.raises(vf.VoxfeedError, match=message):
        loader.load_state_dict({**state, "epoch": 3, **change})
    assert loader.state_dict() == state


# Users have such states on disk. Never edit these: a new order needs a new version, with this one still read.
VERSION_1 = {
    "version": 1,
    "seed": 2024,
    "epoch": 3,
    "batch": 2,
    "length": 22,
    "volumes": "5 with counts e03e3d83",
    "batch_size": 4,
    "shuffle": True,
    "mix": 2,
    "drop_last": False,
    "bucket": False,
    "world_size": 1,
    "exact": False,
    "sampler": False,
    "num_workers": None,
}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, [[2, 0, 21, 18], [11, 10, 6, 16], [8, 19, 9, 17], [7, 12]]),
        ({"mix": "all"}, [[2, 17, 10, 8], [6, 9, 4, 18], [1, 14, 3, 15], [12, 11]]),
        ({"volumes": None}, [[4, 16, 20, 21], [15, 11, 12, 0], [14, 17, 2, 7], [8, 6]]),
        ({"bucket": True}, [[5, 14, 13, 15], [11, 10, 6, 16], [3, 1, 4, 20], [2, 0, 21, 18]]),
    ],
)
def test_a_stored_state_of_version_1_gives_its_indices(change, expected):
    state = {**VERSION_1, **change}
    items = [[{"index": index} for index in range(*ends)] for ends in itertools.pairwise([0, 5, 6, 13, 16, 22])]
    dataset = vf.Dataset(items).unbatch(len) if state["volumes"] else vf.Dataset(list(itertools.chain(*items)))
    loader = vf.DataLoader(dataset, 4, shuffle=True, mix=state["mix"], ragged="bucket" if state["bucket"] else "error")
    loader.load_state_dict(state)
    assert [batch["index"].tolist() for batch in loader] == expected


def with_one_large_volume(**more):
    ends = itertools.accumulate([0, 2, 3, 2, 19, 2, 3, 2, 2])
    items = [[{"index": index} for index in range(*pair)] for pair in itertools.pairwise(ends)]
    return vf.DataLoader(vf.Dataset(items).unbatch(len), 5, shuffle=True, mix=3, seed=11, **more)


def indices_of(loader):
    return [batch["index"].tolist() for batch in loader]


# What the code that wrote version 1 stored, and what it went on to give in that epoch and the next.
UNEVEN = {
    **VERSION_1,
    "seed": 11,
    "epoch": 0,
    "length": 35,
    "volumes": "8 with counts 3698bacd",
    "batch_size": 5,
    "mix": 3,
}
REST = [[0, 29, 3, 28, 22], [20, 21, 11, 17, 15], [24, 4, 19, 14, 25], [9, 30, 8, 18, 23], [7, 16, 13, 12, 10]]
NEXT = [[14, 8, 32, 34, 23], [15, 17, 18, 25, 16], [33, 24, 31, 9, 7], [20, 12, 11, 19, 2], [10, 22, 21, 3, 13]]


def test_a_run_that_began_under_version_1_stays_in_its_order():
    loader = with_one_large_volume()
    assert loader.state_dict()["version"] == 2 and indices_of(loader)[2:] != REST
    loader.load_state_dict({**UNEVEN, "epoch": 1, "batch": 0})  # to just where it has read ahead
    assert indices_of(loader)[:5] == NEXT
    loader.load_state_dict(UNEVEN)
    assert next(iter(loader))["index"].tolist() == REST[0]
    again = with_one_large_volume()
    again.load_state_dict(loader.state_dict())
    assert indices_of(pickle.loads(pickle.dumps(again))) == indices_of(again) == REST[1:]
    assert indices_of(again)[:5] == NEXT


def test_a_stored_state_of_version_2_gives_its_indices():
    loader = with_one_large_volume()
    loader.load_state_dict({**UNEVEN, "version": 2})
    assert indices_of(loader) == [
        [13, 34, 19, 12, 20],
        [8, 11, 0, 27, 10],
        [15, 2, 26, 14, 28],
        [23, 25, 4, 29, 7],
        [9, 17, 30, 3, 22],
    ]
