"""Questions about everything that a field's annotation contains."""

import enum
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from restante.topology.adapters import find_adapter
from restante.topology.annotations import alternatives, holds_json, is_secret, literal_values, text_parser, unwrapped
from restante.topology.models import is_model, is_pydantic_dataclass


def parts(annotation: Any, seen: list[Any]) -> Iterator[Any]:
    """The annotation, each type in it, and those of its classes' fields. Raises NameError for an unresolved one."""
    if annotation in seen:
        return
    seen.append(annotation)
    yield annotation
    plain = unwrapped(annotation)
    inner = [plain, *get_args(plain)]
    if isinstance(cls := get_origin(plain) or plain, type) and (adapter := find_adapter(cls)):
        inner += [field.annotation for field in adapter.read_fields(plain)]
    for each in inner:
        yield from parts(each, seen)


def is_pydantic(kind: Any) -> bool:
    return isinstance(kind, type) and (is_model(kind) or is_pydantic_dataclass(kind))


def is_beyond_msgspec(annotation: Any) -> bool:
    """Whether it has a type that Restante can store, and that msgspec cannot describe."""
    found = list(parts(annotation, []))  # all of them, so that any unresolved name is noticed
    return any(
        is_pydantic(part)
        or is_secret(part)
        or holds_json(part)
        or text_parser(part)
        or (isinstance(part, type) and unwrapped(part) is not part)
        or (literal_values(part) and any(isinstance(each, enum.Enum) for each in get_args(part)))
        or _is_tagged_by_literals(part)
        for part in found
    )


def _is_tagged_by_literals(annotation: Any) -> bool:
    literals = [
        {field.name for field in adapter.read_fields(kind) if literal_values(field.annotation)}
        for kind in alternatives(annotation)
        if isinstance(kind, type) and (adapter := find_adapter(kind))
    ]
    return len(literals) > 1 and bool(set.intersection(*literals))
