import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import voxfeed as vf
from voxfeed.viz.planes import read_plane
from voxfeed.viz.scenes import scenes_of
from voxfeed.viz.views import colour_of


def extent(picture, colour):
    """(top, left, height, width) of the pixels of one colour, from the first panel's corner."""
    rows, columns = np.nonzero((np.asarray(picture) == colour).all(axis=-1))
    return rows.min() - 22, columns.min() - 6, np.ptp(rows) + 1, np.ptp(columns) + 1


def test_aspect_follows_spacing():
    volume = vf.open(np.ones((4, 32, 64), "uint8"), spacing=(4, 1, 2))
    for axis, size in {"z": (32, 128), "y": (16, 128), "x": (64, 128)}.items():
        assert extent(volume.show(axis=axis, size=128, window=(0, 1)), (255, 255, 255)) == (0, 0, *size)


def test_labels_and_boxes_lie_where_they_are(tmp_path):
    label = np.zeros((5, 16, 32), "uint8")
    label[1, 2:6, 8:20] = 2
    image = vf.open(np.zeros(label.shape, "float32"))
    for overlay in (label, label[1], label[None], vf.open(label), torch.from_numpy(label).float()):
        assert extent(image.show(overlay, axis="z", size=128), colour_of(2)) == (8, 32, 16, 48)
    picture = vf.show({"image": image, "boxes": vf.Boxes([[4, 2, 10, 12]])}, axis="z", size=128)
    assert extent(picture, (255, 214, 10)) == (8, 16, 40, 24)
    picture.save(tmp_path / "a.png")
    assert picture._repr_png_().startswith(b"\x89PNG")


def test_only_the_slices_shown_are_read():
    class Counting:
        shape, dtype, voxels = (300, 400, 500), np.dtype("uint8"), 0

        def __getitem__(self, key):
            block = np.broadcast_to(np.uint8(1), self.shape)[key]
            self.voxels += block.size
            return block

    source = Counting()
    vf.open(source).show()
    assert source.voxels == 400 * 500 + 300 * 500 + 300 * 400


@given(st.tuples(*[st.integers(1, 9)] * 3), st.integers(0, 2), st.integers(1, 10))
def test_a_thinned_plane_is_torchs_nearest(shape, axis, most):
    values = np.arange(2 * np.prod(shape), dtype="float32").reshape(2, *shape)
    plane = torch.from_numpy(values.take(shape[axis] // 2, axis + 1))[None]
    expected = torch.nn.functional.interpolate(plane, [min(n, most) for n in plane.shape[2:]], mode="nearest-exact")
    assert (read_plane(vf.open(values), slice(0, 2), axis, shape[axis] // 2, most) == expected[0].numpy()).all()


@pytest.mark.parametrize("shape", [(1, 6, 20, 24), (3, 20, 24), (5, 20, 24)])
@pytest.mark.parametrize(("batch_size", "ragged"), [(1, "error"), (3, "error"), (3, "list")])
def test_batches_and_samples(shape, batch_size, ragged):
    rng = np.random.default_rng(0)
    sample = {
        "image": vf.open(rng.random(shape, "float32"), axes="CZYX" if len(shape) == 4 else "CYX"),
        "t2": vf.open(rng.integers(0, 999, shape, "int16"), axes="CZYX" if len(shape) == 4 else "CYX"),
        "tumour": vf.open(rng.integers(0, 2, (20, 24), "uint8"), label_map=True),
        "boxes": vf.Boxes([[1, 1, 9, 9]], label=["cell"]),
        "id": "\u00e9\n[x]",
    }
    dataset = vf.Dataset([sample] * 3)
    batch = next(iter(vf.DataLoader(dataset, batch_size, num_workers=0, ragged=ragged)))
    for data, count in [(batch, batch_size), (dataset.sample(0), 1), (dataset.lazy(0), 1), ([sample] * 2, 2)]:
        scenes = scenes_of(data, None, None, None, None, 16)
        assert len(scenes) == count
        assert {key: v.shape[-3:] for key, v in scenes[0].images.items()} == {"image": shape[-3:], "t2": shape[-3:]}
        assert list(scenes[0].labels) == ["tumour"] and scenes[0].annotations[0][1] == ["cell"]
        assert (np.asarray(vf.show(data, size=48)) == colour_of(1)).all(axis=-1).any()


def test_tuples_and_awkward_values():
    images = torch.rand(2, 1, 8, 8, requires_grad=True).bfloat16()
    scenes = scenes_of((images, torch.tensor([3, 4])), None, None, None, None, 16)
    assert [scene.title for scene in scenes] == ["0 1=3", "1 1=4"]
    assert len(scenes_of((images, images[:, 0] > 0.5), None, None, None, None, 16)[1].labels) == 1
    values = np.array([[np.nan, np.inf], [0, 1]])
    assert np.asarray(vf.show(values, size=16))[22:38:8, 6:22:8, 0].tolist() == [[0, 255], [0, 255]]
    assert extent(vf.open(np.eye(2, dtype="uint8"), label_map=True).show(size=16), colour_of(1)) == (0, 0, 16, 16)


@pytest.mark.parametrize(
    "options",
    [
        {"axis": "w"},
        {"index": 9},
        {"channel": 1},
        {"window": (1, 1)},
        {"size": 10**6},
        {"label": "no"},
        {"label": np.ones((5, 5))},
    ],
)
def test_refusals(options):
    with pytest.raises(vf.VoxfeedError, match=r"show|no slice|no channel"):
        vf.open(np.zeros((4, 8, 8))).show(**options)
