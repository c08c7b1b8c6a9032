"""Properties of any plan: a window is that part of the whole, and the scratch that it declares is enough."""

import pickle
import tracemalloc

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

import voxfeed as vf
from voxfeed.io.chunks import ChunkCache
from voxfeed.memory.budget import Budget
from voxfeed.util.windows import whole
from voxfeed.volume.plan.execute import fill, working_bytes
from voxfeed.volume.plan.workspace import Workspace

TILTED = [[1.2, 0.3, 0, 2], [-0.3, 1.2, 0.1, 8], [0, -0.1, 0.9, 1], [0, 0, 0, 1]]
STEPS = [
    vf.Crop(y=(1, None)),
    vf.Pad((1, (0, 3), 2), fill=7),
    vf.CropOrPad((9, 30, 41)),
    vf.Resize((7, 50, 19)),
    vf.Resize((None, 11, 13), antialias=True),
    vf.RandomFlip(),
    vf.RandomRotate90(),
    vf.RandomRotate90("zy"),
    vf.RandomAffine(30, 0.2, 2, fill=3),
    vf.RandomAffine(30, axes="yx"),
    vf.RandomAffine(scale=0.3),
    vf.RandomAffine({"z": 20}, {"y": 0.4, "x": 0.1}, shear=15, fill="reflect"),
    vf.RandomElastic(fill="edge", p=0.5),
    vf.Pad(((0, 14), 2, (5, 0)), fill="reflect"),
    vf.CropOrPad((5, 45, 80), fill="edge"),
    vf.Resize((9, 55, 31), order=3, label_order=1),
    vf.Resize((None, 33, 33), fit=True, order=(1, 0, 3), fill=2),
    vf.Resample((0.7, 1.3, 2.9), order=(0, 3, 1), label_order=(0, 1, 1), align="first"),
    vf.Resample(1.4, align="center"),
    vf.Scale(0.5, -3),
    vf.Clip(5, 80),
    vf.Normalize(),
    vf.Rescale((2, 98), per_slice=True),
    vf.SigmaClip(1.5),
    vf.Resample((1.7, None, 0.6)),
    vf.Resample(like=vf.open(np.zeros((10, 30, 35)), affine=TILTED)),
    vf.Reorient("PSL"),
    vf.RandomElastic(fill=5),
    vf.RandomElastic(1, 12, axes="yx"),
    vf.RandomGamma(),
    vf.RandomContrast(),
    vf.RandomContrast(keep_range=False),
    vf.RandomBrightness(p=0.5),
    vf.RandomNoise(3),
    vf.RandomBlur((0, 2)),
    vf.RandomLowResolution((0.1, 1)),
    vf.CropForeground("image", -1e9),
    vf.RandomBiasField(),
    vf.MapLabels({3: 4, 4: 3, 7: -1}),
    "patch",
]
plans = st.tuples(st.lists(st.sampled_from(STEPS), max_size=5), st.integers(0, 2**16), st.booleans())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    array = np.random.default_rng(0).integers(0, 100, (12, 40, 70)).astype(np.uint16)
    np.save(folder / "raw.npy", array)
    tifffile.imwrite(folder / "tiled.tif", array, tile=(16, 32), compression="zlib", photometric="minisblack")
    return folder / "raw.npy", folder / "tiled.tif"


def planned(path, steps, seed, label_map):
    dataset = vf.Dataset([{"image": vf.open(path, label_map=label_map, affine=np.eye(4))}])
    for step in steps:
        if isinstance(step, vf.MapLabels) and not label_map:
            continue
        dataset = dataset.patches((8, 20, 30), 1) if step == "patch" else dataset.map(step)
    return dataset.lazy(0, seed)["image"]


@settings(max_examples=300)
@given(plans, st.data())
def test_any_window_of_any_plan_is_that_part_of_the_whole(files, plan, data):
    everything = planned(files[0], *plan).read()
    window = tuple(data.draw(st.slices(n) | st.integers(-n, n - 1)) for n in everything.shape)
    for path in files:
        assert np.array_equal(planned(path, *plan)[window], everything[window])


@settings(max_examples=100)
@given(plans, st.sampled_from([20_000, 100_000, 1 << 23]), st.booleans())
def test_tiles_change_no_value_and_stay_within_the_declared_scratch(files, plan, tile_bytes, compressed):
    expected = pickle.loads(pickle.dumps(planned(files[0], *plan))).read()
    plan = planned(files[compressed], *plan)._plan
    out = np.empty(plan.shape, plan.dtype)
    work = Workspace(ChunkCache(Budget(0)), tile_bytes)
    declared = working_bytes(plan, plan.shape, tile_bytes, work.chunks)
    tracemalloc.start()
    try:
        fill(plan, whole(plan.shape), out, work)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(out, expected)
    assert peak <= declared + 64_000  # Python's own objects
