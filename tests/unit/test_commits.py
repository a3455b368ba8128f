"""Which commits wait for the disk, what a power cut may undo, and how the ledger reaches its tables."""

import random
import subprocess
import sys
from unittest import mock

import lmdb
import pytest

from restante import Defer, Publisher, RestanteError, Retry, StoreFull
from restante.actors import wiring
from restante.runtime.ledger.queues import Timer, TimerKind, TimerQueue
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling import pool
from restante.runtime.scheduling.gathering import Gathering
from restante.runtime.store import local_pool, opening
from restante.runtime.store.journal import Journal
from tests.support import Customer, Invoice, into_list, into_tables, shop, shop_schema


def test_a_publisher_returns_only_when_its_header_is_on_disk():
    into_list(app := shop())
    with Publisher(app, "erp") as out:
        file, synced = out._outbox.node, []
        spy = mock.Mock(wraps=(env := file._handle.env))
        spy.sync.side_effect = lambda force: synced.append((force, env.info()["last_txnid"]))
        with mock.patch.object(file._handle, "env", spy):
            out.publish(Customer(1))
        assert env.flags()["sync"] and synced == [(True, env.info()["last_txnid"])]


def test_a_publisher_whose_sync_fails_does_not_claim_that_nothing_was_published():
    into_list(app := shop())
    with Publisher(app, "erp") as out:
        failing = mock.Mock(
            wraps=(file := out._outbox.node)._handle.env, **{"sync.side_effect": lmdb.DiskError("full")}
        )
        with (
            mock.patch.object(file._handle, "env", failing),
            pytest.raises(RestanteError, match="may stand or not") as raised,
        ):
            out.publish_many([Customer(1)])
    assert not isinstance(raised.value, StoreFull) and "Nothing was" not in str(raised.value)


def test_a_batch_is_on_disk_before_a_worker_can_see_it(tmp_path):
    for file in (opening.open_pool(tmp_path / "pool"), opening.open_report_store(tmp_path / "reports")):
        with file.write():
            assert file._handle.env.flags().items() >= {"sync": True, "metasync": True}.items()


@pytest.mark.parametrize("undone", [pool.SENDING, pool.ROUTING, pool.RECEIVING])
def test_a_power_cut_that_undoes_a_repeatable_commit_loses_and_repeats_nothing(harness, undone):
    seen = into_list(app := shop())
    exchange = harness(app)
    driven, node = exchange._exchange, exchange._context.node
    exchange.publish(*(sent := [Customer(1), Customer(2), Customer(3)]))
    stages = {worker.stage: stage for worker, stage in driven.stages.items()}
    # Up to the node's next commit, all that follows from this one happens.
    steps = [pool.SENDING, pool.ROUTING, pool.RECEIVING][: 1 if undone == pool.SENDING else 3]
    steps += [pool.DEFERRAL, pool.PROCESSING, pool.DEFERRAL, *[pool.RECEIVING] * (undone == pool.RECEIVING)]
    for name in steps:
        if name == undone:
            before = node.path.read_bytes()
        stages[name].step()
    assert seen == ([] if undone == pool.SENDING else sent) and node.path.read_bytes() != before
    node.close()
    node.path.write_bytes(before)
    for worker in driven.heartbeats:
        driven.restart(worker)
    exchange.publish(Customer(4))
    assert not exchange.drain().unsettled and seen == [*sent, Customer(4)]


@pytest.mark.parametrize("seed", range(20))
def test_a_table_of_the_ledger_is_a_dictionary_through_checkpoints_and_crashes(tmp_path, monkeypatch, seed):
    luck, model = random.Random(seed), {}
    monkeypatch.setattr(Journal, "RESIDENT", luck.choice((0, 10, 100)))
    monkeypatch.setattr(Journal, "SLICE", 4)
    file, journal = opening.open_pool(tmp_path / "pool", durable=False), None
    keys = [("Page", "x" * luck.choice((1, 600)) + str(number)) for number in range(30)]
    for step in range(300):
        with file.write() as txn:
            journal = journal if journal and luck.random() > 0.03 else Journal(txn, None)
            journal.txn, table = txn, journal.ledger.present
            table.put_all(
                changes := {key: luck.choice(((), (("Book", step),), False, None)) for key in luck.sample(keys, 3)}
            )
            model = {key: value for key, value in (model | changes).items() if value is not None}
            table.remove_all(gone := luck.sample(sorted(model), min(len(model), luck.randrange(3))))
            model = {key: value for key, value in model.items() if key not in gone}
            effects = journal.ledger.take_effects()
            journal.commit(txn, effects, journal.record_of(effects))
            if journal.is_checkpointing or luck.random() < 0.2:
                journal.checkpoint(txn)
            some = luck.sample(keys, 10)
            assert list(map(table.read_ahead(some), some)) == list(map(model.get, some))
            assert list(map(table.get, keys)) == list(map(model.get, keys)) and dict(table.items()) == model


def test_messages_that_pass_many_waiting_ones_leave_nothing_in_memory(harness, monkeypatch):
    monkeypatch.setattr(Journal, "RESIDENT", 100)
    monkeypatch.setattr("restante.runtime.stages.deferral._SIZEABLE", 0)
    into_list(app := shop())
    exchange = harness(app)
    exchange.publisher().publish_many(Invoice(n, n) for n in range(200))
    exchange.advance(6)
    exchange.publisher().publish_many(Invoice(n, None) for n in range(200, 2000))
    exchange.advance(0)
    heads = exchange._exchange.stages[pool.Worker(pool.DEFERRAL, "warehouse", 0)]._loaded.journal.ledger.heads
    assert exchange.counts() == {"applied": 1800, "waiting": 200} and not heads.in_memory()


