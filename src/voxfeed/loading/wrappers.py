"""The dataset that a loader works on: torch's wrappers are seen through, so that patches still share their volume."""

from typing import Any

from torch.utils.data import ConcatDataset, Subset

from voxfeed.datasets.dataset import Dataset
from voxfeed.datasets.stages.selection import gathered
from voxfeed.errors import VoxfeedError


def as_loaded(dataset: Any, shuffle: bool) -> Any:
    """Where the order is drawn anyway, a volume's scattered samples are brought together first."""
    try:
        own = _unwrapped(dataset)
    except VoxfeedError:  # what voxfeed's own methods refuse is left to torch's
        return dataset
    if own is None:
        return dataset
    stage = gathered(own._stage) if shuffle else own._stage
    return own if stage is own._stage else Dataset._of(stage)


def choices_in(dataset: Any) -> list[Any]:
    """What a program may change in torch's wrappers between passes."""
    if type(dataset) is Subset:
        indices: Any = dataset.indices
        return [indices.tolist() if hasattr(indices, "tolist") else list(indices), *choices_in(dataset.dataset)]
    return list(map(choices_in, dataset.datasets)) if type(dataset) is ConcatDataset else [id(dataset)]


def _unwrapped(dataset: Any) -> Dataset | None:
    """A subclass of a wrapper, or of a Dataset inside one, may index in its own way."""
    if type(dataset) is Subset:
        inner = _inside(dataset.dataset)
        return None if inner is None else inner.select(dataset.indices)
    if type(dataset) is ConcatDataset:
        parts = [part for part in map(_inside, dataset.datasets) if part is not None]
        return sum(parts[1:], parts[0]) if len(parts) == len(dataset.datasets) else None
    return dataset if isinstance(dataset, Dataset) else None


def _inside(dataset: Any) -> Dataset | None:
    return None if isinstance(dataset, Dataset) and type(dataset) is not Dataset else _unwrapped(dataset)
