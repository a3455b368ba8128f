"""The JSON schemas of message classes. msgspec writes most, and Pydantic those of its own classes."""

import itertools
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, get_args, get_origin

import msgspec

from restante.runtime.messages.codec import Codec
from restante.runtime.messages.json_messages import JsonReader
from restante.topology.adapters import find_adapter
from restante.topology.annotations import DERIVABLE, is_secret, literal_values, options, secret_type, text_parser
from restante.topology.field_types import is_beyond_msgspec, is_pydantic

Schema = dict[str, Any]
_REFERENCE = "#/components/schemas/"


def _schema_of_base(cls: type) -> Schema:
    """For a class that msgspec does not know, such as a subclass of str."""
    base = next((kind for kind in DERIVABLE if issubclass(cls, kind)), None)
    return msgspec.json.schema(base) if base else {"title": cls.__name__}


class Schemas:
    """Gathers the `components` that its schemas refer to."""

    def __init__(self) -> None:
        self.components: dict[str, Schema] = {}
        self._open: list[Any] = []

    def message(self, codec: Codec) -> Schema:
        if is_pydantic(codec.declared.cls):
            return self._by_pydantic(codec.declared.cls)
        return self.of(JsonReader(codec).shape(self._described))

    def of(self, annotation: Any) -> Schema:
        """For a type that msgspec knows."""

        def write(reference: str) -> tuple[Schema, Mapping[str, Schema]]:
            (own,), components = msgspec.json.schema_components(
                [annotation], ref_template=reference + "{name}", schema_hook=_schema_of_base
            )
            return own, components

        return self._added(write)

    def _by_pydantic(self, cls: type) -> Schema:
        from pydantic import TypeAdapter
        from pydantic.json_schema import GenerateJsonSchema

        class Lenient(GenerateJsonSchema):
            def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
                return {}  # one field of an arbitrary type must not take the whole document away

        def write(reference: str) -> tuple[Schema, Mapping[str, Schema]]:
            own, top = TypeAdapter.json_schemas(
                [(0, "validation", TypeAdapter(cls))], ref_template=reference + "{model}", schema_generator=Lenient
            )
            return own[0, "validation"], top.get("$defs", {})

        return self._added(write)

    def _added(self, write: Callable[[str], tuple[Schema, Mapping[str, Schema]]]) -> Schema:
        """Two classes may have one name. The later one's components then get a prefix."""
        for number in itertools.count(1):
            prefix = f"{number}." if number > 1 else ""
            own, components = write(_REFERENCE + prefix)
            named = {prefix + name: schema for name, schema in components.items()}
            if all(self.components.get(name, schema) == schema for name, schema in named.items()):
                break
        self.components.update(named)
        return own

    def _described(self, annotation: Any) -> Any:
        if not is_beyond_msgspec(annotation):
            return annotation
        return Annotated[Any, msgspec.Meta(extra_json_schema=self._composed(annotation))]

    def _composed(self, annotation: Any) -> Schema:
        if not is_beyond_msgspec(annotation):
            return self.of(annotation)
        if annotation in self._open:  # it contains itself
            return {}
        self._open.append(annotation)
        listed = [self._option(each) for each in options(annotation) if each is not msgspec.UnsetType]
        self._open.pop()
        return listed[0] if len(listed) == 1 else {"anyOf": listed}

    def _option(self, annotation: Any) -> Schema:
        cls, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if not is_beyond_msgspec(annotation):
            return self.of(annotation)
        if cls is Annotated:
            return self._composed(arguments[0])
        if cls is typing.Literal:
            return {"enum": literal_values(annotation)}
        if is_secret(cls):
            return self._composed(secret_type(annotation))
        if text_parser(cls):
            return {"type": "string"}
        if is_pydantic(cls):
            return self._by_pydantic(annotation)
        if adapter := find_adapter(cls):
            fields = adapter.read_fields(annotation)
            return {"type": "object", "properties": {each.name: self._composed(each.annotation) for each in fields}}
        if issubclass(cls, Mapping):
            return {"type": "object", "additionalProperties": self._composed(arguments[-1] if arguments else Any)}
        is_uniform = issubclass(cls, Sequence | set | frozenset) and (cls is not tuple or ... in arguments)
        return {"type": "array", "items": self._composed(arguments[0]) if is_uniform and arguments else {}}
