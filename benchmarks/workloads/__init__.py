"""One file a workload. Each imports only NumPy and torch at module level, so a side pays for just its own libraries."""

from importlib import import_module

from benchmarks.workload import Workload

_MODULES = (
    "scroll",
    "scroll_roomy",
    "scroll_growth",
    "tiles",
    "chunks",
    "photos",
    "slide",
    "resize",
    "volumes",
    "nifti",
    "nifti_slices",
    "dicom",
    "sparse_zarr",
    "remote_zarr",
    "knees",
    "frames",
    "frames_growth",
    "swap",
    "swap_tiny",
    "swap_records",
    "swap_defaults",
    "slow_volumes",
    "features",
    "recipe",
    "spleen",
    "nnunet",
    "nnunet_trainer",
    "predict",
)
WORKLOADS: dict[str, Workload] = {
    workload.name: workload for workload in (import_module(f"{__name__}.{module}").WORKLOAD for module in _MODULES)
}
