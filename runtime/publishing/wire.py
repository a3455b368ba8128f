"""The body of a remote publisher's request, written by the sender and read by the server.

Messages travel as the payloads of their frames, so values are as exact as they are in the store. No frame travels: the
server restores each message, which runs none of its class's code, and drafts it anew. So it checks every value, and
works out keys, parents and checksums for itself.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Annotated, Any, Literal

import msgspec

from restante.runtime.messages.codec import Codec
from restante.runtime.messages.documents import MAX_VALUES
from restante.runtime.messages.drafts import Draft, Drafter, runs
from restante.runtime.messages.frames import DELETE, FULL_BYTES, MAX_MESSAGES
from restante.runtime.messages.keys import MAX_KEY_BYTES
from restante.runtime.messages.packing import pack, unpack_foreign
from restante.runtime.messages.scales import value_of
from restante.runtime.messages.shapes.models import Model
from restante.runtime.messages.timing import checked_due
from restante.runtime.messages.trace_marks import MAX_STATE, Mark
from restante.runtime.publishing.calls import Call, Registration
from restante.topology.classes import Deletion
from restante.topology.errors import InvalidMessage, MessageTooLarge, UsageError, brief

FORMAT = 1
TIMED_FORMAT = 2  # of a request with a schedule or a cancel, which a server that knows neither must refuse
MEDIA_TYPE = "application/vnd.restante.calls+msgpack"
MAX_BODY_BYTES = 32 * 2**20
_FRAME = msgspec.Meta(max_length=MAX_MESSAGES)
Outlines = Callable[[str], frozenset[str]]  # by the name of a class


class _Trace(msgspec.Struct, array_like=True):
    position: int
    trace: Annotated[bytes, msgspec.Meta(max_length=16)]
    parent: Annotated[bytes, msgspec.Meta(min_length=8, max_length=8)]
    state: Annotated[bytes, msgspec.Meta(max_length=MAX_STATE)] = b""


class _Part(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    op: Literal["put", "delete", "register", "cancel"]
    name: str
    items: Annotated[list[bytes], _FRAME]  # for a put the payloads, and otherwise the packed keys
    ids: Annotated[list[Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_KEY_BYTES)]], _FRAME] | None = None
    traces: Annotated[list[_Trace], _FRAME] = []
    versions: Annotated[list[bytes], _FRAME] = []  # of deletes, packed; a put's is in its payload
    due: float | None = None


class _Version(msgspec.Struct):
    format: int


class _Body(_Version, forbid_unknown_fields=True):
    topology: str
    classes: Annotated[dict[str, Annotated[frozenset[str], _FRAME]], _FRAME]  # the sender's outline of each
    parts: Annotated[list[msgspec.Raw], msgspec.Meta(max_length=16 * MAX_MESSAGES)]  # decoded one at a time


class Answer(msgspec.Struct, omit_defaults=True):
    """Positions count through the messages of a request's parts."""

    accepted: int
    duplicates: list[int]
    cancelled: dict[int, int] = {}  # by the position of a cancel


class Refused(msgspec.Struct):
    error: str
    item: int = 0
    is_full: bool = False


def encode(topology: str, call: Call, outlines: Outlines) -> bytes:
    parts = list(map(_part_of, call.drafts))
    for name, keys, origin in call.registrations:
        traces = [_Trace(0, origin.trace, origin.span_id, origin.state)] if origin else []
        for start in range(0, len(keys), MAX_MESSAGES):
            parts.append(_Part("register", name, list(map(pack, keys[start : start + MAX_MESSAGES])), None, traces))
    classes = {part.name: outlines(part.name) for part in parts}
    raw = [msgspec.Raw(msgspec.msgpack.encode(part)) for part in parts]
    version = TIMED_FORMAT if any(draft.timing is not None for draft in call.drafts) else FORMAT
    if len(body := msgspec.msgpack.encode(_Body(version, topology, classes, raw))) > MAX_BODY_BYTES:
        raise MessageTooLarge(f"The call has {len(body):,} bytes, and a request takes 32 MiB; make smaller calls.")
    return body


def _part_of(draft: Draft) -> _Part:
    frame = draft.frame
    if isinstance(due := draft.timing, str):
        return _Part("cancel", frame.label.name, list(map(pack, frame.keys)))
    ids = list(draft.ids) if draft.ids and isinstance(draft.ids[0], str) else None  # the server makes those of `once`
    traces = [_Trace(at, mark.trace, mark.span_id, mark.state) for at, mark in frame.traces.items()]
    if frame.ops[0] == DELETE:
        versions = list(map(pack, frame.versions.versions)) if frame.versions else []
        return _Part("delete", frame.label.name, list(map(pack, frame.keys)), ids, traces, versions, due)
    return _Part("put", frame.label.name, list(map(bytes, frame.payloads)), ids, traces, due=due)


