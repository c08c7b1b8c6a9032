import gzip
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import voxfeed as vf
from tests.formats.conformance import check_reader
from tests.platforms import needs
from voxfeed.errors import ReadError, UsageError
from voxfeed.formats import opening
from voxfeed.io.listing import natural_key

VALUES = np.arange(60, dtype=np.uint8).reshape(3, 4, 5)


def test_natural_order():
    names = ["1", "a", "a2", "A10", "a10b2", "a10b11", "b", "²"]
    assert sorted(set(names), key=natural_key) == names


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    (tmp_path / "scan [1]").mkdir()
    np.save(tmp_path / "scan [1]" / "a[0].npy", VALUES)
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    typed = ["scan [1]/a[0].npy", "~/scan [1]/", "scan [1]/*.npy", "*/*.npy", "**/*.npy", "sc*", b"scan [1]"]
    volumes = [vf.open(source) for source in typed]
    monkeypatch.chdir("/")
    for volume in volumes:
        np.testing.assert_array_equal(volume.read()[0], VALUES)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>403</title>", "HTML page"),
        (gzip.compress(b"some text" * 100, mtime=0), "Unpack"),
        (b"\x1b[31m" * 500, "no known image format"),
    ],
)
def test_content_that_is_no_image(tmp_path, content, cause):
    (tmp_path / "a.nii.gz").write_bytes(content)
    with pytest.raises(ReadError, match=rf"a\.nii\.gz.*{cause}") as error:
        vf.open(tmp_path / "a.nii.gz")
    assert "\x1b" not in str(error.value)


def test_places_that_hold_no_image(tmp_path):
    def refused(source, cause):
        with pytest.raises(ReadError, match=cause):
            vf.open(source)

    (tmp_path / ".DS_Store").touch()
    refused(tmp_path, "folder is empty")
    refused(tmp_path / "a.tif", r"a\.tif: no such file")
    refused(tmp_path / "*.tif", "nothing matches")
    refused("ftp://127.0.0.1/a.zarr", "URLs are not supported")
    for name in "ab":
        (tmp_path / name).mkdir()
    refused(tmp_path, r"only folders \(a, b\)")
    refused(tmp_path / "*", "several folders")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.tif", "")
    refused(tmp_path / "a.zip", "Unpack")
    refused(tmp_path, r"only a\.zip")


@needs("named pipes")
def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ReadError, match="pipe or a device"):
        vf.open(tmp_path / "pipe")


@pytest.mark.parametrize("source", [None, 5, "", [], [VALUES[0]], {"image": "a.tif"}])
def test_what_is_no_source(source):
    with pytest.raises(UsageError):
        vf.open(source)


@pytest.mark.parametrize(
    "option", [{"key": "a"}, {"key": 0}, {"series": 0}, {"level": 1}, {"level": -1}, {"channels": 2}]
)
def test_an_option_is_never_ignored(tmp_path, option):
    np.save(tmp_path / "a.npy", VALUES)
    for source in (tmp_path / "a.npy", tmp_path, VALUES):
        with pytest.raises(UsageError, match=f"{next(iter(option))}="):
            vf.open(source, **option)


def test_channels_of_an_array():
    check_reader(VALUES, np.stack([VALUES] * 3), channels=3)
    check_reader(VALUES, VALUES[:, None], channels=3, axes="CYX")
    with pytest.raises(ReadError, match="3 channels"):
        vf.open(VALUES, axes="CYX", channels=1)
    with pytest.raises(vf.VoxfeedError, match='axes="YXC"'):
        vf.open(np.zeros((8, 8, 3), np.uint8), channels=3)


def test_a_registered_reader_comes_first_and_serves_stacks(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "_registered", [])

    @vf.register_reader
    class Sevens(vf.Reader):
        shape = (1, 1, 2, 2)

        @classmethod
        def open(cls, source, options):
            if not source.head.startswith(b"\x93NUMPY"):
                return None
            reader = cls()
            reader.name, reader.header = source.name, vf.Header(cls.shape, np.dtype("uint8"), planar=True)
            return reader

        def fill(self, window, out):
            out[...] = 7

    for name in ("0.npy", "1.npy"):
        np.save(tmp_path / name, VALUES)
    assert vf.open(tmp_path / "0.npy").read().tolist() == [[[7, 7], [7, 7]]]
    assert vf.open(tmp_path).read().shape == (1, 2, 2, 2)
    Sevens.shape = (2, 2)
    with pytest.raises(UsageError, match=r"Sevens.*\(C, Z, Y, X\)"):
        vf.open(tmp_path / "0.npy")
    with pytest.raises(UsageError, match="subclass"):
        vf.register_reader(Sevens())


def test_only_the_library_of_the_format_is_imported(tmp_path):
    np.save(tmp_path / "a.npy", VALUES)
    script = "import sys, voxfeed; voxfeed.open(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True)
    libraries = {"tifffile", "PIL", "nibabel", "pydicom", "h5py", "astropy", "pyarrow", "tensorstore", "imagecodecs"}
    assert not libraries & set(loaded.stdout.split())
