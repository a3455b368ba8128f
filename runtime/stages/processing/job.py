"""The contents of a batch, read from the local pool, and what every way of applying them has in common."""

import hashlib
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from restante.runtime.ledger import admission
from restante.runtime.ledger.batches import CycleBatch, MessageBatch
from restante.runtime.ledger.outcomes import Outcome, Relinked, Revision
from restante.runtime.ledger.records import POSITION_BITS, POSITION_MASK, Objects
from restante.runtime.messages.frames import DELETE, PUT, FrameView, Label, ParentColumn, Version
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.quoted_secrets import without_quotes
from restante.runtime.messages.reading import read_messages
from restante.runtime.messages.trace_marks import Mark
from restante.runtime.stages.processing.worker_context import WorkerContext
from restante.runtime.store.local_pool import PooledFrame, read_frame
from restante.topology.errors import InvalidMessage, RestanteError, brief

_BYTES_A_BATCH = 8 * 2**20
_UNTRACED = nullcontext()
Span = Sequence[int]  # positions in the batch


class Origin(NamedTuple):
    """What a job keeps of a frame once the store's snapshot has ended."""

    label: Label
    numbers: Sequence[int]
    writers: Sequence[int]
    positions: Sequence[int] | Mapping[int, int]


def _by_frame(message_ids: Sequence[int], span: Span) -> dict[int, list[int]]:
    """By frame number, the positions of its messages, beginning with the frame of the first."""
    order, groups, start = sorted(span, key=message_ids.__getitem__), {}, 0
    while start < len(order):
        frame_number = message_ids[order[start]] >> POSITION_BITS
        end = bisect_left(order, (frame_number + 1) << POSITION_BITS, start, key=message_ids.__getitem__)
        groups[frame_number] = order[start:end]
        start = end
    return {number: groups[number] for number in sorted(groups, key=lambda number: min(groups[number]))}


