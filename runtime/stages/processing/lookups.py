"""Asks the target for parents that may have been there before Restante, and for what else would end a wait."""

import time
from collections import defaultdict
from collections.abc import Container
from contextlib import suppress

from restante.runtime.faults import calling
from restante.runtime.faults.logs import log
from restante.runtime.faults.text import error_line, error_trace
from restante.runtime.ledger.batches import LookupBatch, Report
from restante.runtime.ledger.outcomes import Outcome, Outdated
from restante.runtime.ledger.queues import TimerKind
from restante.runtime.messages.frames import DELETE
from restante.runtime.messages.scales import version_of_cell
from restante.runtime.ports.target import Fault
from restante.runtime.stages.processing.call_context import LookupContext
from restante.runtime.stages.processing.worker_context import WorkerContext
from restante.topology.errors import TopologyError, Unavailable
from restante.topology.functions import is_async


def look_up(worker_context: WorkerContext, batch: LookupBatch) -> Report:
    began, receiver = time.perf_counter(), worker_context.receiver
    answers: dict[int, bool | None] = {}
    memos: dict[int, bytes] = {}
    by_class: dict[str, list[int]] = defaultdict(list)
    for at, object_id in enumerate(batch.object_ids):
        by_class[object_id.name].append(at)
    if worker_context.heartbeat.interrupted and worker_context.heartbeat.interrupted.batch == batch.id:
        log.error("A lookup of %s ended its worker, so none of them counts as found.", " and ".join(by_class))
        by_class.clear()
    if worker_context.target:
        worker_context.target.begin_reading()
    if by_class and batch.fired.queue.kind is TimerKind.COMPARE:
        return Report(batch.id, _row_versions(worker_context, batch), time.perf_counter() - began)
    for name, positions in by_class.items():
        if batch.op == DELETE:
            answers |= _free_deletes(worker_context, batch)
        elif name in receiver.finders:
            answers |= {at: _exists(worker_context, batch, at, memos) for at in positions}
        elif worker_context.target and name in receiver.tables:
            try:
                keys = worker_context.context.codecs[name].key_rows([batch.object_ids[at].key for at in positions])
                rows = set(worker_context.target.find(receiver.tables[name], keys))
                answers |= {position: at in rows for at, position in enumerate(positions)}
            except Exception as error:
                _forgive(worker_context, name, error)
    found = [at for at, is_there in answers.items() if is_there]
    unanswered = [at for at in range(len(batch.object_ids)) if answers.get(at) is None]
    return Report(batch.id, {}, time.perf_counter() - began, found=found, memos=memos, unanswered=unanswered)


def _row_versions(worker_context: WorkerContext, batch: LookupBatch) -> dict[int, Outcome]:
    """A version that cannot be read is left for the message to fail on, when that runs."""
    found: dict[int, Outcome] = {}
    target, mapping = worker_context.target, worker_context.receiver.tables.get(batch.name)
    try:
        if target and mapping and (scale := mapping.message_class.scale):
            keys = worker_context.context.codecs[batch.name].key_rows([object_id.key for object_id in batch.object_ids])
            for at, cell in target.versions(mapping, keys, to_delete=False).items():
                with suppress(ValueError):
                    found[at] = Outdated(row_version=version_of_cell(scale, cell))
    except Exception as error:
        _forgive(worker_context, batch.name, error)
    return found


def _free_deletes(worker_context: WorkerContext, batch: LookupBatch) -> dict[int, bool]:
    """Whether each is free of rows that no class has. The delete itself looks again, under a lock."""
    held: Container[int] = ()
    try:
        if worker_context.target and (mapping := worker_context.receiver.tables.get(batch.name)):
            keys = worker_context.context.codecs[batch.name].key_rows([object_id.key for object_id in batch.object_ids])
            held = worker_context.target.unmapped_referrers(mapping, keys, to_delete=False)
    except Exception as error:
        _forgive(worker_context, batch.name, error)
        return {}
    return {at: at not in held for at in range(len(batch.object_ids))}


def _exists(worker_context: WorkerContext, batch: LookupBatch, at: int, memos: dict[int, bytes]) -> bool | None:
    object_id = batch.object_ids[at]
    name, key = object_id.name, object_id.key
    finder, ctx, receiver = (
        worker_context.receiver.finders[name],
        LookupContext(worker_context, object_id),
        worker_context.receiver,
    )
    if at and receiver.rate:
        with worker_context.waiting():
            worker_context.context.threads.sleep(1 / receiver.rate)
    worker_context.heartbeat.enter(batch.id, 0, 0, receiver.policy.timeout)
    try:
        (typed,) = worker_context.context.codecs[name].typed_keys([key])
        if worker_context.target:
            worker_context.target.savepoint()
        try:
            if is_async(finder):
                is_there = bool(worker_context.wait_for(ctx.call_async, finder, typed, timeout=receiver.policy.timeout))
            else:
                target = worker_context.target
                is_there = bool(calling.call(target.wrapped(finder) if target else finder, typed, ctx))
        finally:
            if ctx.open_session is not None:
                ctx.open_session.abandon()
        if worker_context.target:
            worker_context.target.undo()  # whatever it has set
    except BaseException as error:
        _forgive(worker_context, name, calling.failure(error))
        return None
    finally:
        worker_context.heartbeat.beat()
    ctx.has_ended = True
    if is_there and ctx.memos:
        memos[at] = ctx.memos[0]
    return is_there


def _forgive(worker_context: WorkerContext, name: str, error: BaseException) -> None:
    """A lookup that raises has found nothing, unless the target is away."""
    if isinstance(error, Unavailable) or (
        worker_context.target and worker_context.target.fault(error) in (Fault.OUTAGE, Fault.LOCKED)
    ):
        raise error
    worker_context.context.on_error(error)
    detail = f" {error_line(error)}" if isinstance(error, TopologyError) else f"\n{error_trace(error).rstrip()}"
    log.error("The lookup of a %s at %r raised:%s", name, worker_context.receiver.name, detail)
    if worker_context.target:
        worker_context.target.rollback()
        worker_context.target.begin_reading()
