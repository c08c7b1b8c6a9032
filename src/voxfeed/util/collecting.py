"""Calling a function when an object is collected."""

import weakref
from collections.abc import Callable
from typing import Any

_watching: dict[int, weakref.ref] = {}


def on_collection(owner: object, function: Callable[..., Any], *arguments: Any) -> None:
    """For the loader's threads. `weakref.finalize` fails at exit if a thread adds or ends one just then."""

    def call(reference: weakref.ref, watching: dict[int, weakref.ref] = _watching) -> None:
        del watching[id(reference)]
        function(*arguments)

    reference = weakref.ref(owner, call)
    _watching[id(reference)] = reference
