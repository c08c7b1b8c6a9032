import os
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import tifffile

import voxfeed as vf
from tests.cli.running import run, run_json


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "voxfeed", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "numba", "PIL"}
    assert all(name in result.stdout for name in ("demo", "inspect", "convert", "doctor", "cache"))


@pytest.mark.parametrize(
    "words", [["convert", "a", "b", "\x1b[2J[/x]"], ["inspect", "--\x1b[2J[/x]"], ["a\x1b[2J[/x]"]]
)
def test_a_refused_argument_stays_text(words):
    result = subprocess.run([sys.executable, "-m", "voxfeed", *words], capture_output=True, text=True)
    assert result.returncode == 2 and "[/x]" in result.stderr and "\x1b[2J" not in result.stderr


def test_convert(tmp_path):
    values = np.random.default_rng(0).integers(-900, 900, (5, 7, 6)).astype("int16")
    affine = np.diag([0.5, 0.25, 3, 1])
    nibabel.save(nibabel.Nifti1Image(values.T, affine), tmp_path / "a.nii.gz")
    for source, target in (("a.nii.gz", "b.tif"), ("b.tif", "c.zarr"), ("c.zarr", "d.nii")):
        assert run_json("convert", tmp_path / source, tmp_path / target)["shape"] == [1, 5, 7, 6]
    assert (tifffile.imread(tmp_path / "b.tif") == values).all()
    back = nibabel.load(tmp_path / "d.nii")
    assert (values == np.asarray(back.dataobj).T).all() and (back.affine == affine).all()

    assert "keeps no spacing" in run("convert", tmp_path / "d.nii", tmp_path / "e.npy").stderr
    assert "--force" in run("convert", tmp_path / "e.npy", tmp_path / "d.nii", code=4).stderr
    run("convert", tmp_path / "e.npy", tmp_path / "d.nii", "--force")
    assert nibabel.load(tmp_path / "d.nii").header.get_zooms() == (1, 1, 1)


def test_convert_refusals_leave_nothing(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((3, 4, 5), "float32"))
    (tmp_path / "bad.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-9])
    for source, target, code in [
        ("a.npy", "b.xyz", 4),
        ("a.npy", "b.png", 4),
        ("no.npy", "b.nii", 2),
        ("bad.npy", "b.nii", 1),
    ]:
        assert run("convert", tmp_path / source, tmp_path / target, code=code).stderr.startswith("Error: ")
    assert sorted(os.listdir(tmp_path)) == ["a.npy", "bad.npy"]


def test_cache_clears_only_its_own(tmp_path, monkeypatch, corpus):
    home, own = tmp_path / "home", tmp_path / "own"
    monkeypatch.setenv("VOXFEED_CACHE", str(home))
    assert run_json("cache")["bytes"] == 0
    vf.open(corpus / "dicom/pet_per_slice_rescale")
    np.save(tmp_path / "a.npy", np.ones((4, 64, 64), "float32"))
    code = "import sys, voxfeed as vf; d = vf.from_files({'image': sys.argv[1]}).map(vf.Scale(2))\n"
    code += "d.cache().sample(0); d.cache(sys.argv[2]).sample(0)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.npy", own], check=True)
    shelf = next(path for path in own.iterdir() if path.is_dir())
    mine = [folder / "mine.txt" for folder in (home, home / "dicom", home / "datasets", own, shelf)]
    for path in mine:
        path.write_text("keep")

    shown = run_json("cache")
    assert [cache["kind"] for cache in shown["caches"]] == ["dicom", "dataset"]
    assert shown["bytes"] > 4 * 64 * 64 * 4 and "DICOM index" in run("cache", "show").stdout
    assert run_json("cache", "clear")["freed_bytes"] == shown["bytes"]
    assert run_json("cache")["bytes"] == 0 and os.listdir(home / "dicom") == ["mine.txt"]
    assert run_json("cache", own)["bytes"] > 0
    assert run_json("cache", own, "--clear")["bytes"] == 0
    assert all(path.read_text() == "keep" for path in mine)
    run("cache", "clear", tmp_path / "absent", code=2)
