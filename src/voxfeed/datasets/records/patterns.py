"""Path patterns such as "data/{day}/{frame:04d}/*.png": filling them in, and finding what they match."""

import bisect
import difflib
import errno
import functools
import itertools
import os
import re
import string
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from voxfeed.datasets.records.columns import identity
from voxfeed.datasets.wording import printable
from voxfeed.errors import UsageError
from voxfeed.io import paths
from voxfeed.io.files import naming_os_errors
from voxfeed.io.listing import Subfolder, is_clutter, natural_key
from voxfeed.util.threads import overlapped

_WILDCARD = re.compile(r"(\*+|\?)")
_SEPARATOR = re.compile(r"[/\\]" if os.sep == "\\" else "/")
_WIDE = re.compile("[1-9][0-9]{3}")  # No name is 1,000 characters long.


class Field(NamedTuple):
    name: str
    spec: str

    def text(self, value: Any) -> str:
        if value is None:
            raise UsageError(f"{self.name!r} is empty")
        if self.spec.endswith("d") and type(value) is not int:
            if not re.fullmatch("-?[0-9]+", identity(value)):
                raise UsageError(f"{self.name}={value!r} is not a whole number, which ':{self.spec}' needs")
            value = int(identity(value))
        try:
            return format(float(value) if self.spec.endswith(("f", "e", "g")) else value, self.spec)
        except (ValueError, TypeError, OverflowError) as error:
            raise UsageError(f"{self.name}={value!r} does not fit the format ':{self.spec}'") from error

    def texts(self, values: list[Any]) -> Iterator[str]:
        kinds = set(map(type, values))
        if (kinds == {str} and not self.spec) or (kinds == {int} and self.spec[-1:] in ("", "d")):
            return map(format, values, itertools.repeat(self.spec))
        return map(self.text, values)


class Wildcard(NamedTuple):
    text: str


Segment = tuple[str | Field | Wildcard, ...]
Values = dict[str, str]
Lister = Callable[[str], list[str]]
_ANY_DEPTH: Segment = (Wildcard("**"),)


def list_folder(folder: str) -> list[str]:
    """Sorted by code point, so that names with one prefix are found by bisection."""
    if paths.is_url(folder):
        from voxfeed.io.remote.folders import names_in

        return names_in(folder)
    with naming_os_errors(folder):
        try:
            return sorted(name for name in os.listdir(folder) if not is_clutter(name))
        except OSError as error:  # for a file with a separator after it, Windows gives EINVAL
            if not (isinstance(error, FileNotFoundError | NotADirectoryError) or error.errno == errno.EINVAL):
                raise
            return []


def is_folder(path: str, lister: Lister = list_folder) -> bool:
    if not paths.is_url(path):
        return os.path.isdir(path)
    folder, _, name = path.rstrip("/").rpartition("/")
    return folder.endswith("/") or isinstance(_entry(lister(folder + "/"), name), Subfolder)


def _entry(names: list[str], name: str) -> str | None:
    at = bisect.bisect_left(names, name)
    return names[at] if names[at : at + 1] == [name] else None


