"""Pauses and resumes receivers, and lets an exchange go on after a restore or after damage."""

from collections.abc import Callable, Sequence
from typing import Any

from restante.runtime.ledger import commands
from restante.runtime.ledger.summary import ALL_CLASSES
from restante.runtime.messages.frames import FrameView, NodeStream
from restante.runtime.operations.review import Review
from restante.runtime.publishing import sql_outbox
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.receiving import acknowledge, skip_to
from restante.runtime.store import local_pool, node
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.records import Blobs
from restante.topology.errors import DamagedRecord, UsageError
from restante.topology.sources import OUTBOX_FEED


def pause(context: NodeContext, review: Review, receivers: Sequence[str], name: str | None) -> None:
    """Messages keep arriving and are stored. Calls that are in flight finish."""
    if not receivers:
        raise UsageError(f"Node {context.app.node!r} has no receiver to pause; name the receiver's node with --node.")
    review.record(commands.PAUSE, receivers, objects=[name or "all classes"])
    for receiver in receivers:
        review.order(receiver, [commands.Pause(name or ALL_CLASSES)])


def resume(context: NodeContext, review: Review, receivers: Sequence[str], name: str | None) -> None:
    review.record(commands.RESUME, receivers, objects=[name or "all classes"])
    for receiver in receivers:
        review.order(receiver, [commands.Resume(name or ALL_CLASSES)])
    with context.node.write() as txn:
        node.META.put(txn, "resumes", node.META.get(txn, "resumes", 0) + 1)
    for pool in map(context.layout.formation, context.app.sources):
        for worker in pool.workers:
            context.folder.ring(worker)


def accept(context: NodeContext, review: Review, only: Sequence[str] | None = None) -> int:
    """Lifts halts and gives up damaged frames, at some receivers or on the whole node. Returns how many messages that
    loses."""
    receivers = list(context.app.receivers) if only is None else only
    lost = _accept_upstream(context) if only is None else 0
    for receiver in receivers:
        given_up = _give_up_queued(context, receiver)
        given_up += give_up_arrived(
            context, receiver, lambda txn, _, frame_id: _is_damaged(txn, local_pool.FRAMES, frame_id)
        )
        lost += sum(each.count for each in given_up)
        review.order(receiver, [commands.Accept(local_pool.new_pool_id()), *given_up])
        context.folder.ring(context.layout.receiving.worker_for(receiver))
    with context.node.write() as txn:
        node.META.put(txn, "accepts", node.META.get(txn, "accepts", 0) + 1)
    review.record(commands.ACCEPT, receivers, count=lost)
    return lost


def _accept_upstream(context: NodeContext) -> int:
    """For feeds, and frames that are bound for other nodes. Those nodes then halt at the gap."""
    with context.node.write() as txn:
        for (source, feed), record in list(node.FEEDS.items(txn)):
            if (state := node.FeedState(*record)).is_forked:
                cursor = sql_outbox.cursor_after_restore(state.cursor) if feed == OUTBOX_FEED else state.accepted
                node.FEEDS.put(txn, (source, feed), node.FeedState(cursor))
    return sum(each.count for receiver in context.layout.remote for each in _give_up_queued(context, receiver))


def _is_damaged(txn: Txn, frames: Blobs, key: Any) -> bool:
    try:
        FrameView(frames.get(txn, key)).verified()
    except DamagedRecord:
        return True
    return False


def _give_up_queued(context: NodeContext, receiver: str) -> list[commands.Lose]:
    given_up = []
    epoch = node.claim(context.node, context.app.name)
    with context.node.write() as txn:
        for queue in node.queues(txn):
            while queue.receiver == receiver and (first := node.QUEUES.first(txn, queue, 1, entries=1)):
                if not _is_damaged(txn, node.FRAMES, (*queue.stream, first[0].number)):
                    break
                stream = NodeStream(queue.source, epoch, queue.name)
                if receiver in context.app.receivers:
                    with context.pool(receiver).write() as pool:
                        skip_to(pool, stream, first[0].number)
                acknowledge(txn, queue, first)
                given_up.append(commands.Lose(queue.name, first[0].messages))
    return given_up


def give_up_arrived(
    context: NodeContext, receiver: str, is_lost: Callable[[Txn, str, int], bool]
) -> list[commands.Lose]:
    """Takes frames from the front of each stream. Returns the command that accounts for each."""
    given_up = []
    with context.pool(receiver).write() as txn:
        for source, name in local_pool.ARRIVALS.totals(txn):
            while first := local_pool.ARRIVALS.first(txn, (source, name), 1, entries=1):
                if not is_lost(txn, name, first[0].number):
                    break
                local_pool.ARRIVALS.remove(txn, (source, name), first)
                local_pool.FRAMES.delete(txn, first[0].number)
                given_up.append(commands.Lose(name, first[0].messages))
    return given_up
