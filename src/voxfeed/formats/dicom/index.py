"""Results kept on disk between runs. A missing, stale, damaged or unwritable entry only costs time."""

import contextlib
import hashlib
import json
import os
import threading
from collections.abc import Sequence
from typing import Any

from voxfeed.io.files import File
from voxfeed.memory.folders import cache_folder

VERSION = 2  # raise it whenever what is stored, or how it is worked out, changes


class Index:
    """The entries of one set of files. Each is a line of checksum, then JSON; paths appear only inside digests.

    The checksum covers the files' paths, sizes and times as well as the JSON, so one comparison finds any change.
    """

    def __init__(self, folder: str | None, files: Sequence[File]) -> None:
        paths, sizes, times = zip(*files, strict=True)
        names = os.fsencode("\0".join(paths))
        self._place = os.fsencode(folder) if folder else names
        self._state = names + repr((sizes, times)).encode()

    def load(self, *question: Any) -> Any:
        try:
            with open(self._path(question), "rb") as stream:
                checksum, _, body = stream.read().partition(b"\n")
        except OSError:
            return None
        return json.loads(body) if checksum == self._checksum(question, body) else None

    def save(self, answer: Any, *question: Any) -> None:
        path = self._path(question)
        partial = f"{path}.{os.getpid()}-{threading.get_ident()}.partial"
        body = json.dumps(answer, separators=(",", ":")).encode()
        try:
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            with open(partial, "wb") as stream:
                stream.write(self._checksum(question, body) + b"\n" + body)
            os.replace(partial, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.remove(partial)

    def _path(self, question: tuple) -> str:
        name = hashlib.sha256(self._place + ascii(question).encode()).hexdigest()[:32]
        return os.path.join(cache_folder(), "dicom", f"{name}.v{VERSION}")

    def _checksum(self, question: tuple, body: bytes) -> bytes:
        return hashlib.sha256(ascii((VERSION, question)).encode() + self._state + body).hexdigest().encode()
