"""Gives the messages of a batch to users' code: a handler, or the route's filter."""

from contextvars import copy_context
from itertools import filterfalse
from typing import Any

from restante.runtime.faults import calling
from restante.runtime.faults.text import error_trace
from restante.runtime.ledger import batches
from restante.runtime.ledger.batches import Batch, Trouble
from restante.runtime.ledger.lifecycle import ObjectId
from restante.runtime.messages.frames import DELETE
from restante.runtime.stages.processing.call_context import CallContext
from restante.runtime.stages.processing.job import Job, Span
from restante.runtime.stages.processing.referrers import blocked_by, mapped_referrers
from restante.runtime.stages.processing.worker_context import WorkerContext
from restante.topology.endpoints import Handler, Receiver, is_async
from restante.topology.errors import MissingParent, Reject, UsageError


def handler_of(receiver: Receiver, batch: Batch) -> Handler:
    on = "delete" if batch.op == DELETE else "put"

    def refuse(message: Any, ctx: Any) -> None:
        way_out = f"declare @receiver.handler({batch.name}, on={on!r}) and retry, or discard it"
        raise Reject(f"No handler takes this; {way_out}.")

    return receiver.handlers.get((batch.name, on)) or Handler(refuse, False, receiver.policy)


class HandlerJob(Job):
    def __init__(self, place: WorkerContext, batch: Batch) -> None:
        super().__init__(place, batch, as_objects=True)
        handler = handler_of(place.receiver, batch)
        self._function, self._timeout = handler.function, handler.policy.timeout
        self._is_async = is_async(handler.function)
        self.doing = f"handle {getattr(handler.function, '__name__', batch.name)}"
        self.redelivered = set(batch.redelivered)
        self.remembered: dict[ObjectId, bytes] = {}
        self._may_be_blocked = batch.op == DELETE and bool(place.receiver.tables)
        self._blocked: dict[int, Trouble] | None = None  # deletes that rows refer to, in this transaction
        self.in_bulk = handler.batch
        self.divisible = not (handler.policy.delivery and handler.policy.delivery.may_lose)
        if self.in_bulk and self.runnable:  # ctx.source has one answer
            source = self.label(self.runnable[0]).source
            if any(origin.label.source != source for origin in self.origins.values()):
                self.runnable = [at for at in self.runnable if self.label(at).source == source]

    def call(self, span: Span, repeated: bool) -> dict[int, Trouble] | None:
        blocked = self._blocked_among(span) if self._may_be_blocked else None
        if blocked and not (span := list(filterfalse(blocked.__contains__, span))):
            return blocked
        if repeated:
            self.read_again(span)
        values, ctx, variables = self.values, CallContext(self, span, repeated), copy_context()
        given = list(map(values.__getitem__, span)) if self.in_bulk else values[span[0]]
        try:
            if self._is_async:
                self.place.wait_for(self._function, given, ctx, timeout=self._timeout)
            else:
                calling.call_within(variables, self._function, (given, ctx))
            if ctx.open_session is not None:
                calling.call_within(variables, ctx.open_session.flush, ())  # its listeners belong to the call
        finally:
            if ctx.open_session is not None:
                ctx.open_session.close()
        if ctx.memos or ctx.follow_ups:
            self._keep(span, ctx)
        return blocked

    def _blocked_among(self, span: Span) -> dict[int, Trouble]:
        if self._blocked is None:
            assert self.place.target
            found = mapped_referrers(self, self.place.target, self.runnable)
            self._blocked = {at: blocked_by(obstacles) for at, obstacles in found.items()}
        return {at: self._blocked[at] for at in span if at in self._blocked}

    async def call_concurrently(self, at: int) -> None:
        ctx = CallContext(self, (at,), False)
        await calling.call_async(self._function, self.values[at], ctx)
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

    def explain(self, error: BaseException, position: int) -> Trouble | None:
        if self._blocked and position in self._blocked:  # it had no part in the call
            return self._blocked[position]
        if not isinstance(error, MissingParent):
            return None
        try:
            codec = self.place.context.codecs[error.cls]
            parent = self.object(codec.name, codec.keys([error.key])[0], position)
        except UsageError as misuse:
            text = f"MissingParent names no object: {misuse}"
            return Trouble(batches.ERROR, text, "MissingParent", error_trace(error))
        return Trouble(batches.NEEDS, "The handler needs {}", "MissingParent", detail=[parent])


class FilterJob(Job):
    """For messages on which routing got no answer from the filter."""

    doing = "filter"

    def __init__(self, place: WorkerContext, batch: Batch) -> None:
        super().__init__(place, batch, as_objects=True)

    def call(self, span: Span, repeated: bool) -> dict[int, Trouble]:
        (at,) = span
        routes = self.place.context.layout.routes.get((self.label(at).source, self.batch.name), ())
        filters = [route.where for route in routes if route.receiver is self.place.receiver and route.where]
        if repeated:
            self.read_again(span)
        passes = all(calling.call(where, self.values[at]) for where in filters)
        return {at: Trouble(batches.PASSED if passes else batches.REFUSED)}
