"""The boundary around users' code: no call sees another's traces, and every outcome is read for what it is."""

import asyncio
import os
import signal
import sqlite3
import sys
from collections import Counter
from contextvars import ContextVar
from pathlib import Path

import psycopg
import pytest
from psycopg import sql
from sqlalchemy import event, text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from restante import Cluster, Delivery, MissingParent, Publisher, Reject, Retry, Unavailable
from restante.connectors.sql.sqlite.connection import connect
from restante.runtime.faults import calling
from restante.runtime.processes.loading import from_factory
from restante.runtime.stages.base import StepResult
from restante.topology.databases import parse_database
from restante.topology.errors import UsageError
from tests.support import Customer, Invoice, shop

DEFERRED = """
    CREATE TABLE parents (id int PRIMARY KEY); INSERT INTO parents VALUES (1);
    CREATE TABLE notes (id int, body text, parent int REFERENCES parents DEFERRABLE INITIALLY DEFERRED);
"""
IMMEDIATE = DEFERRED.replace("INITIALLY DEFERRED", "INITIALLY IMMEDIATE")


class Base(DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "notes"
    id: Mapped[int] = mapped_column(primary_key=True)


def handled_by(handle, db=None, batch=False, where=None, exists=None, **options):
    app = shop()
    options = {"delivery": Delivery.EFFECTIVELY_ONCE, "workers": 1, **options}
    receiver = app.receiver("crm", database=db and db.url, **options)
    receiver.handler(Customer, batch=batch)(handle)
    receiver.handler(Invoice)(lambda invoice, ctx: None)
    if exists:
        receiver.exists(Customer)(exists)
    app.route(app.sources["erp"], receiver, where=where)
    return app


@pytest.fixture
def play(harness):
    def played(app, count=4):
        exchange = harness(app)
        exchange.publisher("erp").publish_many(Customer(n, "") for n in range(count))
        exchange.drain()
        return exchange

    return played


def on_the_loop(handle):
    async def handle_later(given, ctx):
        return handle(given, ctx)

    return handle_later


@pytest.fixture(params=["plain", "async", "async batch"])
def styled(request):
    """Builds a topology whose handler does what the function does, in each of the ways that handlers are called."""

    def build(handle, **options):
        if request.param == "async batch":
            whole = on_the_loop(lambda customers, ctx: [handle(each, ctx) for each in customers][-1])
            return handled_by(whole, batch=True, **options)
        return handled_by(on_the_loop(handle) if request.param == "async" else handle, **options)

    return build


def test_a_context_takes_nothing_after_its_call(play, styled):
    kept = []
    play(styled(lambda customer, ctx: kept.append(ctx)), 1)
    for method in (kept[0].publish, kept[0].remember):
        with pytest.raises(UsageError, match="after its call had ended"):
            method(Customer(1, ""))


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("schema", [DEFERRED, IMMEDIATE], ids=["commit fails", "call fails"])
def test_a_repeated_call_gets_the_message_as_it_was_published(play, new_db, kind, batch, schema):
    def handle(given, ctx):
        for customer in given if batch else [given]:
            customer.email += "x"
            ctx.db.execute(f"INSERT INTO notes VALUES ({customer.id}, '{customer.email}', {1 + (customer.id == 7)})")
        if batch:
            given.clear()

    db = new_db(kind, schema)
    play(handled_by(handle, db, batch), 16)
    assert db("SELECT body, count(*) FROM notes GROUP BY body") == [("x", 15)]


def test_a_call_that_fails_after_it_has_returned_leaves_no_memo(play, new_db):
    def handle(customer, ctx):
        found.append(ctx.lookup(Customer, 0))
        ctx.remember("remote")
        if customer.id == 0:
            with pytest.raises(psycopg.Error):
                ctx.db.execute("SELECT nonsense")

    found = []
    play(handled_by(handle, new_db("postgres"), retry=Retry(attempts=1)))
    assert found == [None] * 4


STATE = "SELECT current_user, coalesce(current_setting('app.tenant', true), ''), current_setting('search_path'), \
    current_setting('TimeZone'), current_setting('default_transaction_read_only'), to_regclass('pg_temp.staging')"
POSTGRES_TRACES = {
    "local": lambda ctx: ctx.db.execute("SET LOCAL app.tenant = 'acme'"),
    "session": lambda ctx: ctx.db.execute("SET TimeZone = 'Europe/Rome'; SET default_transaction_read_only = off"),
    "path": lambda ctx: ctx.session.execute(text("SELECT set_config('search_path', 'nowhere', false)")),
    "function": lambda ctx: ctx.db.execute("SELECT enter_tenant()"),
    "role": lambda ctx: ctx.db.execute("SET ROLE pg_database_owner"),  # which may not write the receipt
    "temporary": lambda ctx: ctx.db.execute(sql.SQL("CREATE TEMP TABLE staging (id int) ON COMMIT DROP")),
    "rows": lambda ctx: setattr(ctx.db, "row_factory", psycopg.rows.dict_row),
}
PRAGMAS = "SELECT *, 'a' LIKE 'A', (SELECT count(*) FROM sqlite_temp_master WHERE name = 'staging') \
    FROM pragma_query_only, pragma_ignore_check_constraints, pragma_defer_foreign_keys, pragma_busy_timeout"
SQLITE_TRACES = {
    "read only": lambda ctx: ctx.db.execute("PRAGMA query_only = ON"),
    "checks": lambda ctx: ctx.db.execute("PRAGMA IGNORE_CHECK_CONSTRAINTS = 1"),
    "keys": lambda ctx: ctx.db.execute("PRAGMA defer_foreign_keys = ON"),
    "like": lambda ctx: ctx.db.execute("PRAGMA case_sensitive_like = ON"),
    "timeout": lambda ctx: ctx.db.execute("PRAGMA busy_timeout = 1"),
    "temporary": lambda ctx: ctx.db.execute("CREATE TEMP TABLE staging (id INTEGER PRIMARY KEY AUTOINCREMENT)"),
    "rows": lambda ctx: setattr(ctx.db, "row_factory", lambda cursor, row: list(row)),
    "authorizer": lambda ctx: ctx.db.set_authorizer(lambda *_: sqlite3.SQLITE_DENY),
    "progress": lambda ctx: ctx.db.set_progress_handler(lambda: True, 1),
}
TRACES = [*(("postgres", name) for name in POSTGRES_TRACES), *(("sqlite", name) for name in SQLITE_TRACES)]


@pytest.mark.parametrize(("dialect", "trace"), TRACES)
def test_what_a_call_sets_on_the_connection_reaches_no_other(play, new_db, dialect, trace):
    def handle(customer, ctx):
        seen.append(ctx.db.execute(query).fetchone())
        traces[trace](ctx)
        if customer.id == 1:
            raise Reject("no")

    function = "CREATE FUNCTION enter_tenant() RETURNS text RETURN set_config('app.tenant', 'acme', true)"
    query, traces, script = (
        (STATE, POSTGRES_TRACES, function) if dialect == "postgres" else (PRAGMAS, SQLITE_TRACES, "")
    )
    seen = []
    exchange = play(handled_by(handle, new_db(dialect, script)))
    assert seen == [seen[0]] * 4 and exchange.counts() == {"applied": 3, "failed": 1}


@pytest.mark.parametrize("batch", [False, True])
def test_deferring_foreign_keys_holds_for_one_call_and_lets_no_violation_in(play, new_db, kind, batch):
    def handle(given, ctx):
        for customer in given if batch else [given]:
            if customer.id in (1, 5):
                ctx.db.execute("SET CONSTRAINTS ALL DEFERRED" if kind == "postgres" else "PRAGMA defer_foreign_keys=1")
            ctx.db.execute(f"INSERT INTO notes VALUES ({customer.id}, '', {10 + customer.id})")
            if customer.id != 5:
                ctx.db.execute(f"INSERT INTO parents VALUES ({10 + customer.id})")

    db = new_db(kind, IMMEDIATE if kind == "postgres" else DEFERRED.replace("DEFERRABLE INITIALLY DEFERRED", ""))
    play(handled_by(handle, db, batch, retry=Retry(attempts=1)), 8)
    assert db.column("SELECT id FROM notes") == [1]


@pytest.mark.parametrize("made", ["before", "while it runs"])
@pytest.mark.parametrize(
    "body",
    [
        "SET CONSTRAINTS ALL DEFERRED",
        "EXECUTE format('SET %s ALL DEFERRED', 'CONSTRAINTS')",
        "CREATE TEMP TABLE staging () ON COMMIT DROP",
        "DECLARE walk refcursor = 'walk'; BEGIN OPEN walk FOR SELECT 1; END",
    ],
)
def test_what_a_stored_function_does_to_the_transaction_reaches_no_other_call(play, new_db, body, made):
    def handle(customer, ctx):
        if customer.id >= 10:
            seen.append(ctx.db.execute("SELECT to_regclass('pg_temp.staging')").fetchone())
            with pytest.raises(psycopg.errors.ForeignKeyViolation), ctx.db.transaction():
                ctx.db.execute("INSERT INTO notes VALUES (1, '', 99)")
            ctx.db.cursor().executemany("SELECT prepare()", [()])

    function = f"CREATE FUNCTION prepare() RETURNS void LANGUAGE plpgsql AS $$ BEGIN {body}; END $$"
    seen, db = [], new_db("postgres", IMMEDIATE + function * (made == "before"))
    exchange = play(handled_by(handle, db, retry=Retry(attempts=1)))
    db.script(function * (made != "before"))
    exchange.publisher("erp").publish_many(map(Customer, range(10, 14)))
    assert not exchange.drain().unsettled and seen == [(None,)] * 4


def test_a_deferred_trigger_sees_the_settings_of_the_call_that_fired_it(play, new_db):
    def handle(customer, ctx):
        ctx.db.execute(f"SET LOCAL app.author = '{customer.id}'")
        ctx.db.execute(f"INSERT INTO notes (id) VALUES ({customer.id})")

    audit = """
        CREATE FUNCTION sign() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN UPDATE notes SET body = current_setting('app.author') WHERE id = NEW.id; RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER sign AFTER INSERT ON notes INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION sign()"""
    db = new_db("postgres", DEFERRED + audit)
    play(handled_by(handle, db))
    assert db.column("SELECT body FROM notes ORDER BY id") == ["0", "1", "2", "3"]


def test_a_deferred_trigger_sees_the_temporary_table_that_another_trigger_made(play, new_db):
    totals = """
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            CREATE TEMP TABLE IF NOT EXISTS touched (id int); INSERT INTO touched VALUES (NEW.id); RETURN NULL; END $$;
        CREATE FUNCTION total() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN UPDATE notes SET body = (SELECT count(*) FROM touched) WHERE id = NEW.id; RETURN NULL; END $$;
        CREATE TRIGGER note AFTER INSERT ON notes FOR EACH ROW EXECUTE FUNCTION note();
        CREATE CONSTRAINT TRIGGER total AFTER INSERT ON notes INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION total()"""
    db = new_db("postgres", DEFERRED + totals)
    play(handled_by(lambda customer, ctx: ctx.db.execute(f"INSERT INTO notes (id) VALUES ({customer.id})"), db))
    assert db.column("SELECT body FROM notes") == ["1"] * 4


def test_what_a_lookup_sets_reaches_no_other(harness, new_db, kind):
    def exists(key, ctx):
        seen.append(ctx.db.execute(STATE if kind == "postgres" else PRAGMAS).fetchone())
        (POSTGRES_TRACES["local"] if kind == "postgres" else SQLITE_TRACES["like"])(ctx)
        return True

    seen = []
    exchange = harness(handled_by(lambda customer, ctx: None, new_db(kind), exists=exists))
    exchange.publisher().publish_many(Invoice(n, n) for n in range(3))
    exchange.drain()
    assert seen == [seen[0]] * 3


TENANT = ContextVar("tenant", default=None)


@pytest.mark.parametrize("is_async", [False, True])
def test_context_variables_last_for_one_call(play, is_async):
    def handle(customer, ctx):
        seen.append(TENANT.get())
        TENANT.set(customer.id)

    seen = []
    play(handled_by(on_the_loop(handle) if is_async else handle), 40)
    assert seen == [None] * 40 and TENANT.get() is None


def test_the_last_flush_of_a_session_sees_the_calls_context_variables(play, new_db):
    def handle(customer, ctx):
        TENANT.set(customer.id)
        event.listen(ctx.session, "before_flush", lambda *_: seen.append(TENANT.get()))
        ctx.session.add(Note(id=customer.id))

    seen = []
    play(handled_by(handle, new_db("sqlite", DEFERRED)))
    assert seen == [0, 1, 2, 3]


def test_a_session_that_the_handler_closes_has_written_all(play, new_db):
    def handle(customer, ctx):
        with ctx.session as session:
            session.add(Note(id=customer.id))

    play(handled_by(handle, db := new_db("sqlite", DEFERRED)))
    assert db.column("SELECT id FROM notes ORDER BY id") == [0, 1, 2, 3]


UNFINISHED = {
    "coroutine": lambda: asyncio.sleep(0),
    "generator": lambda: (n for n in range(3)),
    "map": lambda: map(print, range(3)),
}


@pytest.mark.parametrize("result", UNFINISHED)
def test_a_handler_that_returns_its_work_undone_fails(play, styled, result):
    (failure,) = play(styled(lambda customer, ctx: UNFINISHED[result]()), 1).failures()
    assert "has not done its work" in failure.error and failure.attempts == 1


@pytest.mark.parametrize("result", UNFINISHED)
def test_work_that_is_undone_is_no_answer_from_exists(harness, result):
    exchange = harness(handled_by(lambda customer, ctx: None, exists=lambda key, ctx: UNFINISHED[result]()))
    exchange.publish(Invoice(1, 1))
    exchange.advance(5)
    assert exchange.state(Invoice, 1) == "waiting"


def grouped(*errors):
    return BaseExceptionGroup("tasks", [BaseExceptionGroup("inner", [error]) for error in errors])


def raising(error):
    def handle(customer, ctx):
        raise error

    return handle


@pytest.mark.parametrize(
    ("error", "attempts", "line"),
    [
        (grouped(TimeoutError("slow")), 7, "TimeoutError: slow"),
        (grouped(TimeoutError("slow"), OSError("disk")), 2, "TimeoutError: slow; OSError: disk"),
        (grouped(TimeoutError("slow"), KeyError("bug")), 1, "KeyError: 'bug'"),
        (grouped(TimeoutError("slow"), Reject("no")), 1, "Reject: no"),
        (grouped(Unavailable(), OSError("disk")), 2, "OSError: disk"),
        (asyncio.CancelledError(), 1, "CancelledError"),
        (SystemExit(3), 1, "SystemExit: 3"),
        (type("Halt", (BaseException,), {})("now"), 1, "Halt: now"),
    ],
)
def test_an_error_is_named_and_retried_as_what_it_holds(play, styled, error, attempts, line):
    app = styled(raising(error), retry=[Retry(7, on=TimeoutError), Retry(2, on=OSError)])
    failures = play(app, 2).failures()
    assert [each.attempts for each in failures] == [attempts] * 2 and line in failures[0].error


@pytest.mark.parametrize("asked", [Unavailable("down"), MissingParent(Invoice, 1)])
def test_a_request_to_wait_inside_a_group_uses_no_attempt(harness, styled, asked):
    exchange = harness(styled(raising(grouped(asked, asyncio.CancelledError()))))
    exchange.publish(Customer(1))
    exchange.advance(30)
    assert exchange.counts() == {"queued" if isinstance(asked, Unavailable) else "waiting": 1}


def test_a_note_does_not_hide_its_error(play):
    (error := ConnectionError("refused")).add_note("request 17")
    (failure,) = play(handled_by(raising(error)), 1).failures()
    assert failure.error == "ConnectionError: refused" and "request 17" in failure.traceback


@pytest.mark.parametrize("error", [calling.Abort(), grouped(calling.Abort()), KeyboardInterrupt()])
def test_what_ends_a_test_is_no_failure_of_the_call(play, styled, error, stack):
    stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    with pytest.raises((calling.Abort, KeyboardInterrupt)):
        play(styled(raising(error)))


ENDINGS = [lambda: sys.exit(7), lambda: None, lambda: 1 / 0, lambda: sys.exit("why")]


def forking(is_async):
    def handle(customer, ctx):
        code = None
        if customer.id < len(ENDINGS):
            if not (child := os.fork()):
                return ENDINGS[customer.id]()
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with open("calls", "a") as calls:
            print(code, file=calls)

    return handled_by(on_the_loop(handle) if is_async else handle, delivery=Delivery.AT_MOST_ONCE, timeout=30)


@pytest.mark.slow
@pytest.mark.parametrize("is_async", [False, True])
def test_a_forked_child_ends_with_its_code_where_the_handler_ends(is_async):
    app = from_factory(forking, is_async)
    with Cluster(app) as cluster, Publisher(app, "erp") as out:
        out.publish_many(map(Customer, range(20)))
        assert cluster.drain().total("applied") == 20
    assert Counter(Path("calls").read_text().split()) == {"7": 1, "0": 1, "1": 2, "None": 16}


@pytest.mark.parametrize("mode", ["DELETE", "WAL"])
def test_sqlite_syncs_the_end_of_a_rollback_journal(new_db, mode):
    db, extra = new_db("sqlite", f"PRAGMA journal_mode = {mode}"), 3
    connection = connect(parse_database(db.url), "rw", sqlite3.Connection)
    assert connection.execute("PRAGMA synchronous").fetchone() == (extra,)
    connection.close()


def test_the_rest_of_a_slow_calls_batch_goes_to_other_workers(harness):
    def handle(customer, ctx):
        if not started:
            started.append(customer.id)
            driven, own = exchange._exchange, "processing/crm/0"
            (stage,) = [stage for worker, stage in driven.stages.items() if str(worker) == own]
            stage.look()
            stage.look()
            driven.run(lambda worker: StepResult() if str(worker) == own else driven.step(worker))
        finished.append(customer.id)

    started, finished = [], []
    exchange = harness(handled_by(handle, workers=2), raises=True)
    exchange.publisher().publish_many(map(Customer, range(20)))
    exchange.drain()
    assert sorted(finished) == list(range(20)) and finished[-1:] == started


def test_every_call_works_in_the_schema_that_the_url_names(play, new_db):
    db = new_db("postgres", 'CREATE SCHEMA "Far, away"; CREATE TABLE "Far, away".notes (id int)')
    db.url += "?schema=Far%2C%20away"
    play(handled_by(lambda customer, ctx: ctx.db.execute("INSERT INTO notes VALUES (1); RESET search_path"), db))
    assert db.count('"Far, away".notes') == 4
