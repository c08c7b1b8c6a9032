"""The user's Datasets and functions, compared with torch's own loader where it has an answer."""

import collections
import functools
import os
import random
import signal
import sys
import threading
import time
import traceback
import types

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

import voxfeed as vf
from tests.children import descendants
from tests.platforms import needs

Pair = collections.namedtuple("Pair", "image label")


class Items(data.Dataset):
    def __init__(self, make, length=7):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Batched(Items):
    def __getitems__(self, indices):
        return [(index, len(indices)) for index in indices]


class Stream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(range(20) if info is None else range(100 * info.id, 100 * info.id + 3 + 8 * info.id))


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)
    elif isinstance(theirs, dict | list | tuple):
        assert len(ours) == len(theirs)
        for key in theirs if isinstance(theirs, dict) else range(len(theirs)):
            assert_same(ours[key], theirs[key])
    else:
        assert ours == theirs


def mixed(index):
    return {"pair": Pair(np.full((200, 200), index, "f4"), index), "more": (torch.ones(2) * index, f"n{index}", 0.5)}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Items(mixed), {"batch_size": 3}),
        (Items(mixed), {"batch_size": 3, "drop_last": True, "pin_memory": False, "timeout": 0}),
        (Items(mixed), {"batch_size": None}),
        (Items(mixed), {"batch_sampler": [[6, 0], [2, 2, 2]]}),
        (Items(len), {"sampler": ["ab", "c", "ab"], "batch_size": 2}),
        (Items(str), {"batch_size": 4, "collate_fn": "+".join}),
        (Batched(None), {"batch_size": 4}),
        (data.TensorDataset(torch.arange(9.0), torch.eye(9)), {"batch_size": 4}),
        (data.Subset(list(range(10)), [3, 1, 4]), {"batch_size": 2}),
        (Stream(), {"batch_size": 2}),
        (Stream(), {"batch_size": 2, "drop_last": True}),
        (Stream(), {"batch_size": None}),
    ],
)
def test_it_gives_what_torch_gives(dataset, options, workers):
    expected = list(data.DataLoader(dataset, num_workers=workers, **options))
    loader = vf.DataLoader(dataset, num_workers=workers, **options)
    assert_same(list(loader), expected)
    assert_same(list(loader), expected)
    if not isinstance(dataset, Stream):
        assert len(loader) == len(expected)


def draws(index):
    return np.array([random.random(), np.random.rand(), torch.rand(()).item()])


@pytest.mark.parametrize(
    "dataset",
    [
        Items(draws),
        vf.Dataset(Items(lambda i: {"a": draws(i)})).map(lambda s, rng: np.append(s["a"] + draws(0), rng.random())),
    ],
)
def test_random_code_repeats_at_any_worker_count_and_leaves_the_callers_generators(dataset):
    runs = []
    for workers in (0, 1, 3):
        loader = vf.DataLoader(dataset, 2, True, num_workers=workers, seed=1)
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        runs.append((torch.cat([*loader, *loader]), draws(0)))
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    untouched = draws(0)
    assert all(torch.equal(run, runs[0][0]) and np.array_equal(after, untouched) for run, after in runs)
    assert len(runs[0][0].unique()) == runs[0][0].numel()


def test_the_seed_comes_from_torchs_generator():
    def order(**options):
        return next(iter(vf.DataLoader(range(50), 50, True, num_workers=0, **options))).tolist()

    torch.manual_seed(1)
    first, second = order(), order()
    torch.manual_seed(1)
    assert order() == first != second
    assert order(generator=torch.Generator().manual_seed(2)) == order(generator=torch.Generator().manual_seed(2))


class BadScan(Exception):
    pass


def fails_at_five(index):
    if index == 5:
        raise BadScan("no such scan")
    return {"index": index}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, vf.Dataset])
