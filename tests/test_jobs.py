"""The five jobs that voxfeed is for, written as a user writes them, on small files, against other libraries."""

import collections
import copy
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydicom
import pytest
import tifffile
import torch
from astropy.stats import sigma_clip
from PIL import Image
from torch.nn.functional import interpolate

import voxfeed as vf
from tests.datasets.folders import write_text
from tests.formats.dicom_files import noise, write_series

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_stack(folder, shape):
    os.makedirs(folder)
    stack = noise(shape)
    for z, plane in enumerate(stack):
        tifffile.imwrite(f"{folder}/{z:02d}.tif", plane)
    return stack


def test_scroll_is_cropped_and_resized():
    stack = write_stack("test/a/surface_volume", (65, 109, 253))

    volume = vf.open("test/a/surface_volume")
    small = vf.Resize((None, 41, 95))(vf.Crop(z=(8, 58))(volume)).tensor()

    assert (volume.shape, volume.dtype, small.dtype) == ((1, 65, 109, 253), np.uint16, torch.float32)
    expected = interpolate(torch.from_numpy(stack[None, 8:58].astype(np.float64)), (41, 95), mode="bilinear")
    np.testing.assert_allclose(small, expected, atol=0.05)


def test_scroll_patches_line_up_with_the_ink():
    stack = write_stack("train/1/surface_volume", (65, 300, 700))
    mask = np.zeros((300, 700), bool)
    mask[140:160, 550:570] = noise((20, 20), np.uint8) > 127
    Image.fromarray(mask).save("train/1/inklabels.png")

    ink = vf.open("train/1/inklabels.png", label_map=True)
    train = (
        vf.Dataset([{"image": vf.open("train/1/surface_volume"), "ink": ink}])
        .patches((16, 256, 256), per_volume=120, foreground="ink", foreground_share=0.5)
        .map(vf.Scale(1 / 65535), vf.RandomFlip(axes="yx"))
    )
    flips, centred = [], []
    for batch in vf.DataLoader(train, batch_size=8, shuffle=True, memory="512MB"):
        assert (batch["image"].shape, batch["image"].dtype) == ((8, 1, 16, 256, 256), torch.float32)
        assert batch["ink"].shape == (8, 1, 256, 256)
        centred += [mask[y + 128, x + 128] for _, y, x in batch["corner"].tolist()]
        z, y, x = batch["corner"][0].tolist()
        window = stack[z : z + 16, y : y + 256, x : x + 256] / 65535
        image = batch["image"][0, 0].numpy()
        (axes,) = [a for a in [(), (-1,), (-2,), (-2, -1)] if np.allclose(np.flip(window[0], a), image[0])]
        assert np.abs(image - np.flip(window, axes)).max() < 1e-6
        assert np.array_equal(batch["ink"][0, 0], np.flip(mask[y : y + 256, x : x + 256], axes))
        flips.append(axes)
    assert len(centred) == 120
    assert 35 < sum(centred) < 85
    assert len(set(flips)) > 1


def knee_by_hand(subject):
    files = sorted(map(pydicom.dcmread, Path("subjects", subject).iterdir()), key=lambda f: f.ImagePositionPatient[2])
    slices = torch.from_numpy(np.stack([file.pixel_array for file in files]).astype(np.float64))
    low, high = slices.amin((1, 2), keepdim=True), slices.amax((1, 2), keepdim=True)
    return interpolate(((slices - low) / (high - low))[None], (256, 256), mode="bilinear")


def test_knees():
    grades = {number: number % 5 for number in range(7, 25)}
    for number in grades:
        write_series(Path(f"subjects/{number:05d}"), noise((4 + 3 * (number % 2), 24, 24), seed=number))
    write_text(Path("KL_grade.csv"), "id;grade\n" + "".join(f"{n};{grades[n]}\n" for n in reversed(grades)))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool3d(2), torch.nn.Flatten(), torch.nn.Linear(8, 5))
    twin, criterion = copy.deepcopy(model), torch.nn.CrossEntropyLoss()

    knees = (
        vf.from_files({"image": "subjects/{id}/*"})
        .join("KL_grade.csv", on="id")
        .map(vf.Rescale(per_slice=True), vf.Resize((None, 256, 256)))
    )
    seen = []
    for batch in vf.DataLoader(knees, batch_size=16, shuffle=True, ragged="pad"):
        loss = vf.accumulate(lambda part: criterion(model(part["image"]), part["grade"]), batch, size="auto")

        seen += batch["id"]
        assert batch["grade"].tolist() == [grades[int(subject)] for subject in batch["id"]]
        for image, expected in zip(batch["image"], map(knee_by_hand, batch["id"]), strict=True):
            assert (image[:, : expected.shape[1]] - expected).abs().max() < 1e-5
            assert not image[:, expected.shape[1] :].any()
        whole = criterion(twin(batch["image"]), batch["grade"])
        whole.backward()
        torch.testing.assert_close(loss, whole.detach())
        torch.testing.assert_close(model[2].weight.grad, twin[2].weight.grad)
    assert sorted(seen) == [f"{number:05d}" for number in grades]


