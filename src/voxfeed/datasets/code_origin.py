"""Telling the user's own code from installed libraries, and finding the names that it uses."""

import functools
import os
import sysconfig
from types import CodeType

_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib") + os.sep,
    os.path.dirname(os.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen ",
)


@functools.lru_cache(maxsize=4096)
def is_library_file(path: str) -> bool:
    """Whether source at `path` belongs to Python, an installed package or voxfeed."""
    return path.startswith(_LIBRARY_FOLDERS) or not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def names_used(code: CodeType) -> list[str]:
    """The globals, attributes and imports that `code` and the functions inside it name, in a fixed order."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += names_used(constant)
    return list(dict.fromkeys(names))