def test_the_users_exception_keeps_its_type_traceback_and_index(wrap, workers):
    batches = iter(vf.DataLoader(wrap(Items(fails_at_five, 8)), 2, num_workers=workers))
    assert [next(batches)["index"].tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(BadScan, match=r"(?s)no such scan.*sample 5") as caught:
        next(batches)
    assert 'raise BadScan("no such scan")' in "".join(traceback.format_exception(caught.value))
    assert next(batches)["index"].tolist() == [6, 7]  # as with torch, the pass can go on
    with pytest.warns(vf.VoxfeedWarning, match="sample 5"):
        kept = torch.cat(
            [b["index"] for b in vf.DataLoader(wrap(Items(fails_at_five, 8)), 2, num_workers=workers, on_error="skip")]
        )
    assert len(kept) == 8 and 5 not in kept


@needs("signals")
@pytest.mark.filterwarnings("ignore:Workers are started clean")
def test_a_dead_worker_and_a_timeout_name_the_sample():
    dies = Items(lambda index: os.kill(os.getpid(), signal.SIGKILL) if index == 3 else index)
    with pytest.raises(vf.VoxfeedError, match=r"(?s)(sample 3.*SIGKILL|SIGKILL.*sample 3)"):
        list(vf.DataLoader(dies, num_workers=2))
    with pytest.raises(vf.VoxfeedError, match="sample 0"):
        list(vf.DataLoader(Items(lambda index: time.sleep(60)), num_workers=1, timeout=0.5))


def tag(worker):
    data.get_worker_info().dataset.worker = worker


class Tagged(Items):
    offset = 0

    def __getitem__(self, index):
        info = data.get_worker_info()
        return self.offset, self.worker == info.id < info.num_workers, os.getpid()


@pytest.mark.parametrize("persistent", [False, True])
def test_changes_arrive_at_each_pass_unless_workers_persist(persistent):
    dataset = Tagged(None)
    with vf.DataLoader(dataset, 7, num_workers=2, worker_init_fn=tag, persistent_workers=persistent) as loader:
        ((before, tagged, pids),) = loader
        dataset.offset = 1
        ((after, _, _),) = loader
    assert tagged.all() and os.getpid() not in pids
    assert (before.max(), after.max()) == (0, 0 if persistent else 1)
    assert not psutil.pid_exists(int(pids[0])) or psutil.Process(int(pids[0])).status() == "zombie"


def test_code_that_cannot_travel_runs_in_the_callers_thread():
    lock = threading.Lock()
    here = Items(lambda index: (lock.locked(), os.getpid(), threading.get_ident())[1:])
    loader = vf.DataLoader(here, batch_size=None, num_workers=2, multiprocessing_context="spawn")
    with pytest.warns(vf.VoxfeedWarning, match="your own thread.* lock cannot be sent"):
        assert {tuple(pair) for pair in loader} == {(os.getpid(), threading.get_ident())}
    assert "caller" in str(loader.report()) and "lock" in str(loader.report())
    with pytest.raises(vf.VoxfeedError, match="lock"):
        list(vf.DataLoader(here, workers="processes", multiprocessing_context="spawn"))
    pids, threads = zip(*vf.DataLoader(here, batch_size=None, workers="threads"), strict=True)
    assert set(pids) == {os.getpid()} and threading.get_ident() not in threads


def test_built_in_steps_start_no_process():
    before = descendants()
    for _ in vf.DataLoader(vf.Dataset([{"image": np.ones((4, 4))}], volumes=["image"]).patches(2, 9), num_workers=2):
        assert set(descendants()) <= set(before)


def logged(path):
    def expensive(sample):
        with open(path, "a") as log:
            log.write(f"{sample['number']}\n")
        sample["image"] += 1000 * sample["number"]
        return sample

    return expensive


@pytest.mark.parametrize(
    ("workers", "memory", "size", "relief"),
    [(2, "1GB", 8, None), (0, "6MB", 8, "cut_volumes"), (2, "6MB", 8, "cut_volumes"), (2, "6MB", 32, "spills")],
)
def test_a_slow_transform_runs_once_a_volume_an_epoch_at_any_budget(tmp_path, workers, memory, size, relief):
    base = np.random.default_rng(0).random((64, 64, 64), np.float32)
    mixed = vf.Dataset(Items(lambda i: {"image": base, "number": i}, 6), volumes=["image"])
    mixed = mixed.map(logged(tmp_path / "log")).patches(size, per_volume=20)
    loader = vf.DataLoader(mixed, 4, True, num_workers=workers, memory=memory, seed=0)
    batches = [*loader, *loader]
    assert sorted((tmp_path / "log").read_text().split()) == sorted("012345" * 2)
    assert np.mean([len(batch["number"].unique()) for batch in batches]) > 2.5
    for batch in batches:
        for patch, corner, number in zip(
            batch["image"], batch["corner"].tolist(), batch["number"].tolist(), strict=True
        ):
            assert np.array_equal(patch[0], base[tuple(slice(c, c + size) for c in corner)] + 1000 * number)
    report = loader.report()
    assert report["peak_bytes"] <= report["budget_bytes"]
    assert report[relief] if relief else not report["spills"] + report["cut_volumes"]


def test_5000_patches_can_be_kept_under_96_descriptors():
    patches = vf.Dataset(Items(lambda i: {"image": torch.full((1, 40, 40, 40), i)}, 50), volumes=["image"]).patches(
        8, 100
    )
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (96, limits[1]))
    try:
        kept = list(vf.DataLoader(patches, shuffle=True, num_workers=2))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert collections.Counter(int(batch["image"].max()) for batch in kept) == dict.fromkeys(range(50), 100)


