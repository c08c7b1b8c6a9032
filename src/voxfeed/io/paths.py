"""Paths that may be URLs. Whatever touches a network is in `remote`, which is imported at the first URL.

A URL here is a name, as `absolute` gives it: any password or query is replaced by a mark at its end.
"""

import os
import re
import urllib.parse
from collections.abc import Sequence

MARK = "#hidden-"
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|(?<=\S)\?[^\s\"']*=[^\s\"']*")


def is_url(path: object) -> bool:
    return isinstance(path, str) and "://" in path and _URL.match(path) is not None


def is_web(path: str) -> bool:
    """Whether it is on an HTTP server, which cannot list its folders."""
    return path[:8].lower().startswith(("http://", "https://"))


def absolute(path: str | os.PathLike[str]) -> str:
    if type(path) is str and path[:1] == "/" == os.sep:  # as a dataset's are, for which abspath takes five calls
        return os.path.normpath(path)
    if is_url(path):
        from voxfeed.io.remote import urls

        return urls.name_of(str(path))
    return os.path.abspath(path)


def common_path(paths: Sequence[str]) -> str:
    """Empty if they are on several of Windows' drives."""
    return os.path.commonpath(paths) if len(set(map(_drive, paths))) == 1 else ""


def relative_path(path: str, folder: str) -> str:
    """The path itself if it is not on the folder's drive."""
    return os.path.relpath(path, folder) if _drive(path) == _drive(folder) else path


def _drive(path: str) -> str:
    return os.path.splitdrive(path)[0].lower()


def without_secrets(text: str) -> str:
    """Text for a message, less the passwords and queries of any URLs in it."""
    return _SECRETS.sub("", text) if "://" in text else text


def split_mark(path: str) -> tuple[str, str]:
    at = path.rfind(MARK) if is_web(path) else -1
    return (path, "") if at < 0 else (path[:at], path[at:])


def join(folder: str, relative: str) -> str:
    """The normal form of a path in a folder. In a URL it shares the folder's password and query."""
    if not is_url(folder):
        return os.path.normpath(os.path.join(folder, relative))
    plain, mark = split_mark(folder)
    parts = plain.rstrip("/").split("/")
    for part in relative.split("/"):
        if part == "..":
            parts = parts[: max(3, len(parts) - 1)]
        elif part not in ("", "."):
            parts.append(urllib.parse.quote(part) if is_web(folder) else part)
    return "/".join(parts) + mark


def is_file(path: str) -> bool:
    if is_url(path):
        from voxfeed.io.remote import objects

        return objects.exists(path)
    return os.path.isfile(path)