def test_timers_with_a_pause_of_0_and_of_0_point_0_share_their_stored_pages(harness, monkeypatch):
    monkeypatch.setattr(Journal, "RESIDENT_PAGES", 0)
    monkeypatch.setattr(Journal, "MAX_RECORDS", 1)
    monkeypatch.setattr("restante.runtime.ledger.dispatch.WORK_A_STEP", 1)
    into_list(app := shop(), defer=Defer(attempts=3, pauses=(0,)))
    exchange = harness(app, raises=False)
    exchange.publisher().publish_many(Invoice(n, n) for n in range(1500))
    exchange.drain()
    assert exchange.counts() == {"failed": 1500}


@pytest.mark.parametrize(("first", "second"), [(57.0, 57), (1, 1.0)])
def test_a_timer_queue_finds_its_stored_pages_however_their_pause_was_spelled(tmp_path, monkeypatch, first, second):
    monkeypatch.setattr(Journal, "RESIDENT_PAGES", 0)
    with opening.open_pool(tmp_path / "pool", durable=False).write() as txn:
        for due, pause in enumerate([first, second]):
            journal = Journal(txn, None)
            journal.ledger.timers.push(TimerQueue("Order", pause, TimerKind.RETRY), Timer(due, TimerKind.RETRY))
            effects = journal.ledger.take_effects()
            journal.commit(txn, effects, journal.record_of(effects))
            journal.checkpoint(txn)
        timers = Journal(txn, None).ledger.timers
        (queue,) = timers.ends
        assert [timers.pop(queue).due, timers.pop(queue).due] == [0, 1]


KILLED_AFTER_ITS_COMMIT = """
import os, sys
from pathlib import Path
from restante.runtime.store import local_pool, opening
pool = opening.open_pool(Path(sys.argv[1]))
with pool.write() as txn:
    local_pool.META.put(txn, "newest", True)
with pool.write() as txn, open(sys.argv[1] + "-lock", "r+b", buffering=0) as lock:
    committed = txn.raw.id() - 1  # LMDB tells readers of it in the lock file, as the last thing that a commit does
    lock.seek(lock.read(128).rindex(committed.to_bytes(8, sys.byteorder)))
    lock.write((committed - 1).to_bytes(8, sys.byteorder))
    os._exit(0)
"""


def test_a_worker_sees_a_commit_that_its_predecessor_did_not_live_to_announce():
    into_list(app := shop())
    wiring.prepare(launcher := wiring.prepared_context(app))
    for _ in range(10):  # so that no other number in the lock file equals that of the commit
        with launcher.pool("warehouse").write() as txn:
            local_pool.next_id(txn)
    subprocess.run([sys.executable, "-c", KILLED_AFTER_ITS_COMMIT, launcher.folder.pool("warehouse")], check=True)
    with launcher.pool("warehouse").read() as txn:
        assert not local_pool.META.get(txn, "newest")
    context = wiring.context_of(app)
    wiring.build_stage(context, context.layout.deferral("warehouse"), Heartbeat())
    with context.pool("warehouse").read() as txn:
        assert local_pool.META.get(txn, "newest")


def test_heads_in_flight_go_through_a_checkpoint_and_a_crash_without_reaching_their_table(harness, monkeypatch):
    monkeypatch.setattr(Journal, "MAX_RECORDS", 2)
    seen = into_list(app := shop())
    exchange = harness(app)
    *upstream, deferral, _ = (driven := exchange._exchange).heartbeats
    for key in range(2):
        exchange.publish(Customer(key))
        for worker in [*upstream, deferral, deferral]:
            driven.step(worker)
    with exchange._context.pool("warehouse").read() as txn:
        assert (local_pool.JOURNAL.keys(txn), local_pool.LEDGER["heads"].count(txn)) == ([3], 0)
    driven.restart(deferral)
    assert not exchange.drain().unsettled and seen == [Customer(0), Customer(1)]


@pytest.mark.parametrize(
    ("commit", "gap", "rests"),
    [(0.0002, 0.01, False), (0.0002, 0.001, True), (0.004, 0.01, True), (0.004, 0.05, False)],
)
def test_single_messages_are_gathered_only_when_they_come_as_fast_as_the_disk_allows(commit, gap, rests):
    gathering = Gathering()
    for now in (100 + gap * number for number in range(20)):
        gathering.note_step("lane", [now], now - commit, now)
    assert bool(gathering.rests_until("lane", now)) == rests
    assert not any(gathering.rests_until(*each) for each in [("other", now), ("lane", now + 0.1), ("lane", now - 60)])


def test_a_refused_row_is_explained_before_another_worker_can_remove_the_cause(harness, new_db):
    db = new_db("sqlite", shop_schema())
    exchange = harness(into_tables(shop(), db.url, workers=2, retry=Retry(attempts=1)))
    exchange.publish(Customer(1, "a"))
    exchange.drain()
    exchange.publisher().publish_many([Customer(2, "a"), Customer(1, "b")])
    *upstream, one, other = (driven := exchange._exchange).heartbeats
    for worker in upstream:
        driven.step(worker)
    rollback = (target := driven.stages[one]._target).rollback
    with mock.patch.object(target, "rollback", lambda: (rollback(), driven.step(other))):
        driven.step(one)
    assert not exchange.drain().unsettled and db.column("SELECT email FROM customers ORDER BY id") == ["b", "a"]
