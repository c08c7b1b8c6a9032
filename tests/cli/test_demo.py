import json
import os

import numpy as np
import pytest
import torch
from PIL import Image

from tests.cli.running import run, run_json, spawn


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_the_phantom(tmp_path):
    os.mkdir("scratch")
    environment = os.environ | {"VOXFEED_SCRATCH": str(tmp_path / "scratch")}
    result = json.loads(spawn("demo", "--seconds", 1, "--memory", "24MiB", "--json", env=environment).stdout)
    assert result["data_bytes"] >= 4 * result["budget_bytes"] and result["labels"] == [0, 1, 2]
    assert result["losses"][-1] < result["losses"][0]
    assert 0 < result["loader_counted_bytes"] <= result["budget_bytes"]
    assert 0 < result["loader_bytes"] < result["data_bytes"] / 4
    pixels = np.asarray(Image.open("voxfeed-demo.png")).astype(int)
    assert (pixels[..., 0] - pixels[..., 1] > 100).any() and (pixels[..., 1] - pixels[..., 0] > 100).any()
    assert os.listdir("scratch") == []


@pytest.mark.parametrize(
    ("shape", "label_shape", "values", "labels"),
    [
        ((5, 21, 33), (5, 21, 33), [0, 2, 7], [0, 2, 7]),
        ((5, 21, 33), (21, 33), [0, 255], [0, 255]),
        ((1, 21, 33), (1, 21, 33), list(range(40)), [0, 1]),
        ((21, 33, 3), (21, 33, 3), [0, 255], [0, 0xFFFFFF]),
        ((21, 33), None, None, [0, 1]),
    ],
)
def test_own_data(shape, label_shape, values, labels):
    def saved(name, array):
        if array.ndim == 2 or array.shape[-1] == 3:
            Image.fromarray(array).save(f"{name}.png")
            return f"{name}.png"
        np.save(f"{name}.npy", array)
        return f"{name}.npy"

    rng = np.random.default_rng(0)
    words = ["--image", saved("image", rng.integers(0, 255, shape, "uint8"))]
    if label_shape:
        drawn = (*label_shape[:2], 1) if label_shape[-1] == 3 else label_shape
        words += ["--label", saved("label", np.broadcast_to(rng.choice(values, drawn), label_shape).astype("uint8"))]
    result = run_json("demo", *words, "--seconds", 0, "--out", "new/out.png")
    assert result["labels"] == labels and np.isfinite(result["losses"]).all()
    assert Image.open("new/out.png").width > 500


def test_refusals():
    np.save("a.npy", np.zeros((4, 8, 8), "uint8"))
    np.save("b.npy", np.zeros((4, 8, 9), "uint8"))
    assert "shapes are" in run("demo", "--image", "a.npy", "--label", "b.npy", code=2).stderr
    assert "--image" in run("demo", "--label", "b.npy", code=2).stderr
    assert "not a size" in run("demo", "--memory", "lots", code=2).stderr
    assert "cannot be written" in run("demo", "--out", "a.npy/x.png", code=4).stderr
    assert "budget" in run("demo", "--image", "a.npy", "--memory", "100", code=3).stderr
