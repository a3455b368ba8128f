"""Messages from JSON. Numbers stay exact, and a field that the class lacks is an error, never dropped."""

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from restante.runtime.codec import Codec
from restante.runtime.values import MAX_NESTING, exact_number
from restante.topology.classes import read_fields
from restante.topology.errors import InvalidMessage, brief, choices

_BLANK = re.compile(r"\s*")


class JsonReader:
    def __init__(self, codec: Codec, *, ignore_unknown: bool = False, is_msgpack: bool = False) -> None:
        self._codec = codec
        fields = list(codec.declared.fields.values())
        spec = [
            (field.attribute, field.annotation, msgspec.field(default_factory=field.default))
            if field.default
            else (field.attribute, field.annotation)
            for field in fields
        ]
        names = {field.attribute: field.name for field in fields}
        self.shape: Any = msgspec.defstruct(
            codec.name, spec, kw_only=True, rename=names, forbid_unknown_fields=not ignore_unknown
        )
        self._wire: Any = msgspec.msgpack if is_msgpack else msgspec.json
        self._decoder = self._wire.Decoder(self.shape, **({} if is_msgpack else {"float_hook": exact_number}))
        self._may_nest = not ignore_unknown and any(not field.is_scalar for field in codec.fields.values())

    def messages(self, texts: Sequence[Any]) -> list[Any]:
        """Raises InvalidMessage with the position of the first text that is no message."""
        if not self._may_nest:
            with suppress(Exception):  # the slow way says which one it was
                return self._codec.build(map(msgspec.structs.astuple, map(self._decoder.decode, texts)))
        made: list[Any] = []
        try:
            made.extend(self.message(bytes(text)) for text in texts)
        except InvalidMessage as error:
            error.position = len(made)
            raise
        return made

    def message(self, text: str | bytes) -> Any:
        try:
            values = self._decoder.decode(text)
            if self._may_nest:
                _refuse_dropped(self._wire.decode(text), values, self._codec.name)
            return self._codec.build([msgspec.structs.astuple(values)])[0]
        except RecursionError:
            raise InvalidMessage(f"The message is nested more than {MAX_NESTING} levels deep; flatten it.") from None
        except msgspec.DecodeError as error:
            raise InvalidMessage(self._explained(str(error), text)) from None
        except UnicodeDecodeError:
            raise InvalidMessage("The message is not UTF-8; send it as that.") from None
        except (ValueError, TypeError) as error:  # from the class's own __post_init__
            raise InvalidMessage(f"{self._codec.name} refuses these values: {error}") from None

    def _explained(self, error: str, text: str | bytes) -> str:
        name = self._codec.name
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", error, re.DOTALL):
            return f"{name} has no field {brief(unknown[1])}. {choices(unknown[1], self._codec.field_names)}"
        if missing := re.fullmatch(r"Object missing required field `(.*)`", error):
            return f"The field {missing[1]!r} of {name} is missing; add it."
        if at := re.fullmatch(r"(.*) - at `\$\.([^.\[]+)(.*)`", error):
            with suppress(ValueError, RecursionError):  # what follows the wrong value may not be JSON at all
                value = json.loads(text, parse_int=exact_number).get(at[2])
                return f"{name}.{at[2]} is {brief(value)}: {at[1]}{at[3] and f' at {at[3]}'}. Correct the value."
        return f"{error}; write each {name} as a JSON object."


def _refuse_dropped(given: Any, kept: Any, path: str) -> None:
    """msgspec skips the unknown fields of a nested dataclass."""
    if isinstance(given, dict) and (dataclasses.is_dataclass(kept) or isinstance(kept, msgspec.Struct)):
        fields = {field.name: field.attribute for field in read_fields(type(kept))}  # type: ignore[arg-type]
        for name, value in given.items():
            if name in fields:
                _refuse_dropped(value, getattr(kept, fields[name]), f"{path}.{name}")
            elif name != getattr(getattr(kept, "__struct_config__", None), "tag_field", None):
                raise InvalidMessage(f"{path} has no field {brief(name)}. {choices(name, fields)}")
    elif isinstance(given, dict) and isinstance(kept, dict) and len(given) == len(kept):
        for (name, value), twin in zip(given.items(), kept.values()):
            _refuse_dropped(value, twin, f"{path}.{name}")
    elif isinstance(given, list) and isinstance(kept, list | tuple):
        for at, (value, twin) in enumerate(zip(given, kept)):
            _refuse_dropped(value, twin, f"{path}[{at}]")


def _no_repeats(pairs: list[tuple[str, Any]]) -> None:
    if len(names := [name for name, _ in pairs]) != len(set(names)):
        raise ValueError(f"the field {brief(next(name for name in names if names.count(name) > 1))} is given twice")


def split_values(text: str) -> Iterator[tuple[int, str]]:
    """Each message's line number and text, from one JSON array, or from objects one after another (JSON Lines)."""
    skim = json.JSONDecoder(object_pairs_hook=_no_repeats, parse_int=len, parse_float=len).raw_decode

    def skip(position: int) -> int:
        return _BLANK.match(text, position).end()  # type: ignore[union-attr]

    def refuse(position: int, reason: str) -> InvalidMessage:
        return InvalidMessage(f"line {text.count(chr(10), 0, position) + 1}: {reason}")

    at, line, counted = skip(0), 1, 0
    is_array = text.startswith("[", at)
    at = skip(at + 1) if is_array else at
    while at < len(text) and not (is_array and text[at] == "]"):
        line, counted = line + text.count("\n", counted, at), at
        try:
            _, end = skim(text, at)
        except json.JSONDecodeError as error:
            began = f", in the message that starts on line {line}" if error.lineno != line else ""
            raise refuse(error.pos, f"this is not JSON ({error.msg}, column {error.colno}{began}).") from None
        except (ValueError, RecursionError) as error:
            raise refuse(
                at, f"{'the message is nested too deeply' if isinstance(error, RecursionError) else error}."
            ) from None
        yield line, text[at:end]
        at = skip(end)
        if is_array and text.startswith(",", at):
            at = skip(at + 1)
        elif is_array and not text.startswith("]", at):
            raise refuse(at, "a comma or the closing ] of the array is missing.")
    if is_array and (at == len(text) or skip(at + 1) < len(text)):
        raise refuse(min(len(text), skip(at + 1)), "the file must end with the closing ] of its one array.")
