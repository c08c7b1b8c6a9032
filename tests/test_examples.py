import csv
import json
import re
import runpy
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
import torch
import zarr
from PIL import Image

import voxfeed as vf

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


def test_the_notebook_ends_in_a_picture_of_a_good_prediction(tmp_path, monkeypatch):
    import nbclient
    import nbformat

    for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbformat.read(EXAMPLES / "folder_to_prediction.ipynb", 4)
    nbclient.NotebookClient(notebook, startup_timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    printed, picture = notebook.cells[-1].outputs
    assert numbers_after("Dice", printed.text)[0] > 0.9 and "image/png" in picture.data
    assert not [
        output for cell in notebook.cells for output in cell.get("outputs", ()) if output.get("name") == "stderr"
    ]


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


def test_nodules(run):
    printed, variables = run("nodules.py", "--epochs", 1)
    assert "(4, 1, 32, 32, 32) with boxes of (1, 6)" in printed
    whole = 0
    for batch in variables["loader"]:
        for image, boxes in zip(batch["image"], batch["boxes"], strict=True):
            if boxes.min() > 1 and boxes.max() < 31:  # then the box is the extent of what is dense
                dense, whole = (image[0] > 0.45).nonzero().flip(1), whole + 1
                np.testing.assert_allclose(boxes[0], [*dense.amin(0), *dense.amax(0) + 1], atol=1.5)
    assert whole > 4


def test_particles(run):
    printed, variables = run("particles.py")
    assert "heat maps of (8, 2, 24, 24, 24) for ['ribosome', 'virus']" in printed
    assert numbers_after("held out: precision", printed)[0] > 0.8
    for batch in variables["loader"]:
        for channel, sign in enumerate((-1, 1)):
            assert sign * batch["image"][:, 0][batch["heat"][:, channel] > 0.8].mean() > 2


def test_slides(run):
    printed, variables = run("slides.py", "--epochs", 1)
    assert "of (3, 128, 128) at (1.0, 1.0) um" in printed and 30 < len(variables["tiles"]) < 2 * 64 * 0.7
    batches = list(variables["loader"])
    image, label = (torch.cat([batch[key] for batch in batches]) for key in ("image", "label"))
    assert ((image[:, 1] < 0.88).float().mean((1, 2)) > 0.45).all()  # tissue
    assert label.any() and ((image[:, 1] < 0.5) != label[:, 0].bool()).float().mean() < 0.002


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
    folder = variables["options"].folder / "train/1"
    inside = np.array(Image.open(folder / "mask.png"))[:202]
    corners = [(y, x) for y in [*range(0, 138, 16), 138] for x in range(0, 257, 16)]
    kept = [[y, x] for y, x in corners if inside[y : y + 64, x : x + 64].mean() >= 0.5]
    assert [variables["tiles"].lazy(n)["corner"].tolist() for n in range(len(variables["tiles"]))] == kept
    slices = tifffile.imread(sorted(folder.glob("surface_volume/*"))[24:40])
    np.testing.assert_allclose(variables["training"].sample(0)["image"], (slices - 25000.0) / 8000, atol=1e-5)


def test_pet_ct(run):
    printed, variables = run("pet_ct.py", "--epochs", 2)
    folder, prepared = variables["options"].folder, variables["patients"].map(*variables["prepare"])
    for path in Path("doses").iterdir():
        guess, truth = nibabel.load(path), nibabel.load(folder / path.name[0] / "dose.nii.gz")
        np.testing.assert_allclose(guess.affine, truth.affine, atol=1e-5)
        assert np.corrcoef(guess.get_fdata().ravel(), truth.get_fdata().ravel())[0, 1] > 0.8
    assert len(numbers_after("mean error", printed)) == 2 and not prepared.sample(0)["image"][1].any()
    ct, pet, dose = (SimpleITK.ReadImage(folder / f"1/{name}.nii.gz") for name in ("CT", "SUV", "dose"))
    ct, pet, dose = (SimpleITK.GetArrayFromImage(SimpleITK.Resample(image, ct)) for image in (ct, pet, dose))
    np.testing.assert_allclose(prepared.sample(1)["image"], [np.clip((ct + 160) / 400, 0, 1), pet / 10], atol=1e-4)
    np.testing.assert_allclose(prepared.sample(1)["dose"][0], dose, atol=1e-3)


def test_self_supervised(run):
    printed, variables = run("self_supervised.py", "--epochs", 2)
    first, second, third, fourth = numbers_after("loss", printed)
    assert second < first and fourth < third
    views = [variables["views"].sample(n) for n in range(40)]
    assert all(np.abs(each["image"] - each["other"]).max() > 0.1 for each in views)
    assert np.corrcoef([[each[key].mean() for each in views] for key in ("image", "other")])[0, 1] > 0.9
    for pair in map(variables["pairs"].sample, range(8)):
        low = torch.nn.functional.interpolate(torch.tensor(pair["high"]), (16, 16), mode="bilinear", antialias=True)
        assert (pair["image"] - low.numpy())[..., 1:-1, 1:-1].std() < 0.06 < pair["image"].std() / 4  # only the noise


def test_head_ct(run):
    import albumentations
    import pydicom

    printed, variables = run("head_ct.py")
    assert numbers_after("accuracy", printed)[0] > 0.9
    patients = [{record["patient"] for record in variables[part].records()} for part in ("training", "held_out")]
    assert not patients[0] & patients[1]
    files = map(pydicom.dcmread, (variables["options"].folder / "patient0/study0").iterdir())
    files = sorted(files, key=lambda file: file.ImagePositionPatient[2])
    units = [pydicom.pixels.apply_modality_lut(file.pixel_array, file) for file in files[1:4]]
    planes = [np.clip((units[1] - level) / width + 0.5, 0, 1) for level, width in variables["WINDOWS"]]
    planes += [np.clip((plane - 34.5) / 99 + 0.5, 0, 1) for plane in units]  # the standard's linear VOI
    shrunk = [Image.fromarray(np.float32(plane)).resize((39, 48), Image.Resampling.BILINEAR) for plane in planes]
    expected = albumentations.PadIfNeeded(48, 48)(image=np.dstack(shrunk))["image"].transpose(2, 0, 1)
    sample = variables["prepared"](variables["studies"]).sample(2)
    np.testing.assert_allclose(sample["image"], expected, atol=1e-4)
    assert sample["features"].tolist() == [np.float32(0.4), 1] and sample["bleed"] == 0


def test_brats(run):
    from monai import transforms as monai

    _, variables = run("brats.py", "--epochs", 3)
    record = variables["scans"].records()[0]
    theirs = monai.Compose(
        [
            monai.LoadImaged(["image", "seg"]),
            monai.EnsureChannelFirstd("image"),
            monai.ConvertToMultiChannelBasedOnBratsClassesd("seg"),
            monai.Orientationd(["image", "seg"], "RAS"),
            monai.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
        ]
    )({"image": [record[name] for name in variables["SEQUENCES"]], "seg": record["seg"]})
    ours = variables["cases"].map(vf.Regions(list(variables["REGIONS"].values()))).sample(0)
    for key in "image", "seg":
        np.testing.assert_allclose(ours[key].transpose(0, 3, 2, 1), theirs[key], atol=1e-4)
    [path] = Path("predictions").iterdir()
    case = path.name.removesuffix(".nii.gz")
    guess, truth = nibabel.load(path), nibabel.load(variables["options"].folder / case / f"{case}_seg.nii.gz")
    np.testing.assert_allclose(guess.affine, truth.affine, atol=1e-5)
    for label in (1, 2, 4):
        a, b = guess.get_fdata() == label, truth.get_fdata() == label
        assert (a & b).sum() / (a | b).sum() > 0.5


def test_spleen(run):
    from monai import transforms

    printed, variables = run("spleen.py")
    folder, keys = variables["options"].folder, ("image", "label")
    [path] = Path("predictions").iterdir()
    guess, truth = nibabel.load(path), nibabel.load(folder / "labelsTr" / path.name)
    np.testing.assert_allclose(guess.affine, truth.affine, atol=1e-5)
    assert (guess.get_fdata() != truth.get_fdata()).sum() < 0.3 * truth.get_fdata().sum(), printed

    tutorial = transforms.Compose(
        [
            transforms.LoadImaged(keys, ensure_channel_first=True),
            transforms.ScaleIntensityRanged("image", -57, 164, 0, 1, clip=True),
            transforms.CropForegroundd(keys, "image", allow_smaller=True),
            transforms.Orientationd(keys, "RAS", labels=None),
            transforms.Spacingd(keys, (1.5, 1.5, 2), mode=("bilinear", "nearest")),
        ]
    )
    for index, case in enumerate(json.loads((folder / "dataset.json").read_text())["training"]):
        ours = variables["scans"].map(*variables["prepare"]).lazy(index)
        theirs = tutorial({key: folder / case[key] for key in keys})
        for key in keys:
            np.testing.assert_allclose(ours[key].affine, theirs[key].affine, atol=1e-4)
            np.testing.assert_allclose(ours[key][0], theirs[key].numpy()[0].T, atol=1e-4)


def test_nnunet(run):
    """Beside nnU-Net's recipe for thick slices, in the calls that it makes, but for clipping the spline's overshoot."""
    from batchgenerators.augmentations.utils import resize_segmentation
    from scipy.ndimage import find_objects, map_coordinates
    from skimage.transform import resize

    printed, variables = run("nnunet.py", "--epochs", 3)
    assert numbers_after("held out: Dice", printed)[0] > 0.8
    folder = variables["options"].folder
    for ours in variables["prepared"]:
        file = nibabel.load(folder / f"imagesTr/{ours['case']}_0000.nii.gz")
        image, label = file.get_fdata().T, nibabel.load(folder / f"labelsTr/{ours['case']}.nii.gz").get_fdata().T
        [box] = find_objects((image != 0).astype(int))
        image, label = (image[box] - image[box].mean()) / image[box].std(), label[box]
        spacings = zip(file.header.get_zooms()[::-1], variables["SPACING"], image.shape, strict=True)
        depth, *size = [round(float(old) / new * length) for old, new, length in spacings]
        positions = len(image) / depth * (np.arange(depth) + 0.5) - 0.5
        slices = map_coordinates(np.arange(len(image)), [positions], order=0, mode="nearest")
        expected = [resize(image[z], size, 3, mode="edge", anti_aliasing=False, clip=False) for z in slices]
        np.testing.assert_allclose(ours["image"][0], expected, atol=1e-4)
        differs = ours["label"][0] != [resize_segmentation(label[z], size, 1) for z in slices]
        shares = np.array([resize(label[z], size, 1, mode="edge", anti_aliasing=False) for z in slices])
        np.testing.assert_allclose(shares[differs], 0.5, atol=1e-9)  # ties, which rounding errors decide there
