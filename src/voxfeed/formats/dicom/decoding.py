"""One frame's stored numbers, from any encoding, and its colours."""

from typing import Any

import numpy as np

from voxfeed.formats.dicom.elements import TRUNCATED, Unreadable
from voxfeed.formats.dicom.encoding import Encoding, check_codestream
from voxfeed.io.files import File
from voxfeed.io.inflate import inflate_into
from voxfeed.memory.sizes import MIB
from voxfeed.util.windows import tiles, whole

_MOST_AFTER_PIXELS = MIB  # padding and private elements may follow the pixels of a deflated file
_COLOUR_TILE = 16 * 1024
# ITU-R BT.601, at full range.
_LUMA = np.array([0.299, 0.587, 0.114])
_RGB_FROM_YBR = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]])


def read_frame(
    file: File, encoding: Encoding, start: int, length: int, inflated: dict[File, np.ndarray]
) -> tuple[np.ndarray, bool]:
    """Writable (samples, rows, columns) of the stored dtype, and whether the samples are YBR.

    `inflated` keeps the last deflated file's pixels for its other frames.
    """
    is_ybr = encoding.samples == 3 and encoding.photometric.startswith("YBR_FULL")
    if encoding.codec == "deflate":
        if file not in inflated:
            inflated.clear()
            inflated[file] = _inflated_pixels(file, encoding)
        return _unpack(inflated[file], start - encoding.inflated_start * 8, encoding), is_ybr
    if encoding.codec == "raw":
        first = start // 16 * 2 if encoding.swapped_pairs else start // 8
        count = -(-(start + length) // 8) - first
        data = _read(file, first, count + count % 2 * encoding.swapped_pairs)
        if encoding.swapped_pairs:
            data = data.view(np.uint16).byteswap(inplace=True).view(np.uint8)
        return _unpack(data, start - first * 8, encoding), is_ybr
    import imagecodecs

    packed = _joined_fragments(_read(file, start, length))
    if encoding.codec == "rle":
        return _decode_rle(packed, encoding), is_ybr
    frame_header = check_codestream(packed, encoding)
    if encoding.codec != "jpeg-2000" and packed.rfind(b"\xff\xd9") < frame_header:
        raise Unreadable(TRUNCATED)  # libjpeg would fill the rest with grey
    if encoding.codec == "jpeg-2000":
        pixels = imagecodecs.jpeg2k_decode(packed, planar=False, numthreads=1)
        is_ybr = is_ybr and not _has_colour_transform(packed, frame_header)
    elif encoding.codec == "jpeg-ls":
        pixels = imagecodecs.jpegls_decode(packed)
    elif encoding.samples != 3:
        pixels = imagecodecs.jpeg_decode(packed)
    elif encoding.codec == "jpeg-lossless":
        pixels = imagecodecs.jpeg_decode(packed, colorspace="RGB", outcolorspace="RGB")  # that is, as stored
    else:
        # A JPEG that names its own colour space is right more often than the DICOM header around it.
        head = packed[: frame_header + 19]
        named = b"JFIF\0" in head or b"\x0eAdobe" in head or head[frame_header + 10 :: 3].upper() == b"RGB"
        space = None if named else "YCbCr" if is_ybr else "RGB"
        pixels, is_ybr = imagecodecs.jpeg8_decode(packed, colorspace=space, outcolorspace="RGB"), False
    if pixels.itemsize > encoding.dtype.itemsize:
        raise Unreadable(
            f"its header declares {encoding.allocated} bits a sample and its data has more. Export it again"
        )
    if pixels.ndim == 3 and pixels.shape == (encoding.rows, encoding.columns, encoding.samples):
        pixels = pixels.transpose(2, 0, 1)
    return pixels.reshape(encoding.samples, encoding.rows, encoding.columns).astype(encoding.dtype, copy=False), is_ybr


def _unpack(data: np.ndarray, first_bit: int, encoding: Encoding) -> np.ndarray:
    """An uncompressed frame, from bytes that it may keep as its own."""
    data = data[first_bit // 8 : -(-(first_bit + encoding.frame_bits) // 8)]
    if encoding.allocated == 1:
        flat = np.unpackbits(data, bitorder="little")[first_bit % 8 :][: encoding.frame_bits]
    else:
        flat = data.view(encoding.dtype.newbyteorder("<" if encoding.order == "<" else ">"))
        flat = flat.astype(encoding.dtype, copy=False)
    shape = (encoding.samples, encoding.rows, encoding.columns)
    if encoding.subsampled:  # two luminances, then the colour that they share
        pairs = flat.reshape(-1, 4)
        return np.stack([pairs[:, :2].ravel(), pairs[:, 2].repeat(2), pairs[:, 3].repeat(2)]).reshape(shape)
    return flat.reshape(shape) if encoding.by_plane else flat.reshape(*shape[1:], -1).transpose(2, 0, 1)


def _read(file: File, offset: int, count: int) -> np.ndarray:
    data = np.empty(count, np.uint8)
    with file.open(buffering=0) as stream:
        file.read_exactly(stream, offset, data)
    return data


def _inflated_pixels(file: File, encoding: Encoding) -> np.ndarray:
    data, skip = np.empty(encoding.inflated_bytes, np.uint8), encoding.inflated_start
    inflate_into(file, encoding.deflated_from, data, wrapper="raw", skip=skip, spare=_MOST_AFTER_PIXELS)
    return data


def _joined_fragments(items: np.ndarray) -> bytes:
    view, at, fragments = items.data, 0, []
    while at < len(view):
        length = int.from_bytes(view[at + 4 : at + 8], "little")
        fragments.append(view[at + 8 : at + 8 + length])
        at += 8 + length
    return b"".join(fragments)


def _decode_rle(packed: bytes, encoding: Encoding) -> np.ndarray:
    """Each byte of each sample is one PackBits segment, the most significant first."""
    import imagecodecs

    width, pixels = encoding.dtype.itemsize, encoding.rows * encoding.columns
    count, *starts = np.frombuffer(packed, "<u4", 16).tolist()
    if count != encoding.samples * width:
        raise Unreadable(f"its RLE data has {count} segments, not {encoding.samples * width}. Export it again")
    result = np.empty((encoding.samples, pixels, width), np.uint8)
    room = bytearray(pixels + 256)  # encoders pad segments; one that goes further is refused by the decoder
    for number, (start, end) in enumerate(zip(starts[:count], [*starts[1:count], len(packed)], strict=True)):
        segment = imagecodecs.packbits_decode(packed[start:end], out=memoryview(room))
        if len(segment) < pixels:
            raise Unreadable(TRUNCATED)
        result[number // width, :, width - 1 - number % width] = np.frombuffer(segment, np.uint8, pixels)
    stored = result.view(encoding.dtype.newbyteorder("<")).astype(encoding.dtype, copy=False)
    return stored.reshape(encoding.samples, encoding.rows, encoding.columns)


def _has_colour_transform(packed: bytes, start: int) -> bool:
    """Whether a JPEG 2000 codestream turns its samples into RGB itself, whatever the header says they are."""
    at = start + 2
    while packed[at : at + 1] == b"\xff" and packed[at + 1] != 0x52:
        at += 2 + int.from_bytes(packed[at + 2 : at + 4], "big")
    return packed[at + 8 : at + 9] == b"\1"


def ybr_to_rgb(samples: np.ndarray, bits: int) -> None:
    """Converts (3, rows, columns) in place."""
    for rows, columns in tiles(whole(samples.shape[1:]), _COLOUR_TILE):
        ybr = samples[:, rows, columns] - np.array([0.0, 1 << bits - 1, 1 << bits - 1]).reshape(3, 1, 1)
        samples[:, rows, columns] = np.einsum("ij,jyx->iyx", _RGB_FROM_YBR, ybr).round().clip(0, (1 << bits) - 1)


def to_grey(rgb: np.ndarray) -> np.ndarray:
    grey = np.empty((1, *rgb.shape[1:]), rgb.dtype)
    for rows, columns in tiles(whole(rgb.shape[1:]), _COLOUR_TILE):
        grey[0, rows, columns] = np.einsum("j,jyx->yx", _LUMA, rgb[:3, rows, columns]).round()
    return grey


def read_dataset(file: File, encoding: Encoding, wanted: list[Any] | None = None) -> Any:
    """The header as pydicom reads it, for what is seldom needed."""
    import pydicom

    if encoding.codec == "deflate":  # pydicom inflates without a limit, so first see that the stream ends in time
        _inflated_pixels(file, encoding)
    with file.open() as stream:
        return pydicom.dcmread(stream, stop_before_pixels=True, force=True, specific_tags=wanted)


def read_palette(file: File, encoding: Encoding) -> np.ndarray:
    """The 8-bit RGB colour of every index, as (3, indices)."""
    from pydicom.pixels import apply_color_lut

    dataset = read_dataset(file, encoding)
    colours = apply_color_lut(np.arange(1 << min(encoding.stored, 16), dtype=np.uint16), dataset)[:, :3].T
    return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
