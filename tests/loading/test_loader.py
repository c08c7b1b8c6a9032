"""Order, budget and clean-up, for pipelines of built-in steps."""

import gc
import os
import pickle
import threading
import time
import tracemalloc

import nibabel
import numpy as np
import psutil
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import voxfeed as vf
from tests.children import errors_after_ctrl_c, running
from tests.platforms import needs
from tests.workers.waiting import wait_until
from voxfeed.formats.reader import Header
from voxfeed.loading.scheduler import Scheduler
from voxfeed.volume.opening import from_reader

COUNTS = [100, 1, 57, 200, 3, 90, 80]


class Probe(vf.Reader):
    """A volume of one value, which counts its reads and can be slow."""

    def __init__(self, value, shape, unit=None, delay=0.0):
        self.name, self.header = f"probe {value}", Header(shape, np.dtype("f4"), unit=unit)
        self.value, self.delay, self.windows = value, delay, []

    def fill(self, window, out):
        self.windows.append(window)
        time.sleep(self.delay)
        out[...] = self.value

    def volume(self):
        return from_reader(self, object(), False)


def numbered():
    """531 patches of one voxel each, whose value is their index."""
    starts = np.cumsum([0, *COUNTS])
    records = [
        {"image": np.arange(a, a + n).reshape(1, 1, n), "volume": v}
        for v, (a, n) in enumerate(zip(starts, COUNTS, strict=False))
    ]
    return vf.Dataset(records, volumes=["image"]).grid(1)


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name == "voxfeed"]


@pytest.fixture(autouse=True)
def no_threads_before():
    gc.collect()


@pytest.mark.parametrize("mix", [1, 3, "all"])
def test_531_go_in_and_531_come_out_in_one_order_for_any_worker_count(mix):
    orders = []
    for workers in (0, 1, 2, 5):
        loader = vf.DataLoader(numbered(), 8, shuffle=True, num_workers=workers, mix=mix, seed=3)
        assert len(loader) == 67
        orders.append([torch.cat([batch["image"].flatten() for batch in loader]).tolist() for _ in range(2)])
    first, second = orders[0]
    assert all(order == orders[0] for order in orders)
    assert sorted(first) == sorted(second) == list(range(531)) and first != second


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("scans"), np.random.default_rng(0)
    for number in range(5):
        image = rng.integers(0, 1000, (100, 90, 60 + number), dtype=np.int16)
        nibabel.save(nibabel.Nifti1Image(image, np.eye(4)), folder / f"{number}.nii.gz")
        nibabel.save(nibabel.Nifti1Image((image > 990).astype(np.uint8), np.eye(4)), folder / f"{number}_seg.nii.gz")
    records = [{"image": folder / f"{n}.nii.gz", "label": folder / f"{n}_seg.nii.gz"} for n in range(5)]
    return vf.Dataset(records, volumes=["image"], label_maps=["label"]).map(vf.Normalize())


@pytest.mark.parametrize(("per_volume", "relief"), [(6, "cut_volumes"), (40, "spills")])
def test_batches_are_the_plain_samples_at_any_budget_and_each_file_is_inflated_once(scans, per_volume, relief):
    dataset = scans.patches((16, 32, 32), per_volume, foreground="label", foreground_share=0.5)
    dataset = dataset.map(vf.RandomAffine(15, 0.1), vf.RandomFlip())
    order = list(vf.DataLoader(dataset, shuffle=True, seed=5).sampler)
    expected = torch.utils.data.default_collate([dataset.sample(i, seed=5) for i in order])
    for workers, memory in ((0, "4MB"), (3, "4MB"), (2, "1GB")):
        with vf.DataLoader(dataset, 4, shuffle=True, seed=5, num_workers=workers, memory=memory) as loader:
            batches = list(loader)
            report = loader.report()
        for key, whole in expected.items():
            assert torch.equal(torch.cat([batch[key] for batch in batches]), whole)
        assert report["peak_bytes"] <= report["budget_bytes"]
        assert (report[relief] > 0) == (memory == "4MB")
        assert 10 <= report["chunk_decodes"] <= (10 if not workers else 20)  # the next epoch may have begun