class Reader:
    """Reads one request. It raises InvalidMessage, with a position, for a message, and UsageError for all the rest."""

    def __init__(self, topology: str, drafter: Drafter, outlines: Outlines, body: bytes) -> None:
        if (version := _decoded(body, _Version).format) not in (FORMAT, TIMED_FORMAT):
            raise UsageError(
                f"The request has format {version}, and the server reads up to {TIMED_FORMAT}; upgrade Restante."
            )
        self._body: _Body = _decoded(body, _Body)
        if self._body.topology != topology:
            raise UsageError(f"The server runs the topology {topology!r}, not {brief(self._body.topology)}.")
        self._drafter = drafter
        self._outlines = outlines
        self._keys = 0

    def calls(self, register: Callable[[str, Sequence[Any]], Call]) -> Iterator[Call]:
        """Calls of about a frame's size. `register` checks the keys of a class."""
        done = 0
        for raw in self._body.parts:
            part: _Part = _decoded(raw, _Part)
            if part.ids is not None and len(part.ids) != len(part.items):
                raise UsageError("The body is not one that a Publisher sends: its ids and messages differ in number.")
            if part.due is not None and part.op in ("register", "cancel"):
                raise UsageError(f"The body is not one that a Publisher sends: a {part.op} has a due time.")
            marks = {
                each.position: Mark(each.trace, each.parent + each.state, time.time_ns())
                for each in part.traces
                if len(each.trace) in (0, 16)
            }
            for run in runs(list(accumulate(map(len, part.items), initial=0)), FULL_BYTES):
                try:
                    codec = self._codec(part.name)
                    values = _restored(
                        codec, part.op, part.items[run.start : run.stop], part.versions[run.start : run.stop]
                    )
                    if part.op == "register":
                        yield self._registering(register(codec.name, values), marks.get(0))
                        continue
                    if part.op == "cancel":
                        drafts = [self._drafter.cancel(codec.name, values)]
                    else:
                        due = None if part.due is None else checked_due(part.due)
                        drafts = self._drafter.drafts(values, part.ids and part.ids[run.start : run.stop], due)
                except InvalidMessage as error:
                    error.position += done
                    raise
                for draft in drafts:
                    given = (marks.get(run.start + at) for at in draft.positions)
                    draft.frame.traces = {at: mark for at, mark in enumerate(given) if mark}
                yield Call(drafts)
                done += len(run)

    def _registering(self, call: Call, origin: Mark | None) -> Call:
        ((name, keys, _),) = call.registrations
        self._keys += len(keys)
        if self._keys > MAX_VALUES:
            raise MessageTooLarge(f"A request may register {MAX_VALUES:,} keys; make smaller calls.")
        return Call((), [Registration(name, keys, origin)])

    def _codec(self, name: str) -> Codec:
        codec = self._drafter.codec(name)
        sent, own = self._body.classes.get(name, frozenset()), self._outlines(name)
        if sent != own:
            sides = {"sender": sent - own, "server": own - sent}
            said = (
                f"Only the {side} has: {'; '.join(sorted(lines)[:5]):.500}. " for side, lines in sides.items() if lines
            )
            raise InvalidMessage(
                f"The sender's {name} differs from the server's. {''.join(said)}Run the same declaration on both."
            )
        return codec


def _decoded(data: bytes | msgspec.Raw, kind: Any) -> Any:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"The body is not one that a Publisher of this release sends: {error}.") from None


def _restored(codec: Codec, op: str, items: list[bytes], versions: list[bytes]) -> list[Any]:
    """Messages, deletions or keys."""
    values: list[Any] = []
    width = len(codec.field_names if op == "put" else codec.declared.key)
    lengths = (width, width + 1) if op == "put" and isinstance(codec.record, Model) else (width,)  # with its notes
    try:
        for item in items:
            value = unpack_foreign(item, MAX_VALUES)
            if (op == "put" or width > 1) and not (type(value) is list and len(value) in lengths):
                raise ValueError(f"it is no array of {width} values")
            values.append(value)
        if op == "put":
            return codec.objects(values)
        keys = codec.typed_keys(values)
        if list(map(pack, codec.keys(keys))) != items:
            raise ValueError("its key is not as frames hold it")
        if op in ("register", "cancel"):
            return keys
        given = [_version(codec, packed) for packed in versions] or [None] * len(keys)
        return [Deletion(codec.name, key, version) for key, version in zip(keys, given, strict=True)]
    except InvalidMessage:
        raise
    except OverflowError as error:
        raise MessageTooLarge(f"A {codec.name} is too large: {error}; split it.", len(values) % len(items)) from None
    except Exception as error:  # neither msgpack nor the readers of its extensions have one class for foreign bytes
        raise InvalidMessage(f"A {codec.name} cannot be read: {error!r:.100}.", len(values) % len(items)) from None


def _version(codec: Codec, packed: bytes) -> Any:
    declared, version = codec.declared, unpack_foreign(packed, 0)
    if not (declared.version and declared.scale and type(version) in (int, str)):
        raise ValueError("its version is not as frames hold it")
    return value_of(codec.fields[declared.version], declared.scale, version)
