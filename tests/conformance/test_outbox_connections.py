"""What `db=` takes, and that its row lands where the cluster reads."""

import asyncio
import sqlite3
from contextlib import closing

import psycopg
import pytest
from sqlalchemy import create_engine, event
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from restante import Publisher, RestanteError
from restante.actors.driven import DrivenExchange
from tests import servers
from tests.conformance.test_outbox import only_app, with_outbox
from tests.support import Customer, Db, app_file, restante, status_of


def alchemy_url(db):
    return db.url.replace("postgresql:", "postgresql+psycopg:")


@pytest.fixture
def source(harness):
    """Gives a publisher, and a function that returns the keys which have arrived."""

    def opened(url):
        app, seen = with_outbox(url)
        exchange = harness(app)
        return exchange.publisher(), lambda: exchange.drain() and [message.id for message in seen]

    return opened


@pytest.fixture
def other_server(postgres):
    with servers.Postgres("fsync=off") as server:
        yield server


def test_a_session_with_no_single_engine_is_refused(source, new_db):
    with pytest.raises(RestanteError, match="no single engine"):
        source(new_db().url)[0].publish(Customer(1), db=Session())


def test_what_is_no_connection_is_refused_on_every_call(source, new_db, kind):
    class LooksLikeOne:
        def cursor(self):
            raise AssertionError

    out, arrived = source((db := new_db(kind)).url)
    other_kind = new_db("postgres" if db.is_sqlite else "sqlite").connection
    for key in (1, 2, 3):
        for wrong in (LooksLikeOne(), db.connection.cursor(), create_engine(alchemy_url(db)), db.url, other_kind):
            with pytest.raises(RestanteError, match=f"db= is .*{type(wrong).__name__}; give a connection"):
                out.publish(Customer(0), db=wrong)
        out.publish(Customer(key), db=db.connection)
    assert arrived() == [1, 2, 3]


def test_an_async_connection_is_refused_and_the_sync_one_inside_it_works(source, new_db):
    out, arrived = source((db := new_db("postgres")).url)
    out.publish(Customer(1), db=db.connection)
    out.publish(Customer(2), db=db.connection)

    async def view():
        async with await psycopg.AsyncConnection.connect(db.url) as connection:
            with pytest.raises(RestanteError, match=r"psycopg\.AsyncConnection"):
                out.publish(Customer(0), db=connection)
        async with AsyncSession(engine := create_async_engine(alchemy_url(db))) as session, session.begin():
            with pytest.raises(RestanteError, match=r"AsyncSession, which is async; .*AsyncPublisher"):
                out.publish(Customer(0), db=session)
            await session.run_sync(lambda db: out.publish(Customer(3), db=db))
        await engine.dispose()

    asyncio.run(view())
    assert arrived() == [1, 2, 3]


@pytest.mark.parametrize("named", ["nowhere", "for the database", "in options", "in the URL"])
def test_the_callers_search_path_does_not_move_the_outbox(source, new_db, named):
    db = new_db("postgres", 'CREATE SCHEMA tenant; CREATE SCHEMA "own%s"; CREATE TABLE tenant.restante_outbox ()')
    if named == "for the database":
        db(f'ALTER DATABASE {db.connection.info.dbname} SET search_path = "own%s"')
    query = {"in options": "?options=-csearch_path%3Down%25s", "in the URL": "?schema=own%25s"}.get(named, "")
    out, arrived = source(db.url + query)
    db("SET search_path = tenant, public; CREATE TEMP TABLE restante_outbox ()")
    engine = create_engine(alchemy_url(db), connect_args={"options": "-csearch_path=tenant"})
    with engine.begin() as connection:
        out.publish(Customer(1), db=connection)
    engine.dispose()
    out.publish(Customer(2), db=db.connection)
    assert arrived() == [1, 2]


def schema_by_environment(db, postgres, monkeypatch, way):
    """Returns a URL that leads to another schema than public only under the variables that are now set."""
    info, role = db.connection.info, f"role_{db.connection.info.dbname}"
    db("CREATE SCHEMA own")
    if way == "PGOPTIONS":
        monkeypatch.setenv("PGOPTIONS", "-c search_path=own")
        return db.url
    with postgres.admin() as admin:
        admin.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'secret' IN ROLE {info.user}")
        if way == "a role's path":
            admin.execute(f"ALTER ROLE {role} SET search_path = own")
        else:
            db(f"CREATE SCHEMA {role}")
    monkeypatch.setenv("PGUSER", role)
    monkeypatch.setenv("PGPASSWORD", "secret")
    return f"postgresql://127.0.0.1:{info.port}/{info.dbname}"


WAYS = ["PGOPTIONS", "a role's path", "a role's schema"]


@pytest.mark.parametrize("way", WAYS)
def test_a_publisher_whose_environment_decides_the_schema_has_to_name_it(source, new_db, postgres, monkeypatch, way):
    url = schema_by_environment(db := new_db("postgres"), postgres, monkeypatch, way)
    with pytest.raises(RestanteError, match=r"PGOPTIONS or PGUSER .*\?schema="):
        Publisher(only_app(url), "erp").publish(Customer(1), db=db.connection)
    out, arrived = source(f"{url}?schema=own")
    out.publish(Customer(2), db=db.connection)
    assert arrived() == [2]


@pytest.mark.parametrize("way", WAYS)
def test_a_cluster_whose_environment_decides_the_schema_names_an_outbox_elsewhere(
    source, new_db, postgres, monkeypatch, way
):
    db = new_db("postgres")
    Publisher(only_app(db.url), "erp").publish(Customer(1), db=db.connection)
    _, arrived = source(schema_by_environment(db, postgres, monkeypatch, way))
    with pytest.raises(RestanteError, match="restante_outbox in 'public'"):
        arrived()


