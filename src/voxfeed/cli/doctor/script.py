"""Running the user's script, and finding the dataset in it."""

import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import traceback
from types import ModuleType
from typing import Any

from voxfeed.errors import MissingFileError, UsageError, VoxfeedError

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


def load(target: str) -> Any:
    """The script is imported, so what it keeps under `if __name__ == "__main__"` does not run."""
    place, _, name = target.rpartition(":")
    if not place or not name:
        raise UsageError(f"{target}: name the script and the dataset in it, as in train.py:dataset.")
    name = name.removesuffix("()")
    try:
        module = _imported(os.path.expanduser(place))
        try:
            found = functools.reduce(getattr, name.split("."), module)
        except AttributeError:
            names = [key for key, value in vars(module).items() if _is_dataset(value) and not key.startswith("_")]
            raise UsageError(
                f"{place} has no {name!r}. Its datasets at the top level are {names}. If it makes one inside a "
                "function or under __main__, add a function that returns it, and name that."
            ) from None
        if callable(found) and not _is_dataset(found):
            try:
                inspect.signature(found).bind()
            except TypeError:
                raise UsageError(f"{target} needs arguments. Name a dataset, or a function without any.") from None
            found = found()
    except VoxfeedError:
        raise
    except (Exception, SystemExit) as error:
        raise VoxfeedError(f"{place} failed: {described(error)}") from error
    if not _is_dataset(found):
        raise UsageError(f"{target} is a {type(found).__name__}, not a dataset, a loader or a function that gives one.")
    return found


def _is_dataset(value: Any) -> bool:
    is_collection = hasattr(type(value), "__getitem__") or hasattr(type(value), "__iter__")
    return is_collection and not isinstance(value, str | bytes | dict | set | type)


def _imported(place: str) -> ModuleType:
    sys.argv[:] = [place]  # a script that parses arguments must not see ours
    sys.path.insert(0, os.getcwd())
    if not os.path.isfile(place):
        try:
            if not place.endswith(".py") and all(part.isidentifier() for part in place.split(".")):
                return importlib.import_module(place)
        except ModuleNotFoundError as error:
            if not f"{place}.".startswith(f"{error.name}."):
                raise
        raise MissingFileError(f"{place}: no such script or module. Check the path.")
    sys.path.insert(0, os.path.dirname(os.path.abspath(place)))
    name = os.path.splitext(os.path.basename(place))[0]
    loader = importlib.machinery.SourceFileLoader(
        name if name not in sys.modules else "_doctored", os.path.abspath(place)
    )
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def described(error: BaseException) -> str:
    """An exception, with the last line of the user's own code that it passed."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((_PACKAGE, "<", sys.prefix + os.sep + "lib", sys.base_prefix + os.sep + "lib"))
    ]
    where = f" (at {frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"
