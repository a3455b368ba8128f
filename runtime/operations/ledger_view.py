"""A look at a receiver's ledger and frames from outside its actor. It sees the last commit and blocks nobody."""

from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.records import Head, frame_number_of
from restante.runtime.messages.frames import FrameView, Key
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.packing import named_row, pack
from restante.runtime.messages.reading import read_messages
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import local_pool, node
from restante.runtime.store.damage import naming_damage
from restante.runtime.store.journal import Journal
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.records import Blobs
from restante.topology.errors import DamagedRecord, InvalidMessage


class Payload(NamedTuple):
    fields: dict[str, Any]
    is_current: bool  # the fields mean what they do in the class's present revision


class LedgerView:
    def __init__(self, context: NodeContext, receiver: str, txn: Txn) -> None:
        self._context = context
        self.txn = txn
        self.receiver = receiver
        self.ledger: Ledger = Journal(
            txn, context.layout.plan(context.app.receivers[receiver]), is_only_read=True
        ).ledger

    def pooled(self, frame_number: int) -> local_pool.PooledFrame:
        """Raises DamagedRecord if the frame is gone."""
        frame = self.ledger.frames.get(frame_number)
        return local_pool.read_frame(self.txn, frame.frame_id if frame else 0)

    def frame_of(self, message_id: int) -> tuple[FrameView, int]:
        frame = self.pooled(frame_number_of(message_id))
        return FrameView(bytes(frame.view.data)), frame.position(message_id)

    def payload(self, name: str, head: Head) -> Payload | None:
        """The message's fields, upgraded if they can be. None if it has none that can be read."""
        try:
            frame, at = (FrameView(head.note.edited), 0) if head.note.edited else self.frame_of(head.message_id)
        except DamagedRecord:
            return None
        codec = self._context.codecs[name] if name in self._context.app.classes else None
        if codec and frame.label.revision != codec.declared.revision:
            (message,) = read_messages(codec, frame, [at], as_objects=True)
            if not isinstance(message, Exception):
                with suppress(InvalidMessage):
                    frame, at = FrameView(replace(codec.frame([message]), numbers=[0]).encode()), 0
        (row,) = read_messages(None, frame, [at], as_objects=False)
        is_current = codec is not None and frame.label.revision == codec.declared.revision
        return None if isinstance(row, Exception) else Payload(named_row(frame.label.fields, row), is_current)

    def unadmitted(self, object_ids: Iterable[ObjectId]) -> set[ObjectId]:
        return unadmitted(self._context, self.receiver, object_ids, self.txn)


def unadmitted(
    context: NodeContext, receiver: str, object_ids: Iterable[ObjectId], pool: Txn | None = None
) -> set[ObjectId]:
    """Those that have a message which is on its way to the receiver's ledger. One on another node has no `pool`."""
    wanted: dict[str, dict[Key, list[ObjectId]]] = {}
    for object_id in object_ids:
        wanted.setdefault(object_id.name, {}).setdefault(object_id.key, []).append(object_id)
    return {
        object_id
        for source, name, txn, frames, frame_key in (_frames_for(context, receiver, wanted, pool) if wanted else ())
        for key in _keys_among(txn, frames, frame_key, wanted[name])
        for object_id in wanted[name][key]
        if object_id.source in (None, source)
    }


def _frames_for(
    context: NodeContext, receiver: str, names: Container[str], pool: Txn | None
) -> Iterator[tuple[str, str, Txn, Blobs, object]]:
    """Each with its source and class."""
    with naming_damage(context.node.path), context.node.read(buffers=True) as upstream:
        for each in node.backlogs(upstream, context.layout.routes):
            for entry in each.entries if each.receiver == receiver and each.name in names else ():
                yield each.source, each.name, upstream, node.FRAMES, (each.source, each.name, entry.number)
    if pool:
        for source, name in local_pool.ARRIVALS.totals(pool):
            for entry in local_pool.ARRIVALS.entries(pool, (source, name)) if name in names else ():
                yield source, name, pool, local_pool.FRAMES, entry.number


def _keys_among(txn: Txn, frames: Blobs, frame_key: object, keys: Mapping[Key, object]) -> set[Key]:
    try:
        frame = FrameView(frames.get(txn, frame_key))
        if len(keys) == 1 and pack(*keys) not in frame.packed_index:  # which spares unpacking it
            return set()
        return keys.keys() & frame.index.keys
    except DamagedRecord:
        return set()


@contextmanager
def view(context: NodeContext, receiver: str) -> Iterator[LedgerView]:
    with naming_damage((pool := context.pool(receiver)).path), pool.read(buffers=True) as txn:
        yield LedgerView(context, receiver, txn)
