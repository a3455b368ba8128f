"""A look at a receiver's ledger and frames from outside its actor. It sees the last commit and blocks nobody."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from itertools import product
from typing import Any

import msgspec

from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.lifecycle import MID, NOTE, POSITION_BITS, Head
from restante.runtime.messages.codec import Codec
from restante.runtime.messages.frames import FrameView, Key
from restante.runtime.messages.keys import keys_of
from restante.runtime.messages.packing import pack
from restante.runtime.messages.reading import read_messages
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import local_pool, node
from restante.runtime.store.damage import naming_damage
from restante.runtime.store.journal import Journal
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.records import Blobs
from restante.topology.errors import DamagedRecord, InvalidMessage, UsageError, brief


class LedgerView:
    def __init__(self, context: NodeContext, receiver: str, txn: Txn) -> None:
        self._context = context
        self.txn = txn
        self.receiver = receiver
        self.ledger: Ledger = Journal(txn, context.layout.plan(context.app.receivers[receiver])).ledger

    def pooled(self, turn: int) -> local_pool.PooledFrame:
        place, *_ = self.ledger.frames.get(turn) or (0,)
        return local_pool.read_frame(self.txn, place)

    def frame_of(self, message_id: int) -> tuple[FrameView, int]:
        frame = self.pooled(message_id >> POSITION_BITS)
        return FrameView(bytes(frame.view.data)), frame.position(message_id)

    def payload(self, name: str, head: Head) -> dict[str, Any] | None:
        """The message's fields as they are stored, or None if it has none that can be read."""
        try:
            frame, at = (
                (FrameView(head[NOTE]["edited"]), 0)
                if head[NOTE] and "edited" in head[NOTE]
                else self.frame_of(head[MID])
            )
        except DamagedRecord:
            return None
        (row,) = read_messages(None, frame, [at], as_objects=False)
        return None if isinstance(row, Exception) else dict(zip(frame.label.fields, row))

    def queued_sources(self, name: str, key: Key) -> list[str]:
        """The source of each of an object's messages that the ledger has not admitted yet."""
        txn, found = self.txn, []
        with naming_damage(self._context.node.path), self._context.node.read(buffers=True) as upstream:
            for each in node.backlogs(upstream, self._context.layout.routes):
                for entry in each.entries if (each.receiver, each.name) == (self.receiver, name) else ():
                    found += [each.source] * _count(upstream, node.FRAMES, (each.source, name, entry.number), key)
        for lane in local_pool.ARRIVALS.totals(txn):
            if lane[1] == name:
                for entry in local_pool.ARRIVALS.entries(txn, lane):
                    found += [lane[0]] * _count(txn, local_pool.FRAMES, entry.number, key)
        return found


def _count(txn: Txn, frames: Blobs, place: Any, key: Key) -> int:
    try:
        frame = FrameView(frames.get(txn, place))
        return frame.index[0].count(key) if pack(key) in frame.packed_index else 0
    except DamagedRecord:
        return 0


@contextmanager
def view(context: NodeContext, receiver: str) -> Iterator[LedgerView]:
    with naming_damage((pool := context.pool(receiver)).path), pool.read(buffers=True) as txn:
        yield LedgerView(context, receiver, txn)


def parse_key(codec: Codec, text: str) -> list[Key]:
    """The keys that a person may mean: 42, ALFKI, 7,2 or ["a,b", 2]. A field of no fixed type has several readings."""
    names = codec.declared.key
    try:
        parts = [text] if len(names) == 1 else json.loads(text) if text.startswith("[") else text.split(",")
    except ValueError:
        parts = []
    readings = [_readings(codec, name, part) for name, part in zip(names, parts)]
    if len(parts) != len(names) or not all(readings):
        raise UsageError(f"{brief(text)} is no key of {codec.name}; give {','.join(names)}.")
    return [keys_of("The key", [[part] for part in key])[0] for key in product(*readings)]


def key_to_delete(codec: Codec, text: str) -> Any:
    """The one key that a program means. Where a field takes numbers and text, JSON says which; any other text is a
    number only if that is how the number is written."""
    names = codec.declared.key
    parts: Any = [text] if len(names) == 1 else text.split(",")
    is_json = False
    if text.startswith("[") and (len(names) > 1 or _is_loose(codec, names[0])):
        with suppress(ValueError, RecursionError):
            parts, is_json = json.loads(text, parse_float=Decimal), True
    return key_of_parts(codec, parts, is_json=is_json, given=text)


def key_of_parts(codec: Codec, parts: Sequence[Any], *, is_json: bool, given: str) -> Any:
    names = codec.declared.key
    values = [value for name, part in zip(names, parts) for value in _meant(codec, name, part, is_json=is_json)]
    if not len(values) == len(parts) == len(names):
        raise UsageError(f"{brief(given)} is no key of {codec.name}; give {','.join(names)}.")
    return values[0] if len(names) == 1 else tuple(values)


def _meant(codec: Codec, attribute: str, part: Any, *, is_json: bool) -> list[Any]:
    if part is None or isinstance(part, list | dict):
        return []
    text = part if isinstance(part, str) else str(part).lower() if isinstance(part, bool) else str(part)
    readings = _readings(codec, attribute, text)
    if len(readings) > 1 and isinstance(part, str) and (is_json or str(readings[0]) != part):
        return readings[1:]
    return readings[:1]


def _is_loose(codec: Codec, attribute: str) -> bool:
    kinds = codec.fields[attribute].field.kinds
    return Any in kinds or len(kinds) > 1


def _readings(codec: Codec, attribute: str, part: Any) -> list[Any]:
    field = codec.fields[attribute]
    guesses = [part]
    if isinstance(part, str) and _is_loose(codec, attribute):
        with suppress(msgspec.DecodeError):
            guesses.insert(0, msgspec.json.decode(part, type=int | float))
    readings = []
    for guess in guesses:
        try:
            readings += field.from_key([guess])
        except InvalidMessage:
            continue
    return readings


def key_text(key: Key) -> str:
    """The inverse of `parse_key`."""
    if not isinstance(key, tuple):
        return str(key)
    plain = ",".join(map(str, key))
    return plain if plain.count(",") == len(key) - 1 and not plain.startswith("[") else json.dumps(key, default=str)
