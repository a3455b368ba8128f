"""The two ways on which a cancel commits before the node's store has it: a handler's call, and the SQL outbox."""

import math
from dataclasses import dataclass

from restante.runtime.ledger.batches import read_report
from restante.runtime.scheduling.pauses import Pause
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.firing import Held
from restante.runtime.stages.formation.feeds import Feeds
from restante.runtime.store import cancelling, local_pool
from restante.runtime.store.local_pool import CRASH_REPORTS, FOLLOW_UPS, REPORTS
from restante.runtime.store.node import FEEDS, FeedState
from restante.runtime.store.outbox import Outbox
from restante.topology.sources import OUTBOX_FEED

_POLL_SECONDS = 0.02
_QUIET_SECONDS = 5.0  # for which due messages wait before `status` says so


class ThroughSqlOutbox:
    def __init__(self, context: NodeContext, feeds: Feeds, outbox: Outbox) -> None:
        self._context = context
        self._feeds = feeds
        self._outbox = outbox

    def rests_until(self) -> float:
        return 0.0

    def forget(self) -> None:
        """Each `catch_up` reads to the end anew."""

    def catch_up(self, due: float) -> float | None:
        context, source = self._context, self._outbox.source
        began = context.clock()
        self._require_feed()  # one that has failed keeps its own pauses
        with self._outbox.overdrawing():
            formed = self._feeds.catch_up(OUTBOX_FEED)
        for name in formed or ():
            context.folder.ring(context.layout.sending.worker_for((source, name)))
        if formed is None:
            self._require_feed()
            return None
        return began

    def _require_feed(self) -> None:
        with self._context.node.read() as txn:
            state = FeedState(*FEEDS.get(txn, (self._outbox.source, OUTBOX_FEED), ()))
        if state.failures:
            raise Held(self._outbox.source, f"its SQL outbox may hold a cancel, and cannot be read. {state.error}")


@dataclass
class _Round:
    """A wait for the cancels that had committed when it began: first to reach the pool, and then to leave it."""

    began: float
    messages: dict[int, set[int]]  # by open batch: those whose calls may have cancelled
    last_follow_up: int | None = None  # in the pool, once those messages were concluded
    is_over: bool = False


class ThroughFollowUps:
    def __init__(self, context: NodeContext, receiver: str) -> None:
        self._context = context
        self._receiver = receiver
        self._round: _Round | None = None

    def rests_until(self) -> float:
        if self._round and not self._is_over(self._round) and self._is_quiet(self._round):
            return self._context.clock() + _POLL_SECONDS
        return 0.0

    def forget(self) -> None:
        self._round = None

    def catch_up(self, due: float) -> float | None:
        now = self._context.clock()
        if not (self._round and due <= self._round.began <= now):
            self._round = _Round(now, self._cancelling())
        if self._is_over(current := self._round):
            self._round = None  # its time would vouch for later cancels if the clock went back and forth
            return current.began
        if self._is_quiet(current):
            return None
        where = "a batch that is not concluded" if current.messages else "follow-ups that have not been moved"
        raise Held(self._receiver, f"a cancel may be in {where} yet. Look at that receiver and its target.")

    def in_the_pool_until(self) -> float:
        """A time before which every cancel has been concluded, for the worker that moves follow-ups.

        It waits for one set of batches at a time, so that new ones cannot keep it waiting for ever.
        """
        now = self._context.clock()
        if not (self._round and self._round.began <= now):
            self._round = _Round(now, self._cancelling())
        self._is_over(current := self._round)
        if current.messages:
            return -math.inf
        self._round = None
        return current.began

    def _is_quiet(self, current: _Round) -> bool:
        return Pause.of(_QUIET_SECONDS, current.began).holds(self._context.clock())

    def _cancelling(self) -> dict[int, set[int]]:
        """A crash report counts too: the calls that it gives as applied are never made again."""
        with self._context.node.read() as txn:
            noted = cancelling.batches(txn, self._receiver)
        with self._context.pool(self._receiver).read() as pool:
            keys = local_pool.open_batches(pool)
            found = {
                key.batch_id: set(local_pool.open_batch(pool, key).message_ids) for key in keys if key.batch_id in noted
            }
        with self._context.report_store(self._receiver).read() as txn:
            for batch_id, _ in keys:
                for table in (CRASH_REPORTS, REPORTS):
                    if (stored := table.get(txn, batch_id)) and (own := cancelling.messages_in(read_report(stored))):
                        found.setdefault(batch_id, set()).update(own)
        return found

    def _is_over(self, current: _Round) -> bool:
        if current.is_over:
            return True
        with self._context.pool(self._receiver).read() as txn:
            current.messages = {
                key.batch_id: own
                for key in local_pool.open_batches(txn)
                if (own := current.messages.get(key.batch_id))
                and not own.isdisjoint(local_pool.open_batch(txn, key).message_ids)
            }
            if current.messages:
                return False
            if current.last_follow_up is None:
                current.last_follow_up = FOLLOW_UPS.before(txn, "", 2**64 - 1) or 0
            current.is_over = FOLLOW_UPS.before(txn, "", current.last_follow_up + 1) is None
        return current.is_over
