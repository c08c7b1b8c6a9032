"""What a URL points at. Over HTTP a folder is known only if it is a Zarr store."""

import fnmatch
import glob

from voxfeed.errors import MissingFileError, ReadError
from voxfeed.formats.reader import Source
from voxfeed.formats.sources import file_source
from voxfeed.formats.zarr_tree import is_store
from voxfeed.io import paths
from voxfeed.io.listing import Subfolder, natural_key, some_names, visible_files
from voxfeed.io.remote import objects
from voxfeed.io.remote.folders import names_in
from voxfeed.io.remote.urls import bucket_and_key
from voxfeed.util.threads import overlapped


def source_at(name: str) -> Source:
    """An object, a folder or a glob."""
    folder = paths.join(name, "")
    may_be_file = not paths.split_mark(name)[0].endswith("/")
    if may_be_file and objects.exists(name) and objects.file_at(name).size:
        return file_source(name)
    if is_store(folder):
        return Source(folder, folder=folder)
    if not paths.is_web(name):
        if may_be_file and objects.is_denied(name) and _is_unlisted(folder):
            return file_source(name)
        if names_in(folder):
            return Source(folder, folder=folder, paths=visible_files(folder))
        if glob.has_magic(name):
            return _matches_of(name)
    elif not may_be_file and not objects.is_denied(name):
        raise ReadError(f"{folder}: is no Zarr store, and an HTTP server cannot list a folder. Give a list of URLs.")
    return file_source(name)


def _is_unlisted(folder: str) -> bool:
    try:
        return not names_in(folder) and not glob.has_magic(folder)
    except ReadError:
        return True


def _matches_of(pattern: str) -> Source:
    bucket, key = bucket_and_key(pattern)
    found = dict(_matching(f"s3://{bucket}", key.rstrip("/").split("/")))
    matches = sorted(found, key=natural_key)
    if not matches:
        raise MissingFileError(f"{pattern}: no such object, and nothing matches it as a pattern. Check the URL.")
    if files := tuple([match for match in matches if not found[match]]):
        return Source(pattern, paths=files)
    if len(matches) > 1:
        raise ReadError(f"{pattern}: matches several folders ({some_names(matches)}). Open one, or use vf.from_files.")
    return source_at(matches[0] + "/")


def _matching(folder: str, parts: list[str]) -> list[tuple[str, bool]]:
    """Each match, and whether it is a folder."""
    part, rest = parts[0], parts[1:]
    if rest and not glob.has_magic(part):
        return _matching(f"{folder}/{part}", rest)
    names = [name for name in names_in(folder) if name == part or fnmatch.fnmatchcase(name, part)]
    if not rest and part != "**":
        return [(f"{folder}/{name}", isinstance(name, Subfolder)) for name in names]
    inner = [f"{folder}/{name}" for name in names if isinstance(name, Subfolder)]
    here = _matching(folder, rest or ["*"]) if part == "**" else []
    below = overlapped(lambda path: _matching(path, parts if part == "**" else rest), inner)
    return here + [match for matches in below for match in matches]
