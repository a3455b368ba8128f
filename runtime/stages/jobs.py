"""What the messages of a batch are given to: a handler, a table or a filter. Also the lookup of parents."""

import hashlib
import inspect
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from restante.runtime.frames import DELETE, PUT, UNDECIDED, FrameView, Label
from restante.runtime.logs import log
from restante.runtime.reading import read_messages
from restante.runtime.rules import admission, batches
from restante.runtime.rules.batches import Batch, Report, Trouble
from restante.runtime.rules.lifecycle import POSITION_BITS, POSITION_MASK, Obj, title
from restante.runtime.stages.calls import Job, Span, Workplace
from restante.runtime.store.local_pool import FRAMES
from restante.runtime.target import Change, Fault, Obstacle, Target
from restante.runtime.text import error_line, error_trace
from restante.topology.endpoints import Handler, Receiver
from restante.topology.errors import MissingParent, Reject, RestanteError, Unavailable, UsageError
from restante.topology.policies import Policy

_BYTES_A_BATCH = 16 * 2**20


def policy_of(receiver: Receiver, batch: Batch) -> Policy:
    return receiver.policy_for(batch.name, "delete" if batch.op == DELETE else "put")


def job_for(place: Workplace, batch: Batch) -> Job:
    if batch.op == UNDECIDED:
        return _FilterJob(place, batch)
    if batch.name in place.receiver.tables:
        return _TableJob(place, batch)
    return _HandlerJob(place, batch)


class _Messages:
    """The contents of a batch, read from the local pool: for each position an object, a row, or a key."""

    def __init__(self, place: Workplace, batch: Batch, *, as_objects: bool) -> None:
        self.place = place
        self.batch = batch
        self.values: list[Any] = [None] * len(batch.mids)
        self.unreadable: dict[int, Exception] = {}
        self._origins: dict[int, tuple[Label, Sequence[int]]] = {}
        by_turn: dict[int, list[int]] = defaultdict(list)
        for at, mid in enumerate(batch.mids):
            by_turn[mid >> POSITION_BITS].append(at)
        loaded, room = [], _BYTES_A_BATCH
        with place.site.pool(place.receiver.name).read(buffers=True) as txn:
            for turn, positions in by_turn.items():
                try:
                    frame = FrameView(FRAMES.get(txn, batch.frames[turn]))
                    self._read(turn, frame, positions, as_objects)
                except RestanteError as error:
                    self.unreadable.update(dict.fromkeys(positions, error.with_traceback(None)))
                    continue
                loaded += positions
                room -= len(frame.data) * len(positions) // frame.count
                if room < 0 and batch.kind != batches.TOGETHER:
                    break
        self.runnable = sorted(set(loaded).difference(self.unreadable) if self.unreadable else loaded)
        if len(self.runnable) < len(batch.mids) and (batch.ordered or batch.kind == batches.TOGETHER):
            # Nothing may overtake a message that is left out.
            whole = next((at for at, position in enumerate(self.runnable) if at != position), len(self.runnable))
            self.runnable = self.runnable[:whole] if batch.ordered else []
            self.unreadable = {at: error for at, error in self.unreadable.items() if at == whole or not batch.ordered}

    def _read(self, turn: int, frame: FrameView, positions: list[int], as_objects: bool) -> None:
        batch, codec = self.batch, self.place.site.codecs[frame.label.name]
        self._origins[turn] = frame.label, memoryview(bytes(frame.numbers)).cast("Q") if as_objects else ()
        if batch.op != PUT:
            deleted = [at for at in positions if self.is_delete(at)]
            keys = [batch.objs[at][1] for at in deleted]
            for at, key in zip(deleted, codec.typed_keys(keys) if as_objects else codec.key_rows(keys)):
                self.values[at] = key
            positions = [at for at in positions if not self.is_delete(at)]
        mids, values = batch.mids, self.values
        read = read_messages(codec, frame, [mids[at] & POSITION_MASK for at in positions], as_objects=as_objects)
        if batch.edits:
            for n, at in enumerate(positions):
                if edit := batch.edits.get(mids[at]):
                    (read[n],) = read_messages(codec, FrameView(edit), [0], as_objects=as_objects)
        for at, value in zip(positions, read):
            values[at] = value
        if any(issubclass(kind, Exception) for kind in set(map(type, read))):
            self.unreadable.update({at: values[at] for at in positions if isinstance(values[at], Exception)})

    def is_delete(self, at: int) -> bool:
        return bool(self.batch.extra[at] != PUT if self.batch.kind == batches.TOGETHER else self.batch.op == DELETE)

    def label(self, at: int) -> Label:
        return self._origins[self.batch.mids[at] >> POSITION_BITS][0]

    def idempotency_key(self, at: int) -> str:
        mid = self.batch.mids[at]
        label, numbers = self._origins[mid >> POSITION_BITS]
        identity = (self.place.receiver.name, label.source, label.epoch, numbers[mid & POSITION_MASK])
        return hashlib.blake2b(repr(identity).encode(), digest_size=16).hexdigest()

    def object(self, name: str, key: Any, at: int) -> Obj:
        """Another object, as the ledger names it for the message at this position."""
        per_source = self.place.site.app.classes[name].scope == "source"
        return (name, key, self.label(at).source) if per_source else (name, key)

    def explain(self, error: BaseException, position: int) -> Trouble | None:
        return None