class Leaky(Items):
    def __getitem__(self, index):
        vars(self).setdefault("hoard", []).append(np.ones(5_000_000, np.uint8))
        return index, len(self.hoard)


def test_a_dataset_that_leaks_finishes_inside_its_budget():
    with pytest.warns(vf.VoxfeedWarning, match=r"4\.\d MiB a sample, in Dataset\(Leaky\)"):
        indices, hoarded = map(
            torch.cat, zip(*vf.DataLoader(Leaky(None, 200), 2, num_workers=2, memory="300MB"), strict=True)
        )
    assert indices.tolist() == list(range(200))
    assert 2 * hoarded.max() * 5e6 <= 300e6


def test_large_results_of_unknown_size_wait_for_room():
    growing = Items(lambda i: np.full(100 if i < 4 else 6_000_000, i, np.uint8), 24)
    loader = vf.DataLoader(growing, num_workers=2, memory="40MB", prefetch_factor=8)
    assert [time.sleep(0.02) or int(batch[0, -1]) for batch in loader] == list(range(24))
    assert loader.report()["peak_bytes"] <= 40e6
    with pytest.raises(vf.MemoryBudgetError, match="sample 4"):
        list(vf.DataLoader(growing, num_workers=1, memory="4MB"))


def test_arrays_under_a_volumes_key_are_that_volume_again():
    record = {
        "image": vf.open(np.ones((4, 6, 8), "u2"), affine=np.diag([1, 2, 3, 1])),
        "label": vf.open(np.ones((4, 6, 8), "u1"), label_map=True),
        "rgb": vf.open(np.ones((3, 6, 8)), axes="CYX"),
        "boxes": vf.Boxes([[0, 0, 2, 2], [1, 1, 3, 3]], score=[0.1, 0.9]),
    }

    def change(sample):
        sample["image"] *= 2
        sample["boxes"], sample["boxes_score"] = sample["boxes"][1:], sample["boxes_score"][1:]
        return {**sample, "label": torch.from_numpy(sample["label"][0]), "edges": sample["label"] * 5}

    dataset = vf.Dataset([record]).map(change, vf.Resize((None, 12, 16)), vf.Scale(3), label_maps=["edges"])
    assert dataset.lazy(0)["image"].spacing == (3, 1, 0.5)
    (batch,) = vf.DataLoader(dataset, num_workers=1)
    assert [batch[key].unique().tolist() for key in ("image", "label", "edges")] == [[6], [1], [5]]
    assert batch["rgb"].shape == (1, 3, 12, 16) and batch["boxes"][0].tolist() == [[2, 2, 6, 6]]
    assert batch["boxes_score"][0].tolist() == [0.9]
    with pytest.raises(vf.VoxfeedError, match="return sample"):
        vf.Dataset([record]).map(lambda sample: None).sample(0)


