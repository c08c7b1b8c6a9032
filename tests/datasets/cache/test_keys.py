"""What must miss, and what must hit."""

import os

import numpy as np
import pytest
import tifffile
import torch

import voxfeed as vf
from tests.datasets.cache.helpers import counts, misses, output, rewritten, scans, start


@pytest.fixture
def files(tmp_path):
    scans(tmp_path / "data")
    return vf.from_files({"image": "data/{id}.npy"}, root=tmp_path)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def test_each_parameter_counts(files, folder):
    variants = [
        lambda d: d,
        lambda d: d.map(vf.Scale(2)),
        lambda d: d.map(vf.Scale(3)),
        lambda d: d.map(vf.Scale(2, offset=1)),
        lambda d: d.map(vf.Scale(2), vf.Clip(0, 500)),
        lambda d: d.map(vf.Clip(0, 500), vf.Scale(2)),
        lambda d: d.grid((5, 8, 8)),
        lambda d: d.grid((5, 8, 8), overlap=2),
        lambda d: d.slices(),
        lambda d: d.slices(context=1),
        lambda d: d.slices("y"),
        lambda d: d.encode_classes("id"),
        lambda d: d.encode_classes("id", ["3", "2", "1", "0"]),
        lambda d: d.consecutive(2, order="id"),
        lambda d: d.consecutive(3, order="id"),
        lambda d: d.map(vf.Scale(2)) + d.map(vf.Scale(3)),
    ]
    for variant in variants:
        plain, cached = variant(files), variant(files).cache(folder)
        assert misses(cached) == len(plain), plain
        again = variant(files).cache(folder)
        for index in range(len(plain)):
            np.testing.assert_equal(again.sample(index), plain.sample(index))
        assert counts(again) == {"hits": len(plain)}
    assert misses(vf.from_files({"image": "data/{id}.npy"}, root=folder.parent, axes="XYZ").cache(folder)) == 4
    assert misses(files.cache(folder, version="2")) == 4


def test_choosing_or_adding_samples_keeps_the_others(files, folder, tmp_path):
    def double(sample):
        return sample | {"image": sample["image"] * 2}

    assert misses(files.map(double).cache(folder, version=1)) == 4
    assert misses(files.filter(lambda r: r["id"] != "0").map(double).cache(folder, version=1)) == 0
    np.save(tmp_path / "data" / "00a.npy", np.zeros((5, 12, 16), np.int16))
    assert misses(vf.from_files({"image": "data/{id}.npy"}, root=tmp_path).map(double).cache(folder, version=1)) == 1


@pytest.mark.parametrize("pattern", ["{id}/*", "{id}/*.tif"])
def test_one_changed_slice_misses(tmp_path, folder, pattern):
    for name in "ab":
        (tmp_path / "data" / name).mkdir(parents=True)
        for z in range(4):
            tifffile.imwrite(tmp_path / "data" / name / f"{z}.tif", np.full((6, 6), z, np.uint16))
    dataset = vf.from_files({"image": pattern}, root=tmp_path / "data").map(vf.Scale(2)).cache(folder)
    assert misses(dataset) == 2
    rewritten(tmp_path / "data/b/2.tif", lambda path: tifffile.imwrite(path, np.full((6, 6), 50, np.uint16)))
    assert misses(dataset) == 1
    assert dataset.sample(1)["image"][0, :, 0, 0].tolist() == [0, 2, 100, 6]
    tifffile.imwrite(tmp_path / "data/b/4.tif", np.full((6, 6), 4, np.uint16))
    assert dataset.sample(1)["image"].shape == (1, 5, 6, 6)


@pytest.mark.parametrize("given", ["pattern", "path", "volume"])
def test_a_changed_zarr_chunk_misses(tmp_path, folder, given):
    import zarr

    path = tmp_path / "a.zarr"
    stored = zarr.create_array(path, shape=(4, 8, 8), chunks=(2, 4, 4), dtype="uint8")
    stored[:] = 1
    dataset = {
        "pattern": lambda: vf.from_files({"image": "{id}.zarr"}, root=tmp_path),
        "path": lambda: vf.Dataset([{"image": path}], volumes=["image"]),
        "volume": lambda: vf.Dataset([{"image": vf.open(path)}]),
    }[given]().cache(folder)
    assert (misses(dataset), misses(dataset)) == (1, 0)
    rewritten(path / "c/1/1/1", lambda _: stored.__setitem__((3, 7, 7), 9))
    assert dataset.sample(0)["image"][0, 3, 7, 7] == 9


