"""Users' caches outlive releases, so the names of shelves and entries are fixed.

`stored_keys.json` holds them. A case may be added there; one that changes means that stored entries now miss.
"""

import copy
import functools
import hashlib
import json
import operator
import os
from pathlib import Path

import numpy as np
import pytest

import voxfeed as vf

STORED = json.loads(Path(__file__).with_name("stored_keys.json").read_text())
AFFINE = np.array([[0, -0.5, 0, 9], [0.75, 0, 0, -4], [0, 0, 2, 1], [0, 0, 0, 1]])
VOXELS = (np.arange(4 * 6 * 8, dtype=np.int16) % 7).reshape(4, 6, 8)
FILES = {"image": "{id}/image.npy", "label": "{id}/label.npy"}


def transforms():
    return {
        "Crop": vf.Crop(z=(1, 3)),
        "Pad": vf.Pad(1, fill=2),
        "CropOrPad": vf.CropOrPad(5),
        "CenterSquare": vf.CenterSquare(),
        "Resize": vf.Resize((2, 3, 4)),
        "Resample": vf.Resample(1.5),
        "Resample like a volume": vf.Resample(like=vf.open(VOXELS[:2], affine=AFFINE)),
        "Resample like a field": vf.Resample(like="small"),
        "Reorient": vf.Reorient("RAS"),
        "Scale": vf.Scale(2, keys=["image"]),
        "Clip": vf.Clip(1, 5),
        "Rescale": vf.Rescale((1, 99)),
        "Normalize": vf.Normalize(nonzero=True),
        "SigmaClip": vf.SigmaClip(),
        "Difference": vf.Difference(keys=["image"]),
        "MapLabels": vf.MapLabels({1: 2}),
    }


def sample(small=False):
    image = vf.concat([vf.open(VOXELS, affine=AFFINE), vf.open(VOXELS + 1, affine=AFFINE)])
    fields = {"image": image, "label": vf.open(VOXELS % 2, affine=AFFINE, label_map=True)}
    return fields | {"small": vf.open(VOXELS[:2], affine=AFFINE)} if small else fields


def files(**options):
    return vf.from_files(FILES, **{"label_maps": ["label"]} | options)


def cases():
    found = {
        "list": lambda: vf.Dataset([{"n": 1, "boxes": vf.Boxes([[1, 1, 3, 3]], label=[2])}]),
        "list of arrays": lambda: vf.Dataset([{"a": VOXELS, "b": VOXELS}], volumes="a", label_maps="b", axes="ZYX"),
        "opened later": lambda: vf.Dataset([{"a": VOXELS}]).map(volumes="a"),
        "source": lambda: vf.Dataset(range(2)),
        "from_files": files,
        "from_files with options": lambda: files(spacing=2),
        "from_files with boxes": lambda: vf.from_files({"image": "{id}/image.npy", "boxes": "{id}/boxes.csv"}),
        "from_table": lambda: vf.from_table("table.csv", FILES),
        "join": lambda: files().join("table.csv", on="id"),
        "join boxes": lambda: files().join("boxes.csv", on="id", boxes="boxes"),
        "filter": lambda: files().filter(lambda record: record["id"] == "b"),
        "sum": lambda: files() + files().map(vf.Scale(2)),
        "encode_classes": lambda: files().encode_classes("id"),
        "consecutive": lambda: files().join("table.csv", on="id").consecutive(2, by="site", order="id"),
        "grid": lambda: files().grid((4, 6, 5), overlap=1),
        "slices": lambda: files().slices(context=1, foreground="label"),
        "unbatch": lambda: vf.Dataset([[{"a": VOXELS}] * 2], volumes="a").unbatch(2),
        "map": lambda: files().map(copy.copy),
        "map_batch": lambda: files().map_batch(copy.copy, batch_size=2, device="cpu"),
        "cache": lambda: files().cache("inner", version=2).map(vf.Scale(2)),
        "one transform twice": lambda: files().map(*[vf.Scale(2)] * 2),
    }
    for name, step in transforms().items():
        fields = functools.partial(sample, small="field" in name)
        found[f"map {name}"] = lambda step=step, fields=fields: vf.Dataset([fields()]).map(step)
        found[f"given {name}"] = lambda step=step, fields=fields: vf.Dataset([step(fields())])
    random = ["Flip", "Rotate90", "Affine", "Elastic", "Brightness", "Contrast", "Gamma", "Noise", "Blur", "BiasField"]
    for name in random:
        # It holds the step, and has no bytecode of its own, which differs in each Python.
        code = functools.partial(operator.is_, getattr(vf, f"Random{name}")())
        found[f"code that holds Random{name}"] = lambda code=code: vf.Dataset([{"n": 1}]).map(code)
    for name in ("a.npy", "a.nii", "a.nii.gz", "a.tif", "a.png", "a.jpg", "a.h5", "a.nrrd", "a.mha", "stack"):
        found[f"opened {name}"] = lambda name=name: vf.Dataset([{"image": vf.open(name)}])
    found["opened in colour"] = lambda: vf.Dataset([{"image": vf.open("a.png", channels=3)}])
    return found


