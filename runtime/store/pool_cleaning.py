"""Takes what is left of settled messages out of a local pool's live records, in slices.

Only the ledger's one writer may do that. So while a cluster runs, others `ask` its deferral actor, which does a slice
after each step. A cleaning that is cut short has done no harm, and begins again.
"""

from collections.abc import Iterator
from typing import NamedTuple

from restante.runtime.ledger import hints, waiters
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.store.journal import Journal
from restante.runtime.store.lmdb_file import LmdbFile, Txn
from restante.runtime.store.local_pool import LEDGER, META
from restante.runtime.store.shedding import Shedding

_KEY = "cleaning"
_WORK_A_SLICE = 4096  # keys
_LISTS_A_PAGE = 1024


class Progress(NamedTuple):
    asked: int = 0  # counts the requests
    answered: int = 0
    error: str = ""  # of the last answer

    @property
    def is_wanted(self) -> bool:
        return self.answered < self.asked


def progress(txn: Txn) -> Progress:
    return Progress(*META.get(txn, _KEY, ()))


def ask(pool: LmdbFile) -> int:
    """Returns the request's number."""
    with pool.write() as txn:
        before = progress(txn)
        META.put(txn, _KEY, before._replace(asked=before.asked + 1))
    return before.asked + 1


def answer(pool: LmdbFile, request: int, error: str = "") -> None:
    with pool.write() as txn:
        META.put(txn, _KEY, progress(txn)._replace(answered=request, error=error))


class PoolCleaning:
    """After an error the ledger has to be loaded again."""

    def __init__(self, pool: LmdbFile, journal: Journal, shedding: Shedding) -> None:
        self._pool = pool
        self._journal = journal
        self._shedding = shedding
        self._work = self._all_work()

    def advance(self) -> bool:
        """Does one slice, and commits it. Returns whether there is more."""
        journal, room = self._journal, _WORK_A_SLICE
        if journal.is_checkpointing or journal.fullness() >= 1:
            with self._pool.write() as txn:
                journal.checkpoint(txn)
            return True
        with self._pool.read(buffers=True) as journal.txn:
            while room > 0 and (work := next(self._work, None)) is not None:
                room -= work + 1
        effects = journal.ledger.take_effects()
        if (record := journal.record_of(effects)) is not None or self._shedding.rewritten:
            with self._pool.write() as txn:
                journal.commit(txn, effects, record or b"")
                self._shedding.commit(txn)
        return room <= 0

    def _all_work(self) -> Iterator[int]:
        journal, start = self._journal, b""
        yield from self._flush()  # so that the table has every waiter list
        while True:
            lists, following = LEDGER["waiters"].page(journal.txn, start, _LISTS_A_PAGE)
            for parent, _ in lists:
                yield from waiters.drop_settled(journal.ledger, ObjectId(parent))
            if following is None:
                break
            start = following
        yield from hints.drop_settled(journal.ledger)
        yield from self._shedding.thoroughly(lambda: journal.txn)
        yield from self._flush()

    def _flush(self) -> Iterator[int]:
        yield _WORK_A_SLICE  # ends the slice, which commits its changes
        self._journal.flush()
        yield _WORK_A_SLICE
