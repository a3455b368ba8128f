"""Leaves nothing of settled messages in a store: first in its live records, and then in the pages of its file."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from restante.runtime.operations import action_log
from restante.runtime.scheduling.plan import Plan
from restante.runtime.scheduling.pool import Worker
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import local_pool, node, opening, pool_cleaning
from restante.runtime.store.damage import naming_damage
from restante.runtime.store.journal import Journal
from restante.runtime.store.lmdb_file import LmdbFile, Txn
from restante.runtime.store.local_pool import CRASH_REPORTS, REPORTS
from restante.runtime.store.pool_cleaning import PoolCleaning
from restante.runtime.store.rewriting import Rewritten, rewrite
from restante.runtime.store.shedding import Shedding
from restante.topology.errors import RestanteError

_PATIENCE = 600.0  # seconds for a running receiver, which cleans between its steps
_NO_ROUTES = Plan(1, {}, [0], None)


class Pool(NamedTuple):
    """A receiver's two stores."""

    receiver: str | None  # None if the topology no longer has it
    file: LmdbFile
    reports: LmdbFile

    def name(self, txn: Txn) -> str:
        return self.receiver or str(local_pool.META.get(txn, "receiver", self.file.path.name))

    def plan(self, context: NodeContext) -> Plan:
        return context.layout.plan(context.app.receivers[self.receiver]) if self.receiver else _NO_ROUTES


def pools(context: NodeContext) -> list[Pool]:
    """All that the data folder has."""
    known, found = {context.folder.pool(receiver): receiver for receiver in context.app.receivers}, []
    for path in context.folder.pools():
        if receiver := known.get(path):
            found.append(Pool(receiver, context.pool(receiver), context.report_store(receiver)))
        else:
            reports = opening.open_report_store(path.with_name(path.name.replace(".pool.", ".desk.")))
            found.append(Pool(None, opening.open_pool(path, context.app.max_bytes), reports))
    return found


@contextmanager
def if_stopped(context: NodeContext) -> Iterator[bool]:
    """Says whether no cluster is running, and in that case keeps one from starting."""
    lock = context.folder.try_lock()
    try:
        yield lock is not None
    finally:
        if lock is not None:
            os.close(lock)


def clean_stopped_pool(context: NodeContext, pool: Pool) -> None:
    """Its live records. The caller has the folder's lock."""
    with pool.file.write(is_repeatable=True):  # shows readers the last commit of a writer that was killed
        pass
    with naming_damage(pool.file.path):
        with pool.file.read() as txn:
            journal = Journal(txn, pool.plan(context))
            cleaning = PoolCleaning(pool.file, journal, Shedding(journal.ledger))
        while cleaning.advance():
            pass
    _drop_closed_reports(pool)


def _clean_running_pool(context: NodeContext, pool: Pool) -> Iterator[Worker]:
    if pool.receiver is None:  # the cluster may be running another release of the topology, which has it
        return
    request, deadline = pool_cleaning.ask(pool.file), time.monotonic() + _PATIENCE
    context.folder.ring(worker := context.layout.deferral(pool.receiver))
    while True:
        with pool.file.read() as txn:
            progress = pool_cleaning.progress(txn)
        if progress.answered >= request:
            break
        if time.monotonic() > deadline:
            raise RestanteError(f"Receiver {pool.receiver!r} has not answered; see `restante status APP`.")
        yield worker
    if progress.error:
        raise RestanteError(f"Receiver {pool.receiver!r} met {progress.error}; run `restante check APP`.")
    _drop_closed_reports(pool)


def _drop_closed_reports(pool: Pool) -> None:
    """A batch is open before it has a report, so the reports are read first."""
    with pool.reports.read() as txn:
        filed = {*REPORTS.keys(txn), *CRASH_REPORTS.keys(txn)}
    with pool.file.read() as txn:
        closed = filed - {key.batch_id for key in local_pool.open_batches(txn)}
    if closed:
        with pool.reports.write() as txn:
            for table in (REPORTS, CRASH_REPORTS):
                table.put_all(txn, dict.fromkeys(closed).items())


class Cleaning:
    """Each method notes in the node's store when it has cleaned, and in `rewritten` what that has saved."""

    def __init__(self, context: NodeContext, *, is_stopped: bool) -> None:
        """If `is_stopped`, the caller has the folder's lock."""
        self._context = context
        self._is_stopped = is_stopped
        self.rewritten: dict[str, Rewritten] = {}  # by file name

    def of(self, pool: Pool | None) -> Iterator[Worker]:
        """Cleans a pool, or else the node's store. Yields a worker whenever it has to wait for that."""
        context, began = self._context, self._context.clock()
        if pool is None:
            with naming_damage(context.node.path), context.node.write() as txn:
                node.ACTIONS.revise(txn, "", action_log.without_fields)
        elif self._is_stopped:
            clean_stopped_pool(context, pool)
        else:
            yield from _clean_running_pool(context, pool)
        for file in [pool.file, pool.reports] if pool else [context.node]:
            self.rewritten[file.path.name] = rewrite(file)
        with context.node.write() as txn:
            node.META.put(txn, _stamp(pool), began)

    def of_all(self) -> Iterator[Worker]:
        for pool in (*pools(self._context), None):
            yield from self.of(pool)


def _stamp(pool: Pool | None) -> tuple[str, str]:
    return "cleaned", pool.file.path.name if pool else ""


def last_cleaned(txn: Txn, pool: Pool | None) -> float | None:
    at: float | None = node.META.get(txn, _stamp(pool))
    return at


def compact(context: NodeContext) -> dict[str, Rewritten]:
    """Cleans every store now, whether a cluster is running or not. Returns the sizes of each file, by its name."""
    while True:
        with if_stopped(context) as is_stopped:
            cleaning = Cleaning(context, is_stopped=is_stopped)
            for worker in cleaning.of_all():
                if not context.folder.is_running():  # nobody is left to answer
                    break
                context.wait_for(worker)
            else:
                return cleaning.rewritten