def test_the_data_file_behind_a_header_counts(tmp_path, folder):
    import SimpleITK

    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(np.ones((2, 3, 4), np.uint8)), str(tmp_path / "a.mhd"))
    dataset = vf.from_files({"image": "{id}.mhd"}, root=tmp_path)
    dataset = dataset.map(lambda s: {"sum": s["image"].sum()}).cache(folder, version=1)
    assert dataset.sample(0)["sum"] == 24
    assert misses(dataset) == 0
    rewritten(tmp_path / "a.raw", lambda path: path.write_bytes(bytes([2] * 24)))
    assert dataset.sample(0)["sum"] == 48


def test_table_values_and_boxes_count(files, folder, tmp_path):
    def joined(grade, x2):
        (tmp_path / "t.csv").write_text(f"id,grade\n0,1\n1,{grade}\n2,1\n3,1\n")
        (tmp_path / "b.csv").write_text(f"id,x1,y1,x2,y2,label\n3,1,1,{x2},5,cat\n")
        return files.join(tmp_path / "t.csv", on="id").join(tmp_path / "b.csv", on="id", boxes="boxes").cache(folder)

    assert [misses(joined(*values)) for values in [(1, 5), (1, 5), (2, 5), (2, 6)]] == [4, 0, 1, 1]
    assert joined(2, 6).sample(3)["boxes"].tolist() == [[1, 1, 6, 5]]


@pytest.mark.parametrize("opened", [False, True])
def test_arrays_count_by_content(folder, opened):
    def dataset(array):
        if opened:
            return vf.Dataset([{"image": vf.Scale(2)(vf.open(array))}]).cache(folder)
        return vf.Dataset([{"image": array}], volumes=["image"]).cache(folder)

    array = np.arange(240, dtype=np.float32).reshape(4, 6, 10)[:, :, ::2]
    first = dataset(array)
    assert (misses(first), misses(dataset((array.base.copy().reshape(4, 6, 10))[:, :, ::2]))) == (1, 0)
    array[3, 5, 4] = -1
    assert first.sample(0)["image"][0, 3, 5, 4] == -1 - opened


def test_files_that_the_users_code_opens_count(tmp_path, folder):
    scans(tmp_path / "data")

    class Scans:
        def __init__(self):
            self.root, self.log = tmp_path / "data", tmp_path / "calls.txt"

        def __len__(self):
            return 4

        def __getitem__(self, index):
            with self.log.open("a") as log:
                log.write("x")
            return {"x": np.load(self.root / f"{index}.npy")}

    by_field = vf.Dataset([{"path": str(tmp_path / f"data/{n}.npy")} for n in range(4)])
    by_field = by_field.map(lambda sample: {"x": np.load(sample["path"])}).cache(folder, version=1)
    by_attribute = vf.Dataset(Scans()).cache(folder, version=1)
    assert [misses(each) for each in (by_field, by_attribute) * 2] == [4, 4, 0, 0]
    rewritten(tmp_path / "data/2.npy", lambda path: np.save(path, np.zeros((5, 12, 16), np.int16)))
    assert misses(by_field) == 1
    assert not by_field.sample(2)["x"].any()
    assert not by_attribute.sample(2)["x"].any()


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_weight_changed_between_passes_misses(files, folder, num_workers):
    model = torch.nn.Linear(16, 2)
    dataset = files.map_batch(lambda b: {"y": model(b["image"].float())}, batch_size=2).cache(folder, version=1)
    with vf.DataLoader(dataset, batch_size=4, seed=0, num_workers=num_workers) as loader:
        (first,), (second,) = list(loader), list(loader)
        assert counts(dataset) == {"misses": 4, "hits": 4}
        model.bias.data[0] += 100  # which torch's own count of writes does not see
        loader.set_epoch(1)
        (third,) = list(loader)
    assert torch.equal(first["y"], second["y"])
    torch.testing.assert_close(third["y"][..., 0], first["y"][..., 0] + 100, atol=1e-3, rtol=0)
    model.bias.data[1] += 100
    np.testing.assert_allclose(dataset.sample(0)["y"], first["y"][0] + 100, atol=1e-3)


