"""The four promises, retries, outages, and batches that a handler cannot see."""

import os
import signal
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from restante import Cluster, Delivery, Publisher, Reject, RestanteError, Retry, Topology, Unavailable
from restante.runtime.operations.failures import Selection
from restante.runtime.operations.review import Review
from restante.runtime.processes.loading import from_factory
from tests import servers
from tests.conftest import serving
from tests.servers import wait_until
from tests.support import Db, kill, restante, wait_for_count, worker_pids


@dataclass
class Payment:
    id: int
    cents: int = 49


LEDGER = "CREATE TABLE charges (id int, cents int);"


def bank(handle, url=None, once=False, batch=False, retention=None, **options):
    app = Topology("bank", data_dir=Path("data").absolute(), retention=retention)
    app.message(key="id", once=once)(Payment)
    receiver = app.receiver("bank", database=url, **{"delivery": Delivery.EFFECTIVELY_ONCE, **options})
    receiver.handler(Payment, batch=batch)(handle)
    app.route(app.source("till"), receiver)
    return app


def charge(payment, ctx):
    ctx.db.execute(f"INSERT INTO charges VALUES ({payment.id}, {payment.cents})")


@pytest.mark.slow
def test_the_lab_prints_what_each_promise_costs():
    rows = [line.split() for line in restante("lab").splitlines()]
    assert "8" in rows[0]
    assert rows[-4:] == [
        ["UNACKNOWLEDGED", "1", "0", "1"],
        ["AT_MOST_ONCE", "1", "0", "1"],
        ["AT_LEAST_ONCE", "1", "1", "2"],
        ["EFFECTIVELY_ONCE", "1", "1", "1"],
    ]


@pytest.mark.slow
def test_one_duplicate_does_not_spoil_a_batch(harness):
    seen = []
    exchange = harness(bank(lambda payment, ctx: seen.append(payment.id), once=True))
    out = exchange.publisher()
    assert out.publish(Payment(1)) and not out.publish(Payment(1))
    assert out.accept([out.drafter.drafts([Payment(2), Payment(1), Payment(3), Payment(3)])]) == [1, 3]
    assert out.publish_many(map(Payment, [4, 1, 4])) == 1
    exchange.drain()
    assert sorted(seen) == [1, 2, 3, 4]


@pytest.mark.parametrize(("retention", "effects"), [(None, 1), (3600, 2)])
def test_ids_are_remembered_until_the_retention_ends(harness, retention, effects):
    exchange = harness(bank(lambda payment, ctx: None, retention=retention))
    for pause in (3000, 10**8, 0):
        exchange.publish(Payment(1), id="payment-1")
        exchange.advance(pause)
    assert exchange.counts() == {"applied": effects}


def test_the_harness_refuses_one_id_for_several_messages(harness):
    with pytest.raises(RestanteError, match="names one message"):
        harness(bank(lambda payment, ctx: None)).publish(Payment(1), Payment(2), id="payment")


def test_an_outage_longer_than_the_retry_budget_fails_nothing(harness, caplog):
    calls = []

    def handle(payment, ctx):
        calls.append(exchange.now)
        if exchange.now < began + 600:
            raise Unavailable

    exchange = harness(bank(handle))
    began = exchange.now
    exchange.publisher().publish_many(map(Payment, range(500)))
    exchange.advance(599)
    assert exchange.counts() == {"queued": 500} and len(calls) < 600
    exchange.advance(10)
    assert exchange.counts() == {"applied": 500} and len(caplog.records) < 5


def test_retry_after_pauses_the_whole_receiver(harness):
    calls = []

    def handle(payment, ctx):
        calls.append(exchange.now)
        if len(calls) == 1:
            raise Unavailable(retry_after=30)

    exchange = harness(bank(handle, workers=1))
    exchange.publish(Payment(1), Payment(2))
    exchange.advance(31)
    assert [round(at - calls[0]) for at in calls] == [0, 30, 30]


def paying(url, workers=None):
    return bank(charge, url, workers=workers)


@pytest.fixture
def own_postgres():
    yield from serving(servers.Postgres)


@pytest.mark.slow
def test_a_database_that_stops_and_starts_is_charged_once(own_postgres):
    db = Db(own_postgres.database())
    db.script(LEDGER)
    app = from_factory(paying, db.url)
    with Cluster(app) as cluster, Publisher(app, "till") as out:
        out.publish_many(map(Payment, range(20_000)))
        wait_for_count(app, 500)
        with own_postgres.down():
            wait_until(lambda: any("waiting for its target" in text for text in cluster.status().problems))
        assert not cluster.drain().unsettled
    assert Db(db.url)("SELECT count(*), count(DISTINCT id) FROM charges") == [(20_000, 20_000)]


@pytest.mark.parametrize(
    ("delivery", "total"), [(Delivery.EFFECTIVELY_ONCE, 49), (Delivery.AT_LEAST_ONCE, 98), (Delivery.AT_MOST_ONCE, 49)]
)
def test_a_crash_after_the_targets_commit(harness, new_db, kind, delivery, total):
    db = new_db(kind, LEDGER)
    exchange = harness(bank(charge, db.url, delivery=delivery))
    exchange.publish(Payment(1))
    exchange.crash_before_acknowledging()
    exchange.drain()
    exchange.redeliver()
    exchange.drain()
    assert db.column("SELECT sum(cents) FROM charges") == [total]


