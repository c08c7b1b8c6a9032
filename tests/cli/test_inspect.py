import base64
import contextlib
import io
import os
import subprocess
import sys
import tracemalloc
from html.parser import HTMLParser

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

import voxfeed as vf
from tests.cli.running import run, run_json
from tests.platforms import needs
from voxfeed.cli.inspection.sampling import histogram


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, shape=(4, 8, 6), dtype="uint8", values=None):
    values = np.random.default_rng(0).integers(0, 200, shape).astype(dtype) if values is None else values
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    if path.endswith((".nii", ".nii.gz")):
        nibabel.save(nibabel.Nifti1Image(values.T, np.diag([0.5, 0.5, 2, 1])), path)
    elif path.endswith(".npy"):
        np.save(path, values)
    elif path.endswith(".tif"):
        tifffile.imwrite(path, values, photometric="minisblack")
    else:
        Image.fromarray(values).save(path)


def loaded(report):
    """Runs the printed lines, and takes every batch."""
    names = {}
    exec(report["python"], names)
    with names["loader"] as loader:
        assert sum(len(batch["image"]) for batch in loader) == len(names["dataset"])
    return names["dataset"]


def test_one_file():
    write("scan.nii.gz", dtype="int16")
    (image,) = run_json("inspect", "scan.nii.gz")["images"]
    expected = {"format": "nifti", "shape": [1, 4, 8, 6], "dtype": "int16", "spacing": [2, 0.5, 0.5]}
    assert image.items() >= expected.items()
    assert (image["disk_bytes"], image["float32_bytes"]) == (os.path.getsize("scan.nii.gz"), 4 * 4 * 8 * 6)
    assert "(1, 4, 8, 6)" in run("inspect", "scan.nii.gz").stdout


@pytest.mark.parametrize("target", ["set", "set/*.nii.gz", "set/case_{n}.nii.gz", "s*"])
def test_a_set_with_odd_and_broken_files(target):
    for number in range(11):
        write(f"set/case_{number}.nii.gz", (23 if number in (3, 7) else 20, 32, 32))
    os.truncate("set/case_10.nii.gz", os.path.getsize("set/case_10.nii.gz") - 3000)
    for name in ("README", "notes.txt", ".DS_Store"):
        with open(f"set/{name}", "w") as file:
            file.write("words")
    report = run_json("inspect", target, code=1)
    assert [(odd["text"], odd["names"]) for odd in report["odd"]] == [
        ("2 of 10 have 23 slices", ["case_3.nii.gz", "case_7.nii.gz"])
    ]
    assert [(entry["name"], "truncated" in entry["error"]) for entry in report["failed"]] == [("case_10.nii.gz", True)]
    assert len(loaded(report)) == 10
    assert report["python"] in run("inspect", target, code=1).stdout


@pytest.mark.parametrize(
    ("image", "label", "target"),
    [
        ("d/{}.nii", "d/{}_mask.nii", "d"),
        ("d/{}.nii", "d/{}_seg.nii", "d/{id}.nii"),
        ("d/imagesTr/liver_{}_0000.nii.gz", "d/labelsTr/liver_{}.nii.gz", "d"),
        ("d/images/{}.npy", "d/labels/{}.npy", "d/images"),
        ("d/case_{}/imaging.nii", "d/case_{}/segmentation.nii", "d"),
        ("d/B_{0}/B_{0}_flair.nii", "d/B_{0}/B_{0}_seg.nii", "d/*/*flair.nii"),
        ("d/volume-{}.nii", "d/segmentation-{}.nii", "d"),
        ("masks [x] {{y}}/img{}.tif", "masks [x] {{y}}/mask{}.tif", "masks [x] {y}"),
    ],
)
def test_label_maps_are_paired_by_name(image, label, target):
    for number in (1, 2, 11):
        write(image.format(number), values=np.full((5, 8, 6), 100 + number, "uint8"))
        write(label.format(number), values=np.full((5, 8, 6), number, "uint8"))
    report = run_json("inspect", target)
    assert [entry["label"] for entry in report["images"]] == [os.path.abspath(label.format(n)) for n in (1, 2, 11)]
    dataset = loaded(report)
    assert sorted((s["image"].max(), s["label"].max()) for s in dataset) == [(101, 1), (102, 2), (111, 11)]