class Job:
    """One way of applying a batch. `values` has, for each position, an object, a row, or the key of a delete."""

    in_bulk = False  # one call takes many messages
    spares_savepoint = False  # a call for the whole batch is undone with its transaction
    divisible = True  # a call that raises may be made again for fewer
    doing = ""  # names the span of a call

    def __init__(self, worker_context: WorkerContext, batch: MessageBatch, *, as_objects: bool) -> None:
        self.worker_context = worker_context
        self.context = worker_context.context
        self.batch = batch
        self.values: list[Any] = [None] * len(batch.message_ids)
        self.unfit: dict[int, Exception | Relinked] = {}  # those that get no call
        self.memos: dict[int, bytes] = {}  # these two are by position, and come from calls that succeeded
        self.follow_ups: dict[int, list[object]] = {}
        self.remembered: dict[ObjectId, bytes] = {}  # the memos again, by object
        self.versions_of_deletes: dict[int, Version | None] = {}  # by position; a put's is among its values
        self.redelivered = set(batch.redelivered)
        self.origins: dict[int, Origin] = {}  # by frame number
        self._with_secrets: dict[int, list[Any]] = {}  # by position: the message as it is stored, and as it was edited
        self._marks: dict[int, Mark] = {}  # by message id
        loaded = self._load(range(len(batch.message_ids)), as_objects)
        is_recorded = bool(worker_context.context.recorder and self._marks)
        self.traced = (
            {at for at, message_id in enumerate(batch.message_ids) if message_id in self._marks}
            if is_recorded
            else set()
        )
        is_whole = len(loaded) == len(batch.message_ids) and not self.unfit
        self.runnable = list(range(len(loaded))) if is_whole else sorted(set(loaded).difference(self.unfit))
        if len(self.runnable) < len(batch.message_ids) and (batch.ordered or isinstance(batch, CycleBatch)):
            # Nothing may overtake a message that is left out.
            whole = next((at for at, position in enumerate(self.runnable) if at != position), len(self.runnable))
            self.runnable = self.runnable[:whole] if batch.ordered else []
            self.unfit = {at: why for at, why in self.unfit.items() if at == whole or not batch.ordered}

    def call(self, span: Span, repeated: bool) -> dict[int, Outcome] | None:
        """Applies messages, except those that it returns by position."""
        raise NotImplementedError

    def explain(self, error: BaseException, position: int) -> Outcome | None:
        """What a lone message has to wait for, if that is what its error means."""
        return None

    def concealed(self, text: str, at: int) -> str:
        """The text of a message's error, without its secrets. The rows of a cycle fail together."""
        rows = [*self._with_secrets.values()] if isinstance(self.batch, CycleBatch) else self._with_secrets.get(at)
        return without_quotes(text, rows) if rows and text else text

    def forget_calls(self) -> None:
        """Drops what all calls have left, because their transaction is undone."""

    def forget_call(self, span: Span) -> None:
        """Drops what a call has left, because it has failed, perhaps only after it returned."""

    def locked(self, span: Span) -> list[int]:
        """Those that are known to need a row which another transaction has locked."""
        return []

    def read_again(self, span: Span) -> None:
        """New objects, since an earlier call may have changed those that it got."""
        self._load(span, as_objects=True)
        for why in filter(None, map(self.unfit.get, span)):
            raise why if isinstance(why, Exception) else InvalidMessage("Its parents differ each time that it is read.")

    def _load(self, span: Span, as_objects: bool) -> list[int]:
        batch = self.batch
        loaded: list[int] = []
        room = _BYTES_A_BATCH
        with self.context.pool(self.worker_context.receiver.name).read(buffers=True) as txn:
            for frame_number, positions in _by_frame(batch.message_ids, span).items():
                try:
                    frame = read_frame(txn, batch.frame_ids[frame_number])
                    self._read(frame_number, frame, positions, as_objects)
                except RestanteError as error:
                    self.unfit.update(dict.fromkeys(positions, error.with_traceback(None)))
                    continue
                loaded += positions
                room -= len(frame.view.data) * len(positions) // frame.view.count
                if room < 0 and not isinstance(batch, CycleBatch):
                    break
        return loaded

    def _read(self, frame_number: int, pooled: PooledFrame, positions: list[int], as_objects: bool) -> None:
        frame, stored_at = pooled
        if as_objects:  # a row needs only its payload, which has a checksum of its own, and a call its number too
            frame.verified()
        batch, codec = self.batch, self.context.codecs[frame.label.name]
        message_ids, values = batch.message_ids, self.values
        numbers, writers = memoryview(bytes(frame.numbers)).cast("Q"), memoryview(bytes(frame.writers)).cast("I")
        self.origins[frame_number] = Origin(frame.label, numbers, writers, stored_at)
        firsts = pooled.first_positions() if frame.traces else []
        self._marks.update(
            {frame_number << POSITION_BITS | firsts[at]: Mark(*mark) for at, mark in frame.traces.items()}
        )
        if batch.op != PUT:
            deleted = [at for at in positions if self.is_delete(at)]
            keys = [batch.object_ids[at].key for at in deleted]
            for at, key in zip(deleted, codec.typed_keys(keys) if as_objects else codec.key_rows(keys)):
                values[at] = key
            if (column := frame.versions) and column.scale == codec.declared.scale:
                self.versions_of_deletes.update({at: column.versions[self._origin(at)[1]] for at in deleted})
            positions = [at for at in positions if not self.is_delete(at)]
        wanted = [message_ids[at] & POSITION_MASK for at in positions]
        if not isinstance(stored_at, range):  # the frame has shed messages
            wanted = [stored_at[first] for first in wanted]
        read = read_messages(codec, frame, wanted, as_objects=as_objects)
        if codec.has_secrets:
            stored = read_messages(None, frame, wanted, as_objects=False)
            self._with_secrets.update({at: [row] for at, row in zip(positions, stored)})
        if batch.edits or not codec.is_current(frame.label):
            read = [self._revised(frame, at, value, as_objects) for at, value in zip(positions, read)]
        for at, value in zip(positions, read):
            values[at] = value
        if any(issubclass(kind, Exception | Relinked) for kind in set(map(type, read))):
            self.unfit.update({at: values[at] for at in positions if isinstance(values[at], Exception | Relinked)})

    def _revised(self, frame: FrameView, at: int, value: Any, as_objects: bool) -> Any:
        """A message that was edited, or that older code stored and whose parents may be others now."""
        codec, message_id = self.context.codecs[frame.label.name], self.batch.message_ids[at]
        source, (_, position) = frame.label.source, self._origin(at)
        if edit := (self.batch.edits or {}).get(message_id):
            frame, position = FrameView(edit), 0
            (value,) = read_messages(codec, frame, [0], as_objects=as_objects)
            if codec.has_secrets:
                self._with_secrets[at] += read_messages(None, frame, [0], as_objects=False)
        if isinstance(value, Exception) or codec.is_current(frame.label):
            return value
        try:
            anew = codec.frame([value] if as_objects else codec.objects([value]))
        except Exception as error:
            return error.with_traceback(None)
        if anew.keys[0] != self.batch.object_ids[at].key:
            return InvalidMessage(f"Its key would now be {brief(anew.keys[0])}; discard it, and publish it again.")
        parents = self._parents_in(anew.parents, 0, source)
        if set(parents) == set(self._parents_in(frame.index.parents, position, source)):
            return value
        anew.numbers = [0]
        return Relinked(revision=Revision(anew.encode(), parents))

    def _parents_in(self, columns: Sequence[ParentColumn], position: int, source: str) -> Objects:
        own = [ParentColumn(name, [column[position]]) for name, column in columns]
        (parents,) = admission.parents(self.context.layout.plan(self.worker_context.receiver), own, source, 1)
        return parents

    def parents(self, at: int) -> Objects:
        message_id = self.batch.message_ids[at]
        if edit := (self.batch.edits or {}).get(message_id):
            return self._parents_in(FrameView(edit).index.parents, 0, self.label(at).source)
        with self.context.pool(self.worker_context.receiver.name).read(buffers=True) as txn:
            frame = read_frame(txn, self.batch.frame_ids[message_id >> POSITION_BITS])
            return self._parents_in(frame.view.index.parents, frame.position(message_id), self.label(at).source)

    def is_delete(self, at: int) -> bool:
        return self.batch.ops[at] != PUT if isinstance(self.batch, CycleBatch) else self.batch.op == DELETE

    def _origin(self, at: int) -> tuple[Origin, int]:
        """The frame of a message, and its position there."""
        origin = self.origins[(message_id := self.batch.message_ids[at]) >> POSITION_BITS]
        return origin, origin.positions[message_id & POSITION_MASK]

    def label(self, at: int) -> Label:
        return self.origins[self.batch.message_ids[at] >> POSITION_BITS].label

    def number(self, at: int) -> int:
        origin, position = self._origin(at)
        return origin.numbers[position]

    def may_have_run(self, at: int) -> bool:
        return self.batch.message_ids[at] in self.redelivered or self.number(at) <= self.worker_context.restored

    def idempotency_key(self, at: int) -> str:
        origin, position = self._origin(at)
        unique = origin.writers[position] << 64 | origin.numbers[position]
        identity = (self.worker_context.receiver.name, origin.label.source, origin.label.epoch, unique)
        return hashlib.blake2b(repr(identity).encode(), digest_size=16).hexdigest()

    def object_id(self, name: str, key: Any, at: int) -> ObjectId:
        """Another object, as the ledger names it for the message at this position."""
        per_source = self.context.app.classes[name].scope == "source"
        return ObjectId.of(name, key, self.label(at).source if per_source else None)

    def tracing(self, span: Span) -> AbstractContextManager[Any]:
        """The spans of one call, if it is for any traced message."""
        recorder, message_ids, marks = self.context.recorder, self.batch.message_ids, self._marks
        if not (recorder and (traced := sorted(self.traced.intersection(span)))):
            return _UNTRACED
        calls = [(marks[message_ids[at]], self.number(at), self.batch.object_ids[at]) for at in traced]
        return recorder.attempt(calls, self.worker_context.receiver.name, self.doing, len(span))

    def trace_failure(self, at: int, kind: str) -> None:
        """A traced message shows its failure in its own trace. Any other gets one."""
        message_id, recorder = self.batch.message_ids[at], self.context.recorder
        if recorder and message_id not in self._marks and message_id >> POSITION_BITS in self.origins:
            recorder.failed(
                "process", self.batch.object_ids[at], self.worker_context.receiver.name, kind, self.number(at)
            )
