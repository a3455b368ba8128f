"""Messages that are ready and do not move show in `status`, and those with a reason to stand still do not."""

import os
import signal

import pytest

from restante import Cluster, Deletion, Publisher, Retry, Unavailable
from restante.runtime.operations import control, watchdog
from restante.runtime.operations.review import Review
from restante.runtime.operations.watchdog import Watchdog
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.processes.loading import from_factory
from restante.runtime.scheduling.pool import DEFERRAL, FORMATION, PROCESSING, RECEIVING, ROUTING, SENDING, Worker
from restante.runtime.stages import sending
from restante.runtime.stages.base import StepResult
from restante.runtime.stages.sending import Sending
from restante.runtime.store.folder import Folder
from tests.servers import wait_until
from tests.support import Customer, Invoice, app_file, into_list, into_tables, restante, shop, shop_schema, status_of

APPLIER = Worker(PROCESSING, "warehouse", 0)


class Watched:
    """An exchange in which some workers do nothing."""

    def __init__(self, exchange):
        self.exchange, self.driven, self.stuck = exchange, exchange._exchange, set()
        self.watchdog = Watchdog(self.driven.context, self.driven.heartbeats.__getitem__, lambda: None)

    def stick(self, stage, owner="warehouse"):
        self.stuck |= {
            each for each in self.driven.heartbeats if each.stage == stage and each.owner in ("", "erp", owner)
        }

    def watch(self, seconds, meanwhile=lambda: None):
        """What the watchdog has said by then."""
        said = {}
        for _ in range(seconds // 5):
            meanwhile()
            self.driven.run(lambda worker: StepResult() if worker in self.stuck else self.driven.step(worker))
            said |= dict.fromkeys(self.watchdog.look(5))
            self.driven.now += 5
        return "\n".join(said)


@pytest.mark.parametrize(
    ("stage", "where"),
    [
        (FORMATION, "the registered keys of Customer at 'erp'"),
        (SENDING, "Customer of 'erp' in the outbox"),
        (ROUTING, "Customer of 'erp' on the bus"),
        (RECEIVING, "Customer of 'erp' in the queue of 'warehouse'"),
        (DEFERRAL, "Customer of 'erp' in the local pool of 'warehouse'"),
        (PROCESSING, "a batch of Customer at 'warehouse'"),
    ],
)
def test_a_stall_is_named_after_a_minute_and_until_it_ends(harness, stage, where):
    into_list(app := shop())
    app.sources["erp"].former(Customer)(lambda key: Customer(key))
    watched = Watched(harness(app))
    assert not watched.watch(120)
    watched.stick(stage)
    watched.exchange.publisher().register(Customer, 1)
    assert not watched.watch(60)
    said = watched.watch(5)
    assert f"Stalled at {stage}" in said and where in said
    watched.stuck.clear()
    assert not watched.watch(5)


def test_a_delete_that_lets_a_long_backlog_of_children_go_first_is_no_stall(harness, monkeypatch):
    seen, lanes, turns = into_list(app := shop()), Sending.lanes, []
    monkeypatch.setattr(sending, "MESSAGES_A_STEP", 1)
    monkeypatch.setattr(Sending, "lanes", lambda self: lanes(self) if turns and turns.pop() else {})
    watched = Watched(harness(app))
    watched.exchange.publish(Deletion(Customer, 1), *(Invoice(key, None) for key in range(40)))
    assert not watched.watch(150, meanwhile=lambda: turns.append(True))
    assert 20 < len(seen) < 40 and (Customer, 1) not in seen


def test_other_classes_and_receivers_that_move_hide_nothing(harness, monkeypatch):
    into_list(app := shop())
    seen, lanes = into_list(app, "other"), Sending.lanes
    monkeypatch.setattr(Sending, "lanes", lambda self: {k: v for k, v in lanes(self).items() if "Invoice" not in k})
    watched = Watched(harness(app))
    watched.stick(PROCESSING)
    watched.exchange.publish(Invoice(1, None))
    said = watched.watch(70, lambda: watched.exchange.publish(Customer(len(seen))))
    assert len(seen) == 14 and "'other'" not in said
    assert "Invoice of 'erp' in the outbox" in said and "a batch of Customer at 'warehouse'" in said


def raising(error):
    def before(message):
        raise error

    return before


@pytest.mark.parametrize("step", [0, -(10**6)])
def test_a_retry_is_a_stall_only_once_it_is_overdue(harness, step):
    into_list(app := shop(), before=raising(TimeoutError()), retry=Retry(attempts=100, pauses=(200,)))
    watched = Watched(harness(app))
    watched.exchange.publish(Customer(1))
    assert not watched.watch(420)
    watched.stick(DEFERRAL)
    watched.driven.now += step
    assert "an overdue retry of Customer at 'warehouse'" in watched.watch(80 if step else 320)


def test_a_delete_is_a_stall_only_if_nothing_holds_it(harness, monkeypatch):
    into_list(app := shop(), before=lambda message: 1 / getattr(message, "total", 1), retry=Retry(attempts=1))
    watched = Watched(harness(app))
    out = watched.exchange.publisher()
    out.publish_many([Customer(1), Invoice(1, 1, total=0)])
    out.delete(Customer, 1)
    assert not watched.watch(150)
    monkeypatch.setattr("restante.runtime.ledger.deletes.is_next", lambda ledger, obj: False)  # its wake-up is lost
    review = Review(watched.driven.context)
    review.discard(watched.exchange._everywhere())
    assert "a delete of Customer at 'warehouse' that waits for nothing" in watched.watch(80)


@pytest.mark.parametrize("options", [{"rate": 0.01}, {"before": raising(Unavailable(retry_after=300))}, {}])
def test_a_rate_an_outage_a_pause_and_a_missing_parent_are_no_stall(harness, options):
    into_list(app := shop(), **options)
    watched = Watched(harness(app))
    if not options:
        control.pause(watched.driven.context, Review(watched.driven.context), ["warehouse"], "Customer")
    watched.exchange.publisher().publish_many([*map(Customer, range(9)), Invoice(1, 99)])
    assert not watched.watch(250) and watched.exchange.counts()["queued"]


def test_a_long_call_is_no_stall_within_its_timeout_nor_is_the_wait_for_its_sqlite_file(harness, new_db):
    db = new_db("sqlite", shop_schema())
    watched = Watched(harness(into_tables(into_tables(shop(), db.url), db.url, "other")))
    watched.stick(PROCESSING)
    watched.stick(PROCESSING, "other")
    watched.exchange.publisher().publish_many([Customer(1), Invoice(1, None)])
    watched.driven.heartbeats[APPLIER].enter(1, 1, 1, timeout=3600)
    assert not watched.watch(200)
    watched.driven.heartbeats[APPLIER].enter(1, 1, 1, timeout=-1)
    assert "at 'other'" in watched.watch(70)


def listing():
    into_list(app := shop())
    return app


def test_one_status_call_fails_on_a_cluster_whose_worker_is_stopped(monkeypatch):
    monkeypatch.setattr(watchdog, "LOOK_SECONDS", 0.05)
    monkeypatch.setattr(watchdog, "STALL_SECONDS", 0.5)
    file, _ = app_file(listing)
    with Cluster(app := from_factory(listing)) as cluster, Publisher(app, "erp") as out:
        out.publish(Customer(0))
        cluster.drain()  # a worker that is still starting may hold a lock, which is reported otherwise
        os.kill(pid := Heartbeat(Folder(app.data_dir).heartbeat(APPLIER)).pid, signal.SIGSTOP)
        try:
            out.publish(Customer(1))
            wait_until(lambda: any("a batch" in problem for problem in status_of(app).problems))
            assert "a batch of Customer at 'warehouse'" in restante("status", file, "--check", code=3)
        finally:
            os.kill(pid, signal.SIGCONT)
        cluster.drain()
        wait_until(lambda: not status_of(app).problems)
