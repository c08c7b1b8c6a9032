"""c= and t=, and what meta says of C."""

import itertools
import json
import random

import h5py
import nibabel
import nrrd
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import voxfeed as vf
from tests.formats import dicom_files
from tests.formats.conformance import check_reader, read_all
from tests.formats.samples import noise, opened, refusal
from voxfeed.errors import ReadError, UsageError
from voxfeed.util.windows import cells, whole

MOVIE = noise((4, 3, 2, 18, 20))  # T, C, Z, Y, X
NAMES = ["DAPI", "GFP", "mCherry"]


def ome_tiff(path, **options):
    metadata = {"axes": "TCZYX", "Channel": {"Name": NAMES}}
    tifffile.imwrite(path, MOVIE, ome=True, photometric="minisblack", metadata=metadata, **options)


def imagej(path):
    tifffile.imwrite(path, MOVIE.swapaxes(1, 2), imagej=True, metadata={"axes": "TZCYX", "Labels": NAMES * 8})


def ome_zarr(path, chunks=(1, 1, 2, 9, 20), movie=MOVIE, version=3):
    kinds = {"frame": "time", "c": "channel"}
    axes = [{"name": name, "type": kinds.get(name, "space")} for name in ("frame", *"czyx")]
    described = {"multiscales": [{"axes": axes, "datasets": [{"path": "0"}]}]}
    described["omero"] = {"channels": [{"label": name} for name in NAMES]}
    group = zarr.create_group(path, zarr_format=version, attributes={"ome": described} if version == 3 else described)
    group.create_array("0", data=movie, chunks=chunks)


