"""Moves what handlers published from their receiver's local pool to the outbox, once.

They are in two files, so the outbox commits first, together with the number of the last entry that it has taken.
"""

from restante.runtime.drafts import Draft, regrouped
from restante.runtime.frames import MAX_MESSAGES
from restante.runtime.site import Site
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.local_pool import FOLLOW_UPS
from restante.runtime.store.node import META, Outbox


class FollowUps:
    def __init__(self, site: Site, outbox: Outbox) -> None:
        self._site = site
        self._outbox = outbox
        self._pool = site.pool(outbox.source)

    def due(self, txn: Txn) -> dict[str, float]:
        with self._pool.read() as own:
            return dict.fromkeys(FOLLOW_UPS.totals(own), 0)

    def run(self, lane: str) -> set[str]:
        cursor = ("follow-ups", self._outbox.source)
        with self._pool.read() as txn:
            entries = FOLLOW_UPS.first(txn, lane, MAX_MESSAGES)
        with self._site.node.write() as txn:
            # Only the last move can have been cut short, so a number that is not here says nothing of these.
            taken = META.get(txn, cursor, 0)
            taken = taken if any(entry.number == taken for entry in entries) else 0
            drafts = regrouped(
                [Draft.restored(*one) for entry in entries if entry.number > taken for one in entry.value]
            )
            self._outbox.append(txn, drafts, self._site.clock())
            META.put(txn, cursor, entries[-1].number)
        with self._pool.write() as txn:
            FOLLOW_UPS.remove(txn, lane, entries)
        return {draft.frame.label.name for draft in drafts}
