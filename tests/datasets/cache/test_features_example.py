import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.datasets.cache.helpers import counts

EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "features.py"


def test_the_example_embeds_tiles_with_pretrained_weights(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    example = runpy.run_path(str(EXAMPLE))
    try:
        hub.hf_hub_download(example["WEIGHTS"], "model.safetensors")
    except Exception as error:
        pytest.skip(f"the pretrained ResNet-18 cannot be fetched from Hugging Face: {error}")
    assert example["main"](tmp_path, pictures=16, tile=64, epochs=5) == 1

    model = example["pretrained"]()
    features = example["features_of"](tmp_path, model, 64)
    found = features.sample(0)["features"]
    assert counts(features) == {"hits": 1}
    picture = torch.tensor(np.array(Image.open(tmp_path / "train/dots/0.jpg"))).permute(2, 0, 1).float()
    side = min(picture.shape[1:])
    top, left = ((length - side) // 2 for length in picture.shape[1:])
    square = picture[None, :, top : top + side, left : left + side]
    resized = torch.nn.functional.interpolate(square, 192, mode="bilinear", antialias=True) / 255
    mean, std = (torch.tensor(example[name]).view(3, 1, 1) for name in ("MEAN", "STD"))
    with torch.no_grad():
        second_row_last_tile = model.cpu()(((resized - mean) / std)[..., 64:128, 128:])
    np.testing.assert_allclose(found[5], second_row_last_tile[0], atol=2e-2)
