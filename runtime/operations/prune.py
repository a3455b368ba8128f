"""Discards the messages that are kept for routes which the topology no longer has. Nothing else ever does."""

from typing import NamedTuple

from restante.runtime.ledger import commands
from restante.runtime.operations import control, scheduled
from restante.runtime.operations.ledger_view import view
from restante.runtime.operations.review import Review
from restante.runtime.operations.status import StatusReader
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.receiving import acknowledge
from restante.runtime.store import local_pool, node, registered_keys, rewriting
from restante.runtime.store.lmdb_file import Txn
from restante.topology.errors import RestanteError


class Stranded(NamedTuple):
    endpoint: str  # a receiver or a source
    name: str
    messages: int


def stranded(context: NodeContext) -> list[Stranded]:
    status = (reader := StatusReader(context.app)).read()
    sources = status.sources.items()
    unrouted = [
        Stranded(name, kind, counts["unrouted"]) for name, end in sources for kind, counts in end.classes.items()
    ]
    return [Stranded(*each) for each in reader.stranded(status)] + [each for each in unrouted if each.messages]


def prune(context: NodeContext, *, keeps_files: bool = False) -> int:
    """`keeps_files` is for receivers that are about to come back: whoever has their stores open can go on reading."""
    if context.folder.is_running():
        raise RestanteError("The cluster is running, perhaps with the old routes; stop it first.")
    found, review = stranded(context), Review(context)
    endpoints = list(dict.fromkeys(each.endpoint for each in found))
    gone = [
        endpoint
        for endpoint in endpoints
        if endpoint not in context.app.receivers and context.folder.pool(endpoint).exists()
    ]
    review.record(
        commands.PRUNE,
        endpoints,
        count=(count := sum(each.messages for each in found)),
        objects=[each.name for each in found],
    )
    with context.node.write() as txn:
        _prune_node(context, txn, [receiver for receiver in gone if receiver not in context.app.whole.receivers])
        for receiver in gone:  # should it come back, its old receipts are not its own
            node.META.put(txn, ("pool id", receiver), local_pool.new_pool_id())
    for receiver in gone:
        if keeps_files:  # the pool goes last, since it is what makes an interrupted prune come again
            for file in (context.report_store(receiver), context.pool(receiver)):
                rewriting.empty(file)
        else:
            _remove_stores(context, receiver)
    for receiver in context.app.receivers.keys() & endpoints:
        _prune_pool(context, review, receiver)
    return count


def _remove_stores(context: NodeContext, receiver: str) -> None:
    for path in (context.folder.pool(receiver), context.folder.report_store(receiver)):
        path.unlink(missing_ok=True)
        for companion in context.folder.companions():
            if companion.name.startswith(f"{path.name}-"):
                companion.unlink()


def _prune_node(context: NodeContext, txn: Txn, gone: list[str]) -> None:
    for table in (node.BUS, node.OUTBOX):
        for lane in table.totals(txn).keys() - context.layout.routes.keys():
            while entries := table.first(txn, lane, 2**20):
                table.remove(txn, lane, entries)
                for entry in entries:
                    node.FRAMES.delete(txn, (*lane, entry.number))
                node.ROUTED.put(txn, lane, entries[-1].number)
    scheduled.prune(context, txn)
    for keys in registered_keys.lanes(txn):
        while not context.layout.is_formed(keys) and (entries := node.REGISTERED.first(txn, keys, 2**20)):
            node.REGISTERED.remove(txn, keys, entries)
    for queue in node.queues(txn):
        if not context.layout.is_carried(queue):
            # Should the route come back, its receiver must find no gap.
            node.ROUTED.put(txn, queue, node.Queued(*next(node.QUEUES.entries(txn, queue)).value).previous)
            while entries := node.QUEUES.first(txn, queue, 2**20):
                acknowledge(txn, queue, entries)
    node.ROUTED.put_all(txn, [(key, None) for key, _ in node.ROUTED.items(txn) if len(key) == 3 and key[0] in gone])


def _prune_pool(context: NodeContext, review: Review, receiver: str) -> None:
    routed = context.layout.plan(context.app.receivers[receiver]).classes
    given_up = control.give_up_arrived(context, receiver, lambda txn, name, frame_id: name not in routed)
    with view(context, receiver) as seen:
        object_ids = [object_id for object_id, _ in seen.ledger.heads.items() if object_id.name not in routed]
    pages = [commands.Prune(object_ids[start : start + 1024]) for start in range(0, len(object_ids), 1024)]
    if given_up or pages:
        review.order(receiver, [*given_up, *pages])
