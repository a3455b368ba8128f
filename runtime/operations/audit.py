"""Reads every record of the stores, and holds them against each other."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any
from zlib import crc32

from restante.runtime.ledger.records import frame_number_of
from restante.runtime.ledger.transitions import BEHIND, UNSETTLED
from restante.runtime.messages.frames import PUT, UNDECIDED, FrameView
from restante.runtime.messages.packing import unpack, unseal
from restante.runtime.operations.ledger_view import LedgerView
from restante.runtime.scheduling.streams import Stream
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import local_pool, node, opening, schedule
from restante.runtime.store.damage import DamagedStore, naming_damage
from restante.runtime.store.lmdb_file import LmdbFile, Txn
from restante.runtime.store.records import Blobs, Lanes
from restante.runtime.store.schedule_records import is_whole, stream_prefix
from restante.topology.errors import DamagedRecord

_GIVE_UP = "Restore the data folder, or run the cluster and give it up with `restante resume APP --accept`."

_READ_APART = {each.name for each in (node.FRAMES, local_pool.FRAMES, schedule.DUE, schedule.OBJECTS, schedule.DAMAGED)}


class _Flaw(Exception):
    pass


def damage(context: NodeContext) -> list[str]:
    """What is wrong with each file, and the way out. Each is read in one snapshot, so the cluster may be running."""
    audits: dict[LmdbFile, Callable[[Txn], Iterator[str]]] = {context.node: _node}
    audits |= {context.pool(receiver): partial(_pool, context, receiver) for receiver in context.app.receivers}
    findings: list[str] = []
    for file in opening.open_all(context.folder):
        try:
            with naming_damage(file.path), file.read() as txn:
                _records(txn)
                findings += audits[file](txn) if file in audits else ()
        except _Flaw as flaw:
            findings.append(str(DamagedStore(file.path, str(flaw))))
        except DamagedStore as error:
            findings.append(str(error))
    return list(dict.fromkeys(findings))


def _records(txn: Txn) -> None:
    for name in txn.dbs.keys() - _READ_APART:
        lanes, is_lanes = Counter[Any](), set(Lanes(name).tables) <= txn.dbs.keys()
        for key, record in txn.raw.cursor(txn.dbs[name]):
            try:
                value = unseal(record, txn.name)
            except DamagedRecord:
                raise _Flaw(f"a record of its table {name!r} does not match its checksum") from None
            if is_lanes:
                lanes[unpack(key[:-8])] += unpack(value)[0]
        if is_lanes and +lanes != Lanes(name).totals(txn):
            raise _Flaw(f"its table {name!r} does not hold the messages that it counts")


def _frame(txn: Txn, frames: Blobs, key: Any, messages: int, stream: Stream) -> Iterator[str]:
    source, name = stream
    try:
        frame = FrameView(frames.get(txn, key)).verified()
    except DamagedRecord:
        yield f"A frame of {messages:,} {name} from {source!r} in {txn.name} is damaged or missing. {_GIVE_UP}"
    else:
        yield from _payloads(txn, frame, range(frame.count))


def _payloads(txn: Txn, frame: FrameView, positions: Iterable[int]) -> Iterator[str]:
    puts = [at for at in positions if frame.ops[at] in (PUT, UNDECIDED)]
    if list(map(crc32, frame.payloads(puts))) != [frame.checks[at] for at in puts]:
        yield (
            f"A stored {frame.label.name} from {frame.label.source!r} in {txn.name} is damaged. Restore the data "
            "folder; or run the cluster until that message fails, discard it, and publish it again."
        )


def _node(txn: Txn) -> Iterator[str]:
    for table in (node.OUTBOX, node.BUS, node.QUEUES):
        for lane in table.totals(txn):
            for entry in table.entries(txn, lane):
                yield from _frame(txn, node.FRAMES, (*lane[-2:], entry.number), entry.messages, lane[-2:])
    totals = schedule.totals(txn)
    if sum(totals.values()) != schedule.DUE.count(txn):
        raise _Flaw(f"its table {schedule.DUE.name!r} does not hold the messages that it counts")
    for source, name in totals:
        if count := sum(not is_whole(record) for _, record in schedule.DUE.under(txn, stream_prefix((source, name)))):
            yield (
                f"{count:,} scheduled {name} of {source!r} are damaged. Restore the data folder, or when they are due "
                "give them up with `restante resume APP --accept`."
            )


def _pool(context: NodeContext, receiver: str, txn: Txn) -> Iterator[str]:
    for lane in local_pool.ARRIVALS.totals(txn):
        for entry in local_pool.ARRIVALS.entries(txn, lane):
            yield from _frame(txn, local_pool.FRAMES, entry.number, entry.messages, lane)
    seen, states, by_frame = LedgerView(context, receiver, txn), Counter[tuple[str, str]](), Counter[int]()
    unedited = defaultdict[int, "array[int]"](partial(array, "Q"))  # an edit takes the place of the stored payload
    for object_id, head in seen.ledger.heads.items():
        for message_id, message in seen.ledger.messages(head):
            states[object_id.name, (head.state if message_id == head.message_id else BEHIND).word] += 1
            by_frame[frame_number_of(message_id)] += 1
            if not message.note.edited:
                unedited[frame_number_of(message_id)].append(message_id)
    for name in seen.ledger.summary.counts:
        for state in UNSETTLED:
            states[name, state.word] -= seen.ledger.summary.count(name, state)
    for (name, word), difference in states.items():
        if difference:
            raise _Flaw(f"its ledger's count of {word} {name} is off by {abs(difference):,}")
    for frame_number, unsettled in by_frame.items():
        try:
            (pooled := seen.pooled(frame_number)).view.verified()
        except DamagedRecord:
            raise _Flaw(f"the frame of {unsettled:,} of its ledger's messages is unreadable or missing") from None
        yield from _payloads(txn, pooled.view, map(pooled.position, unedited[frame_number]))