class Pattern:
    """`root` ends with a separator, or is empty for an absolute pattern. It is never read as a pattern itself."""

    def __init__(self, text: str | os.PathLike[str], root: str) -> None:
        if not isinstance(text, str | os.PathLike) or not os.fspath(text):
            raise UsageError(f"{text!r} is not a pattern. Give a path such as 'scans/{{id}}.nii.gz'.")
        text = os.path.expanduser(text)
        if paths.is_url(text):
            scheme, _, rest = text.partition("://")
            self.root = f"{scheme}://"
        else:
            self.root, rest = "" if os.path.isabs(text) and paths.is_url(root) else root, text
        self._query = ""
        self.is_web = paths.is_web(self.root)
        self.is_in_bucket = paths.is_url(self.root) and not self.is_web
        if self.is_web and "?" in self.root:  # the root's query goes with every path
            folder, _, query = self.root.removesuffix("/").partition("?")
            self.root, self._query = folder.rstrip("/") + "/", f"?{query}"
        if self.is_in_bucket:
            paths.absolute(self.root + re.sub("[{}]", "", rest))  # refuses credentials before a message can show them
        self.text = paths.without_secrets(text)
        self.segments = _parse(rest, self.text, wild=not self.is_web)
        tokens = [token for segment in self.segments for token in segment]
        self._slots = [token for token in tokens if isinstance(token, Field)]
        self._template = os.sep.join("".join(map(_in_template, segment)) for segment in self.segments)
        self.fields = list(dict.fromkeys(slot.name for slot in self._slots))
        self.is_wild = any(isinstance(token, Wildcard) for token in tokens)
        # Whether the fields of a match, filled in again, are sure to give that very path.
        self.is_exact = not self.is_wild and not any(slot.spec for slot in self._slots)

    def fill(self, values: Mapping[str, Any]) -> str:
        """The path, with any wildcards left standing. Raises ValueError for a value that does not fit."""
        return self.absolute(self._template % tuple([slot.text(values[slot.name]) for slot in self._slots]))

    def fill_all(self, columns: Mapping[str, list[Any]]) -> Iterator[str]:
        """`fill` for each row."""
        rows = zip(*[slot.texts(columns[slot.name]) for slot in self._slots], strict=True)
        return map(self.absolute, map(self._template.__mod__, rows))

    def absolute(self, path: str) -> str:
        if path.startswith(os.sep) or (":" in path and ("://" in path or os.path.isabs(path))):
            return path
        return self.root + path + self._query

    def matches(self, lister: Lister, values: Mapping[str, Any] | None = None) -> Iterator[tuple[Values, str]]:
        """The fields and the path of every match; with `values`, of just those that have them."""
        segments = self.segments if values is None else [_bound(segment, values) for segment in self.segments]
        return _Walk(segments, lister).matches(self._start(segments), 0, {})

    def matches_anything(self) -> bool:
        return next(self.matches(list_folder), None) is not None

    def _start(self, segments: list[Segment]) -> str:
        first = segments[0][0] if segments[0] else os.sep
        return "" if isinstance(first, str) and os.path.isabs(first + os.sep) else self.root

    def near(self) -> str:
        """For a pattern that matches nothing: where the matching stops, and what lies there."""
        if self.is_web:
            return "Check the URL."
        for depth in reversed(range(self.root.endswith("://"), len(self.segments))):
            start = self._start(self.segments)
            reached = (path for _, path in _Walk(self.segments[:depth], list_folder).matches(start, 0, {}))
            folder = next(filter(is_folder, reached), None)
            if folder is not None:
                break
        else:
            return f"The root, {self.root!r}, is not a folder."
        names = list_folder(folder)
        part = "".join(map(_shown, self.segments[depth]))
        close = difflib.get_close_matches(part, names[:2000], n=3)
        shown = list(dict.fromkeys(close + sorted(names[:2000], key=natural_key)))[:8]
        marked = [
            printable(name) + (os.sep if is_folder(os.path.join(folder, name), lambda _: names) else "")
            for name in shown
        ]
        more = f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else ""
        holds = f"holds {', '.join(marked)}{more}" if names else "is empty"
        return f"Nothing fits {part!r} in {printable(folder)}, which {holds}."


def _parse(pattern: str, text: str, wild: bool) -> list[Segment]:
    """`text` is the pattern as messages show it."""
    try:
        pieces = list(string.Formatter().parse(pattern))
    except ValueError as error:
        raise UsageError(f"The pattern {text!r} is malformed: {error}. Write a literal brace twice.") from error
    segments: list[list[str | Field | Wildcard]] = [[]]
    for literal, name, spec, conversion in pieces:
        for position, part in enumerate(_SEPARATOR.split(literal)):
            if position:
                segments.append([])
            for piece in filter(None, _WILDCARD.split(part)):
                segments[-1].append(Wildcard(piece) if piece[0] == "*" or (wild and piece == "?") else piece)
        if name is not None:
            if not name or conversion:
                raise UsageError(f"The pattern {text!r} needs a name in each pair of braces: {{id}} or {{id:05d}}.")
            if _WIDE.search(spec or ""):
                raise UsageError(f"The pattern {text!r} makes {name!r} longer than any file's name. Use fewer digits.")
            segments[-1].append(Field(name, spec or ""))
    while len(segments) > 1 and not segments[-1]:
        segments.pop()
    if tuple(segments[-1]) == _ANY_DEPTH:
        segments.append([Wildcard("*")])
    return [tuple(segment) for segment in segments]


def _shown(token: str | Field | Wildcard) -> str:
    return token if isinstance(token, str) else f"{{{token.name}}}" if isinstance(token, Field) else token.text


