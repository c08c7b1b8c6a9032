import json
import os
import subprocess
import sys
import textwrap
from dataclasses import asdict, replace

import numpy as np
import psutil
import pytest

from benchmarks import data, gpu, probes, publish, timing
from benchmarks.data import Data
from benchmarks.limit import BareLoop
from benchmarks.meter import Usage, tree_of, usage_of
from benchmarks.report import report
from benchmarks.results import MIB, Failure, Result, median_of
from benchmarks.runner import memory_figures, run_metered
from benchmarks.targets import aim, faster
from benchmarks.workload import LIMIT, Epochs, Workload
from benchmarks.workloads import WORKLOADS, chunks, dicom, frames, knees, photos, scroll, tiles, volumes
from tests.platforms import needs

linux = pytest.mark.skipif(sys.platform != "linux", reason="the meter reads /proc")

FORKS = "for _ in range(2):\n    if not os.fork(): break\n"
SHARED = "block = mmap.mmap(-1, 64 << 20)\n"
TOUCH = "block[:] = bytes(64 << 20)\n"
PRIVATE = "block = b'x' * (64 << 20)\n"


def held_by(code, processes):
    """MiB held by a script's tree, once each of its processes has run `code`."""
    script = f"import mmap, os, sys\n{code}os.write(1, b'.')\nos.read(0, 1)"
    with subprocess.Popen([sys.executable, "-S", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout.read(processes) == b"." * processes
        tree = tree_of({child.pid})
        assert len(tree) == processes
        return usage_of(tree).held / MIB


@linux
@pytest.mark.parametrize(
    ("code", "processes", "expected"),
    [
        pytest.param(PRIVATE, 1, 64, id="anonymous"),
        pytest.param(SHARED + TOUCH, 1, 64, id="shared"),
        pytest.param(FORKS + PRIVATE, 3, 192, id="anonymous in each child"),
        pytest.param(PRIVATE + FORKS, 3, 64, id="inherited pages count once"),
        pytest.param(SHARED + FORKS + TOUCH, 3, 64, id="shared pages count once"),
        pytest.param(
            "os.write(os.memfd_create('batch'), bytes(64 << 20))\n" + FORKS,
            3,
            64,
            id="mapped by nobody",
            marks=needs("memfd_create"),
        ),
    ],
)
def test_meter_counts_each_page_once(code, processes, expected):
    assert expected <= held_by(code, processes) < expected + 16


@linux
def test_a_peak_in_a_child_that_has_ended_is_kept(tmp_path, monkeypatch):
    script = f"""
        import os, time
        def wait_for(name):
            while name not in os.listdir({str(tmp_path)!r}):
                time.sleep(0.01)
        if not os.fork():
            block = b"x" * (64 << 20)
            wait_for("high")
            os._exit(0)
        os.wait()
        wait_for("low")
    """

    seen = []

    def noting(pids):
        """The script goes on after a few readings of each state, since one during an exit is dropped."""
        if usage := usage_of(pids):
            seen.append("high" if usage.held >= 64 * MIB else "low" if "high" in seen else "early")
            if seen[-4:] == seen[-1:] * 4:
                (tmp_path / seen[-1]).touch()
        return usage

    monkeypatch.setattr("benchmarks.meter.usage_of", noting)
    samples = run_metered([sys.executable, "-S", "-c", textwrap.dedent(script)], {}, timeout=60)
    assert 64 <= memory_figures(samples, Usage(0, 0))["peak"] / MIB < 80
    assert min(sample.held for sample in samples[-3:]) < 16 * MIB


@linux
def test_a_failed_side_gives_its_last_words():
    failure = run_metered([sys.executable, "-S", "-c", "raise KeyError('ink')"], {})
    assert failure == Failure("exit status 1. KeyError: 'ink'")


@linux
def test_a_hung_side_is_ended(tmp_path):
    script = "import os, time; open(os.environ['PID'], 'w').write(str(os.getpid())); time.sleep(100)"
    failure = run_metered([sys.executable, "-S", "-c", script], {"PID": str(tmp_path / "pid")}, timeout=2)
    assert failure == Failure("still running after 2 s")
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_growth_leaves_out_start_up_and_shutdown():
    def growth(rss):
        return memory_figures([Usage(0, size) for size in rss], Usage(0, 0))["rss_growth"]

    assert growth([*range(15), *[500] * 83, 200, 0]) == 0
    assert growth(range(100)) == 60


class Clock:
    now = 0.0

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in timing, probes:
        monkeypatch.setattr(module, "time", type("Time", (), {"perf_counter": lambda: clock.now, "sleep": clock.sleep}))
    return clock


TOY = Workload("toy", "A toy.", Data("toy", print), "samples", {"image": ("int64", (4, None))}, sides=[])


def toy_loader(clock, batch_seconds, batch=((0,), (0,), (1,), (2,))):
    """Takes 7 s to build, then gives epochs of five batches."""
    clock.sleep(7)

    def epoch():
        for _ in range(5):
            clock.sleep(batch_seconds)
            yield {"image": np.array(batch), "volume": np.array(batch)[:, 0]}

    return Epochs(epoch)


@pytest.mark.parametrize(
    ("batch_seconds", "min_samples", "epochs"), [(0.125, 0, 7), (0.5, 0, 3), (2, 0, 2), (2, 90, 5)]
)
def test_rate_is_over_whole_epochs_after_the_first(clock, batch_seconds, min_samples, epochs):
    result = timing.time_epochs(replace(TOY, min_samples=min_samples), lambda: toy_loader(clock, batch_seconds), 4)
    assert (result.first_batch, result.first_epoch) == (7 + batch_seconds, 7 + 5 * batch_seconds)
    assert (result.rate, result.epochs) == (4 / batch_seconds, epochs)


def test_waiting_and_mixing_are_measured(clock):
    workload = replace(TOY, step_seconds=0.375, distinct="volume")
    result = timing.time_epochs(workload, lambda: toy_loader(clock, 0.125), 4)
    assert (result.waiting_share, result.distinct) == (0.25, 3)


@pytest.mark.parametrize("batch", [[[0.5]] * 4, [[0]] * 3, [[[0]]] * 4])
def test_a_side_that_yields_something_else_fails(clock, batch):
    with pytest.raises(ValueError, match=r"every side must yield int64 \(4, None\)"):
        timing.time_epochs(TOY, lambda: toy_loader(clock, 1, batch), 4)


def test_a_loader_that_runs_dry_fails(clock):
    with pytest.raises(ValueError, match="no samples"):
        timing.time_epochs(TOY, lambda: iter(toy_loader(clock, 1)), 4)


def result(rate, peak=0):
    return Result(1, 2, rate, epochs=3, samples=60, waiting_share=1, distinct=0, peak=peak * MIB)


def test_median_is_taken_for_each_figure_and_a_failure_wins():
    assert median_of([result(1, 30), result(9, 20), result(2, 10)]) == result(2, 20)
    assert median_of([result(1), Failure("no"), result(2)]) == Failure("no")


def markdown_of(workload, results, cold=False):
    return report(workload, results, [target.outcome(results) for target in workload.all_targets(cold)], True, cold)


def test_report_holds_voxfeed_to_the_best_peer_and_the_budget():
    def voxfeed(folder): ...

    workload = replace(TOY, sides=[voxfeed], targets=[faster(2, "slow", "fast")], budget=128 * MIB)
    results = {"voxfeed": result(30, peak=384), "slow": result(5), "fast": result(20)}
    text = markdown_of(workload, results)
    assert "| voxfeed: rate over the best peer | at least 2.00x | 1.50x | NO |" in text
    assert "| at most 384 MiB | 384 MiB | yes |" in text

    text = markdown_of(workload, results | {"voxfeed": result(30, peak=385), "fast": Failure("gone")})
    assert "| at least 2.00x | not measured |" in text
    assert "| 385 MiB | NO |" in text
    assert "fast failed: gone" in text


def test_report_gives_the_share_of_the_limit_and_keeps_aims_apart():
    workload = replace(TOY, targets=[faster(2, "peer"), aim(faster(4, "peer"))])
    text = markdown_of(workload, {"voxfeed": result(30), "peer": result(10), "limit": result(120)})
    assert "| limit | 120 |  |  |  |  | 25% |" in text
    assert "| voxfeed: rate over peer | at least 2.00x | 3.00x | yes |" in text
    assert "| voxfeed: rate over peer (aim) | at least 4.00x | 3.00x | NO |" in text


def test_a_cold_report_compares_starts_and_not_rates():
    results = {"voxfeed": result(0), "peer": replace(result(0), first_batch=5, first_epoch=6)}
    text = markdown_of(replace(TOY, targets=[faster(2, "peer")]), results, cold=True)
    assert "| peer | 6.00 s | 5.00 s | 0 MiB | 0 MiB | 3.00x | 5.00x |" in text
    assert "rate" not in text


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_targets_name_real_sides(workload):
    named = {side for target in workload.all_targets() for side in target.sides} | set(workload.warm_cache)
    assert named and named <= set(workload.named_sides) - {LIMIT}


@pytest.mark.parametrize("bounds", [frames.bounds_by_masking, frames.bounds_by_sorting])
def test_peers_clip_to_astropys_bounds(bounds):
    from astropy.stats import sigma_clip

    values = np.round(30 * np.random.default_rng(0).standard_t(2, 10_000)).astype(np.float32)
    assert bounds(values) == pytest.approx(sigma_clip(values, return_bounds=True)[1:], rel=1e-4)


def bytes_from_disk(path):
    before = psutil.Process().io_counters().read_bytes
    path.read_bytes()
    return psutil.Process().io_counters().read_bytes - before


@linux
def test_only_the_workloads_own_files_leave_the_page_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "ROOT", tmp_path)
    other = tmp_path / "other"
    with other.open("wb", buffering=0) as file:
        file.write(bytes(MIB))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if not bytes_from_disk(other):
        pytest.skip("this file system counts no reads from a disk")
    toy = Data("toy", lambda folder, rng: (folder / "own").write_bytes(rng.bytes(MIB)))
    toy.drop_page_cache()
    assert bytes_from_disk(toy.folder() / "own") >= MIB > bytes_from_disk(other)
    toy.fill_page_cache()
    assert bytes_from_disk(toy.folder() / "own") < MIB


def test_a_limit_counts_no_sample_that_it_has_not_made():
    made = []
    loop = BareLoop(lambda index, image: made.append(index), 12, image=np.zeros((3, 2)))
    for epoch in 1, 2:
        assert sum(len(batch["image"]) for batch in loop) == 12
        assert len(made) >= 12 * epoch
    loop.close()
    counts = np.bincount(made)
    assert len(counts) == 12 and np.ptp(counts) <= 1


def test_a_limit_that_fails_says_so():
    loop = BareLoop(lambda index, image: {}["ink"], 12, image=np.zeros((3, 2)))
    with pytest.raises(KeyError, match="ink"):
        list(loop)
    loop.close()


def test_a_limit_may_fill_a_whole_batch_in_a_call():
    made = set()
    loop = BareLoop(lambda first, image: made.add((first, len(image))), 6, whole_batches=True, image=np.zeros((3, 2)))
    while len(made) < 2:
        assert sum(len(batch["image"]) for batch in loop) == 6
    loop.close()
    assert made == {(0, 3), (3, 3)}


@pytest.fixture
def uncompiled(monkeypatch):
    """Compiling would take seconds."""
    monkeypatch.setattr("numba.typed.List", list)
    monkeypatch.setattr("numba.njit", lambda **options: lambda loop: loop)


def test_tiles_peer_and_limit_cut_the_tiles_that_were_drawn(uncompiled, tmp_path, monkeypatch):
    monkeypatch.setattr(volumes, "SHAPE", (3, 70, 80))
    stacks = np.random.default_rng(0).integers(-999, 999, (volumes.COUNT, *volumes.SHAPE), np.int16)
    for path, stack in zip(tiles.image_files(tmp_path), stacks, strict=True):
        np.save(path, stack)
    drawn = tiles.draw(np.random.default_rng(0), tiles.BATCH)
    monkeypatch.setattr(tiles, "draw", lambda rng, count: drawn)
    peer, bare = tiles.MappedTiles(tmp_path)[0]["image"].numpy(), np.zeros((3, 64, 64), np.float32)
    tiles.tile_copier(list(stacks))(np.array(drawn[:3]), bare)
    expected = [stacks[number, z, y:, x:][:64, :64] / 1024 for number, z, y, x, *_ in drawn]
    np.testing.assert_array_equal(bare, expected[:3])
    for tile, plain, row in zip(peer, expected, drawn, strict=True):
        np.testing.assert_array_equal(tile[0, 0], np.flip(plain, tuple(np.flatnonzero(np.less(row[4:], 0)))))


def test_chunks_limit_misses_no_more_than_any_cache_must():
    def best(uses, held):
        if not uses:
            return 0
        now = held | {uses[0]}
        choices = [now] if len(now) <= 2 else [now - {key} for key in now]
        return (uses[0] not in held) + min(best(uses[1:], choice) for choice in choices)

    for uses in np.random.default_rng(0).integers(5, size=(30, 10)).tolist():
        assert sum(chunks.fewest_misses(uses, 2)) == best(uses, set())


def test_every_side_of_photos_makes_the_same_pictures(tmp_path, monkeypatch):
    monkeypatch.setattr(photos, "COUNT", 2)
    photos.write(tmp_path, np.random.default_rng(0))
    peer, bare = photos.PillowPhotos(tmp_path).__getitems__([0, 1]), np.zeros((3, 224, 224), np.float32)
    with photos.voxfeed(tmp_path, num_workers=0) as loader:
        (ours,) = loader
    for image, label in zip(ours["image"], ours["label"].tolist(), strict=True):
        photos.prepare_bare(photos.photo_files(tmp_path)[label], bare)
        assert peer["label"][label] == label
        np.testing.assert_allclose(bare, image, atol=0.04)
        # At the square's sides, Pillow's filter reaches into what is cropped away.
        np.testing.assert_allclose(peer["image"][label, ..., 1:-1], image[..., 1:-1], atol=0.04)


def test_scrolls_limit_copies_the_whole_window(uncompiled):
    stack = np.random.default_rng(0).integers(65536, size=(5, 20, 30), dtype=np.uint16)
    mask = stack[0].astype(np.uint8)
    image, ink = np.zeros((3, 8, 9), np.float32), np.zeros((8, 9), np.uint8)
    scroll.window_copier(list(stack), mask)(2, 5, 7, image, ink)
    np.testing.assert_allclose(image, stack[2:5, 5:13, 7:16] / 65535, rtol=1e-6)
    np.testing.assert_array_equal(ink, mask[5:13, 7:16])


def test_volumes_limit_resamples_as_scipy_does(uncompiled):
    from scipy.ndimage import affine_transform

    rng = np.random.default_rng(0)
    image, matrix = rng.integers(-999, 999, (9, 12, 14), np.int16), np.eye(4)
    matrix[:3] += rng.uniform(-0.2, 0.5, (3, 4))
    patch, labels = np.zeros((8, 9, 10), np.float32), np.zeros((8, 9, 10), np.uint8)
    volumes.bare_sampler(image, image.astype(np.uint8))(matrix, patch, labels)
    options = {"matrix": matrix, "output_shape": patch.shape, "mode": "nearest"}
    np.testing.assert_allclose(patch, affine_transform(image.astype(float), order=1, **options), atol=0.01)
    np.testing.assert_array_equal(labels, affine_transform(image.astype(np.uint8), order=0, **options))


@linux
def test_knees_limit_resizes_every_slice_as_torch_does(tmp_path):
    import torch

    stack = np.random.default_rng(0).integers(4096, size=(3, *dicom.PLANE), dtype=np.uint16)
    paths = [tmp_path / str(number) for number in range(len(stack))]
    for number, path in enumerate(paths):
        path.write_bytes(b"header" * number + stack[number].tobytes())
    out = np.zeros((len(stack) + 5, *knees.SIZE), np.float32)
    knees.bare_resizer(paths)(out)
    expected = torch.nn.functional.interpolate(torch.tensor(stack[None].astype(float)), knees.SIZE, mode="bilinear")
    np.testing.assert_allclose(out[: len(stack)], expected[0], atol=0.01)


def test_a_steps_slowdown_includes_the_wait_for_its_batch(clock):
    hindrance = []

    def batches():
        while True:
            clock.sleep(0.25)
            hindrance.append(0.75)
            yield {}

    figures = probes.slowdown(lambda: clock.sleep(1 + (hindrance.pop() if hindrance else 0)), batches())
    assert figures == {"slower": 1, "waiting": 0.125}


def record(machine, section, **rates):
    def entry(rate):
        sides = {"voxfeed": [result(rate - 1), result(rate), result(rate + 9)], "peer": [result(100)]}
        target = faster(2, "peer").outcome({side: median_of(runs) for side, runs in sides.items()})
        runs = {side: [asdict(run) for run in runs] for side, runs in (sides | {"lost": [Failure("gone")]}).items()}
        return {"sides": runs, "targets": [asdict(target)]}

    return json.loads(json.dumps({"machine": machine, section: {name: entry(rate) for name, rate in rates.items()}}))


def test_published_figures_are_the_latest_of_each_workload():
    records = [record("A", "workloads", scroll=700, knees=300), record("B", "workloads", scroll=150)]
    overhead = {"name": "knees: first batch", "goal": "at most 1 s", "value": 2, "shown": "2 s", "met": False}
    text = publish.figures(publish.merge([*records, {"machine": "A", "overheads": {overhead["name"]: overhead}}]))
    assert "Measured on B (scroll).\n\nMeasured on A (knees)." in text
    assert "| 150 patches/s | peer | 1.50x | **2.00x** |" in text and "700" not in text
    assert "| peer | 3.00x | 2.00x |" in text
    assert "first batch: 2 s (**at most 1 s**); lost failed: gone |" in text


def test_publishing_rewrites_only_what_lies_between_the_markers():
    page = f"Above\n{publish.START}\nold\n{publish.END}\nBelow\n"
    assert publish.between_markers(page, "new") == page.replace("old", "\nnew\n")
    with pytest.raises(ValueError, match="needs the lines"):
        publish.between_markers(f"{publish.END}\n{publish.START}", "new")


def test_the_gpu_benchmark_prints_its_table_on_any_device(capsys):
    gpu.main(["--device", "cpu", "--size", "8", "--steps", "2"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert [row[0] for row in rows] == ["torch's DataLoader", "voxfeed", "none: one batch, reused"]
    assert all(float(row[1]) > 0 for row in rows)