def test_neighbouring_pairs_share_their_frames():
    probes = [Probe(n * n, (1, 1, 256, 256), unit=(1, 1, 256, 256)) for n in range(66)]
    frames = vf.Dataset([{"image": p.volume(), "day": n // 33, "frame": n} for n, p in enumerate(probes)])
    changes = frames.consecutive(2, by="day", order="frame").map(vf.Difference())
    values = [b["image"].max().item() for b in vf.DataLoader(changes, shuffle=True, memory="2MB", num_workers=0)]
    assert sorted(values) == [2 * n + 1 for n in range(65) if n != 32] != values
    assert sum(len(probe.windows) for probe in probes) <= 64 // 8 * 9


@pytest.mark.parametrize("workers", [0, 1, 4])
def test_overlapping_patches_decode_each_chunk_once(workers):
    probe = Probe(1, (1, 32, 64, 64), unit=(1, 16, 16, 16), delay=0.002)
    loader = vf.DataLoader(vf.Dataset([{"image": probe.volume()}]).grid(24, 12), 2, True, num_workers=workers)
    assert all(batch["image"].eq(1).all() for batch in loader)
    assert len(probe.windows) == 2 * 4 * 4


def constants(shapes, **options):
    probes = [Probe(value, shape, **options) for value, shape in enumerate(shapes)]
    return probes, vf.Dataset([{"image": probe.volume()} for probe in probes])


@pytest.mark.parametrize(
    "keep", [lambda t: t, lambda t: t.detach().numpy(), lambda t: t[0, 0, 1:], lambda t: t.numpy().T[3:].data]
)
def test_a_kept_batch_is_never_overwritten(keep):
    _, dataset = constants([(1, 4, 128, 128)] * 40)
    kept = {n: keep(batch["image"]) for n, batch in enumerate(vf.DataLoader(dataset, memory="2MB")) if n % 3 == 0}
    assert all((np.asarray(array) == n).all() for n, array in kept.items())


def test_released_buffers_are_used_again():
    marked = 0

    class Marking(Probe):
        def fill(self, window, out):
            nonlocal marked
            marked += out.flat[0] == 7  # fresh memory is 0
            out[...] = 7

    dataset = vf.Dataset([{"image": Marking(0, (1, 4, 128, 128)).volume()}] * 60)
    for _ in vf.DataLoader(dataset, memory="2MB", num_workers=1):
        time.sleep(0.002)
    assert marked > 40


def test_a_stalled_consumer_and_items_of_60_percent_after_small_ones():
    megabyte = (1, 1, 512, 512)
    probes, dataset = constants([megabyte] * 10 + [(1, 60, 512, 512)] * 4 + [megabyte] * 3)
    process = psutil.Process()
    with vf.DataLoader(dataset, memory="100MiB", num_workers=4, prefetch_factor=50) as loader:
        before = process.memory_info().rss
        for number, value in enumerate(map(lambda batch: batch["image"].max().item(), loader)):  # noqa: C417
            assert value == number
            if number in (0, 10):
                time.sleep(0.3)
                assert sum(bool(probe.windows) for probe in probes[10:14]) <= 1 + number // 10
                assert process.memory_info().rss - before < 110 * 2**20
        assert number == 16 and 60 * 2**20 <= loader.report()["peak_bytes"] <= 100 * 2**20


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 12), st.integers(1, 9), st.sampled_from([0, 0.002])), min_size=1, max_size=8),
    st.integers(0, 4),
    st.integers(1, 4),
    st.sampled_from([1, 2, 16, "all"]),
    st.sampled_from([1_400_000, 2_000_000, 8_000_000]),
    st.integers(0, 6),
)
def test_any_sizes_budget_and_early_exit_give_the_plain_loop(volumes, workers, batch_size, mix, memory, leave_at):
    records = [
        {"image": Probe(v, (1, depth, 128, 128), (1, depth, 128, 128), delay).volume(), "n": n}
        for v, (depth, n, delay) in enumerate(volumes)
    ]
    dataset = vf.Dataset(records).patches((2, 100, 100), lambda record: record["n"]).map(vf.RandomFlip())
    with vf.DataLoader(dataset, batch_size, True, num_workers=workers, mix=mix, memory=memory, seed=0) as loader:
        for epoch in range(3):
            order = list(loader.sampler)
            for step, batch in enumerate(loader):
                plain = [dataset.sample(i, 0, epoch)["image"] for i in order[step * batch_size :][:batch_size]]
                assert np.array_equal(batch["image"], plain)
                if (epoch, step) == (1, leave_at):
                    break
            else:
                assert step == len(loader) - 1
        assert loader.report()["peak_bytes"] <= memory


