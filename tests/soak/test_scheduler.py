"""A state machine over the loader: whatever is done to it, it gives the plain loop's batches within its budget."""

import json
import time
import warnings

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import voxfeed as vf
from tests.soak.length import SECONDS, rounds
from voxfeed.errors import ReadError, WorkerError
from voxfeed.formats.reader import Header
from voxfeed.io.chunks import ChunkCache
from voxfeed.memory.budget import Budget
from voxfeed.util.windows import whole
from voxfeed.volume.opening import from_reader
from voxfeed.volume.plan.sources import Source

PLANE = (96, 96)
PLANE_BYTES = 96 * 96 * 4


class Ramp(vf.Reader):
    """Each voxel holds its volume's number and its own place."""

    def __init__(self, number, depth, storage, delay, is_broken):
        shape = (1, depth, *PLANE)
        unit = {"raw": None, "whole": shape, "chunks": (1, 2, 48, 96)}[storage]
        self.name, self.header = f"ramp {number}", Header(shape, np.dtype("f4"), unit=unit)
        self.number, self.delay, self.is_broken = number, delay, is_broken

    def fill(self, window, out):
        time.sleep(self.delay)
        if self.is_broken:
            raise OSError("a bad sector")
        _, z, y, x = np.ogrid[window]
        out[...] = self.number * 200_000 + (z * 96 + y) * 96 + x


def negated(sample):
    return {**sample, "image": -sample["image"]}


PIPELINES = {
    "volumes": lambda data: data.map(vf.RandomFlip()),
    "patches": lambda data: data.patches((2, 80, 80), lambda record: record["count"]).map(vf.RandomFlip()),
    "code, patches": lambda data: data.map(negated).patches((2, 80, 80), lambda record: record["count"]),
    "patches, code": lambda data: data.patches((2, 80, 80), lambda record: record["count"]).map(negated),
    "blocks": lambda data: data.map(vf.CropOrPad((2, 96, 96))).map_batch(negated, batch_size=2, device="cpu"),
}

volumes = st.fixed_dictionaries(
    {
        "depth": st.integers(2, 12),
        "storage": st.sampled_from(["raw", "whole", "whole", "chunks"]),
        "delay": st.sampled_from([0, 0, 0.001, 0.004]),
        "is_broken": st.sampled_from([False] * 3 + [True]),
        "count": st.integers(1, 9),
    }
)
machines = st.fixed_dictionaries(
    {
        "num_workers": st.integers(0, 5),
        "prefetch_factor": st.sampled_from([1, 2, 7]),
        "room": st.sampled_from([1, 1, 1.2, 2, 20]),
        "persistent_workers": st.booleans(),
    }
)


class Loading(RuleBasedStateMachine):
    """The model is an epoch and a step. A deadlock ends in pytest's timeout."""

    loader = batches = None

    @initialize(
        specs=st.lists(volumes, min_size=2, max_size=8),
        pipeline=st.sampled_from(["patches", *PIPELINES]),
        batch_size=st.integers(1, 4),
        mix=st.sampled_from([1, 2, 16, "all"]),
        on_error=st.sampled_from(["raise", "skip"]),
        machine=machines,
    )
    def build(self, specs, pipeline, batch_size, mix, on_error, machine):
        records = []
        for number, spec in enumerate(specs):
            ramp = Ramp(number, spec["depth"], spec["storage"], spec["delay"], spec["is_broken"])
            records.append({"image": from_reader(ramp, object(), False), "count": spec["count"], "number": number})
        self.dataset = PIPELINES[pipeline](vf.Dataset(records))
        self.is_built_in = pipeline in ("volumes", "patches")
        self.broken = {number for number, spec in enumerate(specs) if spec["is_broken"]}
        # The least that must do: a batch, the largest volume, and a little scratch. Code also holds its input.
        deepest = max(spec["depth"] for spec in specs)
        batch = batch_size * (deepest if pipeline == "volumes" else 2)
        self.least = int((batch + deepest * (1 if self.is_built_in else 2) + 6 * (not self.is_built_in)) * PLANE_BYTES)
        self.least = self.least * 21 // 20 + 32_000
        self.options = {"batch_size": batch_size, "shuffle": True, "mix": mix, "on_error": on_error, "ragged": "list"}
        self.epoch = self.step = 0
        self.stand_ins = {}
        self._start(machine, seed=7)

    def _start(self, machine, seed):
        machine = dict(machine)
        memory = int(self.least * machine.pop("room"))
        self.loader = vf.DataLoader(
            self.dataset, **self.options, **machine, memory=memory, seed=seed, workers="threads"
        )
        self.batches = None

    def _reference(self):
        reference = vf.DataLoader(self.dataset, **self.options, seed=7, num_workers=0, memory="1GB")
        reference.set_epoch(self.epoch)
        return reference

    def _plain(self, index):
        try:
            return self.dataset.sample(index, 7, self.epoch)["image"]
        except ReadError:
            return None

    def _next(self):
        """The batch, or the error in its place."""
        with warnings.catch_warnings(action="ignore", category=vf.VoxfeedWarning):
            try:
                return next(self.batches)
            except ReadError as error:
                return error

    @rule(count=st.sampled_from([1, 1, 2, 5, 40]))
    def take(self, count):
        size, reference = self.options["batch_size"], self._reference()
        order = list(reference.sampler)
        self.batches = self.batches or iter(self.loader)
        for _ in range(count):
            if self.step == len(reference):
                assert next(self.batches, None) is None
                self.epoch, self.step, self.batches = self.epoch + 1, 0, None
                return
            expected = [self._plain(index) for index in order[self.step * size :][:size]]
            batch = self._next()
            self.step += 1
            is_whole = all(image is not None for image in expected)
            if isinstance(batch, ReadError):
                assert not is_whole and "a bad sector" in str(batch) and "ramp" in str(batch)
                assert self.options["on_error"] == "raise" or "gave up" in str(batch)
                continue
            assert is_whole or self.options["on_error"] == "skip"
            assert not self.broken.intersection(batch["number"].tolist())
            for place, (image, plain) in enumerate(zip(batch["image"], expected, strict=True)):
                if plain is None:  # its stand-in is the same whenever this place is visited
                    plain = self.stand_ins.setdefault((self.epoch, self.step, place), image.numpy().copy())
                assert np.array_equal(image, plain)

    @precondition(lambda self: self.batches)
    @rule()
    def leave_early(self):
        self.epoch, self.step, self.batches = self.epoch + 1, 0, None

    @rule(machine=machines)
    def resume_elsewhere(self, machine):
        state = json.loads(json.dumps(self.loader.state_dict()))
        assert (state["epoch"], state["batch"]) in [(self.epoch, self.step), (self.epoch - 1, state["batch"])]
        self.epoch, self.step = state["epoch"], state["batch"]
        self._start(machine, seed=None)
        self.loader.load_state_dict(state)

    @precondition(lambda self: self.step)
    @rule()
    def repeat_the_epoch(self):
        self.batches, self.step = None, 0
        self.loader.set_epoch(self.epoch + 1)
        self.loader.set_epoch(self.epoch)

    @precondition(lambda self: self.batches)
    @rule()
    def close_and_go_on(self):
        self.loader.close()

    @precondition(lambda self: self.batches)
    @rule()
    def train_slowly(self):
        time.sleep(0.02)

    @invariant()
    def held_bytes_are_within_the_budget(self):
        report = self.loader.report()
        assert report["peak_bytes"] <= report["budget_bytes"] or not self.is_built_in
        if pipeline := self.loader._runtime.pipeline:
            budget = pipeline.scheduler.budget
            with budget.lock:
                assert min(budget.by_use.values(), default=0) >= 0 and 0 <= budget.evictable <= budget.used

    def teardown(self):
        if self.loader is not None:
            self.loader.close()


