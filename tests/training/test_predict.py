import functools
import itertools
import os
import subprocess
import sys
import textwrap
import warnings

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import voxfeed as vf
from tests.pretend_devices import pretend
from voxfeed.errors import UsageError, WriteError
from voxfeed.memory.spill import SpillFile

AFFINE = np.array([[0, -0.5, 0, 10], [0.8, 0, 0, -20], [0, 0, 3, 5], [0, 0, 0, 1]])


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def identity(batch):
    return batch


def network(dims=3, inputs=1, outputs=3):
    torch.manual_seed(0)
    return getattr(torch.nn, f"Conv{dims}d")(inputs, outputs, 3, padding=1)


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


@settings(max_examples=40)
@given(triples(1, 11), triples(2, 8), st.sampled_from([0, 0.25, 0.5, 0.7, 1]), st.integers(1, 9), st.booleans())
def test_identity_returns_the_input(shape, patch, overlap, batch_size, masked):
    image = noise(2, *shape)
    mask = noise(*shape) > 1.5 if masked else None
    found = vf.predict(identity, vf.open(image), patch, overlap=overlap, batch_size=batch_size, within=mask)
    np.testing.assert_allclose(found.read(), image * mask if masked else image, rtol=1e-5)


@pytest.mark.parametrize("overlap", [0.25, 0.75])
def test_agrees_with_monai(overlap):
    infer = pytest.importorskip("monai.inferers").sliding_window_inference
    image, model, patch = noise(1, 13, 30, 27), network(), (8, 12, 16)
    z, y, x = (torch.signal.windows.gaussian(n, std=n / 8) for n in patch)
    found = vf.predict(model, vf.open(image), patch, overlap=overlap).read()
    with torch.no_grad():
        arguments = (torch.from_numpy(image)[None], patch, 4, model, overlap)
        # MONAI's own window is the same Gaussian, but raised to 0.001 near the corners.
        exact = infer(*arguments, roi_weight_map=(z[:, None, None] * y[:, None] * x)[None, None])[0].numpy()
        usual, flat = (infer(*arguments, mode=mode)[0].numpy() for mode in ("gaussian", "constant"))
    np.testing.assert_allclose(found, exact, atol=1e-5)
    assert np.abs(found - usual).mean() < np.abs(found - flat).mean() / 2


def test_a_tight_budget_spills_and_changes_nothing(monkeypatch):
    volume, model, spilled, write = vf.open(noise(20, 60, 60)), network(outputs=16), [], SpillFile.write
    monkeypatch.setattr(SpillFile, "write", lambda self, array: spilled.append(array.nbytes) or write(self, array))
    roomy = vf.predict(model, volume, (8, 16, 16), overlap=0.5).read()
    assert not spilled
    np.testing.assert_array_equal(vf.predict(model, volume, (8, 16, 16), overlap=0.5, memory="1MiB").read(), roomy)
    assert spilled
    with pytest.raises(vf.MemoryBudgetError, match="10,000 bytes"):
        vf.predict(model, volume, (8, 16, 16), memory=10_000)