def test_what_is_really_allocated_stays_within_the_budget(scans):
    dataset = scans.map(vf.Resize((70, 100, 90))).patches(32, 10).map(vf.RandomAffine(20), vf.Rescale((1, 99)))
    list(vf.DataLoader(dataset, 2, num_workers=0))  # compiles the kernels
    tracemalloc.start()
    try:
        assert sum(1 for _ in vf.DataLoader(dataset, 2, True, num_workers=4, memory="6MB")) == 25
        assert tracemalloc.get_traced_memory()[1] < 6e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("workers", [0, 2])
def test_what_cannot_fit_names_the_sample_the_need_and_the_budget(workers):
    _, dataset = constants([(1, 1, 8, 8), (1, 8, 512, 512)])
    batches = iter(vf.DataLoader(dataset, memory="2MiB", num_workers=workers, on_error="skip"))
    assert next(batches)["image"].shape == (1, 1, 1, 8, 8)
    with pytest.raises(vf.MemoryBudgetError, match=r"needs 8\.\d MiB.*budget is 2\.0 MiB.*sample 1"):
        next(batches)
    _, dataset = constants([(1, 8, 512, 512)], unit=(1, 8, 512, 512))
    with pytest.raises(vf.MemoryBudgetError, match=r"(?s)8\.0 MiB.*2\.0 MiB.*probe 0.*sample 0"):
        next(iter(vf.DataLoader(dataset.patches(4, 2), memory="2MiB", num_workers=workers)))


def test_iter_does_nothing_and_the_next_epoch_is_read_ahead():
    probes, dataset = constants([(1, 1, 4, 4)] * 6)
    loader = vf.DataLoader(dataset, 2, num_workers=1)
    iter(loader)
    assert not loader_threads() and not probes[0].windows and loader.state_dict()["epoch"] == 0
    assert len(list(loader)) == 3
    wait_until(lambda: len(probes[0].windows) == 2, seconds=20)
    assert [batch["image"][0, 0, 0, 0, 0] for batch in loader] == [0, 2, 4]
    assert len(probes[0].windows) <= 3  # what was read ahead was used


def test_each_pass_is_the_next_epoch_however_the_last_one_ended():
    def first_batches(leave):
        loader = vf.DataLoader(numbered(), 200, shuffle=True, seed=1)
        return [leave(iter(loader))["image"].flatten().tolist() for _ in range(3)]

    whole = first_batches(lambda batches: list(batches)[0])  # noqa: RUF015
    assert whole == first_batches(next) == first_batches(lambda batches: [next(batches) for _ in range(3)][0])  # noqa: RUF015
    loader = vf.DataLoader(numbered(), 200, shuffle=True, seed=1)
    loader.sampler.set_epoch(2)
    assert next(iter(loader))["image"].flatten().tolist() == whole[2] != whole[1]


