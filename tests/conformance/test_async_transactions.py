"""`async def` handlers in the receipt's transaction."""

import asyncio

import anyio
import psycopg
import pytest
from sqlalchemy import select, text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from restante import Defer, Retry, TopologyError
from restante.topology.validation import validate
from tests.support import Customer, Invoice, shop

INSERT = "INSERT INTO seen VALUES (%s)"


@pytest.fixture
def db(new_db):
    return new_db("postgres", "CREATE TABLE seen (id int); CREATE TABLE once (id int PRIMARY KEY)")


def exchange(db, then, **options):
    """Each call inserts its message's id, and goes on with `then(id, ctx)`."""
    app = shop()
    receiver = app.receiver("wh", database=db.url, retry=Retry(attempts=1), workers=1, **options)

    @receiver.handler(Customer)
    async def handle(customer, ctx):
        await ctx.db.execute(INSERT, [customer.id])
        await then(customer.id, ctx)

    app.route(app.sources["erp"], receiver)
    return app


def errors_of(test, db, count):
    """By id. Exactly the other calls have left their rows."""
    test.publisher().publish_many(map(Customer, range(count)))
    test.drain()
    errors = {int(failure.object_id.title.split()[-1]): failure.error for failure in test.failures()}
    assert db.column("SELECT id FROM seen ORDER BY id") == [id_ for id_ in range(count) if id_ not in errors]
    return errors


def test_writes_commit_with_the_receipt_and_a_failed_call_leaves_none(db, harness):
    async def then(id_, ctx):
        async with ctx.db.transaction():
            await ctx.db.execute(INSERT, [-1])
            raise psycopg.Rollback
        async with ctx.db.cursor(row_factory=psycopg.rows.dict_row) as cursor:
            await cursor.execute("SELECT current_setting('work_mem') AS size, 1 / %s", [id_ - 1])
            assert (await cursor.fetchone())["size"] != "7MB"
        await asyncio.gather(*(ctx.db.execute("SET work_mem = '7MB'") for _ in range(8)))

    test = harness(exchange(db, then))
    test.crash_before_acknowledging()
    assert errors_of(test, db, 4) == {1: "psycopg.errors.DivisionByZero: division by zero"}


def test_a_handler_cannot_end_the_transaction(db, harness):
    ways = [
        lambda db: db.commit(),
        lambda db: db.rollback(),
        lambda db: db.close(),
        lambda db: db.__aenter__(),
        lambda db: db.execute("COMMIT"),
        lambda db: db.cursor().execute("end"),
        lambda db: db.execute("SELECT 1; COMMIT"),
        lambda db: db.execute("SELECT 1; ROLLBACK"),
        lambda db: db.execute("SELECT 1"),
    ]
    errors = errors_of(harness(exchange(db, lambda id_, ctx: ways[id_](ctx.db))), db, len(ways))
    assert sorted(errors) == list(range(len(ways) - 1)) and "ctx.db refuses commit()" in errors[0]


@pytest.mark.slow
def test_a_timeout_cancels_the_statement_and_costs_no_other_call(db, harness):
    calls = []

    async def then(id_, ctx):
        calls.append(id_)
        if id_ == 1:
            await ctx.db.execute("SELECT pg_sleep(600)")
        elif id_ == 2:
            await anyio.sleep_forever()
        elif id_ == 3:
            with anyio.move_on_after(0.01):  # PostgreSQL drops the call's writes with the statement
                await ctx.db.execute("SELECT pg_sleep(600)")
        elif id_ == 4:
            with pytest.raises(TimeoutError):
                async with ctx.db.transaction(), asyncio.timeout(0.01):
                    await ctx.db.execute("SELECT pg_sleep(600)")

    errors = errors_of(harness(exchange(db, then, timeout=1)), db, 6)
    assert sorted(errors) == [1, 2, 3] and "more than 1 s" in errors[1] and "more than 1 s" in errors[2]
    assert sorted(calls) == list(range(6))
    assert not db("SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'")


def test_a_statement_that_was_not_awaited_fails_its_call_and_reaches_no_other(db, harness):
    kept, tasks = [], []

    async def then(id_, ctx):
        kept.append(ctx)
        if id_ == 0:
            ctx.db.execute(INSERT, [-1])
        elif id_ == 1:
            tasks.append(asyncio.create_task(ctx.db.execute("SELECT pg_sleep(600)")))
            await anyio.sleep(0.01)
        elif id_ == 2:
            await kept[0].db.execute(INSERT, [-1])
        elif id_ == 3:
            tasks.append(copying := ctx.db.cursor().copy("COPY seen FROM STDIN"))
            await copying.__aenter__()

    errors = errors_of(harness(exchange(db, then)), db, 5)
    assert sorted(errors) == [0, 1, 2, 3] and "has ended" in errors[2]
    assert all("missing `await`" in errors[id_] for id_ in (0, 1, 3))


def test_a_dropped_connection_costs_no_attempt(db, harness):
    drops = [1]

    async def then(id_, ctx):
        if id_ in drops:
            drops.clear()
            await ctx.db.execute("SELECT pg_terminate_backend(pg_backend_pid())")

    assert errors_of(harness(exchange(db, then)), db, 3) == {}
    assert not drops


def test_exists_and_batch_handlers_may_be_async(db, harness):
    app = shop()
    receiver = app.receiver("wh", database=db.url, defer=Defer(attempts=2))
    receiver.handler(Customer)(lambda customer, ctx: None)

    @receiver.exists(Customer)
    async def exists(key, ctx):
        return await (await ctx.db.execute("SELECT 1 FROM once WHERE id = %s", [key])).fetchone()

    @receiver.handler(Invoice, batch=True)
    async def handle(invoices, ctx):
        async with ctx.db.cursor().copy("COPY seen FROM STDIN") as copy:
            for invoice in invoices:
                await copy.write_row([invoice.id])

    app.route(app.sources["erp"], receiver)
    db("INSERT INTO once VALUES (7)")
    test = harness(app)
    test.publish(Invoice(1, 7), Invoice(2, 404))
    test.advance(60)
    assert db.column("SELECT id FROM seen") == [1]


@pytest.mark.slow
def test_the_session_is_async_and_is_flushed_in_the_transaction(db, harness):
    class Base(DeclarativeBase):
        pass

    class Once(Base):
        __tablename__ = "once"
        id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)

    sessions = []

    async def then(id_, ctx):
        sessions.append(ctx.session)
        assert await ctx.session.scalar(select(Once).filter_by(id=id_)) is None
        ctx.session.add(Once(id=0 if id_ == 1 else id_))
        if id_ == 2:
            await ctx.session.commit()
        elif id_ == 3:
            await ctx.session.execute(text("SELECT pg_sleep(600)"))
        elif id_ == 4:
            await sessions[0].execute(text("SELECT 1"))
        elif id_ == 6:
            ctx.session.execute(text("SELECT 1"))
        elif id_ == 7:
            async with ctx.session as session:
                session.add(Once(id=70))

    errors = errors_of(harness(exchange(db, then, timeout=1)), db, 8)
    assert sorted(errors) == [1, 2, 3, 4, 6] and db.column("SELECT id FROM once ORDER BY id") == [0, 5, 7, 70]
    assert "add the missing `await`" in errors[6]
    assert "duplicate key" in errors[1] and "refuses session.commit()" in errors[2] and "more than 1 s" in errors[3]


def test_concurrency_is_refused_with_the_way_out(db):
    with pytest.raises(TopologyError, match="one call at a time; use workers="):
        validate(exchange(db, None, concurrency=8))
