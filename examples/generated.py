"""Small made-up data sets, laid out and saved as the real ones are."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path

import nibabel
import numpy as np
import pyarrow
import pyarrow.parquet
import pydicom
import tifffile
from PIL import Image, ImageDraw, ImageFont

rng = np.random.default_rng(0)


def _new(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def scroll(folder: Path) -> None:
    """Two fragments of 65 TIFF slices, at whose surface ink is a little denser than papyrus."""
    for name, text, depth in (("train/1", "PHILO\nDEMUS\nWROTE", 32), ("test/a", "ON\nMUSIC", 38)):
        ink, mask = Image.new("1", (320, 288)), Image.new("1", (320, 288))
        ImageDraw.Draw(ink).text((50, 40), text, 1, ImageFont.load_default(60), stroke_width=2)
        ImageDraw.Draw(mask).rounded_rectangle((20, 16, 300, 272), 40, 1)
        ink.save(_new(folder / name / "inklabels.png"))
        mask.save(folder / name / "mask.png")
        for z in range(65):
            values = rng.normal(25000, 4000, (288, 320)) + 5000 * np.exp(-(((z - depth) / 5) ** 2)) * np.array(ink)
            path = _new(folder / name / "surface_volume" / f"{z:02}.tif")
            tifffile.imwrite(path, (values * np.array(mask)).clip(0, 65535).astype(np.uint16))


def knees(folder: Path) -> None:
    """DICOM series of 6 or 7 slices. The higher the grade, the narrower the dark gap between the bones."""
    grades = {number: number % 5 for number in range(1, 21)}
    for number, grade in grades.items():
        series = pydicom.uid.generate_uid()
        for z in range(6 + number % 2):
            pixels = rng.normal(900, 40, (64, 64))
            pixels[12 + 4 * grade : 52 - 4 * grade] -= 700
            file = pydicom.Dataset()
            file.SOPClassUID, file.Modality, file.SeriesInstanceUID = pydicom.uid.MRImageStorage, "MR", series
            file.ImagePositionPatient, file.ImageOrientationPatient = [0, 0, z], [1, 0, 0, 0, 1, 0]
            file.PixelSpacing, file.InstanceNumber = [0.4, 0.4], z + 1
            file.set_pixel_data(pixels.clip(0).astype(np.uint16), "MONOCHROME2", 16)
            file.save_as(_new(folder / f"subjects/{number:05}/{z + 1:03}"), enforce_file_format=True)
    (folder / "KL_grade.csv").write_text("id;grade\n" + "".join(f"{n};{grade}\n" for n, grade in grades.items()))


def frames(folder: Path) -> None:
    """Two days of two sensors, with 11 frames each of a fixed sky that one object crosses."""
    for run in ("2024-05-01/north", "2024-05-01/south", "2024-05-02/north", "2024-05-02/south"):
        sky = 1000 + 20000 * (rng.random((128, 128)) < 0.01)
        for frame in range(11):
            x, y, pixels = 8 + 10 * frame, 100 - 7 * frame, sky + rng.normal(0, 20, sky.shape)
            pixels[y : y + 4, x : x + 4] += 500
            columns = {str(number): column for number, column in enumerate(pixels.astype(np.uint16).T)}
            pyarrow.parquet.write_table(pyarrow.table(columns), _new(folder / f"data/{run}/{frame}.parquet"))
            _new(folder / f"labels/{run}/{frame}_match.csv").write_text(f"x1,y1,x2,y2\n{x},{y},{x + 4},{y + 4}\n")


def _tumour(shape: tuple[int, ...], spacing: tuple[float, ...]) -> np.ndarray:
    """The distance in mm of each (x, y, z) voxel from a random point near the middle."""
    offsets = [(np.arange(n) - rng.uniform(0.4, 0.6) * n) * step for n, step in zip(shape, spacing, strict=True)]
    return np.sqrt(sum(offset**2 for offset in np.meshgrid(*offsets, indexing="ij", sparse=True)))


def _save_nifti(path: Path, values: np.ndarray, spacing: tuple[float, ...]) -> None:
    affine = np.diag([-spacing[0], -spacing[1], spacing[2], 1])
    affine[:3, 3] = (30, 40, -20)
    nibabel.save(nibabel.Nifti1Image(values, affine), _new(path))


def _save_ome_zarr(
    path: Path, values: np.ndarray, spacing: tuple = (2, 0.5, 0.5), unit: str = "micrometer", **attributes: object
) -> None:
    """(T, C, Z, Y, X), with a chunk for each channel of each time point."""
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": unit} for name in "zyx"]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, *spacing]}]}
    array = {"shape": values.shape, "chunks": (1, 1, *values.shape[2:]), "dtype": values.dtype.str, "order": "C"}
    for name, content in {
        ".zgroup": {"zarr_format": 2},
        ".zattrs": {"multiscales": [{"version": "0.4", "axes": axes, "datasets": [level]}], **attributes},
        "0/.zarray": {"zarr_format": 2, "compressor": {"id": "zlib"}, "filters": None, "fill_value": 0, **array},
    }.items():
        _new(path / name).write_text(json.dumps(content))
    for t, c in np.ndindex(values.shape[:2]):
        (path / f"0/{t}.{c}.0.0.0").write_bytes(zlib.compress(values[t, c].tobytes()))


def movies(folder: Path) -> None:
    """Time-lapses of three channels, in which nuclei drift and bleach, with their labels in the same store."""
    places = np.moveaxis(np.mgrid[:8, :64, :64], 0, -1)
    channels = [{"label": name} for name in ("brightfield", "tubulin", "H2B")]
    for number in range(3):
        label = np.zeros((4 + number, 1, 8, 64, 64), np.uint16)
        centres = rng.uniform((2, 8, 8), (6, 56, 56), (5, 3))
        for frame in label:
            centres += rng.normal(0, (0.2, 1.5, 1.5), centres.shape)
            for nucleus, centre in enumerate(centres, 1):
                frame[0, np.linalg.norm((places - centre) * (3, 1, 1), axis=-1) < 7] = nucleus
        bleaching = 0.8 ** np.arange(len(label)).reshape(-1, 1, 1, 1, 1)
        image = rng.poisson(bleaching * (100 + (label > 0) * np.reshape([0, -30, 80], (3, 1, 1, 1))))
        _save_ome_zarr(store := folder / f"movie{number}.zarr", image.astype(np.uint16), omero={"channels": channels})
        _save_ome_zarr(store / "labels/nuclei", label)
        (store / "labels/.zgroup").write_text('{"zarr_format": 2}')
        (store / "labels/.zattrs").write_text('{"labels": ["nuclei"]}')


def sarcomas(folder: Path) -> None:
    for name in ("sarcoma_002", "sarcoma_003"):
        mask = _tumour((72, 64, 20), (1, 1, 3.3)) < 18
        image = rng.normal(300, 60, mask.shape) + 150 * mask
        _save_nifti(folder / name / "MR_T1_image.nii.gz", image.astype(np.float32), (1, 1, 3.3))
        _save_nifti(folder / name / "MR_T1_mask.nii.gz", mask.astype(np.uint8), (1, 1, 3.3))


def pet_ct(folder: Path) -> None:
    """A tumour that shows in CT and in PET, and a dose that falls off around it. Every third has no PET."""
    grids = {"CT": ((48, 48, 24), (2, 2, 3)), "SUV": ((26, 26, 20), (4.07, 4.07, 4)), "dose": ((30, 30, 22), (3, 3, 3))}
    for number in range(6):
        centre = rng.uniform(-10, 10, 3)
        for name, (shape, spacing) in grids.items():
            affine = nibabel.affines.from_matvec(np.diag(spacing), -np.multiply(shape, spacing) / 2)
            affine[0] *= 1 if name == "SUV" else -1  # the scanners count X in opposite directions
            places = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
            distance = np.linalg.norm(places - centre, axis=-1)
            values = {
                "CT": rng.normal(40, 10, shape) + 150 * (distance < 18),
                "SUV": rng.gamma(4, 0.25, shape) + 8 * (distance < 18),
                "dose": 70 * np.clip((26 - distance) / 10, 0, 1),
            }[name]
            if name != "SUV" or number % 3:
                nibabel.save(nibabel.Nifti1Image(values.astype("f4"), affine), _new(folder / f"{number}/{name}.nii.gz"))


def brains(folder: Path) -> None:
    """Brains among zeros. Label 2 shows in FLAIR, 1 in T2 too, and the rare 4 in T1 with contrast."""
    for number in range(5):
        case, distance = f"BraTS2021_{number:05}", _tumour((60, 56, 36), (1, 1, 1.5))
        label = np.select([distance < 6, distance < 11, distance < 17], [4, 1, 2]).astype(np.uint8)
        _save_nifti(folder / case / f"{case}_seg.nii.gz", label, (1, 1, 1.5))
        for name, bright in {"flair": label > 0, "t1": 0, "t1ce": label == 4, "t2": label % 3 == 1}.items():
            image = (rng.normal(500, 40, label.shape) + 250 * bright) * rng.uniform(0.5, 2) * (distance < 30)
            _save_nifti(folder / case / f"{case}_{name}.nii.gz", image.astype(np.int16), (1, 1, 1.5))


def heads(folder: Path) -> None:
    """CT of eight patients, of whom two come twice. Half of the slices have a bright spot of blood."""
    rows = ["SOPInstanceUID,bleed"]
    for study in range(10):
        y, x = np.ogrid[-32:32, -26 - study : 26 + study]
        radius, series = np.hypot(y / 1.2, x), pydicom.uid.generate_uid()
        for z in range(6):
            bleeds, centre = (z + study) % 2, rng.uniform(-6, 6, 2)
            blood = bleeds * 40 * (np.hypot(y - centre[0], x - centre[1]) < 12)
            units = np.select([radius < 21, radius < 24], [rng.normal(30, 4, radius.shape) + blood, 1000], -1000)
            file = pydicom.Dataset()
            file.SOPClassUID, file.Modality, file.SeriesInstanceUID = pydicom.uid.CTImageStorage, "CT", series
            file.ImagePositionPatient, file.ImageOrientationPatient = [0, 0, 5 * z], [1, 0, 0, 0, 1, 0]
            file.PixelSpacing, file.RescaleSlope, file.RescaleIntercept = [3, 3], 1, -1024
            file.WindowCenter, file.WindowWidth = 35, 100
            file.PatientAge, file.PatientSex = f"{40 + 5 * (study % 8):03}Y", "FM"[study % 2]
            file.set_pixel_data((units + 1024).astype(np.uint16), "MONOCHROME2", 12)
            path = folder / f"patient{study % 8}/study{study}/{rng.integers(1 << 32):08x}.dcm"
            file.save_as(_new(path), enforce_file_format=True)
            rows.append(f"{file.SOPInstanceUID},{bleeds}")
    (folder / "labels.csv").write_text("\n".join(rows))


def lungs(folder: Path) -> None:
    """CT scans with a nodule each, but for the last. As in LUNA16, some lie the other way round."""
    rows, spacing, origin = [], np.array([0.7, 0.7, 1.25]), np.array([-198.1, -195.0, -335.2])
    for number in range(7):
        name, turn = f"1.3.6.1.4.1.14519.5.2.1.6279.6001.{number}", (-1) ** number
        centre, diameter = rng.uniform(0.35, 0.65, 3) * (96, 96, 48), rng.uniform(6, 14)
        distance = np.linalg.norm((np.indices((96, 96, 48)).T - centre) * spacing, axis=3)
        values = rng.normal(-850, 30, distance.shape) + 900 * (distance < diameter / 2) * (number < 6)
        values.astype("<i2").tofile(_new(folder / f"subset{number % 2}/{name}.raw"))
        (folder / f"subset{number % 2}/{name}.mhd").write_text(
            f"ObjectType = Image\nNDims = 3\nBinaryData = True\nTransformMatrix = {turn} 0 0 0 {turn} 0 0 0 1\n"
            f"Offset = {' '.join(map(str, origin))}\nElementSpacing = {' '.join(map(str, spacing))}\n"
            f"DimSize = 96 96 48\nElementType = MET_SHORT\nElementDataFile = {name}.raw\n"
        )
        rows.append(",".join(map(str, [name, *origin + centre * spacing * (turn, turn, 1), diameter])))
    (folder / "annotations.csv").write_text("\n".join(["seriesuid,coordX,coordY,coordZ,diameter_mm", *rows[:6]]))


def tomograms(folder: Path) -> None:
    """Noisy volumes of 10 Å voxels, in which ribosomes are dark and viruses bright."""
    rows, voxels = ["experiment,particle_type,x,y,z"], np.indices((64, 64, 32)).T
    for name in ("TS_1", "TS_2", "TS_3"):
        values = rng.normal(0, 1, voxels.shape[:3])
        for number, cell in enumerate(np.ndindex(4, 4, 2)):
            centre = 16 * np.array(cell) + rng.uniform(5, 11, 3)
            values += (-5, 5)[number % 3 == 0] * np.exp(-((voxels - centre) ** 2).sum(3) / 12)
            rows.append(",".join([name, ("ribosome", "virus")[number % 3 == 0], *map(str, 10.012 * centre)]))
        _save_ome_zarr(folder / name / "denoised.zarr", values[None, None].astype("<f4"), (10.012,) * 3, "angstrom")
    (folder / "picks.csv").write_text("\n".join(rows))


def slides(folder: Path) -> None:
    """Aperio files of 0.5 µm pixels with an oval of tissue, and QuPath's outline of a darker tumour in it."""
    for name in ("a", "b"):
        angles = np.linspace(0, 2 * np.pi, 60)
        ring = (
            rng.uniform(900, 1100, 2) + (300 + 60 * np.sin(3 * angles))[:, None] * np.c_[np.cos(angles), np.sin(angles)]
        )
        picture = Image.new("RGB", (2048, 2048), (245, 245, 245))
        ImageDraw.Draw(picture).ellipse((150, 300, 1900, 1750), (230, 170, 200))
        ImageDraw.Draw(picture).polygon((ring - 0.5).ravel().tolist(), (140, 80, 160))
        with tifffile.TiffWriter(folder / f"{name}.svs") as tiff:
            for factor in (1, 4, 16):
                options = {"description": "Aperio Image Library\n|MPP = 0.5", "metadata": None}
                tiff.write(np.asarray(picture.reduce(factor)), tile=(128, 128), compression="jpeg", **options)
                if factor == 1:
                    tiff.write(np.asarray(picture.reduce(32)), **options)  # the thumbnail
        geometry, properties = (
            {"type": "Polygon", "coordinates": [ring.tolist()]},
            {"classification": {"name": "Tumor"}},
        )
        features = [{"type": "Feature", "geometry": geometry, "properties": properties}]
        (folder / f"{name}.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def _abdomens(count: int) -> Iterator[tuple[np.ndarray, np.ndarray, tuple[float, ...]]]:
    """CT in thick slices of a body in air, with one organ; its label; and the spacing."""
    for number in range(count):
        shape, spacing = (96, 90, 18 + number), (1.1 + 0.03 * number, 1.1 + 0.03 * number, 5.0)
        x, y, _ = np.ogrid[tuple(slice(-1, 1, n * 1j) for n in shape)]
        label = (_tumour(shape, spacing) < 20).astype(np.uint8)
        image = np.where(np.hypot(x / 0.85, y / 0.7) < 1, 20, -1000) + 90 * label + rng.normal(0, 15, shape)
        yield image.round().astype(np.int16), label, spacing


def spleens(folder: Path) -> None:
    """As a task of the Medical Segmentation Decathlon."""
    cases = [{kind: f"./{kind}sTr/spleen_{number}.nii.gz" for kind in ("image", "label")} for number in range(5)]
    for case, (image, label, spacing) in zip(cases, _abdomens(5), strict=True):
        _save_nifti(folder / case["image"], image.astype(np.float32), spacing)
        _save_nifti(folder / case["label"], label, spacing)
    described = {"name": "Spleen", "labels": {"0": "background", "1": "spleen"}, "training": cases, "test": []}
    (folder / "dataset.json").write_text(json.dumps(described))


def nnunet_raw(folder: Path) -> None:
    """As a dataset in nnUNet_raw: MR that is 0 outside the body."""
    for number, (image, label, spacing) in enumerate(_abdomens(5)):
        image = np.where(image > -500, (image + 200) * rng.uniform(1, 3), 0).astype(np.float32)
        _save_nifti(folder / f"imagesTr/organ_{number:03}_0000.nii.gz", image, spacing)
        _save_nifti(folder / f"labelsTr/organ_{number:03}.nii.gz", label, spacing)