def test_a_pickled_loader_goes_on_from_the_same_epoch():
    loader = vf.DataLoader(numbered(), 531, shuffle=True)
    list(loader)
    (copied,), (original,) = pickle.loads(pickle.dumps(loader)), loader
    assert torch.equal(copied["image"], original["image"])


def test_two_passes_at_once():
    loader = vf.DataLoader(numbered(), 100, shuffle=True)
    pairs = list(zip(loader, loader, strict=True))
    for side in zip(*pairs, strict=True):
        assert sorted(torch.cat([batch["image"].flatten() for batch in side]).tolist()) == list(range(531))


@needs("file descriptors")
def test_break_and_del_leave_nothing_behind(scans):
    gc.disable()  # so that nothing depends on the collector
    try:
        process = psutil.Process()
        descriptors = process.num_fds()
        for number in range(20):
            loader = vf.DataLoader(scans.patches(32, 40), 2, True, num_workers=3, memory="4MB")
            for step, _ in enumerate(loader):
                if step == number:
                    break
            assert not loader_threads()
        assert len(list(loader)) == 100
        del loader
        assert not loader_threads() and process.num_fds() <= descriptors
    finally:
        gc.enable()


def test_a_task_submitted_after_closing_is_not_kept():
    scheduler, has_begun, is_closed = Scheduler(1000, 1), threading.Event(), threading.Event()

    def task():
        has_begun.set()
        is_closed.wait()
        scheduler.submit(0, task)

    scheduler.submit(0, task)
    has_begun.wait()
    scheduler.close()
    is_closed.set()
    wait_until(lambda: not loader_threads(), seconds=20)
    assert not scheduler._queue


SCRIPT = """
import sys, numpy as np, voxfeed as vf
data = vf.Dataset([{"image": vf.open(np.ones((64, 256, 256), "u2"))}]).patches(64, 10**6).map(vf.RandomAffine(10))
batches = iter(vf.DataLoader(data, 4, True))
next(batches)
print("running", flush=True)
if sys.argv[1] == "interrupt":
    for _ in batches:
        pass
"""


@pytest.mark.parametrize("ending", ["exit", pytest.param("interrupt", marks=needs("signals"))])
def test_exit_and_ctrl_c_are_prompt_and_clean(ending):
    with running("-c", SCRIPT, ending) as child:
        assert child.stdout.readline() == "running\n"
        if ending == "interrupt":
            time.sleep(0.2)
            errors = errors_after_ctrl_c(child)
            assert errors.count("Traceback") == 1 and errors.strip().endswith("KeyboardInterrupt")
        else:
            errors = child.communicate(timeout=30)[1]
            assert (child.returncode, errors) == (0, "")


@pytest.fixture
def stacks(tmp_path):
    for number in range(6):
        (tmp_path / str(number)).mkdir()
        for z in range(2 + number % 2):
            tifffile.imwrite(tmp_path / f"{number}/{z}.tif", np.full((40, 50), number + 1, np.uint16))
    return vf.Dataset([{"image": vf.open(tmp_path / str(number))} for number in range(6)])


def test_a_file_truncated_during_a_run_is_named(stacks, tmp_path):
    loader = vf.DataLoader(stacks.patches((2, 8, 8), 50), 5)
    with pytest.raises(vf.VoxfeedError, match=r"(?s)4.1\.tif.*truncated.*sample 200"):
        for step, _ in enumerate(loader):
            if step == 2:
                os.truncate(tmp_path / "4/1.tif", 1000)
    assert step == 39


