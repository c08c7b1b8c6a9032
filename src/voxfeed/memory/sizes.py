"""Byte counts, to and from text."""

import numbers
import re
from typing import Any

from voxfeed.errors import UsageError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def parse_size(size: float | str, argument: str = "memory") -> int:
    """Bytes from a number, or from text such as "2GB" (decimal) or "512MiB" (binary)."""
    count: Any = 0
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip()):
            number, prefix, binary = match.groups()
            power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
            count = float(number) * (1024 if binary else 1000) ** power
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        count = size
    if not 1 <= count < 1e38:
        raise UsageError(f'{argument}={size!r} is not a size. Give a number of bytes, or text like "2GB" or "512MiB".')
    return round(float(count))


def format_size(nbytes: float) -> str:
    for unit, name in ((GIB << 10, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if nbytes >= unit:
            return f"{nbytes / unit:.1f} {name}"
    return f"{nbytes:.0f} bytes"