class TestLoading(Loading.TestCase):
    """Timing is part of a failure, so shrinking would take long and find little."""

    settings = settings(
        max_examples=rounds(40, 1500), stateful_step_count=14, derandomize=not SECONDS, phases=[Phase.generate]
    )


@pytest.mark.filterwarnings("ignore::voxfeed.VoxfeedWarning")
def test_a_batch_that_is_made_again_stays_within_the_budget():
    ramps = [Ramp(number, 12, "raw", 0.004, is_broken=number == 1) for number in range(8)]
    dataset = vf.Dataset([{"image": from_reader(ramp, object(), False)} for ramp in ramps])
    for seed in range(15):
        with vf.DataLoader(dataset, 4, on_error="skip", seed=seed, num_workers=4, memory=65 * PLANE_BYTES) as loader:
            assert len(list(loader)) == 2
            assert loader.report()["peak_bytes"] <= 65 * PLANE_BYTES


@pytest.mark.filterwarnings("ignore::voxfeed.VoxfeedWarning")
@pytest.mark.parametrize(("pipeline", "storage"), [("volumes", "raw"), ("patches", "whole")])
def test_later_batches_make_way_for_a_stand_in_that_needs_more_room(pipeline, storage):
    """The first read fails slowly, so that the small batches after it have filled the budget by then."""
    ramps = [Ramp(0, 2, "raw", 0.1, is_broken=True)]
    ramps += [Ramp(number, 2, "raw", 0, is_broken=False) for number in range(1, 9)]
    ramps += [Ramp(number, 12, storage, 0, is_broken=False) for number in range(9, 30)]
    records = [{"image": from_reader(ramp, object(), False), "count": 1, "number": ramp.number} for ramp in ramps]
    dataset, memory, stand_ins = PIPELINES[pipeline](vf.Dataset(records)), 15 * PLANE_BYTES, []
    for seed in range(4):
        expected = list(vf.DataLoader(dataset, on_error="skip", seed=seed, num_workers=0))
        with vf.DataLoader(dataset, on_error="skip", seed=seed, num_workers=4, memory=memory) as loader:
            for batch, plain in zip(loader, expected, strict=True):
                assert batch["number"] == plain["number"] and np.array_equal(batch["image"], plain["image"])
            assert loader.report()["peak_bytes"] <= memory and loader.report()["skips"] == 1
        stand_ins.append(expected[0]["number"])
    assert max(stand_ins) >= 9


def test_reads_that_outlast_a_close_stay_within_the_budget():
    ramp, budget = Ramp(0, 2, "whole", 0, is_broken=False), Budget(3 * PLANE_BYTES)
    chunks, unit = ChunkCache(budget), whole(ramp.header.shape)
    chunks.close()
    for key in range(3):
        chunks.pin({key: unit}, Source(ramp, key), pinned := [])
        chunks.unpin(pinned)
    assert (budget.peak, budget.used) == (2 * PLANE_BYTES, 0)


@pytest.mark.parametrize("workers", ["threads", "processes"])
@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_code_that_raises_no_ordinary_exception_does_not_hang_the_loader(workers, kind):
    def stop(sample):
        raise kind

    loader = vf.DataLoader(vf.Dataset([{"x": 1}] * 4).map(stop), num_workers=1, workers=workers)
    with loader, pytest.raises((kind, WorkerError)):
        next(iter(loader))