def test_skipping_keeps_the_step_count_and_is_the_same_for_any_worker_count(stacks, tmp_path):
    os.truncate(tmp_path / "3/1.tif", 1000)  # fails while it is read
    dataset = stacks + vf.Dataset([{"image": tmp_path / "absent.tif"}], volumes=["image"])  # fails while it is opened
    runs = []
    for workers in (0, 3):
        loader = vf.DataLoader(dataset, 2, num_workers=workers, seed=0, ragged="pad", on_error="skip")
        with pytest.warns(vf.VoxfeedWarning, match="Skipped sample"):
            runs.append([value for batch in loader for value in batch["image"][:, 0, 0, 0, 0].tolist()])
        skipped = loader.report()["skipped"]
        assert set(skipped) == {"3", "6"} and "1.tif" in skipped["3"] and "absent.tif" in skipped["6"]
    assert runs[0] == runs[1] and len(runs[0]) == 7 and set(runs[0]) == {1, 2, 3, 5, 6}
    with pytest.raises(vf.VoxfeedError, match="gave up after 10"), pytest.warns(vf.VoxfeedWarning):
        list(vf.DataLoader(dataset.filter(lambda record: not isinstance(record["image"], vf.Volume)), on_error="skip"))


def test_ragged_modes(stacks):
    with pytest.raises(
        vf.VoxfeedError, match=r"\(1, 2, 40, 50\) in sample 0 \(.*\W0\).*\(1, 3, 40, 50\) in sample 1 \(.*\W1\)"
    ):
        next(iter(vf.DataLoader(stacks, 2)))
    batch, shapes = next(iter(vf.DataLoader(stacks, 2, ragged="pad", pad_value=9, return_shapes=True)))
    assert torch.equal(batch["image"].int() != 9, vf.padding_mask(shapes["image"]))
    buckets = [batch["image"].int() for batch in vf.DataLoader(stacks, 3, True, ragged="bucket")]
    assert sorted(batch.unique().tolist() for batch in buckets) == [[1, 3, 5], [2, 4, 6]]


def test_a_sampler_replaces_the_order_and_a_repeated_index_is_drawn_afresh():
    probe = Probe(1, (1, 50, 50, 50), unit=(1, 50, 50, 50))
    dataset = vf.Dataset([{"image": probe.volume()}]).patches(2, 3)
    (batch,) = vf.DataLoader(dataset, 5, sampler=[2, 0, 2, 2, 1], seed=4)
    assert batch["corner"][0].tolist() == dataset.sample(2, seed=4)["corner"].tolist()
    assert len(set(map(tuple, batch["corner"].tolist()))) == 5
    with pytest.raises(vf.VoxfeedError, match="index 3"):
        list(vf.DataLoader(dataset, sampler=[3]))


def test_collate_fn_and_no_batching_get_arrays(stacks):
    shapes = list(vf.DataLoader(stacks, 3, collate_fn=lambda samples: [int(s["image"].sum()) for s in samples]))
    assert shapes == [[4000, 12000, 12000], [24000, 20000, 36000]]
    assert [sample["image"].shape[1] for sample in vf.DataLoader(stacks, batch_size=None)] == [2, 3] * 3


def test_device_and_batch_transform(stacks):
    loader = vf.DataLoader(
        stacks, device="meta", batch_transform=lambda batch: (batch["image"].device.type, threading.get_ident())
    )
    assert set(loader) == {("meta", threading.get_ident())}


@pytest.mark.cuda
def test_batches_arrive_on_the_gpu_unchanged(scans):
    dataset = scans.patches(32, 20)
    for here, there in zip(*(vf.DataLoader(dataset, 4, seed=0, device=d) for d in (None, "cuda")), strict=True):
        assert there["image"].is_cuda and torch.equal(there["image"].cpu(), here["image"])


def test_an_empty_dataset_has_no_batches():
    for dataset in (vf.Dataset([]), vf.Dataset([]).patches(4, 2), []):
        assert list(vf.DataLoader(dataset, 4, shuffle=True)) == []


@pytest.mark.parametrize(
    "options",
    [{"memory": "lots"}, {"mix": 0}, {"batch_size": 0}, {"shuffle": True, "sampler": [0]}, {"ragged": "stack"}],
)
def test_bad_arguments_are_named(options):
    with pytest.raises(vf.VoxfeedError, match=next(iter(options))):
        vf.DataLoader([1], **options)