@pytest.mark.slow
@pytest.mark.parametrize("has_run", [False, True])
def test_a_default_schema_that_has_changed_is_named(new_db, has_run):
    db = new_db("postgres")
    file, app = app_file(only_app, db.url)
    Publisher(app, "erp").publish(Customer(1), db=db.connection)
    if has_run:
        restante("run", file, "--drain")
    db("CREATE SCHEMA shop")  # the user's name, which the default search_path puts first
    exchange = DrivenExchange(app, app.data_dir)
    exchange.run()
    exchange.close()
    (problem,) = status_of(app).problems
    assert ("Add ?schema=public" if has_run else "has written to restante_outbox in 'public'") in problem


def test_another_deployments_outbox_is_left_to_it(source, new_db):
    db = new_db("postgres", "CREATE SCHEMA staging")
    staged, have_arrived = source(f"{db.url}?schema=staging")
    staged.publish(Customer(1), db=db.connection)
    assert have_arrived() == [1]
    staged.publish(Customer(2), db=db.connection)
    out, arrived = source(db.url)
    out.publish(Customer(3), db=db.connection)
    assert arrived() == [3]


def test_sqlites_temporary_and_attached_tables_do_not_move_the_outbox(source, new_db):
    columns = "restante_outbox (id, nonce, reader, body)"
    db, attached = new_db(), new_db("sqlite", f"CREATE TABLE {columns}")
    out, arrived = source(db.url)
    db("ATTACH ? AS attached", str(attached.path))
    out.publish(Customer(1), db=db.connection)
    db(f"CREATE TEMP TABLE {columns}")
    out.publish(Customer(2), db=db.connection)
    assert arrived() == [1, 2]


def test_the_callers_row_factory_makes_no_difference(source, new_db, kind):
    out, arrived = source((db := new_db(kind)).url)
    db.connection.row_factory = (lambda cursor, row: None) if db.is_sqlite else psycopg.rows.scalar_row
    out.publish(Customer(1), db=db.connection)
    assert arrived() == [1]


@pytest.mark.parametrize("has_outbox", [True, False])
def test_another_database_is_refused_after_calls_on_the_right_one(source, new_db, kind, has_outbox):
    db, other = new_db(kind), new_db(kind)
    if has_outbox:
        Publisher(only_app(other.url), "erp").publish(Customer(0), db=other.connection)
    out, arrived = source(db.url)
    for key in (1, 2, 3):
        out.publish(Customer(key), db=db.connection)
        with pytest.raises(RestanteError, match="another database"):
            out.publish(Customer(0), db=other.connection)
    assert arrived() == [1, 2, 3] and (not has_outbox or other.count("restante_outbox") == 1)


def test_the_same_name_on_another_server_is_refused_but_a_restart_is_not(other_server, new_db):
    with closing(Db(url := other_server.database())) as db:
        out, name = Publisher(only_app(url), "erp"), db.connection.info.dbname
        out.publish(Customer(1), db=db.connection)
    here = new_db("postgres")  # each server gives its first database the same name
    with psycopg.connect(here.url, dbname=name) as namesake, pytest.raises(RestanteError, match="another database"):
        out.publish(Customer(0), db=namesake)
    other_server.stop()
    other_server.start()
    with closing(Db(url)) as db:
        out.publish(Customer(2), db=db.connection)
        assert db.count("restante_outbox") == 2


def test_a_publish_is_a_lookup_and_an_insert_once_the_table_is_committed(source, new_db, stack):
    out, _ = source((db := new_db("postgres")).url)
    stack.callback((engine := create_engine(alchemy_url(db))).dispose)
    statements = []
    event.listen(engine, "before_cursor_execute", lambda *arguments: statements.append(arguments[2]))
    for key in range(3):
        statements.clear()
        with engine.begin() as connection:
            out.publish(Customer(key), db=connection)
    assert [statement.split()[0] for statement in statements] == ["SELECT", "INSERT"]


def test_a_url_that_does_not_work_in_this_program_has_to_name_its_schema(new_db):
    db = new_db("postgres")
    url = f"postgresql://nobody:secret@127.0.0.1:{db.connection.info.port}/{db.connection.info.dbname}"
    with pytest.raises(RestanteError, match=r"which schema .*\?schema=public") as refusal:
        Publisher(only_app(url), "erp").publish(Customer(1), db=db.connection)
    out = Publisher(only_app(f"{url}?schema=public"), "erp")
    out.publish(Customer(1), db=db.connection)
    with pytest.raises(RestanteError, match="another database"):
        out.publish(Customer(1), db=new_db("postgres").connection)
    assert db.count("restante_outbox") == 1 and "secret" not in str(refusal.value)


def test_a_publish_that_found_sqlite_busy_can_be_repeated_in_its_transaction(source, new_db):
    out, arrived = source((db := new_db()).url)
    out.publish(Customer(1), db=db.connection)
    with closing(sqlite3.connect(db.path, isolation_level=None, timeout=0)) as second:
        db("BEGIN IMMEDIATE")
        out.publish(Customer(2), db=db.connection)
        second.execute("BEGIN")
        with pytest.raises(sqlite3.OperationalError):
            out.publish(Customer(3), db=second)
        db("COMMIT")
        out.publish(Customer(3), db=second)
        second.execute("COMMIT")
    assert arrived() == [1, 2, 3]
