"""Carrying an exception from a worker to the trainer, with its type, attributes, notes and traceback."""

import contextlib
import pickle
import traceback
from typing import Any

from voxfeed.errors import WorkerError
from voxfeed.workers.pickling import TO_TRAINER, dumps

# What built-in exceptions keep outside their __dict__.
_FIELDS = ("errno", "strerror", "filename", "filename2", "name", "path", "msg", "lineno", "offset", "text", "value")


class RemoteTraceback(Exception):
    """The cause of an exception from a worker. Its text is the traceback there."""


def pack(error: BaseException) -> bytes:
    """Never fails: what cannot be pickled is replaced by its repr, and a class by its nearest base."""
    text = "".join(traceback.format_exception(error))
    whole = _freeze(error)
    with contextlib.suppress(Exception):
        copy = _thaw(whole)
        if type(copy) is type(error) and str(copy) == str(error):  # constructors often rebuild the message wrongly
            return pickle.dumps((text, whole, [], [], _freeze_attributes(error)))
    kinds = [_freeze(kind) for kind in type(error).__mro__ if issubclass(kind, BaseException)]
    return pickle.dumps((text, None, kinds, [_freeze(item) for item in error.args], _freeze_attributes(error)))


def unpack(payload: bytes, worker: int) -> BaseException:
    text, whole, kinds, arguments, attributes = pickle.loads(payload)
    error = _thaw(whole) if whole else _construct(kinds, tuple(map(_thaw, arguments)))
    if not isinstance(error, BaseException):
        error = WorkerError(f"Worker {worker} raised an exception that cannot be rebuilt here: {error}")
    for name, value in attributes.items():
        with contextlib.suppress(Exception):  # read-only
            object.__setattr__(error, name, _thaw(value))
    BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"in worker {worker}\n\n{text.rstrip()}"))
    return error


def _construct(kinds: list[tuple], arguments: tuple) -> BaseException | None:
    """An instance made without its constructor, whose parameters need not match `args`."""
    for kind in map(_thaw, kinds):
        with contextlib.suppress(Exception):
            built_in = next(base for base in kind.__mro__ if base.__module__ == "builtins")
            error = built_in.__new__(kind, *arguments)
            with contextlib.suppress(TypeError):
                built_in.__init__(error, *arguments)
            BaseException.__setattr__(error, "args", arguments)
            return error
    return None


def _freeze_attributes(error: BaseException) -> dict[str, tuple]:
    slots = [name for kind in type(error).__mro__ for name in vars(kind).get("__slots__", ())]
    attributes = dict(vars(error))
    for name in (*_FIELDS, *slots):
        with contextlib.suppress(Exception):
            if (value := getattr(error, name)) is not None:
                attributes[name] = value
    return {name: _freeze(value) for name, value in attributes.items()}


def _freeze(value: Any) -> tuple:
    """A pickle of `value`, and text to stand in for it should either side fail."""
    try:
        text = repr(value)[:1000]
    except Exception:
        text = object.__repr__(value)
    try:
        payload, buffers = dumps(value, TO_TRAINER)
    except Exception:
        return None, [], text
    return payload, [bytearray(buffer.data) for buffer in buffers], text


def _thaw(frozen: tuple) -> Any:
    payload, buffers, text = frozen
    try:
        return pickle.loads(payload, buffers=buffers)
    except Exception:
        return text
