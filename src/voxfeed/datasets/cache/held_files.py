"""Which of the files that the user's code holds a path to, or a Dataset a folder of, may decide its results.

Images, arrays, weights and tables are part of the key. Settings and annotations are noted in each entry instead, which
keeps the keys of entries that were stored before they counted. Any other file is as likely to be the code's log.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from voxfeed.datasets.cache.stamps import Stamp
from voxfeed.memory.sizes import KIB

IN_KEY = re.compile(
    r".*\.(np[yz]|nii|gz|dcm|ima|tiff?|png|jpe?g|bmp|webp|h(df)?5|mat|mh[ad]|nrrd|raw|fits?|mrc|parquet|[ct]sv"
    r"|pth?|ckpt|onnx|safetensors|pkl|zarr[/\\].*)",
    re.IGNORECASE,
)
NOTED = re.compile(
    r".*\.((geo)?json|ya?ml|toml|ini|cfg|xml|xlsx?|feather|arrow|pickle|joblib|bin|dat|img|hdr|nhdr|zraw|mgz|rec"
    r"|svs|ndpi|czi|nd2|lif|ims|gif|jp2|exr|mp4|avi)",
    re.IGNORECASE,
)
_MOST_READ, _LARGEST_READ = 16, 256 * KIB


class Noted(NamedTuple):
    digest: str
    newest_ns: int


def to_note(found: list[Stamp], is_folder: bool) -> list[Stamp]:
    """In a folder, a text or a file with no suffix counts too if it is numbered, or named like an image."""
    others = [stamp for stamp in found if not IN_KEY.fullmatch(stamp[0])]
    images = {_name(stamp)[0] for stamp in found if IN_KEY.fullmatch(stamp[0])} if others and is_folder else set()

    def is_samples(stem: str, suffix: str) -> bool:
        return suffix in ("", ".txt") and (stem in images or any(map(str.isdigit, stem)))

    return [stamp for stamp in others if NOTED.fullmatch(stamp[0]) or (is_folder and is_samples(*_name(stamp)))]


def noted(stamps: Iterable[Stamp]) -> Noted:
    """A few small files count by their content, since many programs write their settings anew at each start."""
    stamps = sorted(set(stamps))
    states = [_content(stamp) for stamp in stamps] if len(stamps) <= _MOST_READ else stamps
    digest = hashlib.blake2b(ascii(states).encode(), digest_size=16).hexdigest() if stamps else ""
    return Noted(digest, max((stamp[2] for stamp in stamps), default=0))


def _content(stamp: Stamp) -> tuple[object, ...]:
    with contextlib.suppress(OSError):
        if stamp[1] <= _LARGEST_READ:
            return stamp[0], hashlib.blake2b(Path(stamp[0]).read_bytes()).digest()
    return stamp


def _name(stamp: Stamp) -> tuple[str, str]:
    return os.path.splitext(os.path.basename(stamp[0]))
