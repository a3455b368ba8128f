"""Gives the messages of a batch to users' code: a handler, or the route's filter."""

from contextvars import copy_context
from itertools import filterfalse
from typing import Any

from restante.runtime.faults import calling
from restante.runtime.faults.text import error_trace
from restante.runtime.ledger.batches import Batch, MessageBatch
from restante.runtime.ledger.outcomes import FailedFilter, NeedsObjects, Outcome, PassedFilter, Raised
from restante.runtime.ledger.records import Kind
from restante.runtime.messages.frames import DELETE
from restante.runtime.stages.processing.call_context import CallContext
from restante.runtime.stages.processing.job import Job, Span
from restante.runtime.stages.processing.referrers import blocked_by, mapped_referrers
from restante.runtime.stages.processing.worker_context import WorkerContext
from restante.topology.errors import MissingParent, Reject, UsageError
from restante.topology.functions import is_async
from restante.topology.receivers import Handler, Receiver


def handler_of(receiver: Receiver, batch: Batch) -> Handler:
    on = "delete" if batch.op == DELETE else "put"

    def refuse(message: Any, ctx: Any) -> None:
        way_out = f"declare @receiver.handler({batch.name}, on={on!r}) and retry, or discard it"
        raise Reject(f"No handler takes this; {way_out}.")

    return receiver.handlers.get((batch.name, on)) or Handler(refuse, False, receiver.policy)


class HandlerJob(Job):
    def __init__(self, worker_context: WorkerContext, batch: MessageBatch) -> None:
        super().__init__(worker_context, batch, as_objects=True)
        handler = handler_of(worker_context.receiver, batch)
        self._function, self._timeout = handler.function, handler.policy.timeout
        self._is_async = is_async(handler.function)
        if worker_context.target and not self._is_async:
            self._function = worker_context.target.wrapped(self._function)
        self.doing = f"handle {getattr(handler.function, '__name__', batch.name)}"
        self._may_be_blocked = batch.op == DELETE and bool(worker_context.receiver.tables)
        self._blocked: dict[int, Outcome] | None = None  # deletes that rows refer to, in this transaction
        self.in_bulk = handler.batch
        self.divisible = not (handler.policy.delivery and handler.policy.delivery.may_lose)
        if self.in_bulk and self.runnable:  # ctx.source has one answer
            source = self.label(self.runnable[0]).source
            if any(origin.label.source != source for origin in self.origins.values()):
                self.runnable = [at for at in self.runnable if self.label(at).source == source]

    def call(self, span: Span, repeated: bool) -> dict[int, Outcome] | None:
        blocked = self._blocked_among(span) if self._may_be_blocked else None
        if blocked and not (span := list(filterfalse(blocked.__contains__, span))):
            return blocked
        if repeated:
            self.read_again(span)
        values, ctx, variables = self.values, CallContext(self, span, repeated), copy_context()
        given = list(map(values.__getitem__, span)) if self.in_bulk else values[span[0]]
        try:
            if self._is_async:
                self.worker_context.wait_for(ctx.call_async, self._function, given, timeout=self._timeout)
            else:
                calling.call_within(variables, self._function, (given, ctx))
            if ctx.open_session is not None:
                calling.call_within(variables, ctx.open_session.flush, ())  # its listeners belong to the call
        finally:
            ctx.has_ended = True
            if ctx.open_session is not None:
                ctx.open_session.abandon()
        if ctx.memos or ctx.follow_ups:
            self._keep(span, ctx)
        return blocked

    def _blocked_among(self, span: Span) -> dict[int, Outcome]:
        if self._blocked is None:
            assert self.worker_context.target
            found = mapped_referrers(self, self.worker_context.target, self.runnable)
            self._blocked = {at: blocked_by(obstacles) for at, obstacles in found.items()}
        return {at: self._blocked[at] for at in span if at in self._blocked}

    async def call_concurrently(self, at: int) -> None:
        ctx = CallContext(self, (at,), False)
        try:
            await calling.call_async(self._function, self.values[at], ctx)
        finally:
            ctx.has_ended = True
        self._keep((at,), ctx)

    def _keep(self, span: Span, ctx: CallContext) -> None:
        self.memos.update(ctx.memos)
        self.remembered.update({self.batch.object_ids[at]: value for at, value in ctx.memos.items()})
        if ctx.follow_ups:
            self.follow_ups[span[0]] = list(ctx.follow_ups)

    def forget_calls(self) -> None:
        self.memos, self.follow_ups, self.remembered, self._blocked = {}, {}, {}, None

    def forget_call(self, span: Span) -> None:
        for at in span:
            self.follow_ups.pop(at, None)
        if [self.memos.pop(at) for at in span if at in self.memos]:
            self.remembered = {self.batch.object_ids[at]: memo for at, memo in self.memos.items()}

    def explain(self, error: BaseException, position: int) -> Outcome | None:
        if self._blocked and position in self._blocked:  # it had no part in the call
            return self._blocked[position]
        if not isinstance(error, MissingParent):
            return None
        try:
            codec = self.context.codecs[error.cls]
            parent = self.object_id(codec.name, codec.keys([error.key])[0], position)
        except UsageError as misuse:
            text = f"MissingParent names no object: {misuse}"
            return Raised(text, Kind.MISSING_PARENT, error_trace(error))
        return NeedsObjects("The handler needs {}", Kind.MISSING_PARENT, objects=(parent,))


class FilterJob(Job):
    """Asks the route's filter again about messages for which it raised, or hung, during routing."""

    doing = "filter"

    def __init__(self, worker_context: WorkerContext, batch: MessageBatch) -> None:
        super().__init__(worker_context, batch, as_objects=True)

    def call(self, span: Span, repeated: bool) -> dict[int, Outcome]:
        (at,) = span
        routes = self.context.layout.routes.get((self.label(at).source, self.batch.name), ())
        filters = [route.where for route in routes if route.receiver is self.worker_context.receiver and route.where]
        if repeated:
            self.read_again(span)
        passes = all(calling.call(where, self.values[at]) for where in filters)
        return {at: PassedFilter() if passes else FailedFilter()}