def hdf5(path, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("raw", data=MOVIE.transpose(0, 2, 3, 4, 1), **options).attrs["axes"] = "tzyxc"


def dicom(path):
    path.mkdir()
    for number, (t, c, z) in enumerate(np.ndindex(MOVIE.shape[:3])):
        place = {"ImagePositionPatient": [0, 0, z], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
        labels = {"TemporalPositionIdentifier": t + 1, "EchoNumbers": c + 1, "EchoTime": 10 * c + 10}
        dicom_files.write(path / f"{number}.dcm", MOVIE[t, c, z], InstanceNumber=number + 1, **place, **labels)


WRITERS = {
    "raw.ome.tif": ome_tiff,
    "zlib.ome.tif": lambda path: ome_tiff(path, compression="zlib"),
    "imagej.tif": imagej,
    "v3.zarr": ome_zarr,
    "v2.zarr": lambda path: ome_zarr(path, (3, 2, 1, 18, 20), version=2),
    "raw.h5": hdf5,
    "gzip.h5": lambda path: hdf5(path, chunks=(2, 2, 9, 20, 2), compression="gzip"),
    "bare.npy": lambda path: np.save(path, MOVIE),
    "deflated.npz": lambda path: np.savez_compressed(path, MOVIE),
    "dicom": dicom,
}


def picked(t, c):
    return MOVIE[np.ix_(np.ravel(np.arange(4)[t]), np.ravel(np.arange(3)[c]))].reshape(-1, *MOVIE.shape[2:])


@pytest.mark.parametrize("name", [*WRITERS, "array"])
def test_any_picks_give_what_numpy_does(tmp_path, name):
    source = MOVIE if name == "array" else tmp_path / name
    WRITERS.get(name, id)(source)
    meta, has_names = vf.open(source).meta, name.endswith((".tif", ".zarr"))
    assert list(meta["sizes"].items()) == [("T", 4), ("C", 3)]
    assert meta.get("channel_names") == (NAMES if has_names else None)
    meta = check_reader(source, picked([3, 1], [2, 0]), t=[3, 1], c=["mCherry", 0] if has_names else [2, 0]).header.meta
    assert (meta["sizes"], meta.get("channel_names")) == ({"T": 2, "C": 2}, ["mCherry", "DAPI"] if has_names else None)
    rng = random.Random(name)
    for _ in range(12):
        t, c = (rng.choice([rng.randrange(-n, n), rng.choices(range(n), k=3), np.s_[1::2], np.s_[:]]) for n in (4, 3))
        np.testing.assert_array_equal(vf.open(source, t=t, c=c).read(), picked(t, c), f"t={t}, c={c}")


@pytest.mark.parametrize("name", ["raw.ome.tif", "bare.npy", "array"])
def test_the_engine_still_reads_raw_data_itself(tmp_path, name):
    source = MOVIE if name == "array" else tmp_path / name
    WRITERS.get(name, id)(source)
    assert opened(source, c=1, t=[0, 2])._direct is not None


@pytest.mark.parametrize("times", [1, 3])
def test_chunks_of_other_channels_are_not_touched(tmp_path, times):
    ome_zarr(path := tmp_path / "movie.zarr", (times, 1, 2, 18, 20))
    for chunk in [*path.glob("0/c/*/[02]/*/*/*"), *path.glob(f"0/c/{3 // times}/*/*/*/*")]:
        chunk.write_bytes(b"damaged")
    np.testing.assert_array_equal(vf.open(path, c="GFP", t=slice(3)).read(), MOVIE[:3, 1])
    refusal(path, "chunk cannot be read", c="DAPI", t=0)


def test_a_sparse_store_still_tells_what_it_holds(tmp_path):
    movie = np.zeros((4, 3, 1, 512, 512), np.uint16)
    movie[1, 2, 0, 300, 7] = movie[3, 0, 0, 5, 400] = 9
    ome_zarr(path := tmp_path / "sparse.zarr", (1, 1, 1, 256, 256), movie)
    reader = opened(path, c=[2, 1])
    values, units = read_all(reader), list(cells(whole(reader.header.shape), reader.header.unit))
    assert (
        reader.stored_windows() == [unit for unit in units if values[unit].any()] == [np.s_[2:3, 0:1, 256:512, 0:256]]
    )
    assert [unit for unit in units if reader.blank_value(unit) is None] == reader.stored_windows()


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
def test_the_fourth_axis_of_nifti_is_time_and_may_be_channels(tmp_path, suffix):
    nibabel.save(nibabel.Nifti1Image(MOVIE[:, 0].T, np.diag([1, 2, 3, 1])), path := tmp_path / f"four{suffix}")
    assert vf.open(path).meta["sizes"] == {"T": 4}
    for option in "ct":
        assert check_reader(path, MOVIE[[2], 0], **{option: 2}).header.spacing == (3, 2, 1)
    nibabel.save(nibabel.Nifti1Image(MOVIE.swapaxes(0, 1).T, np.eye(4)), path)
    assert list(vf.open(path).meta["sizes"].items()) == [("C", 3), ("T", 4)]
    check_reader(path, MOVIE[1], t=1)
    check_reader(path, MOVIE[[0, 3, 0, 3], [2, 2, 1, 1]], t=[0, 3], c=[2, 1])


def test_mgh_frames(tmp_path):
    nibabel.save(nibabel.MGHImage(MOVIE[:, 0].T.astype("i4"), np.eye(4)), path := tmp_path / "frames.mgz")
    check_reader(path, MOVIE[2:3, 0], t=2)


def test_dicom_attributes_follow_their_planes(tmp_path):
    dicom(path := tmp_path / "echoes")
    assert vf.open(path, t=[3, 0], c=2, tags=["InstanceNumber"]).meta["InstanceNumber"] == [23, 24, 5, 6]


def test_a_picked_segment_is_still_a_label_map(corpus):
    whole = vf.open(path := corpus / "seg/overlap_with_gaps.dcm")
    names = whole.meta["channel_names"]
    last = vf.open(path, key=names[:2], c=names[1])
    assert last.label_map and last.meta["channel_names"] == names[1:2]
    np.testing.assert_array_equal(last.read() != 0, whole[1:2] != 0)


def test_nrrd_names_its_time(tmp_path):
    header = {"kinds": ["domain", "domain", "domain", "time"]}
    nrrd.write(str(path := tmp_path / "movie.nrrd"), MOVIE[:, 0], header, index_order="C")
    check_reader(path, MOVIE[2:3, 0], t=2)


def test_channels_converts_what_is_picked(tmp_path):
    ome_tiff(path := tmp_path / "movie.tif")
    volume = vf.open(path, c="GFP", t=1, channels=3)
    np.testing.assert_array_equal(volume.read(), MOVIE[1, [1, 1, 1]])
    assert "channel_names" not in volume.meta and "sizes" not in volume.meta
    Image.fromarray(noise((5, 6, 3), "u1")).convert("P").save(path := tmp_path / "palette.png")
    expected = np.moveaxis(np.array(Image.open(path).convert("RGB")), -1, 0)
    np.testing.assert_array_equal(vf.open(path, t=0, channels=3).read(), expected)


def test_concat_joins_the_names(tmp_path):
    ome_tiff(path := tmp_path / "movie.tif")
    both = vf.concat([vf.open(path, c="mCherry"), vf.open(path, c="DAPI")]).meta
    assert (list(both["sizes"].items()), both["channel_names"]) == ([("C", 2), ("T", 4)], ["mCherry", "DAPI"])
    assert vf.concat([vf.open(path, t=0), vf.open(path, c=1, t=2)]).meta["channel_names"] == [*NAMES, "GFP"]
    assert not {"sizes", "channel_names"} & set(vf.concat([vf.open(path), vf.open(path)]).meta)


def test_bad_picks_say_what_there_is(tmp_path):
    ome_zarr(path := tmp_path / "movie.zarr")
    refusal(path, "no channel named 'gfp'. Its channels are 0 to 2, named 'DAPI', 'GFP', 'mCherry'", c="gfp")
    refusal(path, "no t=4. Its time points are 0 to 3", t=4)
    refusal(path, "picks nothing", c=slice(3, 9))
    described = json.loads((path / "zarr.json").read_text())
    described["attributes"]["ome"]["omero"]["channels"][0]["label"] = "GFP"
    (path / "zarr.json").write_text(json.dumps(described))
    refusal(path, "several channels named 'GFP'", c="GFP")
    with pytest.raises(ReadError, match='axes="TZYX"'):
        vf.open(MOVIE[:, 0], t=1)
    np.testing.assert_array_equal(vf.open(MOVIE[:, 0], axes="TZYX", t=np.int64(1)).read(), MOVIE[1, :1])
    for option, given in itertools.product("ct", [[], 1.0, True, [[0]], slice(0, 2, 0), {0}]):
        with pytest.raises(UsageError, match=f"{option}="):
            vf.open(path, **{option: given})
    with pytest.raises(UsageError, match="open already"):
        vf.open(vf.open(path), c=0)


def test_picks_count_for_the_cache(tmp_path):
    ome_tiff(tmp_path / "a.tif", compression="zlib")
    for t, c in [(0, 1), (1, 1), (1, 2), (slice(1, 3), 2), (slice(1, 4), 2), (np.array([1, 0]), range(2))]:
        movies = vf.from_files({"image": "{id}.tif"}, root=tmp_path, t=t, c=c).cache(tmp_path / "cache")
        np.testing.assert_array_equal(movies.sample(0)["image"], picked(t, c))


def test_real_files(corpus):
    movie = vf.open(path := corpus / "zarr/tubhiswt4D_sub.zarr")
    assert movie.meta["sizes"] == {"T": 3, "C": 1}
    np.testing.assert_array_equal(vf.open(path, t=1).read(), zarr.open(path)["0"][1])
    stack = tifffile.imread(path := corpus / "tiff/multi-channel-z-series.ome.tif")
    np.testing.assert_array_equal(vf.open(path, c=2).read(), stack[2:3])
