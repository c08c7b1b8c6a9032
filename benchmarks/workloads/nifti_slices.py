"""Reading a .nii.gz slice by slice must inflate it about once."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.targets import faster, first_epoch_within
from benchmarks.workload import Batch, Epochs, Workload
from benchmarks.workloads import volumes


def _slices(folder: Path, open_volume: Callable[[Path], Any], take: Callable[[Any, int], Any]) -> Iterable[Batch]:
    def read() -> Iterable[Batch]:
        for paths in volumes.files(folder, ".nii.gz"):
            volume = open_volume(paths["image"])
            for z in range(volumes.SHAPE[0]):
                yield {"image": take(volume, z)}

    return Epochs(read)


def voxfeed(folder: Path) -> Iterable[Batch]:
    import voxfeed as vf

    return _slices(folder, vf.open, lambda volume, z: volume[:, z])


def voxfeed_whole(folder: Path) -> Iterable[Batch]:
    import voxfeed as vf

    return _slices(folder, lambda path: vf.open(path).read(), lambda array, z: array[:, z])


def nibabel(folder: Path) -> Iterable[Batch]:
    """With the file kept open, slices in ascending order carry on one inflation."""
    from nibabel import Nifti1Image

    def open_proxy(path: Path) -> Any:
        return Nifti1Image.from_filename(path, keep_file_open=True).dataobj

    return _slices(folder, open_proxy, lambda proxy, z: proxy[..., z].T[None])


WORKLOAD = Workload(
    name="nifti-slices",
    summary="10 int16 .nii.gz of 72x580x640, each opened and read slice by slice, beside reading each whole.",
    data=volumes.WORKLOAD.data,
    unit="slices",
    batch={"image": ("int16", (1, *volumes.SHAPE[1:]))},
    sides=[voxfeed, voxfeed_whole, nibabel],
    # Inflating twice would halve the rate. The first epoch is the one that no cache in the process can serve.
    targets=[faster(0.7, "voxfeed-whole"), first_epoch_within(1.3, "voxfeed-whole")],
)
