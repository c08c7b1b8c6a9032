"""The branches that macOS takes, run on Linux with what macOS lacks taken away."""

import io
import os
import subprocess
import sys

import numpy as np
import pytest

import voxfeed as vf
from tests.platforms import needs
from voxfeed import kernels
from voxfeed.io import files

PROGRAM = """
import ctypes, fcntl, mmap, multiprocessing, os, resource, sys, warnings
import numba, numpy as np, psutil, torch

numba.njit(lambda: 0)()  # libraries settle on the real system first
sys.platform = "darwin"
for module, names in {
    os: "sched_getaffinity memfd_create posix_fadvise O_NOATIME O_TMPFILE pidfd_open",
    mmap: "MADV_HUGEPAGE",
    fcntl: "F_SETSIG",
    psutil: "RLIMIT_AS",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.modules["tempfile"]._O_TMPFILE_WORKS = False
multiprocessing.set_start_method("spawn")
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


def without_proc(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc", "/sys")):
        if "psutil" not in sys._getframe(1).f_code.co_filename:
            raise FileNotFoundError(arguments[0])


sys.addaudithook(without_proc)
warnings.simplefilter("error")
import voxfeed as vf

values = np.random.default_rng(0).integers(0, 999, (6, 24, 128, 128), np.int16)
for number, each in enumerate(values):
    vf.open(each).save(f"{number}.npy"), vf.open(each).save(f"{number}.nii.gz")
raw, packed = (vf.from_files({"image": "{id}" + suffix}) for suffix in (".npy", ".nii.gz"))
marked = raw.map(lambda sample: sample | {"pid": os.getpid()})
for dataset in (raw, packed, marked, raw.cache("cache", max_size="20MB")):
    patches = dataset.patches((16, 64, 64), 9)
    loader = vf.DataLoader(patches, 3, True, num_workers=2, memory="auto" if dataset is marked else "3MB")
    for batch in loader:
        for patch, number, (z, y, x) in zip(batch["image"], batch["id"], batch["corner"].tolist()):
            assert (patch.numpy() == values[int(number), z : z + 16, y : y + 64, x : x + 64]).all()
        assert os.getpid() not in batch.get("pid", ())
    assert loader.report()["spills"] or dataset is not packed
    loader.close()
print(vf.kernels.pread.AVAILABLE)
"""


@needs("/proc")
def test_files_spilling_workers_and_the_cache_in_a_long_folder(tmp_path):
    folder = tmp_path / ("a socket's path has at most 104 bytes there " * 3).strip()
    folder.mkdir()
    environment = os.environ | {"TMPDIR": str(folder)}
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.stdout == "False\n", done.stderr


@pytest.mark.parametrize("name", ["a.npy", "a.nii", "a.nii.gz", "a.tif", "a.png"])
def test_a_read_that_stops_short_goes_on(tmp_path, monkeypatch, name):
    """One call reads at most 2 GiB on macOS and Windows, and a little less on Linux. Here it is 1,000 bytes."""

    class Short(io.FileIO):
        def readinto(self, buffer):
            return super().readinto(memoryview(buffer).cast("B")[:1000])

    values = np.random.default_rng(0).integers(0, 256, (1, 90, 100), np.uint8)
    vf.open(values[0]).save(tmp_path / name)
    read = os.read
    monkeypatch.setattr(kernels.pread, "AVAILABLE", False)
    monkeypatch.setattr(os, "read", lambda descriptor, count: read(descriptor, min(count, 1000)))
    monkeypatch.setattr(io, "FileIO", Short)
    opener = lambda path, _, buffering: io.BufferedReader(Short(path)) if buffering else Short(path)  # noqa: E731
    monkeypatch.setattr(files, "open", opener, raising=False)
    np.testing.assert_array_equal(vf.open(tmp_path / name).read().reshape(values.shape), values)
