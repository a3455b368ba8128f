"""Makes the message that takes a failed one's place, from what an operator has typed."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from restante.runtime.messages.json_messages import JsonReader
from restante.runtime.messages.packing import Concealed
from restante.runtime.messages.values import FieldCodec
from restante.runtime.operations import failed_rows
from restante.runtime.operations.failures import Failure
from restante.runtime.publishing.sql_outbox import OUTBOX
from restante.runtime.stages.context import NodeContext
from restante.topology.errors import InvalidMessage, RestanteError, UsageError, choices


def refusal(context: NodeContext, failure: Failure) -> str:
    """Why it cannot be edited, if its kind cannot."""
    if failure.name == OUTBOX:
        return f"A row of {OUTBOX} cannot be edited; retry it, or discard it and publish again."
    if (declared := context.app.classes.get(failure.name)) and declared.is_row:
        return "A sync's row cannot be edited, or the copy would differ from its source. Mend it there, or the target."
    return ""


def from_whole(context: NodeContext, failure: Failure, text: str) -> Any:
    """Stored fields have been through __post_init__ already."""
    reader = JsonReader(context.codecs[failure.name])
    return reader.message(text, is_new=failure.body is not None, stored=failure.stored)


def is_table_row(context: NodeContext, failure: Failure) -> bool:
    return failure.is_at_source and failed_rows.table_row(context, failure.shown.address) is not None


def from_changes(context: NodeContext, failure: Failure, changes: Mapping[str, str]) -> Any:
    """`changes` has text for some fields: that of a cell for the row of a file, and otherwise as `typed` gives it."""
    if failure.is_at_source and (row := failed_rows.table_row(context, address := failure.shown.address)):
        return failed_rows.message_of(context, address, row, changes)
    reader, fields = JsonReader(context.codecs[failure.name]), fields_of(context, failure)
    for name in changes.keys() - fields.keys():
        raise UsageError(f"{name} is no field of {failure.name}. {choices(name, fields)}")
    if failure.stored is None and changes.keys() != fields.keys():
        what = "has no fields that can be read" if failure.payload is None else "cannot be upgraded"
        raise InvalidMessage(f"{failure.title} {what}; give all of its fields, with --file.")
    values = {name: _json_of(fields[name], text) for name, text in changes.items()}
    return reader.assembled(values) if failure.body is not None else reader.edited(failure.stored or {}, values)


def fields_of(context: NodeContext, failure: Failure) -> dict[str, FieldCodec]:
    return {each.field.name: each for each in context.codecs[failure.name].fields.values()}


def _json_of(field: FieldCodec, text: str) -> bytes:
    """JSON if it is JSON, so that a number is one; otherwise text."""
    is_text = field.field.kinds == (str,) or field.shape.forms - {type(None)} == {str, Concealed}
    if text == "null" or text.startswith('"') or not is_text:
        try:
            msgspec.json.decode(text)
            return text.encode()
        except msgspec.DecodeError:
            pass
    return json.dumps(text).encode()


def typed(field: FieldCodec, value: Any) -> str:
    """A value as one line that `from_changes` reads back."""
    encoded = msgspec.json.encode(value).decode()
    plain = json.loads(encoded)
    is_bare = isinstance(plain, str) and plain.isprintable() and _json_of(field, plain) == json.dumps(plain).encode()
    return plain if is_bare else encoded


def survives(context: NodeContext, failure: Failure, name: str, text: str) -> bool:
    """Whether a field would be as it was if it were set to the text that shows it. One with a secret inside would not,
    nor a value of no fixed type that JSON lacks, such as a date."""
    attribute = fields_of(context, failure)[name].field.attribute
    try:
        old, new = (getattr(from_changes(context, failure, changes), attribute) for changes in ({}, {name: text}))
    except RestanteError:
        return False
    return repr(old) == repr(new) and Concealed.MASK not in text