class _BareContext:
    """The context of `exists`, which has no message."""

    def __init__(self, place: Workplace) -> None:
        self._place = place

    @property
    def db(self) -> Any:
        if self._place.target is None:
            raise UsageError(f"Receiver {self._place.receiver.name!r} has no ctx.db; give it database=URL.")
        return self._place.target.db


class _Context(_BareContext):
    def __init__(self, job: "_HandlerJob", span: Span, repeated: bool) -> None:
        self._place = job.place
        self._job = job
        self._span = span
        self._repeated = repeated

    @property
    def idempotency_keys(self) -> list[str]:
        return list(map(self._job.idempotency_key, self._span))

    @property
    def idempotency_key(self) -> str:
        if self._job.in_bulk:
            raise Reject("A batch may be cut differently next time, so it has no key; use ctx.idempotency_keys.")
        return self._job.idempotency_key(self._span[0])

    @property
    def redelivered(self) -> bool:
        return self._repeated or any(self._job.batch.mids[at] in self._job.redelivered for at in self._span)

    @property
    def source(self) -> str:
        return self._job.label(self._span[0]).source


class _HandlerJob(_Messages):
    def __init__(self, place: Workplace, batch: Batch) -> None:
        super().__init__(place, batch, as_objects=True)
        on = "delete" if batch.op == DELETE else "put"
        self._handler = place.receiver.handlers.get((batch.name, on)) or _missing_handler(batch.name, on)
        self.redelivered = set(batch.redelivered)
        self.in_bulk = self._handler.batch
        delivery = self._handler.policy.delivery
        self.divisible = not (delivery and delivery.may_lose)
        if self.in_bulk and self.runnable:  # ctx.source has one answer
            source = self.label(self.runnable[0]).source
            if any(label.source != source for label, _ in self._origins.values()):
                self.runnable = [at for at in self.runnable if self.label(at).source == source]

    def call(self, span: Span, repeated: bool) -> None:
        values = self.values
        given = [values[at] for at in span] if self.in_bulk else values[span[0]]
        result = self._handler.function(given, _Context(self, span, repeated))
        if result is not None and inspect.isawaitable(result):
            raise Reject("The handler returned something to await, so it has not done its work; make it a plain `def`.")

    def explain(self, error: BaseException, position: int) -> Trouble | None:
        if not isinstance(error, MissingParent):
            return None
        try:
            codec = self.place.site.codecs[error.cls]
            parent = self.object(codec.name, codec.keys([error.key])[0], position)
        except UsageError as misuse:
            return Trouble(
                batches.ERROR, f"MissingParent names no object: {misuse}", "MissingParent", error_trace(error)
            )
        return Trouble(batches.NEEDS, f"The handler needs {title(parent)}", "MissingParent", detail=parent)


def _missing_handler(name: str, on: str) -> Handler:
    def refuse(message: Any, ctx: Any) -> None:
        raise Reject(f"No handler takes this; declare @receiver.handler({name}, on={on!r}) and retry, or discard it.")

    return Handler(refuse, False, Policy())


class _FilterJob(_Messages):
    in_bulk = False
    divisible = True

    def __init__(self, place: Workplace, batch: Batch) -> None:
        super().__init__(place, batch, as_objects=True)

    def call(self, span: Span, repeated: bool) -> dict[int, Trouble]:
        (at,) = span
        routes = self.place.site.layout.routes.get((self.label(at).source, self.batch.name), ())
        filters = [route.where for route in routes if route.receiver is self.place.receiver and route.where]
        return {at: Trouble(batches.PASSED if all(where(self.values[at]) for where in filters) else batches.REFUSED)}