@pytest.mark.parametrize(
    ("shape", "patch", "options", "most"),
    [
        ((320, 192, 192), (32, 64, 64), 'reduce="argmax", memory="256MiB"', 256),
        ((24, 512, 512), (16, 64, 64), 'reduce="argmax", memory="32MiB"', 128),  # its overlaps alone are 256 MiB
        ((32, 256, 256), (16, 64, 64), 'out="logits.npy", memory="32MiB"', 128),  # a result of 256 MiB
        ((20, 256, 256), (None, None), 'axis="zy", like=volume, reduce="argmax", memory="32MiB"', 128),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_32_classes_stay_in_the_budget(tmp_path, shape, patch, options, most):
    np.save(tmp_path / "image.npy", np.random.default_rng(0).integers(0, 32, shape, np.uint8))
    script = f"""
        import numpy as np, torch, voxfeed as vf
        torch.set_num_threads(1)
        model = lambda x: (x - torch.arange(32.0).view(32, *[1] * (x.ndim - 2))).abs_().neg_()
        status = lambda key: int(open("/proc/self/status").read().split(key)[1].split()[0]) / 1024
        volume = vf.open("image.npy")
        vf.predict(model, vf.Crop(z=(0, 4), y=(0, 4), x=(0, 4))(volume), 4)
        before = status("VmRSS:")
        found = vf.predict(model, volume, {patch}, {options})
        print(status("VmHWM:") - before)
        assert (volume[0] == (found[0] if found.label_map else np.rint(-found[0]))).all()
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < most


@pytest.mark.parametrize(("axis", "context"), [("z", 0), ("z", 2), ("y", 1), ("x", 1)])
def test_slices_are_those_that_training_sees(axis, context, tmp_path):
    volume, model = vf.open(noise(2, 5, 7, 9)), network(2, 2 * (2 * context + 1))
    slices = vf.Dataset([{"image": volume}]).slices(axis, context)
    with torch.no_grad():
        expected = torch.stack([model(torch.from_numpy(s["image"])) for s in slices], 1 + "zyx".index(axis))
    for out in (None, tmp_path / "out.npy"):
        found = vf.predict(model, volume, (None, None), axis=axis, context=context, out=out)
        np.testing.assert_allclose(found.read(), expected, atol=1e-5)
    mask = noise(5, 7, 9) > 1
    found = vf.predict(identity, volume, (4, 6), axis=axis, within=mask)
    np.testing.assert_allclose(found.read(), volume.read() * mask, rtol=1e-5)


def test_an_output_without_z_is_a_map_averaged_over_depths():
    image, mask = noise(1, 10, 20, 25), np.zeros((20, 25), bool)
    mask[3:9, 11:19] = True
    volume = vf.open(image, spacing=(3, 2, 1))
    expected = np.mean([image[:, z : z + 4].max(axis=1) for z in (0, 3, 6)], axis=0)
    found = vf.predict(lambda batch: batch.amax(2), volume, (4, 8, 8))
    assert (found.shape, found.spacing) == ((1, 20, 25), (2, 1))
    np.testing.assert_allclose(found.read(), expected, atol=1e-5)
    found = vf.predict(lambda batch: batch.amax(2), volume, (4, 8, 8), within=mask)
    np.testing.assert_allclose(found.read(), expected * mask, atol=1e-5)


def test_within_skips_patches_and_changes_nothing_inside():
    volume, model, seen = vf.open(noise(16, 32, 32)), network(), []
    whole = vf.predict(model, volume, 8, overlap=0.5).read()
    model.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    mask = np.zeros((16, 32, 32), np.uint8)
    mask[0, 0, 0] = mask[9, 21, 13] = 255
    np.testing.assert_array_equal(vf.predict(model, volume, 8, overlap=0.5, within=mask).read(), whole * (mask > 0))
    assert sum(seen) == 1 + 8
    empty = vf.predict(model, volume, 8, within=0 * mask)
    assert empty.shape == whole.shape and not empty.read().any()


def test_activations_and_argmax():
    image = noise(3, 6, 9, 9)
    volume, tensor = vf.open(image), torch.from_numpy(image)
    for activation, expected in [("sigmoid", tensor.sigmoid()), ("softmax", tensor.softmax(0)), (abs, abs(image))]:
        np.testing.assert_allclose(vf.predict(identity, volume, 4, activation=activation).read(), expected, rtol=1e-5)
    labels = vf.predict(identity, volume, 4, reduce="argmax")
    assert labels.label_map and labels.dtype == np.uint8
    np.testing.assert_array_equal(labels[0], image.argmax(0))
    many = np.eye(300, dtype=np.float32)[:, None]
    np.testing.assert_array_equal(
        vf.predict(identity, vf.open(many, axes="CYX"), 64, reduce="argmax")[0, 0], range(300)
    )
    image[2, 1, 1, 1] = np.nan
    with pytest.warns(vf.VoxfeedWarning, match="NaN for 1 voxels"):
        assert vf.predict(identity, volume, 4, reduce="argmax")[0, 1, 1, 1] == 0


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_model_and_the_generator_are_left_as_they_were(wrapped):
    model = torch.nn.Sequential(torch.nn.BatchNorm3d(1, eps=1e-12), torch.nn.Dropout(), torch.nn.Dropout().eval())
    image, state = np.arange(512, dtype=np.uint16).reshape(1, 8, 8, 8), torch.get_rng_state()
    found = vf.predict((lambda batch: model(batch)) if wrapped else model, vf.open(image), 4, device="cpu")
    np.testing.assert_allclose(found.read(), image, rtol=1e-5)
    assert [part.training for part in model.modules()] == [True, True, True, False]
    assert not model[0].num_batches_tracked and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("suffix", "shape"),
    list(itertools.product([".nii.gz", ".tif", ".zarr", ".npy"], [(2, 7, 19, 23), (1, 1, 19, 23), (2, 19, 23)])),
)
def test_out_holds_the_result_with_the_geometry(tmp_path, monkeypatch, suffix, shape):
    monkeypatch.setattr("voxfeed.formats.writers.stream.WINDOW_BYTES", 1000)
    volume = vf.open(noise(*shape), axes="CZYX" if len(shape) == 4 else "CYX", affine=AFFINE)
    mask = noise(19, 23) > 2
    found = vf.predict(identity, volume, 5, within=mask, out=tmp_path / f"out{suffix}")
    np.testing.assert_allclose(found.read(), volume.read() * mask, rtol=1e-5)
    assert (found.shape, found.spacing, os.listdir(tmp_path)) == (shape, volume.spacing, [f"out{suffix}"])
    np.testing.assert_array_equal(found.affine, AFFINE)
    if suffix == ".nii.gz":
        np.testing.assert_allclose(nibabel.load(tmp_path / "out.nii.gz").affine, AFFINE, atol=1e-6)


def test_an_interrupted_run_leaves_the_earlier_file(tmp_path):
    out, model, calls = tmp_path / "out.nii", network(), itertools.count()
    out.write_bytes(b"earlier")

    def interrupt(*_):
        if next(calls) == 3:
            assert os.listdir(tmp_path) == ["out.nii"]  # so a kill at this moment leaves nothing either
            raise KeyboardInterrupt

    model.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        vf.predict(model, vf.open(noise(16, 16, 16)), 4, out=out)
    assert os.listdir(tmp_path) == ["out.nii"] and out.read_bytes() == b"earlier" and model.training


@pytest.mark.parametrize("name", ["out.jpg", "out.png", "file/out.nii"])
def test_a_bad_out_is_refused_after_one_batch(tmp_path, name):
    (tmp_path / "file").touch()
    seen = []
    with pytest.raises(WriteError, match=name.replace("/", ".")):
        vf.predict(lambda batch: seen.append(1) or batch, vf.open(noise(16, 16, 16)), 4, out=tmp_path / name)
    assert seen == [1]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda batch: batch[..., 1:], {}, r"into \(4, 1, 4, 4, 3\)"),
        ([], {}, "list of models"),
        ([identity, lambda batch: batch.repeat(1, 2, 1, 1, 1)], {}, "cannot be averaged"),
        (identity, {"flips": "xx"}, "flips='xx'"),
        (identity, {"axis": "zc"}, "axis='zc'"),
        (identity, {"reduce": float("nan")}, "reduce=nan"),
        (identity, {"reduce": True}, "reduce=True"),
        (torch.nn.AvgPool2d(2), {"axis": "zy"}, "like=volume"),
        (lambda batch: {"out": batch}, {}, r"output\['out'\]"),
        (identity, {"reduce": "argmax"}, "one channel"),
        (identity, {"activation": "softmax"}, "one channel"),
        (identity, {"activation": "relu"}, "activation='relu'"),
        (identity, {"patch_size": (4, 4)}, 'axis="z"'),
        (identity, {"overlap": 4}, "overlap=4"),
        (identity, {"within": np.ones((8, 8, 9))}, "shapes"),
        (lambda batch: batch.mean(2), {"within": np.ones((8, 8, 8))}, "must be 2D"),
    ],
)
def test_mistakes_are_named(model, options, message):
    with pytest.raises(UsageError, match=message):
        vf.predict(model, vf.open(noise(8, 8, 8)), **{"patch_size": 4, **options})


@pytest.mark.cuda
def test_on_a_gpu():
    volume, model = vf.open(noise(12, 20, 20)), network()
    found = vf.predict(model, volume, 8, device="cuda").read()
    assert model.weight.device.type == "cpu"
    np.testing.assert_allclose(found, vf.predict(model, volume, 8).read(), atol=1e-2)


def test_a_dropped_channel_axis_is_pointed_out():
    with pytest.warns(UserWarning, match=r"output\[:, None\]"):
        vf.predict(lambda batch: batch[:, 0], np.zeros((6, 4, 4)), 4)


def test_a_bound_method_gets_the_dtype_of_its_modules_weights():
    model = torch.nn.Conv2d(1, 1, 1).double()
    result = vf.predict(model.forward, np.ones((4, 4), np.float32), 4)
    np.testing.assert_allclose(result.read(), (model.weight + model.bias).item(), atol=1e-6)


class Holder:
    def __init__(self, **modules):
        vars(self).update(modules)

    def __call__(self, batch):
        return self.model(batch)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: lambda batch: model(batch),
        lambda model: functools.partial(lambda model, batch: model(batch), model),
        lambda model: Holder(a_loss=torch.nn.CrossEntropyLoss(torch.ones(2)), model=model).__call__,
    ],
)
def test_the_dtype_and_device_are_those_of_the_model_that_a_function_reaches(wrap):
    model, image = network().to(torch.bfloat16), noise(4, 4, 4)
    np.testing.assert_array_equal(vf.predict(wrap(model), image, 4).read(), vf.predict(model, image, 4).read())
    seen, elsewhere = [], network().to("meta")
    elsewhere.register_forward_hook(
        lambda _, inputs, output: seen.append(inputs[0].device.type) or torch.ones(output.shape)
    )
    vf.predict(wrap(elsewhere), image, 4)
    assert seen == ["meta"]


def test_models_that_differ_leave_the_dtype_to_the_function():
    first, second = network(outputs=1).double(), network().half()
    seen = []
    vf.predict(lambda batch: seen.append(batch.dtype) or second(first(batch.double()).half()), noise(4, 4, 4), 4)
    assert seen == [torch.float32]


def test_float64_is_cast_before_it_is_moved(monkeypatch):
    _, sent = pretend(monkeypatch, "mps")
    vf.predict(identity, np.ones((4, 4, 4)), 4, device="mps")
    assert sent == [torch.float32]


def test_a_batch_is_pointed_out_unless_its_axes_are_named():
    batch = torch.rand(2, 3, 4, 4, 4)
    with pytest.warns(vf.VoxfeedWarning, match="one of 6 channels.*each of its 2 volumes"):
        vf.predict(identity, batch, 4)
    with warnings.catch_warnings(action="error"):
        assert vf.predict(identity, vf.open(batch, axes="TCZYX"), 4).shape == (6, 4, 4, 4)
        assert vf.predict(identity, batch[:1], 4).shape == (3, 4, 4, 4)