def test_unbatch(tmp_path):
    def several(number):
        with open(tmp_path / "log", "a") as log:
            log.write("x")
        return [{"image": np.full((4, 4), 3 * number + part)} for part in range(3)]

    dataset = vf.Dataset(Items(several, 5), volumes=["image"]).unbatch(3).map(vf.Scale(2))
    values = [int(v) for batch in vf.DataLoader(dataset, 4, True, num_workers=2) for v in batch["image"][:, 0, 0, 0]]
    assert sorted(values) == list(range(0, 30, 2)) and (tmp_path / "log").read_text() == "x" * 5
    with pytest.raises(vf.VoxfeedError, match="list of 2 samples, but got 3"):
        vf.Dataset(Items(several, 5)).unbatch(2).sample(0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("workers", [0, 2])
def test_map_batch_runs_a_model_here_in_fixed_blocks_without_changing_it(workers, device):
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(1), torch.nn.Dropout(), torch.nn.Flatten(), torch.nn.Linear(16, 3))
    model.to(device)
    images, calls = torch.rand(23, 1, 4, 4) + 5, []

    def embed(batch):
        calls.append((batch["index"].tolist(), threading.get_ident(), torch.is_grad_enabled()))
        return {"features": model(batch["image"]), "index": batch["index"]}

    dataset = vf.Dataset([{"image": image[0], "index": i} for i, image in enumerate(images)], volumes=["image"])
    batches = list(vf.DataLoader(dataset.map_batch(embed, batch_size=5, device=device), 4, True, num_workers=workers))
    assert sorted(calls) == [(list(range(a, min(a + 5, 23))), threading.get_ident(), False) for a in range(0, 23, 5)]
    assert model.training and model[0].training and model[0].num_batches_tracked == 0
    expected = model.eval()(images.to(device)).detach().cpu()
    for batch in batches:
        torch.testing.assert_close(batch["features"], expected[batch["index"]])


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_plain_arrays_that_wait_to_be_unbatched_are_spilled(wrap):
    several = Items(lambda n: [(wrap(np.full((200, 200), 10 * n + k, "f4")), 10 * n + k) for k in range(10)], 12)
    loader = vf.DataLoader(vf.Dataset(several).unbatch(10), 4, True, num_workers=2, memory="10MB")
    images, numbers = map(torch.cat, zip(*loader, strict=True))
    assert sorted(numbers.tolist()) == list(range(120)) and (images == numbers[:, None, None]).all()
    assert loader.report()["spills"] and loader.report()["peak_bytes"] <= 10e6


def test_a_function_after_patches_runs_once_a_patch_under_a_tight_budget():
    calls = []
    volumes = vf.Dataset(Items(lambda n: {"image": np.full((64, 64, 64), n, "f4")}, 4), volumes=["image"])
    pairs = volumes.patches(16, 30).map(lambda sample: calls.append(1) or (sample["image"], 0))
    loader = vf.DataLoader(pairs, 4, True, workers="threads", memory="4MB")
    assert len(list(loader)) == 30 and len(calls) == 120 and loader.report()["peak_bytes"] <= 4e6


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_a_function_cannot_change_the_source(kind):
    def double(sample):
        for value in sample.values():
            value *= 2
        return sample

    dataset = vf.Dataset([kind(a=torch.ones(1), b=np.ones(1), c=vf.open(np.ones((1, 1))))]).map(double)
    assert [[value.item() for value in dataset.sample(0).values()] for _ in range(2)] == [[2, 2, 2]] * 2


