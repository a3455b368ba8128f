"""Moves follow-ups, the messages that handlers published, from their receiver's local pool to the outbox.

The pool and the outbox are two files, so no transaction covers both. The outbox commits first, together with the number
of the last entry that it has taken. After a crash between the two commits, that number keeps the move from repeating.
"""

from collections.abc import Iterable
from contextlib import nullcontext

from restante.runtime.messages.drafts import Draft, regrouped
from restante.runtime.messages.frames import FULL_BYTES, MAX_MESSAGES
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.formation.cancel_paths import ThroughFollowUps
from restante.runtime.store import schedule
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.local_pool import FOLLOW_UPS
from restante.runtime.store.node import META
from restante.runtime.store.outbox import Outbox
from restante.runtime.store.records import Entry


def _within_a_frame(entries: Iterable[Entry]) -> list[Entry]:
    taken, messages, size = [], 0, 0
    for entry in entries:
        taken.append(entry)
        messages, size = messages + entry.messages, size + sum(len(data) for data, _ in entry.value)
        if messages >= MAX_MESSAGES or size >= FULL_BYTES:
            break
    return taken


class FollowUps:
    def __init__(self, context: NodeContext, outbox: Outbox) -> None:
        self._context = context
        self._outbox = outbox
        self._pool = context.pool(outbox.source)
        self._cancels = ThroughFollowUps(context, outbox.source)
        self._streams = [(source, name) for source, name in context.layout.routes if source == outbox.source]

    def due(self, txn: Txn) -> dict[str, float]:
        """Follow-ups never pause, so each lane that has any is due at once."""
        with self._pool.read() as own:
            return dict.fromkeys(FOLLOW_UPS.totals(own), 0)

    def run(self, lane: str) -> set[str]:
        cursor_key = ("follow-ups", self._outbox.source)
        with self._context.node.read() as txn:
            taken = META.get(txn, cursor_key, 0)
            due = schedule.next_due(txn, self._streams)
        now = self._context.clock()
        are_awaited = due is not None and due <= now  # by messages that they may cancel
        cancels_known = self._cancels.in_the_pool_until() if are_awaited else now
        with self._pool.read() as txn:
            entries = _within_a_frame(FOLLOW_UPS.entries(txn, lane))
            # A move that was cut short has left its last entry in the pool. If that entry is not there, the number is
            # ignored: the move was completed, or the pool was restored and uses its numbers again.
            last = next(FOLLOW_UPS.entries(txn, lane, taken - 1), None)
            taken = taken if last and last.number == taken else 0
        room = self._outbox.overdrawing() if are_awaited else nullcontext()
        with room, self._outbox.knowing_cancels(cancels_known), self._context.node.write() as txn:
            drafts = regrouped(
                [Draft.restored(*one) for entry in entries if entry.number > taken for one in entry.value]
            )
            self._outbox.append(txn, drafts, self._context.clock())
            META.put(txn, cursor_key, max(taken, entries[-1].number))
        with self._pool.write() as txn:
            FOLLOW_UPS.remove(txn, lane, entries)
        if (firer := schedule.worker_for(self._context.layout, self._outbox.source)).number:  # another worker
            self._context.folder.ring(firer)
        return {draft.frame.label.name for draft in drafts}
