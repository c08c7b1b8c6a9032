"""An entry from before a correction misses if that may affect it, and only then."""

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

import voxfeed as vf
from tests.datasets.cache.helpers import entries, misses
from tests.formats.dicom_files import write_segmentation, write_series
from voxfeed.datasets.cache import stage
from voxfeed.datasets.cache.corrections import CORRECTIONS

VOXELS = np.arange(5 * 6 * 8, dtype=np.uint16).reshape(5, 6, 8)


def imagej(**metadata):
    return "a.tif", lambda path: tifffile.imwrite(path, VOXELS, imagej=True, metadata={"axes": "ZYX"} | metadata)


def nifti(pixdim):
    def write(path):
        image = nibabel.Nifti1Image(VOXELS, np.diag([2.0, 2, 2, 1]))
        image.header["pixdim"][1:4] = pixdim
        image.to_filename(path)

    return "a.nii", write


def text(name, header):
    return name, lambda path: path.write_bytes(header.encode() + VOXELS.tobytes())


def metaimage(line=""):
    return text("a.mha", f"NDims = 3\nDimSize = 8 6 5\nElementType = MET_USHORT\n{line}ElementDataFile = LOCAL\n")


def nrrd(lines):
    return text(
        "a.nrrd", f"NRRD0004\ntype: ushort\ndimension: 3\nsizes: 8 6 5\nendian: little\nencoding: raw\n{lines}\n"
    )


def saved(name):
    return name, lambda path: vf.open(VOXELS, spacing=(2, 1, 0.5)).save(path)


def series(path):
    path.mkdir()
    write_series(path, VOXELS, Modality="CT", PixelSpacing=[1, 1], ImageOrientationPatient=[1, 0, 0, 0, 1, 0])


AFFECTED = {
    "DICOM segmentation": ("a.dcm", lambda path: write_segmentation(path, VOXELS[None] % 2, np.arange(5) * 2.5)),
    "ImageJ with two units": imagej(unit="um", zunit="nm", spacing=300),
    "ImageJ in centimetres": imagej(unit="cm"),
    "ImageJ with a calibration": imagej(cf=0, c0=-1000, c1=2),
    "a slide": (
        "a.tif",
        lambda path: tifffile.imwrite(path, VOXELS[0], description="Aperio |MPP = 0.25", metadata=None),
    ),
    "NIfTI with another pixdim": nifti(1),
    "MetaImage with a slope": metaimage("ElementToIntensityFunctionSlope = 2\n"),
    "NRRD with axes' ends": nrrd("axis mins: 0 0 0\naxis maxs: 4 3 10\n"),
}
UNAFFECTED = {
    "CT": ("ct", series),
    "ImageJ": imagej(unit="micron", spacing=3),
    "NIfTI": nifti(2),
    "MetaImage": metaimage(),
    "NRRD": nrrd("space: RAS\nspace directions: (1,0,0) (0,1,0) (0,0,2)\nspace origin: (0,0,0)\n"),
    **{f"saved {name}": saved(name) for name in ("a.tif", "a.nii.gz", "a.npy", "a.ome.zarr")},
}


@pytest.fixture
def stored_before_corrections(monkeypatch):
    def store(dataset):
        with monkeypatch.context() as patch:
            patch.setattr(stage, "CORRECTIONS", {})
            assert misses(dataset) == len(dataset)
        return dataset

    return store


@pytest.mark.filterwarnings("ignore::voxfeed.VoxfeedWarning")
@pytest.mark.parametrize("opener", ["dataset", "dataset, before code", "code"])
@pytest.mark.parametrize("case", AFFECTED | UNAFFECTED)
def test_only_affected_entries_miss_and_only_once(tmp_path, stored_before_corrections, case, opener):
    name, write = (AFFECTED | UNAFFECTED)[case]
    write(tmp_path / name)
    dataset = vf.Dataset([{"image": tmp_path / name}], volumes="image")
    if opener == "code":
        dataset = vf.Dataset([{"image": str(tmp_path / name)}]).map(dict, volumes="image")
    elif opener != "dataset":
        dataset = dataset.map(lambda sample: sample["image"].mean())
    dataset = stored_before_corrections(dataset.cache(tmp_path / "cache", version=1))
    assert (misses(dataset), misses(dataset)) == (case in AFFECTED, 0)
    assert len(entries(tmp_path)) == 1


@pytest.mark.parametrize("channels", [1, 3])
def test_masks_that_became_one_channel_miss(tmp_path, stored_before_corrections, channels):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    masks = vf.from_files({"mask": "{id}.png"}, root=tmp_path, label_maps=["mask"], channels=channels)
    assert misses(stored_before_corrections(masks.cache(tmp_path / "cache"))) == (channels == 1)


def test_a_new_row_reaches_its_samples_through_blocks_and_caches(tmp_path, monkeypatch):
    for number in range(4):
        np.save(tmp_path / f"{number}.npy", VOXELS[: 1 + (number == 3)])
    scans = vf.from_files({"image": "{id}.npy"}, root=tmp_path).map(vf.CropOrPad((1, 6, 8))).cache(tmp_path / "inner")
    dataset = scans.map_batch(dict, batch_size=2, device="cpu").cache(tmp_path / "outer", version=1).fill_cache(0)
    before = {path: path.read_bytes() for path in entries(tmp_path)}
    monkeypatch.setitem(CORRECTIONS, "deep", lambda origin: any(r.header.shape[1] > 1 for r in origin.readers))
    assert (misses(dataset), misses(dataset)) == (2, 0)
    changed = [path.parts[-3] for path, data in before.items() if path.read_bytes() != data]
    assert changed == ["inner", "outer", "outer"]
