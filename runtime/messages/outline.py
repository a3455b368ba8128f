"""Describes a message class in lines of text, by which two programs find out whether they declare it alike.

A line names no module and follows no order that Python leaves open, so that it is the same in every process.
"""

import enum
from collections.abc import Iterable
from typing import Annotated, Any, Literal, get_args, get_origin

from restante.runtime.messages.codec import Codec
from restante.topology.adapters import Field, find_adapter
from restante.topology.annotations import hints_of, options


def outline_of(codec: Codec) -> frozenset[str]:
    name, declared, outliner = codec.name, codec.declared, _Outliner()
    outliner.add_class(name, declared.cls, declared.fields.values())
    return frozenset(
        {
            *outliner.lines,
            f"{name} in revision {declared.revision}",
            f"{name} with its fields in the order {', '.join(codec.field_names)}",
            f"{name} with a key=, parents= and version= whose checksum is {codec.label.links}",
        }
    )


class _Outliner:
    def __init__(self) -> None:
        self.lines: set[str] = set()
        self._begun: list[Any] = []  # classes, whose fields are listed once

    def add_class(self, name: str, cls: type, fields: Iterable[Field]) -> None:
        self.add_fields(name, {field.name: field.annotation for field in fields})
        self.lines.update(f"{name}.{private}" for private in getattr(cls, "__private_attributes__", ()))

    def add_fields(self, owner: str, annotations: dict[str, Any]) -> None:
        for name, annotation in annotations.items():
            self.lines.add(f"{owner}.{name}: {self._text(annotation, [])}")

    def _text(self, annotation: Any, around: list[Any]) -> str:
        if annotation in around:  # a recursive alias
            return "..."
        return " | ".join(sorted({self._option(option, [*around, annotation]) for option in options(annotation)}))

    def _option(self, annotation: Any, around: list[Any]) -> str:
        cls, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if cls is Annotated:
            return self._text(arguments[0], around)
        if cls is Literal:
            return " | ".join(sorted(map(repr, arguments)))
        name = getattr(cls, "__name__", "...")
        if isinstance(cls, type) and annotation not in self._begun:
            self._begun.append(annotation)
            if issubclass(cls, enum.Enum):  # a member travels as its value
                self.lines.update(f"{name}.{member.name} = {member.value!r}" for member in cls.__members__.values())
            elif adapter := find_adapter(cls):
                self.add_class(name, cls, adapter.read_fields(annotation))
            elif hasattr(cls, "__required_keys__"):
                self.add_fields(name, hints_of(annotation))
            elif fields := getattr(cls, "_fields", None):
                hints = hints_of(annotation)
                self.add_fields(name, {f"{at}.{field}": hints.get(field, Any) for at, field in enumerate(fields)})
        return f"{name}[{', '.join(self._text(each, around) for each in arguments)}]" if arguments else name
