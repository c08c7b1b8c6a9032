"""From what the user typed to a Source, and why a Source holds no image."""

import contextlib
import glob
import os
import stat
from collections.abc import Sequence
from typing import Any

from voxfeed.errors import MissingFileError, ReadError, UsageError
from voxfeed.formats.other_formats import described_file, described_folder
from voxfeed.formats.reader import Source
from voxfeed.formats.zarr_tree import is_store
from voxfeed.io.files import File, naming_os_errors
from voxfeed.io.listing import is_clutter, natural_key, some_names, visible_files, visible_folders
from voxfeed.io.paths import absolute, is_url
from voxfeed.memory.sizes import KIB

_HEAD_BYTES = 4 * KIB


def is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def asking_once(typed: Any) -> contextlib.AbstractContextManager:
    """The block in which to open a source, so that a server is not asked the same thing by each reader."""
    if is_url(typed[0] if typed and isinstance(typed, list | tuple) else typed):
        from voxfeed.io.remote import streams

        return streams.opening()
    return contextlib.nullcontext()


def source_at(typed: Any) -> Source:
    """A file, a folder or a glob. A path that exists is never taken for a glob."""
    path = _path(typed)
    if is_url(path):
        from voxfeed.formats import remote_sources

        return remote_sources.source_at(path)
    if glob.has_magic(path) and not os.path.lexists(path):
        return _matches_of(path)
    if os.path.isdir(path):
        folder = os.path.abspath(path)
        return Source(folder, folder=folder, paths=() if is_store(folder) else visible_files(folder))
    return file_source(path)


def file_source(path: str) -> Source:
    file = File.at(path)
    if not file.size and not file.is_remote:
        with naming_os_errors(file.path):
            regular = stat.S_ISREG(os.stat(file.path).st_mode)
        if not regular:
            raise ReadError(f"{file.path}: is a pipe or a device, which cannot be read by window. Save it as a file.")
    return Source(file.path, file, file.read(0, _HEAD_BYTES))


def listed_source(items: Sequence[Any]) -> Source:
    if not items:
        raise UsageError("The list of slice files is empty. Check the pattern that made it.")
    for item in items:
        if not is_path(item):
            raise UsageError(
                f"A list given to vf.open must hold paths of slice files, not {type(item).__name__}. "
                "Join arrays with np.stack, and Volumes with vf.concat."
            )
    paths = tuple([absolute(_path(item)) for item in items])
    if len(paths) == 1 and os.path.isdir(paths[0]):
        return source_at(paths[0])
    return Source(f"{os.path.dirname(paths[0])} ({some_names(paths, 2)})", paths=paths, listed=True)


def _path(typed: Any) -> str:
    path = os.fsdecode(typed)
    if not path or "\0" in path:
        raise UsageError(f"{path!r} is not a path. Give a file, a folder or a glob.")
    return absolute(path) if is_url(path) else os.path.expanduser(path)


def _matches_of(pattern: str) -> Source:
    # Brackets in a folder that exists are part of its name.
    root = os.path.dirname(pattern)
    while root != os.path.dirname(root) and not os.path.isdir(root):
        root = os.path.dirname(root)
    rest = pattern[len(root) :].lstrip("/" + os.sep)
    found = glob.glob(rest, root_dir=root or None, recursive=True)
    visible = [match for match in found if not any(is_clutter(part) for part in match.split(os.sep))]
    matches = [os.path.abspath(os.path.join(root, match)) for match in sorted(visible, key=natural_key)]
    if not matches:
        raise MissingFileError(f"{pattern}: no such file, and nothing matches it as a pattern. Check the path.")
    paths = tuple([match for match in matches if not os.path.isdir(match)])
    if paths:
        return Source(pattern, paths=paths)
    if len(matches) > 1:
        raise ReadError(f"{pattern}: matches several folders ({some_names(matches)}). Open one, or use vf.from_files.")
    return source_at(matches[0])


def unreadable(source: Source) -> ReadError:
    """The error for a source that no reader took."""
    return ReadError(f"{source.name}: {_why_no_image(source)}")


def _why_no_image(source: Source) -> str:
    if source.file:
        if not source.file.size:
            return "the file is empty. Copy or download it again."
        return described_file(source.file.path, source.head) or (
            f"its content, which starts with {source.head[:16]!r}, is of no known image format. If it is damaged or "
            "truncated, copy it again; for a format of your own, see vf.register_reader."
        )
    if source.folder and (store := described_folder(source.paths)):
        return store
    for path in source.paths[:1] + source.paths[1:][-1:]:
        if cause := described_file(path, file_source(path).head):
            return f"holds no image that can be read, only {some_names(source.paths)}. {os.path.basename(path)} {cause}"
    if source.paths:
        return f"holds no image of a known format, only {some_names(source.paths)}. Check the path."
    if source.folder and (inner := visible_folders(source.folder)):
        return f"holds no image, only folders ({some_names(inner)}). Open one of them, or use vf.from_files."
    return "the folder is empty. Check the path."