def test_a_changed_neighbour_in_the_block_misses(files, folder, tmp_path):
    def centred(batch):
        means = batch["image"].float().mean((1, 2, 3, 4))
        return {"y": means - means.mean()}

    plain = files.map_batch(centred, batch_size=2)
    dataset = plain.cache(folder, version=1)
    misses(dataset)
    rewritten(tmp_path / "data/1.npy", lambda path: np.save(path, np.zeros((5, 12, 16), np.int16)))
    assert misses(dataset) == 2
    assert dataset.sample(0)["y"] == plain.sample(0)["y"]


SCRIPT = """
import sys, numpy as np, torch, voxfeed as vf
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 3), torch.nn.BatchNorm2d(5))
NAMES, calls = {"a", "b", "c", "d"}, []

class Shift:
    def __init__(self):
        self.by, self.rng, self.seen = 1.5, np.random.default_rng(), 0
    def __call__(self, sample):
        self.seen += 1
        return sample | {"image": sample["image"] + self.by * (sample["id"] not in {"x", "y", "z"})}

@torch.no_grad()
def embed(batch):
    calls.append(len(NAMES))
    return {"y": model(batch["image"][:, 0].float())}

data = vf.from_files({"image": "data/{id}.npy"}, root=sys.argv[1]).map(vf.Scale(2), Shift())
data = data.map_batch(embed, batch_size=2).cache(sys.argv[1] + "/cache", version="1")
print(sum(batch["y"].sum().item() for batch in vf.DataLoader(data, num_workers=0)), len(calls))
"""


def test_an_unchanged_run_in_a_new_process_hits_and_opens_no_source(files, tmp_path):
    (tmp_path / "a.py").write_text(SCRIPT)
    total, calls = output(start(tmp_path / "a.py", tmp_path, hash_seed=1)).split()
    assert calls == "2"
    for path in (tmp_path / "data").iterdir():
        status = path.stat()
        path.write_bytes(bytes(status.st_size))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    (tmp_path / "b.py").write_text("# moved down, and to another file\n\n" + SCRIPT)
    assert output(start(tmp_path / "b.py", tmp_path, hash_seed=2)).split() == [total, "0"]


def test_refusals(files, folder):
    for random in (files.map(vf.RandomFlip()), files.patches(4, 2).map(vf.Scale(2))):
        with pytest.raises(vf.VoxfeedError, match=r"Put \.cache before it"):
            random.cache(folder)
    for coded in (files.map(lambda s: s), files.map_batch(lambda b: b), vf.Dataset(range(3))):
        with pytest.raises(vf.VoxfeedError, match="needs a version"):
            coded.cache(folder)
    with pytest.raises(vf.VoxfeedError, match="max_size"):
        files.cache(folder, max_size="lots")
    with pytest.raises(vf.VoxfeedError, match=r"Call \.cache"):
        files.fill_cache()
    assert not folder.exists()


def test_remembered_statistics_do_not_outlive_their_array(folder):
    array = np.arange(8, dtype=np.float32).reshape(2, 2, 2)
    dataset = vf.Dataset([{"image": array}], volumes=["image"]).map(vf.Rescale()).cache(folder)
    dataset.sample(0)
    array[1, 1, 1] = 70
    np.testing.assert_allclose(dataset.sample(0)["image"][0], array / 70, rtol=1e-6)


def test_equal_records_keep_their_own_random_numbers(folder):
    dataset = vf.Dataset([{}] * 4).map(lambda sample, rng: rng.integers(10**9))
    cached = dataset.cache(folder, version=1)
    assert [cached.sample(index) for index in range(4)] == [dataset.sample(index) for index in range(4)]
