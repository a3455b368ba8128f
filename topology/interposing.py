"""Validates as a Pydantic class does, but with a function between a field's own validators and Pydantic's parsing."""

from collections.abc import Callable, Mapping
from typing import Any

from restante.topology.errors import TopologyError

Hook = Callable[[Any], Any]
Schema = dict[str, Any]
_SEE_INPUT = ("function-before", "function-wrap")
_AROUND = (*_SEE_INPUT, "function-after", "default", "nullable")  # kinds with one inner schema
_TAKES_TEXT = ("function-plain", "json")
_ANEW: dict[str, Any] = {"_use_prebuilt": False}  # or the class's own validator is used, whatever the schema says


def interposed(cls: Any, hooks: Mapping[str, Hook]) -> Any:
    """A validator of pydantic-core. `hooks` are by field."""
    from pydantic_core import SchemaValidator

    whole = dict(cls.__pydantic_core_schema__)
    definitions = whole.get("definitions", [])
    rewriter = _Rewriter({each["ref"]: each for each in definitions}, hooks)
    schema = rewriter.of_class(whole["schema"] if definitions else whole)
    schema = {**whole, "schema": schema} if definitions else schema
    try:
        validator = SchemaValidator(schema, **_ANEW)
    except TypeError:  # a release that has no such option
        validator = SchemaValidator(schema)
    is_bypassed = getattr(cls, "__pydantic_custom_init__", False) or _Interposed.__name__ not in repr(validator)
    if rewriter.has_hooks and is_bypassed:
        raise TopologyError(
            f"{cls.__name__} has an __init__ of its own, or this release of Pydantic passes Restante over, so what its "
            "before-validators hand on cannot be read as a table's cell. Remove either, upgrade both, or send JSON."
        )
    return validator


class _Interposed:
    def __init__(self, hook: Hook) -> None:
        self._hook = hook

    def __call__(self, value: Any) -> Any:
        return self._hook(value)


class _Rewriter:
    def __init__(self, definitions: Mapping[str, Schema], hooks: Mapping[str, Hook]) -> None:
        self._definitions = definitions
        self._hooks = hooks
        self.has_hooks = False

    def _copy(self, schema: Schema) -> Schema:
        found = self._definitions[schema["schema_ref"]] if schema["type"] == "definition-ref" else schema
        return {name: part for name, part in found.items() if name != "ref"}

    def of_class(self, schema: Schema) -> Schema:
        own = self._copy(schema)
        if own["type"] in (*_AROUND, "model", "dataclass"):
            own["schema"] = self.of_class(own["schema"])
        elif "fields" not in own:
            raise TopologyError("The class has a core schema of its own, which no table can be read by; send JSON.")
        elif isinstance(fields := own["fields"], dict):
            own["fields"] = {name: self._of_field(name, field) for name, field in fields.items()}
        else:
            own["fields"] = [self._of_field(field["name"], field) for field in fields]
        return own

    def _of_field(self, name: str, field: Schema) -> Schema:
        return {**field, "schema": self._of_value(field["schema"], self._hooks[name])} if name in self._hooks else field

    def _of_value(self, schema: Schema, hook: Hook) -> Schema:
        from pydantic_core import core_schema

        if (kind := (own := self._copy(schema))["type"]) in _TAKES_TEXT:
            return schema
        if kind in _AROUND:
            return {**own, "schema": self._of_value(own["schema"], hook)}
        if kind == "chain":
            return {**own, "steps": [self._of_value(own["steps"][0], hook), *own["steps"][1:]]}
        if kind == "union" and any(each in repr(own["choices"]) for each in _SEE_INPUT):
            return {**own, "choices": [self._of_choice(choice, hook) for choice in own["choices"]]}
        self.has_hooks = True
        return dict(core_schema.no_info_before_validator_function(_Interposed(hook), schema))

    def _of_choice(self, choice: Schema | tuple[Schema, str], hook: Hook) -> Schema:
        return self._of_value(choice[0] if isinstance(choice, tuple) else choice, hook)
