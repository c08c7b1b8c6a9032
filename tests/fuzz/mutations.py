"""Seeded damage to the bytes of a file. Each mutation changes a bytearray in place and says what it did."""

import contextlib
import gzip
import io
import json
import math
import re
import struct
import zipfile
import zlib

_NUMBER = re.compile(rb"-?\d+(\.\d+)?")
_NUMBERS = [0, -1, 1, 2, 3, 999, 65536, 10**6, 10**8, 2**31 - 1, 2**32, 2**63, 10**30, 0.5, "nan", "inf", "1e308", ""]
_FLOATS = [0.0, -1.0, math.nan, math.inf, 3e38, 1e-44]
_JSON_VALUES = [None, True, 0, -1, 1, 10**4, 10**8, 2**40, 2**63, 0.5, math.nan, math.inf, "", "x", [], [[]], {}]


def mutated(data, rng):
    """The damaged bytes, and how. Half of the time the damage goes under a compression or checksum, to get past it."""
    if rng.random() < 0.5:
        for start, mutate in _WRAPPED.items():
            if data.startswith(start):
                return mutate(data, rng)
    return _plainly(data, rng)


def _plainly(data, rng):
    data = bytearray(data)
    done = [rng.choice(_MUTATIONS)(data, rng) for _ in range(rng.choice([1, 1, 1, 2, 3])) if data]
    return bytes(data), "; ".join(done)


def _place(data, rng):
    """Headers lie at the start or the end, and their fields are seldom blank."""
    for _ in range(rng.choice([1, 8])):
        reach = min(len(data), rng.choice([64, 256, 512, len(data), len(data)]))
        at = rng.randrange(reach) if rng.random() < 0.8 else len(data) - 1 - rng.randrange(reach)
        if data[at] not in b"\0 ":
            break
    return at


def _put(data, at, new):
    data[at : at + len(new)] = new
    return f"{new.hex()} at {at}"


def _flip(data, rng):
    at = _place(data, rng)
    return _put(data, at, bytes([data[at] ^ rng.choice([1 << rng.randrange(8), rng.randrange(1, 256)])]))


def _extreme_integer(data, rng):
    width = rng.choice([1, 2, 2, 4, 4, 8])
    top = 1 << 8 * width
    value = rng.choice([0, 1, top - 1, top // 2, top // 2 - 1, 1 << rng.randrange(8 * width), rng.randrange(top)])
    at = _place(data, rng)
    return _put(data, at - at % rng.choice([1, 2, width]), value.to_bytes(width, rng.choice(["little", "big"])))


def _extreme_float(data, rng):
    return _put(data, _place(data, rng) // 4 * 4, struct.pack(rng.choice(["<f", ">f", "<d"]), rng.choice(_FLOATS)))


def _truncate(data, rng):
    del data[(at := rng.choice([_place(data, rng), rng.randrange(len(data))])) :]
    return f"cut at {at}"


def _splice(data, rng):
    at, source, count = _place(data, rng), _place(data, rng), rng.choice([1, 4, 12, 80, 512])
    removed, added = rng.choice([(count, count), (count, count), (count, 0), (0, count)])
    data[at : at + removed] = data[source : source + added]
    return f"{removed} bytes at {at} replaced by {added} from {source}"


def _digits(data, rng):
    """Where it can, the new number takes the room of spaces, so that fixed columns and offsets hold."""
    if not (numbers := [found.span() for found in _NUMBER.finditer(bytes(data))]):
        return _extreme_integer(data, rng)
    start, end = rng.choice(numbers)
    old, new = bytes(data[start:end]), str(rng.choice(_NUMBERS)).encode()
    while end - start < len(new) and data[start - 2 : start] == b"  ":
        start -= 1
    if rng.random() < 0.5:
        new = new[: end - start].rjust(end - start)
    data[start:end] = new
    return f"{old} at {start} replaced by {new}"


_MUTATIONS = [_flip, _flip, *[_extreme_integer] * 4, _extreme_float, _truncate, _splice, _digits, _digits]


def _in_gzip(data, rng):
    inner, how = _plainly(gzip.decompress(data), rng)
    return gzip.compress(inner, mtime=0), f"inside gzip: {how}"


def _in_zip(data, rng):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
        members = {member: old.read(member) for member in old.infolist()}
        victim = rng.choice(list(members))
        members[victim], how = _plainly(members[victim], rng)
        for member, content in members.items():
            new.writestr(member, content)
    return result.getvalue(), f"inside {victim.filename}: {how}"


def _in_png(data, rng):
    data, how = _plainly(data, rng)
    data, at = bytearray(data), 8
    while (end := at + 8 + int.from_bytes(data[at : at + 4])) + 4 <= len(data):
        data[end : end + 4] = zlib.crc32(data[at + 4 : end]).to_bytes(4)
        at = end + 4
    return bytes(data), f"with right checksums: {how}"


def _in_json(data, rng):
    with contextlib.suppress(ValueError):
        if places := list(_places(tree := json.loads(data))):
            holder, key = rng.choice(places)
            holder[key] = rng.choice(_JSON_VALUES)
            return json.dumps(tree).encode(), f"{key!r} set to {holder[key]!r}"
    return _plainly(data, rng)


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


_WRAPPED = {b"\x1f\x8b\x08": _in_gzip, b"PK\3\4": _in_zip, b"\x89PNG": _in_png, b"{": _in_json}
