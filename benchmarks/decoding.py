"""Measures the memory that loaders of large pictures really take, for each codec and several thread counts.

Run `python -m benchmarks.decoding`. malloc is given as many arenas as on a machine of 32 cores.
"""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import pydicom
import tifffile
from PIL import Image

import voxfeed as vf
from benchmarks.data import ROOT, Data, noisy, smooth
from benchmarks.report import describe_machine, table
from benchmarks.results import MIB

SIDE, SMALL_SIDE, BUDGET, ALLOWANCE, ARENAS = 2048, 256, 128 * MIB, 64 * MIB, "256"
BATCH, RESIZED = 4, 224


def _pillow(path: Path, rgb: np.ndarray, mode: str = "RGB", **options: Any) -> None:
    Image.fromarray(rgb).convert(mode).save(path, **options)


def _tiff(path: Path, rgb: np.ndarray, **options: Any) -> None:
    tifffile.imwrite(path, rgb, **{"rowsperstrip": SIDE} | options)


def _dicom(path: Path, rgb: np.ndarray, syntax: str, encode: Callable[[np.ndarray], bytes] | None = None) -> None:
    """A radiograph of 12 bits."""
    pixels = rgb[..., 0].astype(np.uint16) * 16 + rgb[..., 1] % 16
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.SeriesInstanceUID = pydicom.uid.ComputedRadiographyImageStorage, "1.2.3"
    dataset.set_pixel_data(pixels, "MONOCHROME2", 12)
    dataset.file_meta.TransferSyntaxUID = syntax
    if encode:
        dataset.PixelData = pydicom.encaps.encapsulate([encode(pixels)])
    dataset.save_as(path, enforce_file_format=True)


def _rle(pixels: np.ndarray) -> bytes:
    high, low = (imagecodecs.packbits_encode(half.astype(np.uint8)) for half in (pixels >> 8, pixels))
    return np.array([2, 64, 64 + len(high), *[0] * 13], "<u4").tobytes() + high + low


WRITERS: dict[str, Callable[[Path, np.ndarray], None]] = {
    "baseline.jpg": partial(_pillow, quality=90),
    "progressive.jpg": partial(_pillow, quality=90, progressive=True, subsampling=0),
    "colour.png": partial(_pillow, compress_level=1),
    "grey.png": partial(_pillow, mode="L", compress_level=1),
    "lossy.webp": partial(_pillow, method=0),
    "lossless.webp": partial(_pillow, lossless=True, method=0, quality=0),
    "colour.bmp": _pillow,
    "grey.gif": partial(_pillow, mode="L"),
    "lzw.tif": partial(_tiff, compression="lzw", predictor=True),
    "deflate-strips.tif": partial(_tiff, compression="zlib", rowsperstrip=16),
    "zstd.tif": partial(_tiff, compression="zstd"),
    "jpeg.tif": partial(_tiff, compression="jpeg"),
    "jpeg-tiles.tif": partial(_tiff, compression="jpeg", tile=(256, 256)),
    "webp.tif": partial(_tiff, compression="webp", compressionargs={"lossless": True, "level": 0, "method": 0}),
    "jpeg-2000.tif": partial(_tiff, compression="jpeg2000", compressionargs={"level": 42}),
    "jpeg-2000-tiles.tif": partial(_tiff, compression="jpeg2000", compressionargs={"level": 42}, tile=(256, 256)),
    "jpeg-2000.dcm": partial(
        _dicom,
        syntax=pydicom.uid.JPEG2000,
        encode=partial(imagecodecs.jpeg2k_encode, level=45, bitspersample=12, codecformat="j2k"),
    ),
    "jpeg-ls.dcm": partial(_dicom, syntax=pydicom.uid.JPEGLSLossless, encode=imagecodecs.jpegls_encode),
    "jpeg-lossless.dcm": partial(
        _dicom,
        syntax=pydicom.uid.JPEGLosslessSV1,
        encode=partial(imagecodecs.jpeg8_encode, lossless=True, bitspersample=12),
    ),
    "rle.dcm": partial(_dicom, syntax=pydicom.uid.RLELossless, encode=_rle),
    "deflated.dcm": partial(_dicom, syntax=pydicom.uid.DeflatedExplicitVRLittleEndian),
}


def write_links(folder: Path, name: str, rgb: np.ndarray, count: int) -> None:
    """One picture under many names, and a corner of it with which to load the libraries."""
    (folder / name).mkdir()
    WRITERS[name](folder / name / f"small-{name}", np.ascontiguousarray(rgb[:SMALL_SIDE, :SMALL_SIDE]))
    WRITERS[name](first := folder / name / f"large-0-{name}", rgb)
    for number in range(1, count):
        os.link(first, folder / name / f"large-{number}-{name}")


def write(folder: Path, rng: np.random.Generator) -> None:
    rgb = np.dstack([noisy(rng, 128 + 60 * smooth(rng, (SIDE, SIDE), 64), 3, np.uint8) for _ in range(3)])
    for name in WRITERS:
        write_links(folder, name, rgb, 96)


def _resident(line: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{line}:")[2].split()[0])


def _load(pattern: str, folder: Path, threads: int) -> None:
    pictures = vf.from_files({"image": pattern}, root=folder).map(vf.Resize(RESIZED))
    with vf.DataLoader(pictures, batch_size=BATCH, num_workers=threads, memory=BUDGET) as loader:
        for _ in loader:
            pass


def peak_of(folder: Path, threads: int) -> int:
    """The system's own high-water mark over an epoch, above the process with its libraries loaded."""
    _load("small-{name}", folder, 0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    _load("large-{name}", folder, threads)
    return _resident("VmHWM") - before


def _in_a_fork(folder: Path, threads: int) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(peak_of, folder, threads).result()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("pictures", nargs="*", metavar="PICTURE", help=f"{', '.join(WRITERS)} (default: all)")
    parser.add_argument("--threads", type=int, action="append", metavar="N", help="repeatable (default: 2, 16 and 64)")
    parser.add_argument("--markdown", action="store_true", help="print the table as Markdown")
    options = parser.parse_args()
    if unknown := [name for name in options.pictures if name not in WRITERS]:
        parser.error(f"no picture is called {unknown[0]}; choose from {', '.join(WRITERS)}")
    is_fresh = not (ROOT / "decoding").exists()
    folder = Data("decoding", write).folder()
    # malloc reads its settings once, and would hand out what writing the pictures has left.
    if is_fresh or os.environ.get("MALLOC_ARENA_MAX") != ARENAS:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"MALLOC_ARENA_MAX": ARENAS})

    counts, most = options.threads or [2, 16, 64], BUDGET + ALLOWANCE
    print(describe_machine(), end="\n\n", flush=True)
    _load("small-{name}", folder / "baseline.jpg", 0)  # so that no fork has to load the kernels
    rows = [["Picture", *(f"{count} threads" for count in counts), f"At most {most // MIB} MiB"]]
    for name in options.pictures or WRITERS:
        peaks = [_in_a_fork(folder / name, count) for count in counts]
        rows.append([name, *(f"{peak / MIB:.0f} MiB" for peak in peaks), "yes" if max(peaks) <= most else "NO"])
        print(*rows[-1], file=sys.stderr)
    print(table(rows, options.markdown))
    return 0


if __name__ == "__main__":
    sys.exit(main())