def test_skipping_loses_only_the_bad_item_of_a_block(tmp_path):
    for number in range(8):
        np.save(tmp_path / f"{number}.npy", np.full((4, 4), number))
    records = [{"image": vf.open(tmp_path / f"{number}.npy")} for number in range(8)]
    records[1] = {"image": tmp_path / "absent.npy"}
    os.truncate(tmp_path / "5.npy", 130)
    dataset = vf.Dataset(records, volumes=["image"]).map_batch(lambda b: b["image"][:, 0, 0, 0], batch_size=4)
    with pytest.warns(vf.VoxfeedWarning):
        (batch,) = vf.DataLoader(dataset, 8, on_error="skip")
    assert batch[[0, 2, 3, 4, 6, 7]].tolist() == [0, 2, 3, 4, 6, 7] and not {1, 5} & set(batch.tolist())


def test_the_patches_of_a_bad_volume_are_replaced_from_one_other(tmp_path):
    volumes = vf.Dataset(
        Items(lambda n: {"image": np.ones((8, 8)), "number": fails_at_five(n)["index"]}), volumes="image"
    )
    with pytest.warns(vf.VoxfeedWarning):
        batches = list(
            vf.DataLoader(volumes.map(logged(tmp_path / "log")).patches(2, 20), 4, True, num_workers=0, on_error="skip")
        )
    assert len(batches) == 35 and len((tmp_path / "log").read_text().split()) == 7


def test_an_exit_in_shared_work_reaches_the_caller():
    dataset = vf.Dataset([{"image": vf.open(np.ones((4, 4)))}]).map(lambda sample: sys.exit(3)).patches(2, 4)
    with pytest.raises(SystemExit):
        list(vf.DataLoader(dataset, 2, workers="threads"))


def test_monai_and_torchio_transforms_and_stateful_functions():
    import torchio
    from monai import transforms

    class Jitter:
        def __init__(self):
            self.generator = np.random.default_rng(0)

        def __call__(self, sample):
            return {**sample, "jitter": self.generator.random()}

    noise = torchio.RandomNoise(std=(1, 1), include=["other"])
    dataset = vf.Dataset(
        [{"image": np.zeros((4, 4, 4), "f4"), "other": np.zeros((4, 4, 4), "f4")}] * 4, volumes=["image", "other"]
    )
    dataset = dataset.map(
        transforms.Compose([transforms.RandGaussianNoised("image", prob=1)]), noise, Jitter()
    ).patches(4, 1)
    runs = []
    for workers in (0, 2):
        loader = vf.DataLoader(dataset, 4, num_workers=workers, seed=0)
        runs.append([*loader, *loader])
    assert_same(runs[0], runs[1])
    for key in ("image", "other", "jitter"):
        assert len(torch.cat([batch[key].reshape(4, -1)[:, 0] for batch in runs[0]]).unique()) == 8


