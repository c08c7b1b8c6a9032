import csv
import re
import runpy
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
import zarr
from PIL import Image

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Runs an example as a script, but in this process, and gives what it printed and its variables."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "generated", raising=False)  # so that its generator starts afresh

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        variables = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        if "loader" in variables:
            variables["loader"].close()
        return capsys.readouterr().out, variables

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # more would only spin beside other tests
    yield run
    torch.set_num_threads(threads)


def numbers_after(word, printed):
    return [float(number) for number in re.findall(rf"{word} (\d+\.\d+)", printed)]


def test_the_table_lists_every_example():
    listed = set(re.findall(r"\]\((\w+\.py)\)", (EXAMPLES / "README.md").read_text()))
    assert listed == {path.name for path in EXAMPLES.glob("*.py")}


def test_scroll(run):
    printed, _ = run("scroll.py")
    assert "(1, 65, 288, 320) uint16 became (1, 50, 108, 120) torch.float32" in printed
    assert "100 batches of (8, 1, 16, 256, 256) torch.float32 and (8, 1, 256, 256)" in printed


def test_knees(run):
    printed, variables = run("knees.py", "--epochs", 4)
    losses = numbers_after("loss", printed)
    assert losses[-1] < losses[0]
    seventh = variables["knees"].sample(6)
    assert (seventh["id"], seventh["grade"], seventh["image"].shape) == ("00007", 2, (1, 7, 256, 256))


def test_frames(run):
    printed, variables = run("frames.py")
    assert "40 differences of (1, 128, 128) with 80 boxes" in printed
    sample = variables["changes"].sample(9)
    left, arrived = (sample["image"][0, y1:y2, x1:x2] for x1, y1, x2, y2 in sample["boxes"].astype(int))
    assert (left == sample["image"].min()).all() and (arrived == sample["image"].max()).all()


def test_timelapse(run):
    printed, variables = run("timelapse.py", "--epochs", 3)
    assert "15 time points of (2, 8, 64, 64)" in printed and numbers_after("held out: Dice", printed)[0] > 0.8
    sample = variables["frames"].sample(6)
    store = zarr.open(variables["options"].folder / "movie1.zarr")
    stored = store["0"][2][[2, 1]].astype(float)
    expected = (stored - stored.mean((1, 2, 3), keepdims=True)) / stored.std((1, 2, 3), keepdims=True)
    np.testing.assert_allclose(sample["image"], expected, atol=1e-4)
    np.testing.assert_array_equal(sample["label"], store["labels/nuclei/0"][2])


def test_slow_patches(run):
    printed, _ = run("slow_patches.py", "--epochs", 1)
    assert "120 patches from 6 runs" in printed and numbers_after("runs,", printed)[0] > 2


def test_sarcoma(run):
    printed, _ = run("sarcoma.py", "--epochs", 2)
    assert numbers_after("held out: Dice", printed)[0] > 0.7


def test_sarcoma_on_real_scans(run, corpus):
    printed, _ = run("sarcoma.py", corpus / "nifti", "--epochs", 3)
    # Calling everything tumour scores 0.09 and 0.06.
    assert numbers_after("trained on: Dice", printed)[0] > 0.3 and numbers_after("held out: Dice", printed)[0] > 0.1


def test_ink_detection(run):
    printed, variables = run("ink_detection.py", "--epochs", 2)
    assert numbers_after("held out: Dice", printed)[0] > 0.8
    [row] = csv.DictReader(Path("submission.csv").read_text().splitlines())
    truth = np.array(Image.open(variables["options"].folder / "test" / row["Id"] / "inklabels.png")).ravel()
    guess = np.zeros_like(truth)
    for start, length in np.array(row["Predicted"].split(), int).reshape(-1, 2):
        guess[start - 1 : start - 1 + length] = True
    assert (guess & truth).sum() / (guess | truth).sum() > 0.8
    assert variables["run_lengths"](np.array([[1, 1, 0], [0, 1, 1]], bool)) == "1 2 5 2"


def test_multimodal(run):
    _, variables = run("multimodal.py", "--epochs", 3)
    [path] = Path("predictions").iterdir()
    case = path.name.removesuffix(".nii.gz")
    guess, truth = nibabel.load(path), nibabel.load(variables["options"].folder / case / f"{case}_seg.nii.gz")
    np.testing.assert_allclose(guess.affine, truth.affine, atol=1e-5)
    for label in (1, 2, 4):
        a, b = guess.get_fdata() == label, truth.get_fdata() == label
        assert (a & b).sum() / (a | b).sum() > 0.5
