"""The fixed names under which the project's own objects enter cache keys, which outlive every renaming."""

import dataclasses
from collections.abc import Callable
from typing import Any


class Tag:
    """A class declares `_tag = Tag(...)`. Its texts are stored in users' caches, so they never change.

    always: attributes that are in every key, under their own names.
    sources: the same, where the name in the key is not the attribute's: it maps to the attribute, or to a function.

    Any other public parameter of a dataclass goes in unless it is at its default, so adding one keeps stored keys.
    """

    def __init__(self, name: str, /, *always: str, **sources: str | Callable[[Any], Any]) -> None:
        self.name = name
        self._sources = dict(zip(always, always, strict=True)) | sources

    def fields(self, value: Any) -> dict[str, Any]:
        fields = {
            name: getattr(value, source) if isinstance(source, str) else source(value)
            for name, source in self._sources.items()
        }
        for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
            if field.init and field.name[0] != "_" and field.name not in (*fields, *self._sources.values()):
                default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
                fields |= unless_default(**{field.name: (getattr(value, field.name), default)})
        return fields

    def text(self, value: Any) -> str:
        return f"{self.name}({', '.join(f'{name}={item!r}' for name, item in self.fields(value).items())})"


def tag_of(kind: type) -> Tag | None:
    """A tag is not inherited: a subclass may hold more than its base declares."""
    tag = vars(kind).get("_tag")
    return tag if isinstance(tag, Tag) else None


def tag_name(kind: type) -> str:
    return tag.name if (tag := tag_of(kind)) else kind.__qualname__


def unless_default(**parameters: tuple[Any, Any]) -> dict[str, Any]:
    """Of `name=(value, default)`, those that are set. For parameters that are newer than stored keys."""
    return {
        name: value
        for name, (value, default) in parameters.items()
        if type(value) is not type(default) or value != default
    }
