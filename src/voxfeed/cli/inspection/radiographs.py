"""Which DICOM files of one folder belong together. A series UID may be shared by mistake."""

import os
import warnings
from typing import NamedTuple

from voxfeed.cli.inspection.items import Item

_PROJECTIONS = ("CR", "DX", "MG", "IO", "PX")
_TAGS = ["SeriesInstanceUID", "PatientID", "PatientName", "Modality"]
_EACH_VIEW = "Each radiograph was taken for an image of its own, even where several share a series UID."
_EACH_PATIENT = (
    "Some folders hold the DICOM files of several patients. They were kept apart, whatever their series UID."
)


class _Belonging(NamedTuple):
    series: str
    patient: tuple[str, str]
    modality: str


def apart(files: list[str]) -> list[Item] | None:
    """The images that these files make, or None if they are to be opened together."""
    probes = [found for path in files[:3] + files[3:][-3:] if (found := _belonging(path))]
    if len(probes) < 2:
        return None
    if len({probe.series for probe in probes}) == len(probes):
        return [Item.of(path, is_wanted=False) for path in files]
    if all(probe.modality in _PROJECTIONS for probe in probes):
        return [Item.of(path, is_wanted=False, assumed=_EACH_VIEW) for path in files]
    if len({probe.patient for probe in probes}) == 1:
        return None
    groups: dict[object, list[str]] = {}
    for path in files:
        groups.setdefault(_belonging(path) or path, []).append(path)
    sources = [tuple(paths) if len(paths) > 1 else paths[0] for paths in groups.values()]
    return [Item.of(source, is_wanted=False, assumed=_EACH_PATIENT) for source in sources]


def _belonging(path: str) -> _Belonging | None:
    import pydicom

    if not os.path.isfile(path):  # opening a pipe would wait for ever
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=list(_TAGS))
            series, number, name, modality = (str(header.get(tag, "")) for tag in _TAGS)
    except Exception:  # opening it will say what is wrong
        return None
    return _Belonging(series, (number, name), modality) if series else None
