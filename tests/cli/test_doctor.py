import json
import sys

import pytest

from tests.cli.running import run, run_json, spawn

SCRIPT = """
import argparse, time
import numpy as np, torch, voxfeed as vf
argparse.ArgumentParser().parse_args()
print("noise")

class Of(torch.utils.data.Dataset):
    def __init__(self, make, length=16):
        self.make, self.length = make, length
    def __len__(self):
        return self.length
    def __getitem__(self, i):
        return self.make(i)

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (torch.zeros(2 + i) for i in range(5))

kept = []
healthy = Of(lambda i: ({"image": torch.rand(1, 512, 512), "name": "a"}, i))
leaky = Of(lambda i: kept.append(np.ones(1 << 18)) or torch.zeros(2))
ragged = Of(lambda i: {"image": np.zeros((163 if i == 999 else 160, 2))}, 1000)
nans = Of(lambda i: (torch.zeros(2), float("nan") if i == 3 else 1.0))
failing = Of(lambda i: 1 / (i - 2))
slow = Of(lambda i: time.sleep(0.06) or 1, 3)
nones = Of(lambda i: {"a": None})
fields = Of(lambda i: {"a": 1, "b": 2} if i else {"a": 1})
lists = Of(lambda i: {"boxes": [[0, 0, 1, 1]] * i})
empty = Of(None, 0)
collated = torch.utils.data.DataLoader(ragged, 2, collate_fn=list)
padded = vf.DataLoader(ragged, 2, ragged="pad")
singly = torch.utils.data.DataLoader(ragged)
boxes = vf.Dataset([{"b": vf.Boxes([[0, 0, 2, 2]] * n, kind=["cat"] * n)} for n in (1, 2)])
cuda = Of(lambda i: torch.zeros(2, device="cuda"))
cuda_inside = Of(lambda i: torch.ones(2, device="cuda").cpu())
number = 3

if __name__ == "__main__":
    raise SystemExit("training started")
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = tmp_path / "my: train.py"
    path.write_text(SCRIPT)
    return path


@pytest.mark.parametrize(
    ("name", "check", "code", "words"),
    [
        ("ragged", "shapes", 1, "(163, 2) in sample 999"),
        ("Stream", "shapes", 1, "5 shapes"),
        ("lists", "shapes", 1, "['boxes']"),
        ("collated", "shapes", 0, "2 shapes"),
        ("nans", "nan", 1, "sample[1] holds NaN or infinity in 1 of 16 samples, such as [3]"),
        ("failing", "errors", 1, "Sample 2 raised ZeroDivisionError"),
        ("slow", "time", 0, "ms"),
        ("nones", "types", 1, "NoneType"),
        ("fields", "fields", 1, "not in sample 0"),
        ("empty", "empty", 1, "no samples"),
        pytest.param("cuda", "cuda", 1, "CUDA device", marks=pytest.mark.cuda),
        pytest.param("cuda_inside", "cuda", 1, "uses CUDA", marks=pytest.mark.cuda),
    ],
)
def test_each_fault_is_found(script, name, check, code, words):
    findings = {each["check"]: each for each in run_json("doctor", f"{script}:{name}", code=code)["findings"]}
    assert findings.keys() - {"growth", "time"} <= {check}
    assert words in findings[check]["text"]
    assert findings[check]["fix"] in run("doctor", f"{script}:{name}", code=code).stdout


@pytest.mark.parametrize("name", ["padded", "singly", "boxes"])
def test_shapes_that_are_never_stacked_as_they_are_pass(script, name):
    assert run_json("doctor", f"{script}:{name}", "--samples", 4)["findings"] == []


def test_memory_growth(script):
    assert json.loads(spawn("doctor", f"{script}:healthy", "--json").stdout)["findings"] == []
    report = json.loads(spawn("doctor", f"{script}:leaky", "--json", code=1).stdout)
    assert [finding["check"] for finding in report["findings"]] == ["growth"]
    assert report["growth_bytes_per_sample"] == pytest.approx(8 << 18, rel=0.2)


def test_bad_targets(script):
    for name, words in [("", "train.py:dataset"), ("absent", "'healthy'"), ("number", "is a int"), ("Of", "arguments")]:
        assert words in run("doctor", f"{script}:{name}", code=2).stderr
    assert "no such script" in run("doctor", "absent.py:dataset", code=2).stderr
    script.write_text("x = 1\nopen('no-such-table.csv')")
    assert "line 2" in run("doctor", f"{script}:dataset", code=1).stderr
