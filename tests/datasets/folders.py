"""Small folders of images whose voxels say which file they came from."""

import numpy as np
import tifffile


def write_image(path, value=0, shape=(4, 6)):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, np.full(shape, value, np.uint16))


def write_images(root, *names):
    """The image of each name holds that name's position."""
    for value, name in enumerate(names):
        write_image(root / name, value)


def write_text(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def samples(dataset):
    return [dataset.sample(index) for index in range(len(dataset))]


def values(dataset, field):
    return [sample[field] for sample in samples(dataset)]


def marks(dataset, field="image"):
    """The value of each channel and slice of each sample."""
    return [image[..., 0, 0].ravel().tolist() for image in values(dataset, field)]
