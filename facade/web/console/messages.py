"""Failed messages, as the console shows and edits them."""

from typing import Any

from restante.runtime.operations import editing
from restante.runtime.operations.error_groups import ErrorGroup
from restante.runtime.operations.failure_index import Indexed
from restante.runtime.operations.failures import Failure
from restante.runtime.operations.key_text import key_text
from restante.runtime.stages.context import NodeContext
from restante.topology.errors import UsageError

Json = dict[str, Any]
_LONGEST_TEXT = 20_000


def row(failure: Indexed) -> Json:
    object_id = failure.object_id
    own = {"id": failure.id, "key": key_text(object_id.key), "title": object_id.title}
    return own | failure.symptom._asdict() | {"attempts": failure.attempts, "at": failure.failed_at}


def group(each: ErrorGroup) -> Json:
    return {"id": each.id, "messages": each.messages, **each.symptom._asdict()}


def _clipped(text: str | None) -> Json | None:
    return {"text": text[:_LONGEST_TEXT], "left_out": max(0, len(text) - _LONGEST_TEXT)} if text else None


def details(context: NodeContext, failure: Failure) -> Json:
    # Fields go as text, because JavaScript would round the numbers.
    texts = {"payload": _clipped(failure.payload_text()), "body": _clipped(failure.body)}
    return failure.as_json() | texts | {"form": _form(context, failure)}


def _form(context: NodeContext, failure: Failure) -> Json | None:
    """What an edit starts from: a text for each field, or the whole. A field is None if its value is not shown."""
    if editing.refusal(context, failure) or failure.is_delete or (failure.is_at_source and failure.body is None):
        return None
    if editing.is_table_row(context, failure):
        return {"fields": dict.fromkeys(editing.fields_of(context, failure))}
    if failure.stored is not None and failure.payload is not None:
        shown: dict[str, str | None] = dict.fromkeys(fields := editing.fields_of(context, failure))
        for name in fields.keys() & failure.payload.keys():
            text = editing.typed(fields[name], failure.payload[name])
            if len(text) <= _LONGEST_TEXT and editing.survives(context, failure, name, text):
                shown[name] = text
        return {"fields": shown}
    # Bytes that are not text, or fields that are masked or of an older revision, would not be saved as they were.
    whole = failure.body if failure.body and len(failure.body) <= _LONGEST_TEXT and "\\x" not in failure.body else ""
    return {"whole": whole}


def replacement(context: NodeContext, failure: Failure, fields: dict[str, str] | None, whole: str | None) -> Any:
    if refusal := editing.refusal(context, failure):
        raise UsageError(refusal)
    if whole is not None:
        return (
            editing.from_whole(context, failure, whole) if failure.headers is None else whole.encode(errors="replace")
        )
    if not fields or failure.headers is not None:
        raise UsageError("Nothing was changed; change a field, or retry the message as it is.")
    return editing.from_changes(context, failure, fields)