def write_inputs():
    import h5py
    from PIL import Image

    for name in "ab":
        os.mkdir(name)
        np.save(f"{name}/image.npy", VOXELS)
        np.save(f"{name}/label.npy", VOXELS % 2)
        Path(name, "boxes.csv").write_text("x1,y1,x2,y2\n1,1,3,3\n")
    Path("table.csv").write_text("id,site,age\na,x,30\nb,x,4.5\n")
    Path("boxes.csv").write_text("id,x1,y1,x2,y2,label\na,1,1,3,3,cat\n")
    for name in ("a.npy", "a.nii", "a.nii.gz", "a.tif"):
        vf.open(VOXELS).save(name)
    os.mkdir("stack")
    for name in ("a.png", "a.jpg", "stack/0.png", "stack/1.png"):
        Image.fromarray(VOXELS[0].astype(np.uint8)).save(name)
    with h5py.File("a.h5", "w") as file:
        file["image"] = VOXELS
    for name in ("a.nii", "a.nii.gz", "a.tif", "a.png", "a.jpg", "a.h5", "stack/0.png", "stack/1.png"):
        os.truncate(name, 8192)  # a file's size is in the key, and would depend on the library that wrote it
    nrrd = "NRRD0004\ntype: short\ndimension: 3\nsizes: 8 6 4\nendian: little\nencoding: raw\n\n"
    Path("a.nrrd").write_bytes(nrrd.encode() + VOXELS.tobytes())
    mha = "NDims = 3\nDimSize = 8 6 4\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    Path("a.mha").write_bytes(mha.encode() + VOXELS.tobytes())
    for path in Path().rglob("*"):
        os.utime(path, ns=(10**18, 10**18))


def key_of(dataset, folder):
    """The shelf, and the entries' names in order, as one digest."""
    list(map(dataset.cache(folder, version="1").sample, range(len(dataset))))
    (shelf,) = {path.parent.name for path in Path(folder).rglob("*.entry")}
    names = sorted(path.stem for path in Path(folder).rglob("*.entry"))
    return f"{shelf} {hashlib.sha256(' '.join(names).encode()).hexdigest()[:16]}"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Keys hold absolute paths, so whatever is hashed sees this folder as /data."""
    folder, blake2b = tmp_path_factory.mktemp("keys"), hashlib.blake2b
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(hashlib, "blake2b", lambda data, **size: blake2b(data.replace(bytes(folder), b"/data"), **size))
        write_inputs()
        yield folder


@pytest.mark.parametrize("name", cases())
def test_the_key_is_the_stored_one(home, tmp_path, name):
    assert key_of(cases()[name](), tmp_path) == STORED[name]
