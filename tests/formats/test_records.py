"""Each typed record of the ledger, beside what is stored for it. A difference here is a new format."""

import pytest
import sqlalchemy

from restante.runtime.ledger import commands, formats, outcomes
from restante.runtime.ledger.batches import (
    ApplyBatch,
    CycleBatch,
    FiredTimers,
    LookupBatch,
    Outage,
    Report,
    read_batch,
    read_report,
)
from restante.runtime.ledger.queues import Timer, TimerKind, TimerQueue
from restante.runtime.ledger.records import (
    AdmittedFrame,
    Answer,
    Head,
    LastVersion,
    MessageRef,
    Note,
    PendingDelete,
    QueuedVersion,
    Request,
    VersionQueue,
    Waiters,
)
from restante.runtime.ledger.summary import Summary
from restante.runtime.ledger.transitions import APPLIED, WAITING
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.packing import pack, pack_plain, unpack
from restante.runtime.messages.structs import reader
from restante.runtime.store.unformed import SourceFailure
from restante.testing import Harness
from tests.support import Customer, into_list, shop, shop_schema

A, B = ObjectId.of("Order", (7, "a")), ObjectId.of("Customer", 2**70, "erp")
NOTE = Note(
    also_needs=(A,),
    former_parents=(B,),
    early_deletes=(MessageRef(B, 9),),
    possible_parents=(A,),
    possible_child=B,
    ruled_out=(A,),
)
STORED_NOTE = {"also": (A,), "held": (B,), "frees": ((B, 9),), "maybe": (A,), "stranger": B, "despite": (A,)}
BATCH = {
    "id": 1,
    "worker_index": 3,
    "name": "Order",
    "op": 1,
    "priority": 5,
    "object_ids": (A,),
    "message_ids": [8],
    "frame_ids": {0: 4},
    "redelivered": [],
}


def stored_batch(kind, *rest):
    return 1, 3, kind, "Order", 1, 5, (A,), (8,), {0: 4}, False, (), *rest


@pytest.mark.parametrize(
    ("table", "record", "stored"),
    [
        (formats.HEADS, Head(8, 0, (B,), WAITING), (8, 0, (B,), 2, None, None)),
        (formats.HEADS, Head(8, 1, (), WAITING, NOTE, VersionQueue(9, 11, 2)), (8, 1, (), 2, STORED_NOTE, (9, 11, 2))),
        (formats.QUEUED, QueuedVersion(0, (B,), None, 11), (0, (B,), None, 11)),
        (formats.WAITERS, Waiters(70, 5, (A, B)), (70, 5, A, B)),
        (formats.PENDING_DELETES, (PendingDelete(8, 2),), ((8, 2),)),
        (
            formats.REQUESTS,
            Request(("erp",), Answer.ABSENT, 4, 1.5, 2, "e", b"d", APPLIED, 9.0),
            {"awaited": ("erp",), "answer": Answer.ABSENT.value, "horizon": 4, "due": 1.5, "failures": 2, "error": "e"}
            | {"digest": b"d", "barred_by": 7, "kept_until": 9.0},
        ),
        (formats.VERSIONS, 2**70, 2**70),
        (formats.LAST_VERSIONS, LastVersion("1.5", 1, APPLIED), ("1.5", 1, 7, None)),
        (formats.FRAMES, AdmittedFrame(4, 2, "erp", "Order"), (4, 2, "erp", "Order")),
    ],
)
def test_a_record_of_a_table(table, record, stored):
    assert unpack(pack_plain(table.write_values([record]))) == (stored,)
    assert table.read_values(unpack(pack([stored]))) == [record]


@pytest.mark.parametrize(
    ("read", "record", "stored"),
    [
        (read_batch, ApplyBatch(**BATCH, in_doubt=[0], edits={8: b"x"}), stored_batch(0, (0,), {8: b"x"})),
        (read_batch, CycleBatch(**BATCH, ops=[1]), stored_batch(1, (1,), None)),
        (
            read_batch,
            LookupBatch(
                **BATCH,
                fired=FiredTimers(
                    TimerQueue("Order", 0, TimerKind.LOOKUP), [Timer(1.5, TimerKind.LOOKUP, 1, 2, (A,), (8,))], 6
                ),
            ),
            stored_batch(2, (("Order", 0, 0), ((1.5, 0, 1, 2, (A,), (8,)),), 6), None),
        ),
        (
            read_report,
            Report(1, {8: outcomes.NOT_STARTED}, 0.5, 2, Outage(9.0, "away", 1.0, 3), [0], {8: b"m"}, None, [1]),
            (1, {8: (0, "", "", "", None)}, 0.5, 2, (9.0, "away", 1.0, 3), (0,), {8: b"m"}, None, (1,)),
        ),
        (
            reader(outcomes.Outcome),
            outcomes.Raised("e", "K", "t", outcomes.RetryBudget(5, (1.0,))),
            (3, "e", "K", "t", (5, (1.0,))),
        ),
        (reader(outcomes.Outcome), outcomes.Crashed("e", "Crash", suspects=4), (4, "e", "Crash", "", 4)),
        (reader(outcomes.Outcome), outcomes.Blocked("{} x", "Blocked", objects=(B,)), (6, "{} x", "Blocked", "", (B,))),
        (
            reader(outcomes.Outcome),
            outcomes.Relinked(revision=outcomes.Revision(b"f", (A,))),
            (11, "", "", "", (b"f", (A,))),
        ),
        (reader(commands.Command), commands.Edit(A, 8, b"f", (B,)), ("edit", A, 8, b"f", (B,))),
        (
            reader(commands.Command),
            commands.Retry([MessageRef(A, 8)], 1.0, 2.0, 3.0),
            ("retry", ((A, 8),), 1.0, 2.0, 3.0),
        ),
    ],
)
def test_a_record_that_passes_between_processes(read, record, stored):
    assert unpack(pack_plain(record)) == unpack(pack(record)) == stored
    assert read(unpack(pack(stored))) == record


def test_a_summary_keeps_its_stored_names_and_the_bytes_of_its_queues_names():
    stored = {"tracked": {"Order": True}, "left_out": 1, "turn": 2, "seen_place": 3}
    stored["timers"] = {("Order", 0, 0): (0, 1), ("Line", 1.0, 0): (0, 1)}
    again = unpack(pack_plain(reader(Summary)(stored)))
    assert pack({name: again[name] for name in stored}) == pack(stored)


def test_a_failure_at_a_source_stores_its_empty_fields():
    failure = SourceFailure(error="e", kind="K", traceback="", attempts=1, only="").with_event(1.0, "failed")
    stored = {"error": "e", "kind": "K", "traceback": "", "attempts": 1, "history": ((1.0, "failed"),), "only": ""}
    assert unpack(pack(failure)) == stored and reader(SourceFailure)(stored) == failure


def test_a_ledger_stores_a_table_name_that_sqlalchemy_gave(new_db):
    app, db = shop(), new_db(script=shop_schema())
    receiver = app.receiver("warehouse", database=db.url)
    receiver.table(Customer, sqlalchemy.Table("customers", sqlalchemy.MetaData()).name)
    app.route(app.sources["erp"], receiver, classes=[Customer])
    with Harness(app) as exchange:
        exchange.publish(Customer(1))
        assert not exchange.drain().unsettled and db.count("customers") == 1


@pytest.mark.parametrize("given", [1, None, "yes"])
def test_a_ledger_opens_whatever_stood_for_latest_wins(given):
    seen = into_list(app := shop(latest_wins=given))
    with Harness(app) as exchange:
        exchange.publish(Customer(1))
        assert not exchange.drain().unsettled and seen == [Customer(1)]
