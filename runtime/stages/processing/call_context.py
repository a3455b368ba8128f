"""What handlers and `exists` functions get as `ctx`."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime, timedelta
from types import MappingProxyType
from typing import Any

from restante.runtime.faults import calling
from restante.runtime.messages.drafts import Draft, Drafter
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.packing import unpack_values
from restante.runtime.messages.timing import due_time
from restante.runtime.messages.values import pack_value
from restante.runtime.ports.target import Target
from restante.runtime.stages.processing.job import Job, Span
from restante.runtime.stages.processing.worker_context import WorkerContext
from restante.runtime.store.local_pool import MEMOS
from restante.topology.errors import InvalidMessage, Reject, UsageError

MAX_MEMO_BYTES = 2**16


class LookupContext:
    """The context of `exists`, which has an object and no message."""

    # Most calls use none of these, and then pay for none.
    memos: Mapping[int, bytes] = MappingProxyType({})  # by position
    follow_ups: Sequence[object] = ()
    open_session: Any = None
    has_ended = False
    _async_db: Any = None
    _async_session: Any = None

    def __init__(self, worker_context: WorkerContext, object_id: ObjectId) -> None:
        self._worker_context = worker_context
        self._object_id = object_id

    def _target(self) -> Target:
        if self._worker_context.target is None:
            raise Reject(
                f"Receiver {self._worker_context.receiver.name!r} has no database for ctx to use; add database=URL."
            )
        return self._worker_context.target

    async def call_async(self, function: Callable[[Any, Any], Awaitable[Any]], given: Any) -> Any:
        """Calls an `async def` function with this context."""
        if self._worker_context.target is None:
            return await function(given, self)
        async with self._worker_context.target.async_db() as self._async_db:
            try:
                result = await calling.call_async(function, given, self)
                if self._async_session is not None:
                    await self._async_session.finish()
                return result
            finally:
                if self._async_session is not None:
                    await self._async_session.abandon()

    @property
    def db(self) -> Any:
        return self._async_db or (self._worker_context.target or self._target()).db

    @property
    def session(self) -> Any:
        if self._async_db:
            if self._async_session is None:
                self._async_session = self._target().async_session(self._async_db)
            return self._async_session
        if self.open_session is None:
            self.open_session = self._target().session()
        return self.open_session

    @property
    def resource(self) -> Any:
        if self._worker_context.receiver.opener is None:
            raise Reject(
                f"Receiver {self._worker_context.receiver.name!r} has no ctx.resource; declare @receiver.lifespan."
            )
        return self._worker_context.resource

    @property
    def source(self) -> str:
        if (source := self._object_id.source) is None:
            raise Reject(f"exists({self._object_id.name}) has no ctx.source, since the class lacks scope='source'.")
        return source

    def _position(self, message: Any) -> int:
        return 0

    def _recent(self, object_id: ObjectId) -> bytes | None:
        return None

    def _refuse_late(self, method: str) -> None:
        if self.has_ended:
            raise UsageError(
                f"ctx.{method}() was called after its call had ended, so nothing would keep it. "
                "Wait for the task or thread before the function returns."
            )

    def remember(self, value: Any, message: Any = None) -> None:
        self._refuse_late("remember")
        packed = pack_value("The value of ctx.remember()", value)
        if len(packed) > MAX_MEMO_BYTES:
            raise InvalidMessage(
                f"ctx.remember() got {len(packed):,} bytes, and the limit is 64 KiB; keep just the id."
            )
        memos = self.memos if isinstance(self.memos, dict) else {}
        memos[self._position(message)] = packed
        self.memos = memos

    def lookup(self, cls: type | str, key: Any) -> Any:
        context = self._worker_context.context
        codec = context.codecs[cls]
        if key is None:
            return None
        object_id = ObjectId.of(
            codec.name, codec.keys([key])[0], self.source if codec.declared.scope == "source" else None
        )
        if (packed := self._recent(object_id)) is None:
            with context.pool(self._worker_context.receiver.name).read() as txn:
                packed = MEMOS.get(txn, object_id)
        return packed and unpack_values(packed)


class CallContext(LookupContext):
    _positions: dict[int, int] | None = None

    def __init__(self, job: Job, span: Span, repeated: bool) -> None:
        self._worker_context = job.worker_context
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
        return self._repeated or any(map(self._job.may_have_run, self._span))

    @property
    def source(self) -> str:
        return self._job.label(self._span[0]).source

    def _position(self, message: Any) -> int:
        if not self._job.in_bulk:
            return self._span[0]
        self._positions = self._positions or {id(self._job.values[at]): at for at in self._span}
        if id(message) not in self._positions:
            raise Reject("A batch handler must say whose value it is: ctx.remember(value, message).")
        return self._positions[id(message)]

    def _recent(self, object_id: ObjectId) -> bytes | None:
        """What this call, or an earlier one of its batch, remembered. The ledger has neither yet."""
        if self.memos and object_id == self._job.batch.object_ids[self._span[0]] and self._span[0] in self.memos:
            return self.memos[self._span[0]]
        return self._job.remembered.get(object_id)

    def publish(self, message: Any, *, at: datetime | None = None, after: timedelta | None = None) -> None:
        drafter, due = self._drafter("publish"), due_time(at, after, self._worker_context.context.clock)
        self._follow_up(drafter.drafts([message], None, due))

    def cancel(self, cls: type | str, key: Any) -> None:
        self._follow_up([self._drafter("cancel").cancel(cls, [key])])

    def _drafter(self, method: str) -> Drafter:
        self._refuse_late(method)
        source = self._worker_context.context.app.sources.get(name := self._worker_context.receiver.name)
        if not (source and source.has_follow_ups):
            raise Reject(
                f"No route leads from receiver {name!r}; add app.route(that receiver, another), or for its own "
                "messages app.route(that receiver, that receiver, classes=[...]), and retry."
            )
        return self._worker_context.drafter

    def _follow_up(self, drafts: list[Draft]) -> None:
        stored = self.follow_ups if isinstance(self.follow_ups, list) else []
        stored += [draft.stored(self._worker_context.context.clock()) for draft in drafts]
        self.follow_ups = stored