def test_a_redelivery_during_the_call_starts_no_second_one(harness, new_db):
    def handle(payment, ctx):
        exchange.redeliver()
        for worker in [worker for worker in exchange._exchange.heartbeats if str(worker) != "processing/bank/0"]:
            exchange._exchange.step(worker)
        charge(payment, ctx)

    db = new_db("sqlite", LEDGER)
    exchange = harness(bank(handle, db.url, workers=2))
    exchange.publish(Payment(1))
    exchange.drain()
    assert db.count("charges") == 1 and exchange.counts() == {"applied": 1, "duplicate": 1}


def test_a_commit_that_outlives_its_worker_is_waited_for(new_db):
    db = new_db(
        "postgres",
        LEDGER
        + """
        CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN SET LOCAL lock_timeout = 0; PERFORM pg_advisory_xact_lock(7); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER hold AFTER INSERT ON charges INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION hold();
        SELECT pg_advisory_lock(7)""",
    )
    blocked = "pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"
    app = from_factory(paying, db.url, 1)
    with Cluster(app) as cluster, Publisher(app, "till") as out:
        out.publish(Payment(1))
        wait_until(lambda: db.count(blocked) == 1)
        kill(worker_pids(app)["processing/bank/0"])
        wait_until(lambda: db.count(blocked) == 2)  # the new worker is at the receipt
        db("SELECT pg_advisory_unlock(7)")
        assert cluster.drain().total("applied") == 1
    assert db.count("charges") == 1


@dataclass
class Pair:
    left: str
    right: str


def test_distinct_identities_never_collide(harness, new_db, kind):
    db, keys = new_db(kind, "CREATE TABLE seen (what text)"), set()
    app = Topology("scopes")
    app.message(key=("left", "right"), scope="source")(Pair)
    sources = [app.source(name) for name in ("one", "two")]
    for name in ("first", "second"):
        receiver = app.receiver(name, database=db.url)

        @receiver.handler(Pair)
        def note(pair, ctx, name=name):
            keys.add(ctx.idempotency_key)
            ctx.db.execute(f"INSERT INTO seen VALUES ('{name} {ctx.source} {pair.left} {pair.right}')")

        for source in sources:
            app.route(source, receiver)
    exchange = harness(app)
    for source in ("one", "two"):
        exchange.publish(Pair("a:b", "c"), source=source, id=1)
        exchange.publish(Pair("a", "b:c"), source=source, id=2)
    exchange.drain()
    assert len(set(db.column("SELECT what FROM seen"))) == db.count("seen") == len(keys) == 8


def poisoned(url, how, batch):
    def handle(given, ctx):
        for payment in given if batch else [given]:
            if payment.id == 13:
                {
                    "exit": lambda: os._exit(1),
                    "segfault": lambda: os.kill(os.getpid(), signal.SIGSEGV),
                    "hang": lambda: time.sleep(3600),
                }[how]()
            charge(payment, ctx)

    return bank(handle, url, batch=batch, workers=8 if how == "exit" else 1, timeout=0.5 if how == "hang" else 60)


@pytest.mark.slow
@pytest.mark.parametrize(("how", "batch"), [("exit", False), ("segfault", True), ("hang", False)])
def test_a_message_that_ends_its_worker_is_isolated(new_db, how, batch):
    db = new_db("sqlite", LEDGER)
    app = from_factory(poisoned, db.url, how, batch)
    with Cluster(app) as cluster, Publisher(app, "till") as out:
        out.publish_many(map(Payment, range(100)))
        cluster.drain()
        (failure,) = Review(cluster._context).failures(Selection(["bank"]))
    assert (failure.title, failure.attempts) == ("Payment 13", 3)
    assert sorted(db.column("SELECT id FROM charges")) == [n for n in range(100) if n != 13]


def test_retries_go_by_the_type_of_the_exception(harness):
    calls, errors = Counter(), {1: TimeoutError("slow"), 2: KeyError("bug"), 3: Reject("no"), 4: OSError("disk")}

    def handle(payment, ctx):
        calls[payment.id, ctx.idempotency_key, ctx.redelivered] += 1
        raise errors[payment.id]

    exchange = harness(bank(handle, retry=[Retry(7, (10,), on=TimeoutError), Retry(2, on=OSError)]))
    exchange.publish(*map(Payment, errors))
    began = exchange.now
    exchange.drain()
    failures = {failure.key: failure for failure in exchange.failures()}
    assert {key: failure.attempts for key, failure in failures.items()} == {"1": 7, "2": 1, "3": 1, "4": 2}
    assert 50 < exchange.now - began < 70
    slow = failures["1"]
    assert slow.payload == {"id": 1, "cents": 49} and "in handle" in slow.traceback and len(slow.history) == 7
    exchange.retry()
    exchange.drain()
    assert [(again, count) for (id_, _, again), count in calls.items() if id_ == 1] == [(False, 1), (True, 13)]


