"""Reads every record of the stores, and holds them against each other."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from restante.runtime.ledger.lifecycle import APPLIED, BEHIND, MID, POSITION_BITS, STATE, WORDS
from restante.runtime.messages.frames import FrameView
from restante.runtime.messages.packing import unpack, unseal
from restante.runtime.operations.reading import LedgerView
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import local_pool, node
from restante.runtime.store.damage import DamagedStore, naming_damage
from restante.runtime.store.lmdb_file import LmdbFile, Txn
from restante.runtime.store.records import Blobs, Lanes
from restante.topology.errors import DamagedRecord

_GIVE_UP = "Restore the data folder, or run the cluster and give it up with `restante resume APP --accept`."


class _Flaw(Exception):
    pass


def damage(context: NodeContext) -> list[str]:
    """What is wrong with each file, and the way out. Each is read in one snapshot, so the cluster may be running."""
    audits: list[tuple[LmdbFile, Callable[[Txn], Iterator[str]]]] = [(context.node, _node)]
    for receiver in context.app.receivers:
        audits += [
            (context.pool(receiver), partial(_pool, context, receiver)),
            (context.report_store(receiver), lambda txn: iter(())),
        ]
    findings: list[str] = []
    for file, audit in audits:
        try:
            if file.path.exists():
                with naming_damage(file.path), file.read() as txn:
                    _records(txn)
                    findings += audit(txn)
        except _Flaw as flaw:
            findings.append(str(DamagedStore(file.path, str(flaw))))
        except DamagedStore as error:
            findings.append(str(error))
    return list(dict.fromkeys(findings))


def _records(txn: Txn) -> None:
    for name in txn.dbs.keys() - {node.FRAMES.name, local_pool.FRAMES.name}:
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


def _frame(txn: Txn, frames: Blobs, key: Any, messages: int, stream: tuple[str, str]) -> Iterator[str]:
    try:
        FrameView(frames.get(txn, key)).verified()
    except DamagedRecord:
        yield f"A frame of {messages:,} {stream[1]} from {stream[0]!r} in {txn.name} is damaged or missing. {_GIVE_UP}"


def _node(txn: Txn) -> Iterator[str]:
    for table in (node.OUTBOX, node.BUS, node.QUEUES):
        for lane in table.totals(txn):
            for entry in table.entries(txn, lane):
                yield from _frame(txn, node.FRAMES, (*lane[-2:], entry.number), entry.messages, lane[-2:])


def _pool(context: NodeContext, receiver: str, txn: Txn) -> Iterator[str]:
    for lane in local_pool.ARRIVALS.totals(txn):
        for entry in local_pool.ARRIVALS.entries(txn, lane):
            yield from _frame(txn, local_pool.FRAMES, entry.number, entry.messages, lane)
    seen, states, turns = LedgerView(context, receiver, txn), Counter[tuple[str, str]](), Counter[int]()
    for object_id, head in seen.ledger.heads.items():
        for message_id, state in [
            (head[MID], head[STATE]),
            *((message_id, BEHIND) for message_id, _ in seen.ledger.behind(head)),
        ]:
            states[object_id[0], WORDS[state]] += 1
            turns[message_id >> POSITION_BITS] += 1
    for name, counts in seen.ledger.summary.counts.items():
        for word, count in zip(WORDS[:APPLIED], counts):
            states[name, word] -= count
    for (name, word), difference in states.items():
        if difference:
            raise _Flaw(f"its ledger's count of {word} {name} is off by {abs(difference):,}")
    for turn, unsettled in turns.items():
        try:
            seen.pooled(turn).view.verified()
        except DamagedRecord:
            raise _Flaw(f"the frame of {unsettled:,} of its ledger's messages is unreadable or missing") from None
