"""Erases an object from a local pool that no actor is using, and that has just been cleaned."""

from collections.abc import Iterator
from itertools import islice

from restante.runtime.ledger.forgetting import Forget, Loss, is_of
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.operations.cleaning import Pool, clean_stopped_pool
from restante.runtime.operations.forgetting.subject import Subject
from restante.runtime.stages.context import NodeContext
from restante.runtime.store.journal import Journal
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.local_pool import LEDGER, MEMOS, REQUESTS, TRACED

_BY_OBJECT = ("present", "last_versions", "left_out", "wanted", "waiters", "requests")
_CHILDREN_A_ROUND = 40_000

_COSTS = {  # each follows "no longer knows"
    Loss.PRESENCE: "that its target has it. A later child waits until it is found there, fetched or sent again",
    Loss.ROW: "which {name} rows it has written. If a filter leaves out one that it does not know, an operator decides",
    Loss.PARENTS: "its parents. Their delete handlers will wait for each {name} that it does not know",
    Loss.CHILDREN: "its children. A later delete of it may go ahead of a child's move or delete",
    Loss.VERSION: "its last version. An older event of it would be applied",
    Loss.FETCH: "that it was fetched, or must not be. It may be fetched and applied again",
}
_MEMO = "what a handler remembered of it. `ctx.lookup` will give None"


def _own_entries(txn: Txn, subject: Subject) -> Iterator[ObjectId]:
    for table in _BY_OBJECT:
        for key, _ in LEDGER[table].containing(txn, subject.packed):
            if is_of(subject.object_id, key):
                yield ObjectId(key)


def _children(txn: Txn, subject: Subject) -> list[ObjectId]:
    found = (key for key, parents in LEDGER["present"].containing(txn, subject.packed) if subject.is_in_record(parents))
    return list(map(ObjectId, islice(found, _CHILDREN_A_ROUND)))


def _memos(txn: Txn, subject: Subject) -> list[ObjectId]:
    return [ObjectId(key) for key, _ in MEMOS.containing(txn, subject.packed) if is_of(subject.object_id, key)]


def _command(txn: Txn, subject: Subject) -> Forget:
    return Forget(subject.object_id, [*_own_entries(txn, subject), *_children(txn, subject)])


def costs(context: NodeContext, pool: Pool, subject: Subject) -> list[str]:
    """Tries it on a ledger that is then thrown away."""
    with pool.file.read() as txn:
        losses = _command(txn, subject).obey(Journal(txn, pool.plan(context)).ledger)
        texts = [text.format(name=subject.name) for loss, text in _COSTS.items() if loss in losses]
        return [
            f"Receiver {pool.name(txn)!r} no longer knows {text}."
            for text in texts + [_MEMO] * bool(_memos(txn, subject))
        ]


def erase(context: NodeContext, pool: Pool, subject: Subject) -> None:
    """Each round commits together with the marks that make up for it. The journal has the key until it is cleaned."""
    has_more = True
    while has_more:
        with pool.file.write() as txn:
            journal, command = Journal(txn, pool.plan(context)), _command(txn, subject)
            command.obey(journal.ledger)
            effects = journal.ledger.take_effects()
            effects.memos = dict.fromkeys(_memos(txn, subject))
            journal.commit(txn, effects, journal.record_of(effects) or b"")
            _erase_beside_the_ledger(txn, subject)
        has_more = len(command.entries) >= _CHILDREN_A_ROUND
        if has_more:
            clean_stopped_pool(context, pool)


def _erase_beside_the_ledger(txn: Txn, subject: Subject) -> None:
    """A trace outlasts its message if tracing is turned off, and a request its children if they are discarded."""
    traced = [key for key, trace in TRACED.containing(txn, subject.packed) if subject.is_in_record(trace)]
    TRACED.put_all(txn, dict.fromkeys(traced).items())
    for source, name in REQUESTS.totals(txn):
        if name == subject.name and subject.is_from(source):
            REQUESTS.revise(txn, (source, name), subject.taken_out_of)
