"""Damage to what voxfeed stores for itself only costs time: the values stay right."""

import random
import shutil

import numpy as np
import pytest

import voxfeed as vf
from tests.formats.dicom_files import noise, write_series
from tests.fuzz.effort import seeds, untimed_in_a_soak
from tests.fuzz.mutations import mutated

pytestmark = [*untimed_in_a_soak, pytest.mark.filterwarnings("ignore::voxfeed.VoxfeedWarning")]

VOLUME = noise((3, 6, 5))


def assert_survives_damage(folder, read):
    read()
    sound = shutil.copytree(folder, folder.with_name("sound"))
    files = sorted(path.relative_to(sound) for path in sound.rglob("*") if path.is_file() and path.stat().st_size)
    for seed in seeds(25, share=0.01):
        rng = random.Random(seed)
        victim = rng.choice(files)
        data, how = mutated((sound / victim).read_bytes(), rng)
        (folder / victim).write_bytes(data)
        try:
            np.testing.assert_array_equal(read(), VOLUME[None])
        except Exception as error:
            error.add_note(f"seed {seed}, {victim}: {how}")
            raise


def test_dicom_index(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXFEED_CACHE", str(tmp_path / "index"))
    write_series(tmp_path / "series", VOLUME)
    assert_survives_damage(tmp_path / "index", lambda: vf.open(tmp_path / "series", series=3).read())


def test_cache(tmp_path):
    np.save(tmp_path / "a.npy", VOLUME)
    files = vf.from_files({"image": "{id}.npy"}, root=tmp_path)
    assert_survives_damage(tmp_path / "cache", lambda: files.cache(tmp_path / "cache").sample(0)["image"])