def picture_by_hand(path):
    pixels = torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1).float()
    side = min(pixels.shape[1:])
    top, left = ((n - side) // 2 for n in pixels.shape[1:])
    square = pixels[None, :, top : top + side, left : left + side]
    resized = interpolate(square, (672, 672), mode="bilinear", antialias=True)
    return (resized / 255 - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)


def test_features():
    paths = [Path(f"train/{label}/{name}.jpg") for label in ("cat", "dog") for name in range(9)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(noise((9, 12, 3), np.uint8, number))
        picture.resize([(90, 61), (50, 80), (900, 700)][number % 3]).convert("RGB" if number % 4 else "L").save(path)
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8, stride=8), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1))

    def embed_tiles(images):
        with open("calls", "a") as log:
            log.write(f"{len(images)}\n")
        tiles = images.cpu().unfold(2, 224, 224).unfold(3, 224, 224).permute(0, 2, 3, 1, 4, 5)
        return network(tiles.reshape(-1, 3, 224, 224)).reshape(len(images), 9, 4)

    def job():
        return (
            vf.from_files({"image": "train/{label}/{name}.jpg"}, channels=3)
            .encode_classes("label")
            .map(vf.CenterSquare(), vf.Resize((672, 672), antialias=True), vf.Scale(1 / 255), vf.Normalize(MEAN, STD))
            .map_batch(lambda b: {"features": embed_tiles(b["image"]), "label": b["label"]}, batch_size=16)
            .cache("cache/features", version="resnet18")
        )

    features = job()
    (first,), (again,) = (list(vf.DataLoader(each, batch_size=18)) for each in (features, job()))
    assert sorted(Path("calls").read_text().split()) == ["16", "2"]
    assert features.classes == ["cat", "dog"]
    assert first["label"].tolist() == again["label"].tolist() == [0] * 9 + [1] * 9
    assert torch.equal(first["features"], again["features"])
    expected = embed_tiles(torch.cat(list(map(picture_by_hand, paths)))).detach()
    torch.testing.assert_close(first["features"], expected, atol=1e-4, rtol=0)


def test_frames():
    groups = [("2024-01-01", "a"), ("2024-01-01", "b"), ("2024-01-02", "a")]
    frames, rng = {}, np.random.default_rng(0)
    for day, sensor in groups:
        os.makedirs(f"data/{day}/{sensor}")
        for frame in (9, 10, 11):
            pixels = frames[day, sensor, frame] = rng.normal(1000, 20, (40, 48)).astype(np.uint16)
            pixels[frame, 20] = 30000
            columns = {str(x): column for x, column in enumerate(pixels.T)}
            pq.write_table(pa.table(columns), f"data/{day}/{sensor}/{frame}.parquet")
            rows = "" if frame == 11 else f"22,{frame + 2},18,{frame - 2}\n"
            write_text(Path(f"labels/{day}/{sensor}/{frame}_match.csv"), "x1,y1,x2,y2\n" + rows)

    changes = (
        vf.from_files(
            {"image": "data/{day}/{sensor}/{frame}.parquet", "boxes": "labels/{day}/{sensor}/{frame}_match.csv"}
        )
        .consecutive(2, by=["day", "sensor"], order="frame")
        .map(vf.Difference(), vf.SigmaClip())
    )

    (batch,) = vf.DataLoader(changes, batch_size=6)
    pairs = [(day, sensor, frame) for day, sensor in groups for frame in (9, 10)]
    assert len(changes) == len(pairs)
    for index, (day, sensor, frame) in enumerate(pairs):
        sample = changes.sample(index)
        assert (sample["day"], sample["sensor"], sample["frame"]) == (day, sensor, [str(frame), str(frame + 1)])
        difference = frames[day, sensor, frame + 1].astype(float) - frames[day, sensor, frame]
        _, low, high = sigma_clip(difference, return_bounds=True)
        np.testing.assert_allclose(sample["image"], difference.clip(low, high)[None], rtol=1e-6)
        assert sample["boxes"].tolist() == [[18, n - 2, 22, n + 2] for n in range(frame, 11)]
        assert np.array_equal(batch["image"][index], sample["image"])
        assert np.array_equal(batch["boxes"][index], sample["boxes"])


class Scans(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"image": torch.from_numpy(noise((1, 36 + index, 70, 80), np.int16, index)), "scan": index}


def test_patches_of_a_slow_transform():
    my_dataset = Scans()

    def expensive(sample):
        with open("calls", "a") as log:
            log.write(f"{sample['scan']}\n")
        sample["image"] = np.abs(sample["image"].astype(np.float32))
        return sample

    mixed = vf.Dataset(my_dataset, volumes=["image"]).map(expensive).patches((32, 64, 64), per_volume=20)
    loader = vf.DataLoader(mixed, batch_size=4, shuffle=True, memory="2GB")

    batches, scans = list(loader), [my_dataset[index]["image"].float().abs() for index in range(4)]
    assert sorted(Path("calls").read_text().split()) == ["0", "1", "2", "3"]
    assert collections.Counter(torch.cat([b["scan"] for b in batches]).tolist()) == dict.fromkeys(range(4), 20)
    assert np.mean([len(b["scan"].unique()) for b in batches]) > 2
    for batch in batches:
        for image, scan, (z, y, x) in zip(batch["image"], batch["scan"], batch["corner"], strict=True):
            assert torch.equal(image, scans[scan][:, z : z + 32, y : y + 64, x : x + 64])


def test_changing_one_line():
    my_torch_dataset = Scans()

    loader = vf.DataLoader(my_torch_dataset, batch_size=2, shuffle=True, num_workers=2, ragged="pad", memory="2GB")

    batches = list(loader)
    assert sorted(torch.cat([batch["scan"] for batch in batches]).tolist()) == [0, 1, 2, 3]
    for batch in batches:
        scans = [my_torch_dataset[index]["image"][0] for index in batch["scan"].tolist()]
        assert torch.equal(batch["image"][:, 0], torch.nn.utils.rnn.pad_sequence(scans, batch_first=True))
