"""Wrong results that have been corrected, and which stored entries may hold them. Caches outlive releases.

An entry notes how many corrections its writer knew. To add one, append a row, and never remove or reorder any. Its test
sees the sample's steps and the readers of its sources as they open today. Where it cannot tell, it says yes.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

from voxfeed.datasets.cache.fresh import readers_of
from voxfeed.datasets.stage import Stage
from voxfeed.datasets.stages.mapping import TransformStage
from voxfeed.datasets.stages.user_code import UserStage
from voxfeed.errors import VoxfeedError
from voxfeed.formats.affines import NO_ORIENTATION
from voxfeed.formats.length_units import parse_length
from voxfeed.formats.reader import Reader
from voxfeed.transforms.geometry import Geometry
from voxfeed.transforms.resample import Resample
from voxfeed.volume.onto import falls_short
from voxfeed.volume.opening import from_reader, open_remembered
from voxfeed.volume.relating import Grid


class Origin:
    """What an entry was made from. `paths` are those that the user's code may have opened or returned."""

    def __init__(self, stage: Stage, readers: Callable[[], list[Reader]], paths: Iterable[str]) -> None:
        self.stages, self._readers, self._paths = stage.walk(), readers, paths if stage.follows_user_code() else ()

    @functools.cached_property
    def openings(self) -> list[Any]:
        """Whatever has `options` for `vf.open`, and `label_maps`."""
        calls = [call for stage in self.stages if isinstance(stage, UserStage) for call in stage.calls.calls]
        found = [getattr(each, "opening", each) for each in (*calls, *self.stages)]
        return [each for each in found if hasattr(each, "label_maps")]

    @functools.cached_property
    def readers(self) -> list[Reader]:
        readers = self._readers()
        known = {path for reader in readers for path in (reader.name, *(file.path for file in reader.files))}
        options: Any = next((opening.options for opening in self.openings if opening.options), {})
        for path in self._paths:
            if path not in known:
                with contextlib.suppress(VoxfeedError):  # an array's name, or the data behind a header
                    readers += (opened := readers_of(open_remembered(path, **options)))
                    known.update(file.path for reader in opened for file in reader.files)
        return readers


def _of(*formats: str, where: Callable[[Any], Any]) -> Callable[[Origin], bool]:
    """`where` gets the Header of each source in one of these formats."""
    return lambda origin: any(r.header.meta.get("format") in formats and where(r.header) for r in origin.readers)


def _is_plain_dicom(header: Any) -> bool:
    """A picture with no pixel size, or a scanner's slices with one image at each position."""
    modality, (channels, depth) = header.meta.get("modality"), header.shape[:2]
    if header.planar and modality != "SEG" and "unit" not in header.meta:
        return True
    is_placed = header.affine is not None and not header.doubt
    return is_placed and modality in ("CT", "MR", "PT") and channels == 1 and (header.planar or depth > 1)


def _is_plain_nifti(header: Any) -> bool:
    is_sound = header.affine is not None and header.doubt in (None, NO_ORIENTATION)
    return is_sound and (header.planar or header.shape[1] > 1)


def _has_converted_units(header: Any) -> bool:
    """Or a unit that no axis states, as a slide's."""
    stated = set(map(parse_length, header.meta.get("units", {}).values())) - {None}
    return "unit" in header.meta and stated != {(header.meta["unit"], 1.0)}


def _has_coordinate_systems(origin: Origin) -> bool:
    files = (file for r in origin.readers if r.header.meta.get("format") == "ome-zarr" for file in r.files)
    return any(b'"coordinateSystems"' in file.read(0, file.size) for file in files)


def _has_grey_masks(origin: Origin) -> bool:
    return any(opening.label_maps and opening.options.get("channels") == 1 for opening in origin.openings)


def _goes_onto_a_grid_anew(origin: Origin) -> bool:
    """By a place in the source, across a rounded edge, or between units."""
    steps = [stage.transform for stage in origin.stages if isinstance(stage, TransformStage)]
    moves: list[Any] = [step for step in steps if isinstance(step, Geometry)]
    likes = [number for number, step in enumerate(moves) if getattr(step, "like", None) is not None]
    if not likes:
        return False
    grids = [Grid.of(from_reader(reader, reader.name, False)) for reader in origin.readers]
    earlier = moves[likes[0] + 1 :]  # the last comes first
    if any(isinstance(step, Resample) or any(grid.affine is None for grid in grids) for step in earlier):
        return True
    targets = [moves[number].like for number in likes if isinstance(moves[number].like, Grid)]
    return any(own.unit_factor(grid) != 1 or falls_short(own, grid) for own in grids for grid in grids + targets)


CORRECTIONS: dict[str, Callable[[Origin], bool]] = {
    "DICOM segments, time points and pixel sizes": _of("dicom", where=lambda h: not _is_plain_dicom(h)),
    "NIfTI geometries that disagree or are damaged": _of("nifti", "analyze", where=lambda h: not _is_plain_nifti(h)),
    "Analyze, NRRD, MetaImage and FITS units": _of(
        "analyze", "nrrd", "metaimage", "fits", where=lambda h: "unit" in h.meta
    ),
    "TIFF and OME-Zarr units, and slides' pixel sizes": _of("tiff", "ome-zarr", where=_has_converted_units),
    "ImageJ's and MetaImage's calibration": _of("tiff", "metaimage", where=lambda h: "rescale" in h.meta),
    "OME-Zarr 0.6 transformations": _has_coordinate_systems,
    "NRRD axes' ends": _of("nrrd", where=lambda h: h.doubt == NO_ORIENTATION),
    "MRC start indices": _of("mrc", where=lambda h: any(h.meta["start"])),
    "Imaris extents": _of("hdf5", where=lambda h: "ResolutionLevel" in h.meta["key"]),
    "Grey masks saved in colour": _has_grey_masks,
    "Resample onto a grid": _goes_onto_a_grid_anew,
}


def is_affected(known: int, origin: Origin) -> bool:
    """Whether a correction after the first `known` may change the entry."""
    return any(affects(origin) for affects in list(CORRECTIONS.values())[known:])