@pytest.mark.filterwarnings("ignore:Skipped sample")
@pytest.mark.parametrize("kind", ["torch", "samples", "patches"])
def test_stand_ins_are_never_samples_that_the_sampler_holds_out(kind):
    dataset = Items(lambda i: {"image": np.full((2, 2), i + 0 // i)}, 300)
    if kind != "torch":
        dataset = vf.Dataset(dataset, volumes=["image"])
    if kind == "patches":
        dataset = dataset.patches(2, per_volume=4)
    sampler = data.SubsetRandomSampler([0] * 40 + list(range(10)) * 3)
    batches = vf.DataLoader(dataset, 7, sampler=sampler, on_error="skip", num_workers=0, seed=0)
    assert {int(image.max()) for batch in batches for image in batch["image"]} == set(
        range(1, 3 if kind == "patches" else 10)
    )


def test_settings_apply_when_assigned_or_are_refused():
    loader = vf.DataLoader(range(5), 2, num_workers=0)
    assert len(list(loader)) == 3
    loader.collate_fn, loader.memory = sum, "1MB"
    assert list(loader) == [1, 5, 4]
    assert (loader.state_dict()["epoch"], loader.report()["batches"], loader.report()["budget_bytes"]) == (2, 6, 10**6)
    for name, value in ("batch_size", 3), ("dataset", range(9)), ("num_workers", -1):
        with pytest.raises(vf.VoxfeedError, match=name):
            setattr(loader, name, value)


def test_rng_is_given_wherever_it_stands():
    def second(sample, rng):
        return rng.random()

    def last(sample, scale, rng=None):
        return rng.random() * scale

    steps = (second, functools.partial(last, scale=1), lambda sample, *, rng: rng.random())
    assert len({vf.Dataset([{}]).map(step).sample(0) for step in steps}) == 1


def test_map_batch_reaches_a_model_through_any_method_and_compiles_it_once():
    class Model(torch.nn.Module):
        def features(self, x):
            return torch.nn.functional.dropout(x, 0.9, self.training)

    graphs, model, norm = [], Model(), torch.nn.BatchNorm1d(50, eps=1e-12)
    compiled = torch.compile(norm, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    ones = vf.Dataset([np.ones(50, np.float32)] * 6)
    for function in (lambda batch: model.features(batch), lambda batch: compiled(batch)):
        (batch,) = vf.DataLoader(ones.map_batch(function, batch_size=2, device="cpu"), 6, num_workers=0)
        assert torch.equal(batch, torch.ones(6, 50))
    assert len(graphs) == 1
    assert model.training
    assert norm.training


def test_map_batch_refuses_a_list_that_could_be_samples_or_fields():
    pairs = vf.Dataset([{"x": 1.0}] * 5).map_batch(lambda batch: [batch["x"], -batch["x"]], batch_size=3)
    assert pairs.sample(0) == [1, -1]
    with pytest.raises(vf.VoxfeedError, match="Return a dict or a tuple"):
        pairs.sample(4)


def test_map_batch_refuses_an_object_that_holds_the_whole_block():
    with pytest.raises(vf.VoxfeedError, match="Return its tensors"):
        vf.Dataset([1, 2]).map_batch(lambda batch: {"output": types.SimpleNamespace(logits=batch)}).sample(0)


@pytest.mark.parametrize("is_model", [False, True])
def test_changes_to_a_model_or_to_shared_memory_arrive_although_workers_persist(is_model):
    offset = torch.zeros(())
    if is_model:
        dataset = vf.Dataset([1.0, 2.0]).map_batch(lambda batch: batch + offset, device="cpu")
    else:
        dataset = Items(lambda index: 1 + index + offset, 2)
        offset.share_memory_()
    with vf.DataLoader(dataset, 2, num_workers=2, persistent_workers=True) as loader:
        for epoch in range(3):
            assert [batch.tolist() for batch in loader] == [[1 + epoch, 2 + epoch]]
            offset += 1


def test_a_buffer_that_the_code_reuses_is_copied():
    buffer = np.zeros(1)
    dataset = vf.Dataset(Items(lambda index: np.add(index, 0, out=buffer), 3))
    assert next(iter(vf.DataLoader(dataset, 3, num_workers=0))).tolist() == [[0], [1], [2]]


@pytest.mark.parametrize("argument", ["collate_fn", "batch_transform"])
def test_random_code_on_whole_batches_repeats_on_resume(argument):
    whole, resumed = (vf.DataLoader(vf.Dataset([0] * 3), seed=1, **{argument: lambda _: random.random()}) for _ in "ab")
    batches = iter(whole)
    first = next(batches)
    resumed.load_state_dict(whole.state_dict())
    rest = list(batches)
    assert list(resumed) == rest
    assert len({first, *rest, *whole}) == 6
