"""Opening and reading whole DICOM series."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import Data, noisy, smooth
from benchmarks.targets import faster, first_epoch_within
from benchmarks.workload import Batch, Epochs, Workload

COUNT, PLANE = 12, (384, 384)

# With the elements that _header adds, a file has about 100, as a scanner's has.
TEXT_ELEMENTS = """
    AccessionNumber AcquisitionProtocolName AdmittingDiagnosesDescription Allergies ClinicalTrialProtocolID
    ClinicalTrialProtocolName ClinicalTrialSiteID ClinicalTrialSiteName ClinicalTrialSponsorName ClinicalTrialSubjectID
    ClinicalTrialTimePointID DeviceSerialNumber ImageComments ImagedNucleus InstitutionAddress InstitutionName
    InstitutionalDepartmentName Manufacturer ManufacturerModelName OperatorsName PatientID PatientName
    PerformedProcedureStepDescription PerformedProcedureStepID PositionReferenceIndicator ProtocolName ReceiveCoilName
    ReferringPhysicianName RequestedProcedureDescription SequenceName SeriesDescription SoftwareVersions StationName
    StudyDescription StudyID TransmitCoilName
"""
NUMBER_ELEMENTS = """
    AcquisitionNumber EchoNumbers EchoTime EchoTrainLength FlipAngle ImagingFrequency MagneticFieldStrength
    NumberOfAverages NumberOfPhaseEncodingSteps PatientWeight PercentPhaseFieldOfView PercentSampling PixelBandwidth
    RepetitionTime SAR SeriesNumber WindowCenter WindowWidth dBdt
"""


def _header(subject: int) -> Any:
    from pydicom import Dataset, uid

    header: Any = Dataset()
    header.update(dict.fromkeys(TEXT_ELEMENTS.split(), f"KNEE {subject:05d}"))
    header.update(dict.fromkeys(NUMBER_ELEMENTS.split(), "1"))
    for event in ("Study", "Series", "Acquisition", "Content", "InstanceCreation"):
        header.update({f"{event}Date": "20200102", f"{event}Time": "101500"})
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"):
        header.update({keyword: uid.generate_uid(entropy_srcs=[keyword, str(subject)])})
    reference = Dataset()
    reference.ReferencedSOPClassUID = header.SOPClassUID = uid.MRImageStorage
    reference.ReferencedSOPInstanceUID = uid.generate_uid(entropy_srcs=["localizer", str(subject)])
    header.update(
        {
            "BodyPartExamined": "KNEE",
            "ImageOrientationPatient": [0, 1, 0, 0, 0, -1],
            "ImageType": ["ORIGINAL", "PRIMARY", "M", "ND"],
            "MRAcquisitionType": "3D",
            "Modality": "MR",
            "PatientPosition": "FFS",
            "PixelSpacing": ["0.36458333", "0.36458333"],
            "ReferencedImageSequence": [reference],
            "ScanningSequence": "GR",
            "SequenceVariant": "SP",
            "SliceThickness": "0.7",
            "SpecificCharacterSet": "ISO_IR 100",
        }
    )
    header.private_block(0x0029, "VENDOR HEADER", create=True).add_new(0x10, "OB", bytes(range(256)) * 16)
    return header


def write(folder: Path, rng: np.random.Generator) -> None:
    from pydicom import uid

    for subject in range(1, COUNT + 1):
        series = folder / "subjects" / f"{subject:05d}"
        series.mkdir(parents=True)
        header = _header(subject)
        shape = (163 if subject % 4 == 0 else 160, *PLANE)
        for number, plane in enumerate(noisy(rng, 200 + 120 * smooth(rng, shape, 24), 12, np.uint16), start=1):
            header.set_pixel_data(plane, "MONOCHROME2", 12, generate_instance_uid=False)
            header.SOPInstanceUID = uid.generate_uid(entropy_srcs=[f"{subject} {number}"])
            header.InstanceNumber, header.SliceLocation = number, f"{0.7 * number:.6g}"
            header.ImagePositionPatient = [f"{60 - 0.7 * number:.6g}", "-70", "70"]
            header.save_as(series / f"{number:03d}", enforce_file_format=True)
    grades = "".join(f"{subject};{rng.integers(5)}\n" for subject in range(1, COUNT + 1))
    (folder / "KL_grade.csv").write_text("id;grade\n" + grades)


def series_folders(folder: Path) -> list[Path]:
    return sorted((folder / "subjects").iterdir())


def read_slices(series: Path, raw: bool = False) -> list[np.ndarray]:
    """The pydicom loop: every file, in order along the slice normal. `raw` assumes uncompressed uint16 pixels."""
    from pydicom import dcmread

    files = [dcmread(path) for path in series.iterdir()]
    normal = np.cross(*np.reshape(files[0].ImageOrientationPatient, (2, 3)))
    files.sort(key=lambda file: normal @ file.ImagePositionPatient)
    if raw:
        return [np.frombuffer(file.PixelData, np.uint16).reshape(PLANE) for file in files]
    return [file.pixel_array for file in files]


def voxfeed(folder: Path) -> Iterable[Batch]:
    import voxfeed as vf

    return Epochs(lambda: ({"image": vf.open(series).read()} for series in series_folders(folder)))


def voxfeed_cold(folder: Path) -> Iterable[Batch]:
    return voxfeed(folder)


def pydicom(folder: Path) -> Iterable[Batch]:
    return Epochs(lambda: ({"image": np.stack(read_slices(series))[None]} for series in series_folders(folder)))


WORKLOAD = Workload(
    name="dicom",
    summary="12 DICOM series of 160 or 163 x 384x384, each opened and read whole; voxfeed-cold starts with no index.",
    data=Data("knees", write),
    unit="series",
    batch={"image": ("uint16", (1, None, *PLANE))},
    sides=[voxfeed, voxfeed_cold, pydicom],
    targets=[faster(10, "pydicom"), first_epoch_within(1, "pydicom", side="voxfeed-cold")],
    warm_cache=["voxfeed"],
)