class _TableJob(_Messages):
    in_bulk = True

    def __init__(self, place: Workplace, batch: Batch) -> None:
        super().__init__(place, batch, as_objects=False)
        assert place.target
        self._target: Target = place.target
        self._tables = place.receiver.tables
        self.divisible = batch.kind != batches.TOGETHER

    def call(self, span: Span, repeated: bool) -> dict[int, Trouble] | None:
        batch, values, target = self.batch, self.values, self._target
        if batch.kind == batches.TOGETHER:
            target.apply_together(
                [Change(self._tables[batch.objs[at][0]], values[at], self.is_delete(at)) for at in span]
            )
            return None
        mapping, rows = self._tables[batch.name], list(map(values.__getitem__, span))
        if batch.op == PUT:
            target.upsert(mapping, rows, keep_order=batch.ordered)
            return None
        blocked = {span[at]: self._blocked(obstacle, span[at]) for at, obstacle in target.referrers(mapping, rows)}
        target.delete(mapping, [values[at] for at in span if at not in blocked])
        return blocked

    def _blocked(self, obstacle: Obstacle, at: int) -> Trouble:
        codec = self.place.site.codecs[obstacle.mapping.message_class.name]
        other = self.object(codec.name, codec.keys_from_target([obstacle.key])[0], at)
        return Trouble(batches.BLOCKED, f"{title(other)} {obstacle.reason}", "Blocked", detail=other)

    def explain(self, error: BaseException, position: int) -> Trouble | None:
        batch, fault = self.batch, self._target.fault(error)
        if batch.kind == batches.TOGETHER and fault is not Fault.OTHER:
            members = ", ".join(map(title, batch.objs[:8]))
            text = f"These rows block each other and cannot be applied together: {members}. {error_line(error)}"
            return Trouble(batches.ERROR, text, "MutualBlock") if fault is not Fault.REFERENCE else None
        if fault is Fault.UNIQUE and (holder := self._target.holder(self._tables[batch.name], self.values[position])):
            return self._blocked(holder, position)
        if fault is Fault.REFERENCE and batch.op == PUT and (absent := self._absent_parent(position)):
            return Trouble(batches.ABSENT, detail=absent)
        if fault is Fault.REFUSED:
            self.place.site.on_error(error)
            return Trouble(batches.ERROR, error_line(error), type(error).__name__)
        return None

    def _absent_parent(self, at: int) -> Obj | None:
        """A parent that was applied, and that somebody has removed from the target since."""
        site, receiver, mid = self.place.site, self.place.receiver, self.batch.mids[at]
        with site.pool(receiver.name).read() as txn:
            frame = FrameView(FRAMES.get(txn, self.batch.frames[mid >> POSITION_BITS]))
        columns = [(name, [column[mid & POSITION_MASK]]) for name, column in frame.index[1]]
        for refs in admission.parents(site.layout.plan(receiver), columns, frame.label.source, 1):
            for parent in refs:
                if parent[0] in self._tables and parent != self.batch.objs[at]:
                    if not self._target.find(self._tables[parent[0]], site.codecs[parent[0]].key_rows([parent[1]])):
                        return parent
        return None


def look_up(place: Workplace, batch: Batch) -> Report:
    """Asks the target for parents that may have been there before Restante."""
    began, found = time.perf_counter(), []
    by_class: dict[str, list[int]] = defaultdict(list)
    for at, obj in enumerate(batch.objs):
        by_class[obj[0]].append(at)
    if place.slot.interrupted and place.slot.interrupted.batch == batch.id:
        log.error("A lookup of %s ended its worker, so none of them counts as found.", " and ".join(by_class))
        by_class.clear()
    if place.target:
        place.target.begin_reading()
    for name, positions in by_class.items():
        codec, keys = place.site.codecs[name], [batch.objs[at][1] for at in positions]
        if finder := place.receiver.finders.get(name):
            found += [at for at, key in zip(positions, keys) if _exists(place, batch, finder, name, key)]
        elif place.target and name in place.receiver.tables:
            try:
                found += [positions[at] for at in place.target.find(place.receiver.tables[name], codec.key_rows(keys))]
            except Exception as error:
                _forgive(place, name, error)
    return Report(batch.id, {}, time.perf_counter() - began if place.target else 0.0, found=found)


def _exists(place: Workplace, batch: Batch, finder: Callable[[Any, Any], bool], name: str, key: Any) -> bool:
    place.slot.enter(batch.id, 0, 0, place.receiver.policy.timeout)
    try:
        return bool(finder(place.site.codecs[name].typed_keys([key])[0], _BareContext(place)))
    except (Exception, SystemExit) as error:
        _forgive(place, name, error)
        return False
    finally:
        place.slot.beat()


def _forgive(place: Workplace, name: str, error: BaseException) -> None:
    """A lookup that raises has found nothing, unless the target is away."""
    if isinstance(error, Unavailable) or (place.target and place.target.fault(error) is Fault.OUTAGE):
        raise error
    place.site.on_error(error)
    log.error("The lookup of a %s at %r raised:\n%s", name, place.receiver.name, error_trace(error).rstrip())
    if place.target:
        place.target.rollback()
        place.target.begin_reading()