def test_label_option():
    for number in range(3):
        write(f"a/{number}.nii")
        write(f"b/{number}.nii", (4, 8, 6 + (number == 2)))
    for words in (("a", "--label", "b"), ("a/{n}.nii", "--label", "b/{n}.nii")):
        report = run_json("inspect", *words, code=1)
        assert [entry["name"] for entry in report["failed"]] == ["2.nii"]
        assert [sample["label"].shape for sample in loaded(report)] == [(1, 4, 8, 6)] * 2
    os.remove("b/0.nii")
    report = run_json("inspect", "a/{n}.nii", "--label", "b/{n}.nii", code=1)
    assert "label map is missing" in report["failed"][0]["error"]
    assert [image["name"] for image in report["images"]] == ["1.nii"]


def test_a_few_unlabelled_images_are_left_out():
    for number in range(30):
        write(f"d/{number}.npy")
        if number % 10:
            write(f"d/{number}_mask.npy")
    report = run_json("inspect", "d")
    assert report["odd"][0]["text"] == "3 of 30 have no label map"
    assert ["label" in sample for sample in loaded(report)] == [True] * 27


def test_stacks_and_pictures():
    for subject in range(4):
        for z in range(5):
            write(f"train/{subject}/surface_volume/{z:02d}.tif", (8, 6))
        write(f"train/{subject}/inklabels.png", (8, 6))
        write(f"train/{subject}/mask.png", (8, 6))
    os.remove("train/3/surface_volume/02.tif")
    report = run_json("inspect", "train", code=1)
    assert report["shapes"] == [{"shape": [1, 5, 8, 6], "count": 3}]
    assert report["images"][0]["label"].endswith("inklabels.png")
    assert "a slice is missing" in report["failed"][0]["error"]
    assert loaded(report).sample(0)["label"].shape == (1, 8, 6)
    stack = "train/0/surface_volume"
    for words in ([stack], [f"{stack}/*.tif"], [f"{stack}/{z:02d}.tif" for z in range(5)]):
        assert run_json("inspect", *words)["shapes"] == [{"shape": [1, 5, 8, 6], "count": 1}]
    assert loaded(run_json("inspect", f"{stack}/0[0-2].tif")).sample(0)["image"].shape == (1, 3, 8, 6)
    assert len(loaded(run_json("inspect", stack, "--each"))) == 5

    for at, kind in enumerate(["cat", "cat", "dog", "dog"]):
        write(f"pets/{kind}/{at}.jpg", (8, 6 + at, 3) if at else (8, 6))
    assert len(loaded(run_json("inspect", "pets"))) == 4


def test_many_files_in_unlike_places_still_give_lines_that_run():
    for number in range(30):
        write(f"d/{'deep/' * (number < 4)}v{number}.npy", dtype="uint8" if number % 2 else "float32")
    report = run_json("inspect", "d")
    assert "covers 26 of the 30" in report["python"]
    assert len(loaded(report)) == 26


