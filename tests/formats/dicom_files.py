"""Writes DICOM files with pydicom, and with encoders other than the decoders under test where there are any."""

import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.pixels import pack_bits

SERIES = "1.2.826.0.1.3680043.8.498.1"
PATIENT = "Zebedee^Quux"


def item(**elements):
    dataset = Dataset()
    for keyword, value in elements.items():
        if value is not None:
            setattr(dataset, keyword, value)
    return dataset


def image(pixels, syntax=uid.ExplicitVRLittleEndian, **elements):
    """A data set of (rows, columns) or (frames, rows, columns) pixels. An element given as None is left out."""
    stored = pixels.astype(pixels.dtype.newbyteorder(">" if syntax == uid.ExplicitVRBigEndian else "<"))
    bits = elements.get("BitsStored", pixels.itemsize * 8)
    defaults = {
        "SOPClassUID": uid.CTImageStorage,
        "SOPInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": SERIES,
        "SeriesNumber": 3,
        "SeriesDescription": "Knee left",
        "Modality": "CT",
        "PatientName": PATIENT,
        "ImageType": ["ORIGINAL", "PRIMARY"],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "ImagePositionPatient": [0, 0, 0],
        "PixelSpacing": [0.5, 0.75],
        "NumberOfFrames": len(pixels) if pixels.ndim == 3 else None,
        "Rows": pixels.shape[-2],
        "Columns": pixels.shape[-1],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": pixels.itemsize * 8,
        "BitsStored": bits,
        "HighBit": bits - 1,
        "PixelRepresentation": int(pixels.dtype.kind == "i"),
        "PixelData": stored.tobytes(),
    }
    dataset = item(**defaults | elements)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def write(path, pixels, syntax=uid.ExplicitVRLittleEndian, **elements):
    return save(path, image(pixels, syntax, **elements))


def save(path, dataset):
    path.parent.mkdir(parents=True, exist_ok=True)
    pydicom.dcmwrite(path, dataset, enforce_file_format=True)
    return path


def write_series(folder, volume, heights=None, name="{}.dcm", each=lambda z: {}, **elements):
    """Slice `z` lies at `heights[z]`. Names and instance numbers run against the positions."""
    heights = np.arange(len(volume)) * 2.5 if heights is None else heights
    paths = []
    for z, (pixels, height) in enumerate(zip(volume, heights, strict=True)):
        own = {"ImagePositionPatient": [-10, 20, float(height)], "InstanceNumber": len(volume) - z}
        paths.append(write(folder / name.format(len(volume) - z), pixels, **own | elements | each(z)))
    return paths


def write_segmentation(path, masks, heights, labels=None, measures=None, keep=np.any, **elements):
    """A binary SEG of (segment, z, y, x) masks, on the grid of `write_series`, with only the frames to `keep`."""
    kept = [(segment, z) for segment, z in np.ndindex(masks.shape[:2]) if keep(masks[segment, z])]
    frames = np.stack([masks[at] for at in kept])
    groups = [
        item(
            PlanePositionSequence=None
            if heights is None
            else [item(ImagePositionPatient=[-10, 20, float(heights[z])])],
            SegmentIdentificationSequence=[item(ReferencedSegmentNumber=segment + 1)],
        )
        for segment, z in kept
    ]
    labels = labels or [f"Part {number}" for number in range(len(masks))]
    described = {
        "SOPClassUID": uid.SegmentationStorage,
        "Modality": "SEG",
        "SpecificCharacterSet": "ISO_IR 192",
        "BitsAllocated": 1,
        "BitsStored": 1,
        "PixelData": pack_bits(frames),
        "ImagePositionPatient": None,
        "SegmentSequence": [item(SegmentNumber=n, SegmentLabel=label) for n, label in enumerate(labels, 1)],
        "SharedFunctionalGroupsSequence": [item(PixelMeasuresSequence=[item(**measures or {})])],
        "PerFrameFunctionalGroupsSequence": groups,
    }
    return write(path, frames, **described | elements)


def noise(shape=(5, 12, 10), dtype=np.uint16, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def write_structures(path, rois, syntax=uid.ImplicitVRLittleEndian, kind="CLOSED_PLANAR"):
    """An RTSTRUCT from each name's outlines, which are rows of x, y, z in LPS."""

    def contour(points):
        data = np.round(points, 4).ravel().tolist()
        return item(ContourGeometricType=kind, NumberOfContourPoints=len(points), ContourData=data)

    numbers = {name: 7 + at for at, name in enumerate(rois)}
    dataset = item(
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID="1.2.3",
        Modality="RTSTRUCT",
        StructureSetROISequence=[item(ROINumber=numbers[name], ROIName=name) for name in rois],
        ROIContourSequence=[
            item(ReferencedROINumber=numbers[name], ContourSequence=list(map(contour, outlines)) or None)
            for name, outlines in reversed(rois.items())
        ],
    )
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    return save(path, dataset)