def _bound(segment: Segment, values: Mapping[str, Any]) -> Segment:
    return tuple([token.text(values[token.name]) if isinstance(token, Field) else token for token in segment])


def _in_template(token: str | Field | Wildcard) -> str:
    return "%s" if isinstance(token, Field) else _shown(token).replace("%", "%%")


@functools.lru_cache(256)
def _matcher(segment: Segment) -> tuple[Callable[[str], re.Match[str] | None], list[str]]:
    """Fields take as much as they can and wildcards as little, so "{id}_*" keeps all of "case_01"."""
    parts: list[str] = []
    names: list[str] = []
    star = None  # where the last * is, unless a new field has come since
    for token in segment:
        if isinstance(token, str):
            parts.append(re.escape(token))
        elif isinstance(token, Wildcard) and token.text == "?":
            parts.append(".")
        elif isinstance(token, Wildcard):
            if star is not None:  # Between two stars the first fit will do. Trying all takes exponential time.
                parts[star:] = ["(?>", *parts[star:], ")"]
            star = len(parts)
            parts.append(".*?")
        elif token.name in names:
            parts.append(f"(?:\\{names.index(token.name) + 1})")
        else:
            parts.append("(-?[0-9]+)" if token.spec.endswith("d") else "(.+)")
            names.append(token.name)
            star = None
    return re.compile("".join(parts), re.DOTALL).fullmatch, names


class _Walk:
    def __init__(self, segments: list[Segment], lister: Lister) -> None:
        self.segments, self.lister = segments, lister

    def matches(self, folder: str, depth: int, found: Values) -> Iterator[tuple[Values, str]]:
        """`folder` ends with a separator, or is empty at the start of an absolute path."""
        if depth == len(self.segments):
            yield found, folder
        elif self.segments[depth] == _ANY_DEPTH:
            for inner in self._below(folder, frozenset()):
                yield from self.matches(inner, depth + 1, found)
        elif depth == len(self.segments) - 1:
            yield from self._step(folder, self.segments[depth], found)
        elif paths.is_url(folder):  # each folder costs a round trip
            steps = self._step(folder, self.segments[depth], found, checked=False)
            for matches in overlapped(lambda step: list(self.matches(step[1] + "/", depth + 1, step[0])), steps):
                yield from matches
        else:
            for values, path in self._step(folder, self.segments[depth], found):
                yield from self.matches(path + os.sep, depth + 1, values)

    def _step(self, folder: str, segment: Segment, found: Values, checked: bool = True) -> Iterator[tuple[Values, str]]:
        # A field seen in an outer folder is plain text here; ':05d' may spell it otherwise.
        segment = tuple([_known(token, found) for token in segment])
        literal = 0
        while literal < len(segment) and isinstance(segment[literal], str):
            literal += 1
        prefix = "".join(map(_shown, segment[:literal]))
        if literal == len(segment):
            if not checked or self._holds(folder, prefix):
                yield found, folder + prefix
            return
        match, fields = _matcher(segment[literal:])
        names = self.lister(folder)
        for name in names[bisect.bisect_left(names, prefix) : bisect.bisect_left(names, prefix + "\U0010ffff")]:
            if matched := match(name[len(prefix) :]):
                yield (found | dict(zip(fields, matched.groups(), strict=True)) if fields else found), folder + name

    def _holds(self, folder: str, name: str) -> bool:
        if not paths.is_url(folder):
            return os.path.lexists(folder + name or os.sep)
        if paths.is_web(folder) or folder.endswith("://"):
            return True
        folder, _, name = (folder + name).rpartition("/")  # a table's value may hold several folders
        return _entry(self.lister(folder + "/"), name) is not None

    def _below(self, folder: str, outer: frozenset[str]) -> Iterator[str]:
        real = os.path.realpath(folder)
        if real not in outer:  # A link back to an outer folder would never end.
            yield folder
            for name in self.lister(folder):
                if isinstance(name, Subfolder) or os.path.isdir(folder + name):
                    yield from self._below(folder + name + os.sep, outer | {real})


def _known(token: str | Field | Wildcard, found: Values) -> str | Field | Wildcard:
    if not isinstance(token, Field) or token.name not in found:
        return token
    try:
        return token.text(found[token.name])
    except ValueError:
        return "\0"  # No name holds this, so a value that does not fit the format matches nothing.
