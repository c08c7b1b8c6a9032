"""Writers of small CZI, ND2, LIF and N5 files. Arrays come with a letter for each axis, outermost first."""

import json
import struct
import zlib

import numpy as np
from pylibCZIrw import czi

_LIF_DIMENSIONS = {"X": 1, "Y": 2, "Z": 3, "T": 4, "E": 5, "M": 10}


def write_czi(path, scenes, *, tile=None, overlap=0, first=0, compression=None, names=("DAPI", "GFP")):
    """Each scene is (T, C, Z, Y, X, samples). Scenes overlap on the stage, and axes count from `first`."""
    with czi.create_czi(str(path), compression_options=compression) as writer:
        for scene, array in enumerate(scenes):
            step = tile or max(array.shape[3:5])
            for t, c, z in np.ndindex(array.shape[:3]):
                for y, x in np.ndindex(*[-(-n // step) for n in array.shape[3:5]]):
                    y, x = y * step, x * step
                    part = array[t, c, z, y : y + step + overlap, x : x + step + overlap, ::-1]
                    plane = {"T": t + first, "C": c, "Z": z + first}
                    writer.write(np.ascontiguousarray(part), (x - 7 + scene, y + 100), plane, scene=scene)
        writer.write_metadata(channel_names=dict(enumerate(names)), scale_x=0.25e-6, scale_y=0.5e-6, scale_z=2e-6)


def _variant(name, value):
    """One entry of ND2's metadata. A list is a level whose entries have no names."""

    def entry(kind, data):
        return bytes([kind, len(name) + 1]) + f"{name}\0".encode("utf-16-le") + data

    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else [("", item) for item in value]
        body = b"".join(_variant(*item) for item in items)
        length = len(entry(11, body)) + 12
        return entry(11, struct.pack("<IQ", len(value), length) + body + bytes(8 * len(value)))
    if isinstance(value, str):
        return entry(8, f"{value}\0".encode("utf-16-le"))
    kind, code = {bool: (1, "?"), int: (3, "<I"), float: (6, "<d")}[type(value)]
    return entry(kind, struct.pack(code, value))


def _experiment(letters, counts):
    count = counts[0]
    kind, settings = {
        "T": (1, {"uiCount": count, "dStart": 0.0, "dPeriod": 1.0, "dDuration": 0.0}),
        "P": (2, {"uiCount": count, "Points": [{"dPosName": f"well {n}"} for n in range(count)]}),
        "Z": (4, {"uiCount": count, "dZStep": 2.0}),
    }[letters[0]]
    inner = {"ppNextLevelEx": [_experiment(letters[1:], counts[1:])]} if letters[1:] else {}
    return {"eType": kind, "uLoopPars": settings} | inner


def write_nd2(path, array, loops, *, names=("DAPI", "GFP"), padding=0, deflated=False, absent=()):
    """`array` has an axis for each of `loops`, and then Y, X and the components of a pixel."""
    *counts, height, width, components = array.shape
    frames = array.reshape(-1, height, width * components).view(np.uint8)
    frames = np.pad(frames, [(0, 0), (0, 0), (0, padding)], constant_values=255)
    attributes = {"uiWidth": width, "uiWidthBytes": frames.shape[2], "uiHeight": height, "uiComp": components}
    attributes |= dict.fromkeys(["uiBpcInMemory", "uiBpcSignificant"], 8 * array.itemsize)
    attributes |= {"uiSequenceCount": len(frames), "eCompression": 0 if deflated else 2}
    plane = {"uiCompCount": components // len(names), "pFluorescentProbe": {"m_sName": ""}}
    planes = {f"a{n}": plane | {"sDescription": name} for n, name in enumerate(names)}
    picture = {
        "bCalibrated": True,
        "dCalibration": 0.25,
        "sPicturePlanes": {"uiCount": len(names), "sPlaneNew": planes},
    }
    picture |= {f"dStgLgCT{at}": float(at in (11, 22)) for at in (11, 12, 21, 22)}
    picture |= dict.fromkeys(["dXPos", "dYPos", "dZPos", "dTimeAbsolute", "dTimeMSec"], 0.0)
    chunks = {
        "ImageAttributesLV!": _variant("SLxImageAttributes", attributes),
        "ImageMetadataSeqLV|0!": _variant("SLxPictureMetadata", picture),
    } | ({"ImageMetadataLV!": _variant("SLxExperiment", _experiment(loops, counts))} if loops else {})
    for number, frame in enumerate(frames):
        if number not in absent:
            chunks[f"ImageDataSeq|{number}!"] = bytes(8) + (zlib.compress(frame) if deflated else frame.tobytes())

    def chunk(name, data):
        name = name.encode().ljust(4072 if name.startswith("ImageDataSeq") else 0, b"\0")
        return struct.pack("<IIQ", 0x0ABECEDA, len(name), len(data)) + name + data

    content, listed = chunk("ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0")), b""
    for name, data in chunks.items():
        listed += name.encode() + struct.pack("<QQ", len(content), len(data))
        content += chunk(name, data)
    listed += b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", len(content))
    path.write_bytes(content + chunk("ND2 FILEMAP SIGNATURE NAME 0001!", listed))


def write_lif(path, images, *, padding=0):
    """`images` maps names to (array, letters). S is blue, green and red. `padding` adds pixels to each row."""
    elements, blocks = "", b""
    for number, (name, (array, letters)) in enumerate(images.items()):
        stored = np.pad(array, [(0, padding * (letter == "X")) for letter in letters], constant_values=7)
        axes = dict(zip(letters, zip(array.shape, stored.strides, strict=True), strict=True))
        count, stride = axes.get("C") or axes.get("S") or (1, 0)
        channels = "".join(
            f'<ChannelDescription DataType="0" ChannelTag="{(3 - c) * ("S" in axes)}" Min="0" Max="1" Unit="" '
            f'Resolution="{8 * array.itemsize}" NameOfMeasuredQuantity="" LUTName="{["Blue", "Green", "Red"][c]}" '
            f'IsLUTInverted="0" BytesInc="{c * stride}" BitInc="0"/>'
            for c in range(count)
        )
        dimensions = "".join(
            f'<DimensionDescription DimID="{_LIF_DIMENSIONS[letter]}" NumberOfElements="{n}" Origin="5e-7" '
            f'Length="{(n - 1) * {"Z": 2e-6, "E": 1e-8}.get(letter, 2.5e-7)}" Unit="m" BytesInc="{step}" BitInc="0"/>'
            for letter, (n, step) in axes.items()
            if letter in _LIF_DIMENSIONS
        )
        elements += (
            f'<Element Name="{name}"><Data><Image><ImageDescription><Channels>{channels}</Channels><Dimensions>'
            f"{dimensions}</Dimensions></ImageDescription></Image></Data>"
            f'<Memory Size="{stored.nbytes}" MemoryBlockID="MemBlock_{number}"/></Element>'
        )
        label = f"MemBlock_{number}".encode("utf-16-le")
        blocks += struct.pack("<IIBQBI", 0x70, 14 + len(label), 0x2A, stored.nbytes, 0x2A, len(label) // 2)
        blocks += label + stored.tobytes()
    xml = f'<LMSDataContainerHeader Version="2"><Element Name="project"><Children>{elements}</Children></Element>'
    text = f"{xml}</LMSDataContainerHeader>".encode("utf-16-le")
    path.write_bytes(struct.pack("<IIBI", 0x70, len(text) + 5, 0x2A, len(text) // 2) + text + blocks)


def write_n5(path, array, block, **attributes):
    """As Fiji does: gzip, and blocks that are cut short at the edge."""
    described = {"dimensions": array.shape[::-1], "blockSize": block[::-1], "dataType": array.dtype.name}
    path.mkdir(parents=True)
    (path / "attributes.json").write_text(json.dumps(described | {"compression": {"type": "gzip"}} | attributes))
    for at in np.ndindex(*[-(-n // step) for n, step in zip(array.shape, block, strict=True)]):
        part = array[tuple(slice(i * step, i * step + step) for i, step in zip(at, block, strict=True))]
        file = path.joinpath(*map(str, at[::-1]))
        file.parent.mkdir(parents=True, exist_ok=True)
        data = zlib.compress(part.astype(part.dtype.newbyteorder(">")).tobytes(), wbits=31)
        file.write_bytes(struct.pack(f">HH{part.ndim}I", 0, part.ndim, *part.shape[::-1]) + data)