def test_the_harness_raises_what_the_handler_raised(harness):
    exchange = harness(bank(lambda payment, ctx: 1 / 0), raises=True)
    exchange.publish(Payment(1))
    with pytest.raises(ZeroDivisionError):
        exchange.drain()


def test_a_failing_message_leaves_no_writes_and_costs_its_neighbours_nothing(harness, new_db, kind):
    db, calls = new_db(kind, LEDGER), Counter()

    def handle(payment, ctx):
        calls[payment.id] += 1
        charge(payment, ctx)
        if payment.id == 7:
            ctx.db.execute("SELECT nonsense")

    exchange = harness(bank(handle, db.url))
    exchange.publisher().publish_many(map(Payment, range(200)))
    exchange.drain()
    assert sorted(db.column("SELECT id FROM charges")) == [n for n in range(200) if n != 7]
    assert calls == {n: 5 if n == 7 else 1 for n in range(200)}


def test_a_batch_handler_that_raises_is_narrowed_to_the_culprit(harness, new_db, kind):
    db = new_db(kind, "CREATE TABLE charges (id int CHECK (id <> 7), cents int)")
    exchange = harness(bank(lambda payments, ctx: [charge(each, ctx) for each in payments], db.url, batch=True))
    exchange.publisher().publish_many(map(Payment, range(200)))
    exchange.drain()
    assert db.count("charges") == 199 and [(f.key, f.attempts) for f in exchange.failures()] == [("7", 5)]


def test_a_commit_that_fails_is_narrowed_to_the_culprit(harness, new_db, kind):
    db = new_db(
        kind,
        """CREATE TABLE prices (cents int PRIMARY KEY); INSERT INTO prices VALUES (49);
        CREATE TABLE charges (id int, cents int REFERENCES prices DEFERRABLE INITIALLY DEFERRED)""",
    )
    exchange = harness(bank(charge, db.url))
    exchange.publisher().publish_many(Payment(n, 50 if n == 7 else 49) for n in range(40))
    exchange.drain()
    assert db.count("charges") == 39 and [f.key for f in exchange.failures()] == ["7"]


def _swallowing(db, sql):
    try:
        db.execute(sql)
    except Exception:
        db.execute("INSERT INTO charges VALUES (-1, 0)")


MEDDLING = {
    "commit": lambda db: db.commit(),
    "rollback": lambda db: db.rollback(),
    "with": lambda db: db.__enter__(),
    "close": lambda db: db.close(),
    "COMMIT": lambda db: db.execute(" commit"),
    "hidden COMMIT": lambda db: db.cursor().execute("/* ours */ END"),
    "script": lambda db: getattr(db, "executescript", db.execute)(
        "SELECT 1; COMMIT; INSERT INTO charges VALUES (-1, 0)"
    ),
    "ended by the database": lambda db: _swallowing(db, "INSERT OR ROLLBACK INTO charges VALUES (NULL, 0)"),
    "hidden ROLLBACK": lambda db: db.execute("SELECT 1; ROLLBACK; INSERT INTO charges VALUES (-1, 0)"),
}


@pytest.mark.parametrize("meddle", MEDDLING)
def test_a_handler_cannot_end_the_transaction(harness, new_db, kind, meddle):
    db = new_db(kind, "CREATE TABLE charges (id int NOT NULL, cents int)")

    def handle(payment, ctx):
        charge(payment, ctx)
        if payment.id == 2:
            MEDDLING[meddle](ctx.db)

    exchange = harness(bank(handle, db.url, workers=1))
    exchange.publisher().publish_many(map(Payment, range(5)))
    exchange.drain()
    assert sorted(db.column("SELECT id FROM charges")) == [0, 1, 3, 4]
    assert [failure.key for failure in exchange.failures()] == ["2"]


def transfers(url):
    def transfer(payment, ctx):
        for account in (payment.id % 2, 1 - payment.id % 2):
            ctx.db.execute("UPDATE accounts SET cents = cents + 1 WHERE id = %s", [account])
            time.sleep(0.001)

    return bank(transfer, url, workers=4, retry=Retry(attempts=1))


@pytest.mark.slow
@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
def test_deadlocks_and_serialisation_failures_use_no_attempt(new_db, postgres, isolation):
    db = new_db("postgres", "CREATE TABLE accounts AS SELECT generate_series(0, 1) AS id, 0 AS cents")
    db(f"ALTER DATABASE {db.url.rpartition('/')[2]} SET default_transaction_isolation = '{isolation}'")
    logged = len((postgres.folder / "log").read_text())
    app = from_factory(transfers, db.url)
    with Publisher(app, "till") as out:
        out.publish_many(map(Payment, range(100)))
    with Cluster(app) as cluster:
        assert cluster.drain().total("applied") == 100
    assert db.column("SELECT cents FROM accounts") == [100, 100]
    assert any(text in (postgres.folder / "log").read_text()[logged:] for text in ("deadlock", "could not serialize"))
