"""The SQL outbox on each async connection that `db=` takes."""

import asyncio
import threading
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import asyncpg
import psycopg
import pytest
from sqlalchemy import create_engine, event
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session

from restante import AsyncPublisher, Publisher, RestanteError
from restante.connectors.sql.postgres import outbox_writer
from tests.conformance.test_outbox import with_outbox
from tests.support import Customer
from tests.unit.test_async_publisher import Gate
from tests.unit.test_calls import Note

pytestmark = pytest.mark.anyio
WAYS = [
    *(f"{layer} {driver}" for layer in ("session", "connection") for driver in ("psycopg", "asyncpg", "aiosqlite")),
    *("scoped asyncpg", "plain psycopg", "plain asyncpg", "pooled asyncpg"),
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def transaction(way, url):
    layer, driver = way.split()
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        if way == "plain psycopg":
            db = await enter(await psycopg.AsyncConnection.connect(url, row_factory=psycopg.rows.dict_row))
        elif layer == "plain":
            stack.push_async_callback((db := await asyncpg.connect(url)).close)
            await enter(db.transaction())
        elif layer == "pooled":
            db = await enter((await enter(asyncpg.create_pool(url, min_size=1))).acquire())
            await enter(db.transaction())
        else:
            stack.push_async_callback((engine := create_async_engine(url.replace(":", f"+{driver}:", 1))).dispose)
            if layer == "connection":
                db = await enter(engine.begin())
            else:
                db = (
                    AsyncSession(engine)
                    if layer == "session"
                    else async_scoped_session(async_sessionmaker(engine), int)
                )
                stack.push_async_callback(db.close)
                await enter(db.begin())
        yield db


@pytest.fixture
def source(harness, new_db):
    """Gives the database, a publisher, and a function that returns what has arrived."""

    def opened(way, script="", query=""):
        db = new_db("sqlite" if "sqlite" in way else "postgres", script)
        app, seen = with_outbox(db.url + query)
        exchange = harness(app)
        return db, AsyncPublisher(app, "erp"), lambda: exchange.drain() and seen

    return opened


@pytest.mark.parametrize("way", WAYS)
async def test_every_call_commits_or_rolls_back_with_the_transaction(source, new_db, way):
    async def stream():
        yield Customer(3)

    database, out, arrived = source(way)
    for key in (1, 2):  # the first rollback takes the table with it
        with suppress(ZeroDivisionError):
            async with transaction(way, database.url) as db:
                await out.publish(Customer(0), db=db)
                raise ZeroDivisionError
        async with transaction(way, database.url) as db:
            assert await out.publish(Customer(key), id=key, db=db)
    async with transaction(way, database.url) as db:
        assert await out.publish(Customer(0), id=1, db=db)
        assert await out.publish_many(stream(), db=db) == 1
        assert await out.publish_many([Customer(n) for n in range(4, 104)], db=db) == 100
        await out.delete(Customer, 1, db=db)
        await out.register(Customer, 200, db=db)
        assert database.count("restante_outbox") == 2
    async with transaction(way, new_db("sqlite" if database.is_sqlite else "postgres").url) as db:
        with pytest.raises(RestanteError, match="another database"):
            await out.publish(Customer(0), db=db)
    assert (seen := arrived()).index(Customer(1)) < seen.index((Customer, 1))
    assert sorted(seen, key=repr) == sorted(
        [*map(Customer, range(1, 104)), (Customer, 1), Customer(200, "formed")], key=repr
    )


@pytest.mark.parametrize("way", ["plain psycopg", "plain asyncpg", "session psycopg", "session asyncpg"])
async def test_a_schema_with_a_placeholders_signs_is_found_and_not_by_the_loop(source, monkeypatch, way):
    database, out, arrived = source(way, 'CREATE SCHEMA "own%s$1"', "?schema=own%25s%241")
    threads, locate = [], outbox_writer._locate
    monkeypatch.setattr(
        outbox_writer, "_locate", lambda *given: threads.append(threading.get_ident()) or locate(*given)
    )
    async with transaction(way, database.url) as db:
        await out.publish(Customer(1), db=db)
    assert threads and threading.get_ident() not in threads and arrived() == [Customer(1)]


@pytest.mark.parametrize("way", ["session asyncpg", "plain psycopg", "session aiosqlite"])
async def test_many_transactions_at_once_make_the_table_once(source, way):
    database, out, arrived = source(way)

    async def view(key):
        async with transaction(way, database.url) as db:
            await out.publish(Customer(key), db=db)
            await out.publish(Customer(key + 10), db=db)

    await asyncio.gather(*map(view, range(10)))
    assert sorted(each.id for each in arrived()) == list(range(20))


@pytest.mark.parametrize("way", ["session asyncpg", "plain asyncpg", "plain psycopg"])
async def test_a_call_that_is_cancelled_while_it_waits_for_a_lock_leaves_nothing(source, way):
    database, out, arrived = source(way)
    async with transaction(way, database.url) as db:
        await out.publish(Customer(1), db=db)

    async def view():
        async with transaction(way, database.url) as db:
            await out.publish(Customer(0), db=db)

    with database.connection.transaction():
        database("LOCK restante_outbox")
        task = asyncio.create_task(view())
        while not database("SELECT 1 FROM pg_locks WHERE NOT granted") and not task.done():
            await asyncio.sleep(0.005)
        task.cancel()
        await asyncio.wait([task])
    assert task.cancelled() and arrived() == [Customer(1)]


@pytest.mark.parametrize("way", ["session aiosqlite", "connection asyncpg", "plain psycopg", "pooled asyncpg"])
async def test_each_publisher_refuses_the_others_connections_by_name(source, new_db, way):
    database, out, arrived = source(way)
    async with transaction(way, database.url) as db:
        with pytest.raises(RestanteError, match=f"{type(db).__name__}, which is async; .*AsyncPublisher"):
            Publisher(with_outbox(database.url)[0], "erp").publish(Customer(0), db=db)
    other_way = "session asyncpg" if database.is_sqlite else "session aiosqlite"
    async with transaction(other_way, new_db("postgres" if database.is_sqlite else "sqlite").url) as other_kind:
        for wrong in (database.connection, Session(create_engine("sqlite://")), other_kind, other_kind.bind):
            with pytest.raises(RestanteError, match=f"{type(wrong).__name__}; give AsyncPublisher an async conn"):
                await out.publish(Customer(0), db=wrong)
    assert arrived() == []


@pytest.mark.parametrize("way", ["aiosqlite", "asyncpg"])
async def test_calls_without_db_share_a_transaction_while_they_go_through_the_database(source, monkeypatch, way):
    gate = Gate(monkeypatch)
    database, out, arrived = source(way)
    results = await gate.outcomes(
        *(out.publish(Customer(key), id=id_) for key, id_ in [(1, "a"), (2, None), (0, "a"), (3, "b"), (0, "b")]),
        out.register(Customer, 4),
    )
    assert results == [True, True, False, True, False, None] and database.count("restante_outbox") == 3
    assert arrived() == [*map(Customer, (1, 2, 3)), Customer(4, "formed")]


@pytest.mark.parametrize("way", ["session psycopg", "scoped asyncpg"])
async def test_a_session_takes_its_locks_before_it_publishes(source, way):
    database, out, _ = source(way, "CREATE TABLE notes (id int PRIMARY KEY)")
    async with transaction(way, database.url) as db:
        db.add(Note(id=1))
        await out.publish(Customer(1), db=db)
        assert not db.new


def test_so_does_a_sync_session_whose_listeners_may_publish_too(harness, new_db):
    database = new_db("sqlite", "CREATE TABLE notes (id int PRIMARY KEY)")
    app, seen = with_outbox(database.url)
    out = (exchange := harness(app)).publisher()
    with Session(create_engine(database.url), autoflush=False) as db, db.begin():
        event.listen(db, "after_flush", lambda session, _: out.publish(Customer(1), db=session))
        db.add(Note(id=1))
        out.publish(Customer(2), db=db)
    assert exchange.drain() and seen == [Customer(1), Customer(2)]