def test_the_corpus(corpus):
    report = run_json("inspect", corpus, "--no-check", code=1)
    shapes = {image["name"].replace(os.sep, "/"): image["shape"] for image in report["images"]}
    assert shapes["dicom/ct_jpeg2000_descending"] == [1, 20, 512, 512]
    assert "dicom/liver.dcm" in shapes
    assert ("nifti/minimal.hdr" in shapes) != ("nifti/minimal.img" in shapes)
    assert "dicom/ct_missing_slice" in [entry["name"].replace(os.sep, "/") for entry in report["failed"]]
    loaded(run_json("inspect", corpus / "hdf5/sample_ovule.h5", "--key", "raw"))
    loaded(run_json("inspect", corpus / "dicom/two_series", "--series", "4"))


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["nothing.nii"], 2, "no such file"),
        (["none/*.nii"], 2, "nothing matches"),
        (["none/{id}.nii"], 2, "matches nothing"),
        (["empty"], 1, "holds no image"),
        (["a.nii", "--html", "a.nii"], 2, "must end in .html"),
        (["a.nii", "--html", "a.nii/page.html"], 4, "cannot be written"),
    ],
)
def test_bad_input(words, code, message):
    os.mkdir("empty")
    write("a.nii")
    assert message in run("inspect", *words, code=code).stderr
    assert message in run_json("inspect", *words, code=code)["error"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        with open(path, encoding="utf-8") as file:
            self.feed(file.read())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def pictures(self):
        sources = [attributes["src"].partition("base64,")[2] for tag, attributes in self.tags if tag == "img"]
        return [np.asarray(Image.open(io.BytesIO(base64.b64decode(source)))) for source in sources]


def test_the_page_shows_a_label_that_the_middle_misses():
    label = np.zeros((9, 20, 20), "uint8")
    label[1, 2:6, 2:6] = 1
    write("a.nii", label.shape)
    write("a_mask.nii", values=label)
    run("inspect", "a.nii", "--html", "out/page.html")
    page = Page("out/page.html")
    assert [bool((picture[..., 0] != picture[..., 1]).any()) for picture in page.pictures()] == [False] * 3 + [True]
    assert "z=1" in page.text and "svg" in dict(page.tags)
    assert not any("href" in attributes for _, attributes in page.tags)


NAMES = ["<img src=x onerror=alert(1)>", "[bold red]x[", "\x1b]0;title\x07\x1b[2J", "a\nb\r", "\udcff\u202e", "q'\"\\"]


@needs("any character in a file's name")
def test_names_stay_text():
    for name in NAMES:
        write(f"d/{name}.npy")
        with open(f"d/{name} broken.npy", "wb") as file:
            file.write(b"<script>\x1b[2J")
    import pty

    leader, follower = pty.openpty()
    command = [sys.executable, "-m", "voxfeed", "inspect", "d", "--html", "page.html"]
    environment = os.environ | {"COLUMNS": "200", "TERM": "xterm"}
    with subprocess.Popen(command, stdout=follower, stderr=follower, env=environment) as process:
        os.close(follower)
        shown = b""
        with contextlib.suppress(OSError):  # how a terminal says that the other end has closed
            while more := os.read(leader, 65536):
                shown += more
    os.close(leader)
    assert process.returncode == 1 and b"Traceback" not in shown
    assert b"[bold red]x[.npy" in shown and rb"\x1b]0;title" in shown
    assert b"\x1b]" not in shown and b"\x1b[2J" not in shown and b"\x07" not in shown
    page = Page("page.html")
    assert NAMES[0] in page.text and "\x1b" not in page.text
    assert not any(tag == "script" or "onerror" in attributes for tag, attributes in page.tags)
    assert len(loaded(run_json("inspect", "d", code=1))) == len(NAMES)


def test_histograms():
    values = np.random.default_rng(0).integers(-5, 59, (3, 20, 20)).astype("int16")
    assert histogram(vf.open(values, axes="ZYX")).counts == np.bincount(values.ravel() + 5).tolist()
    assert histogram(vf.open(np.array([[np.nan, 1], [np.inf, 1]]))).not_finite == 0.5

    ramp = np.broadcast_to(np.arange(2000, dtype="float32")[:, None, None], (2000, 3000, 3000))  # 67 GiB
    tracemalloc.start()
    sampled = histogram(vf.open(ramp))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sampled.is_sampled and sampled.mean == pytest.approx(1000, rel=0.1) and peak < 100e6
