"""One small pipeline of each kind, and the plain loop that says what its batches must be."""

import nibabel
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import voxfeed as vf

SHAPE = (40, 96, 96)


def write_files(root):
    rng = np.random.default_rng(0)
    for folder in ("raw", "packed", "frames/a", "frames/b"):
        (root / folder).mkdir(parents=True)
    for number in range(6):
        image = rng.integers(0, 1000, SHAPE, np.int16)
        np.save(root / f"raw/{number}.npy", image)
        np.save(root / f"raw/{number}.mask.npy", (image > 990).astype(np.uint8))
        nibabel.save(nibabel.Nifti1Image(image.T, np.eye(4)), root / f"packed/{number}.nii.gz")
    for sensor in "ab":
        for number in range(7):
            columns = {str(x): rng.normal(size=512).astype(np.float32) for x in range(64)}
            pq.write_table(pa.table(columns), root / f"frames/{sensor}/{number}.parquet")
    return root


def _raw(root):
    records = [{"image": root / f"raw/{n}.npy", "mask": root / f"raw/{n}.mask.npy"} for n in range(6)]
    return vf.Dataset(records, volumes=["image"], label_maps=["mask"])


def raw_patches(root, output):
    patches = _raw(root).patches((16, 32, 32), 8, foreground="mask", foreground_share=0.5)
    return patches.map(vf.RandomAffine(15, 0.1), vf.RandomFlip(), vf.Normalize()), {"memory": "32MB"}


def spilled_volumes(root, output):
    volumes = vf.from_files({"image": "packed/{id}.nii.gz"}, root=root)
    return volumes.patches((24, 48, 48), 8).map(vf.RandomFlip()), {"memory": "3MB"}


def parquet_frames(root, output):
    frames = vf.from_files({"image": "frames/{sensor}/{frame}.parquet"}, root=root)
    return frames.consecutive(2, by="sensor", order="frame").map(vf.Difference(), vf.SigmaClip()), {"memory": "32MB"}


class Slabs(torch.utils.data.Dataset):
    def __init__(self, root):
        self.root = root

    def __len__(self):
        return 30

    def __getitem__(self, index):
        return {"image": np.load(self.root / f"raw/{index % 6}.npy")[index : index + 8]}


def torch_dataset(root, output):
    return Slabs(root), {"memory": "64MB", "persistent_workers": True}


def jitter(sample, rng):
    return {**sample, "image": sample["image"] + np.int16(rng.integers(100))}


def map_then_patches(root, output):
    return _raw(root).map(jitter).patches((16, 32, 32), 8), {"memory": "8MB"}


def pooled(batch):
    return {"image": torch.nn.functional.max_pool3d(batch["image"].float(), (4, 1, 1))}


def map_batch_and_cache(root, output):
    """The cap leaves room for half of the samples, so that both hits and misses go on."""
    features = _raw(root).map_batch(pooled, batch_size=2, device="cpu")
    return features.cache(output / "cache", version="1", max_size="1.3MB"), {"memory": "32MB"}


KINDS = {
    kind.__name__: kind
    for kind in (raw_patches, spilled_volumes, parquet_frames, torch_dataset, map_then_patches, map_batch_and_cache)
}


def loader_of(kind, root, output, **changes):
    dataset, options = KINDS[kind](root, output)
    return vf.DataLoader(dataset, **{"batch_size": 4, "shuffle": True, "seed": 0, "num_workers": 2} | options | changes)


def plain_batches(loader, epoch):
    """The images of each batch of an epoch, made one sample at a time."""
    dataset, size = loader.dataset, loader.batch_size
    twin = vf.DataLoader(dataset, size, shuffle=True, seed=0, mix=loader._config.mix)
    twin.set_epoch(epoch)
    order = list(twin.sampler)
    for start in range(0, len(order), size):
        indices = order[start : start + size]
        samples = [dataset.sample(i, 0, epoch) if isinstance(dataset, vf.Dataset) else dataset[i] for i in indices]
        yield np.stack([sample["image"] for sample in samples])


def same(batches, images):
    return len(batches) == len(images) and all(map(np.array_equal, [batch["image"] for batch in batches], images))
