"""A call without `db=`, on a source with a database, reaches the cluster from anywhere or is refused."""

import itertools
import shutil
import time
from pathlib import Path

import pytest

from restante import Publisher, RestanteError
from restante.runtime.publishing import sql_detour
from restante.runtime.scheduling.pool import FORMATION, Worker
from tests.conformance.test_outbox import only_app, with_outbox
from tests.servers import wait_until
from tests.support import Customer, app_file, into_list, restante, shop, wait_for_count

FORMER = Worker(FORMATION, "erp", 0)


def publisher_at(folder, url):
    (app := only_app(url)).data_dir = Path(folder).absolute()
    return Publisher(app, "erp")


def leftovers(db):
    return db.count("restante_outbox") + db.count("restante_positions WHERE value < 0")


@pytest.fixture
def source(harness, new_db, kind):
    """A database, an exchange that has not run yet, and what reaches its receiver."""
    app, seen = with_outbox((db := new_db(kind)).url)
    return db, harness(app), seen


def test_a_container_with_no_data_folder_reaches_the_cluster_in_order(source):
    db, exchange, seen = source
    exchange.drain()
    with publisher_at("container", db.url) as out:
        out.publish(Customer(1, "a"))
        out.publish(Customer(1, "b"), db=db.connection)
        assert out.publish_many([Customer(1, "c"), Customer(2)]) == 2
        out.delete(Customer, 2, id="gone")
        out.register(Customer, 3)
    exchange.drain()
    assert [each.email for each in seen if getattr(each, "id", None) == 1] == ["a", "b", "c"]
    assert len(seen) == 6 and (Customer, 2) in seen and Customer(3, "formed") in seen
    assert not Path("container").exists() and not leftovers(db)
    with pytest.raises(RestanteError, match="closed"):
        out.publish(Customer(1))


def test_a_copy_of_the_data_folder_is_not_taken_for_the_clusters(source):
    db, exchange, seen = source
    exchange.drain()
    shutil.copytree(exchange._context.folder.store, "image/store")
    publisher_at("image", db.url).publish(Customer(1))
    exchange.drain()
    assert seen == [Customer(1)]


@pytest.mark.slow
def test_an_id_is_known_before_during_and_after_the_first_start(source):
    db, exchange, seen = source
    exchange._exchange.now = time.time()

    def publish():
        return publisher_at(exchange._context.folder.path, db.url).publish(Customer(1), id="once")

    assert [publish(), publish()] == [True, False]
    exchange._exchange.step(FORMER)
    db("DELETE FROM restante_positions")  # as the next round does
    assert not publish()
    exchange.drain()
    assert not publish()
    assert exchange.drain().total("duplicate") == 3 and seen == [Customer(1)] and not leftovers(db)


@pytest.mark.slow
def test_a_program_turns_to_the_folder_only_when_its_rows_have_been_taken(source):
    db, exchange, seen = source
    folder = exchange._context.folder.path
    exchange.drain()
    publisher_at("elsewhere", db.url).publish(Customer(1, "a"))  # as one does that looked just before the start
    out = publisher_at(folder, db.url)
    out.publish(Customer(1, "b"))
    assert db.count("restante_outbox") == 2
    exchange.drain()
    out.publish(Customer(1, "c"))
    assert db.count("restante_outbox") == 0
    exchange.drain()
    assert [message.email for message in seen] == ["a", "b", "c"]


def test_where_the_cluster_has_run_a_call_needs_no_database(harness, new_db):
    app, seen = with_outbox((db := new_db()).url)
    (exchange := harness(app)).drain()
    db("BEGIN IMMEDIATE")
    assert publisher_at(exchange._context.folder.path, db.url).publish(Customer(1))
    db("ROLLBACK")
    exchange.drain()
    assert seen == [Customer(1)] and not db.count("sqlite_master")


def test_with_neither_folder_nor_database_the_call_is_refused(new_db, kind):
    url = new_db(kind).url + "-absent"
    with pytest.raises(RestanteError, match=r"without db=.*-absent.*Give db=") as refusal:
        publisher_at("container", url).publish(Customer(1))
    assert not Path("container").exists() and not list(Path().glob("*-absent")) and "hunter2" not in str(refusal.value)


@pytest.mark.slow
def test_a_file_is_published_the_same_way(new_db):
    file, _ = app_file(only_app, new_db().url)
    restante("publish", file, "erp", "Customer", "-", input='{"id": 1}\n{"id": 2}')
    assert not Path("data").exists()
    assert "Applied 2 messages" in restante("run", file, "--drain")


@pytest.mark.slow
def test_versions_stay_in_order_while_the_cluster_starts_for_the_first_time(new_db, start):
    file, app = app_file(logging_app, (db := new_db("postgres")).url)
    with Publisher(app, "erp") as out:
        out.publish(Customer(1, "0"))
        start("run", file, until=())
        versions = itertools.count(1)

        def is_published_directly():
            before = db("SELECT last_value FROM restante_outbox_id_seq")
            out.publish(Customer(1, str(next(versions))))
            return db("SELECT last_value FROM restante_outbox_id_seq") == before

        wait_until(is_published_directly, every=0.1)
    wait_for_count(app, count := next(versions))
    assert Path("log").read_text().split() == list(map(str, range(count)))


def logging_app(url):
    def note(message):
        with open("log", "a") as log:
            print(message.email, file=log)

    app = shop()
    del app.sources["erp"]
    app.source("erp", database=url)
    into_list(app, before=note)
    return app


@pytest.mark.parametrize("publisher", ["the same", "another", "the harness's"])
def test_a_call_without_db_does_not_overtake_an_earlier_one_with_it(source, monkeypatch, publisher):
    monkeypatch.setattr(sql_detour, "_HANDOVER_SECONDS", 0)
    db, exchange, seen = source
    exchange.drain()
    first, other = (publisher_at(exchange._context.folder.path, db.url) for _ in range(2))
    second = {"the same": first, "another": other, "the harness's": exchange.publisher()}[publisher]
    for versions in ("ab", "cd"):
        first.publish(Customer(1, versions[0]), db=db.connection)
        second.publish(Customer(1, versions[1]))
        exchange.drain()
    assert [message.email for message in seen] == [*"abcd"]


@pytest.mark.slow
def test_beside_a_running_cluster_such_a_call_waits_for_the_outbox_and_goes_to_the_folder(new_db, kind, start):
    file, app = app_file(logging_app, (db := new_db(kind)).url)
    start("run", file)
    with Publisher(app, "erp") as out:
        for version in range(0, 20, 2):
            out.publish(Customer(1, str(version)), db=db.connection)
            out.publish(Customer(1, str(version + 1)))
    wait_for_count(app, 20)
    assert Path("log").read_text().split() == list(map(str, range(20)))


def test_with_its_database_away_a_call_is_refused_only_if_the_outbox_is_in_use(harness, new_db):
    app, _ = with_outbox((db := new_db()).url)
    (exchange := harness(app)).drain()
    folder, away = exchange._context.folder.path, db.url + "-away"
    assert publisher_at(folder, away).publish(Customer(1))
    exchange.publisher().publish(Customer(2), db=db.connection)
    exchange.drain()
    with pytest.raises(RestanteError, match="must not overtake"):
        publisher_at(folder, away).publish(Customer(2))


def test_a_publisher_goes_on_after_the_server_has_ended_its_connection(harness, new_db):
    app, seen = with_outbox((db := new_db("postgres")).url)
    out = (exchange := harness(app)).publisher()
    out.publish(Customer(1))
    db("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE query LIKE 'SELECT 1 WHERE to_regclass%'")
    out.publish(Customer(2), db=db.connection)
    out.publish(Customer(3))
    exchange.drain()
    assert [message.id for message in seen] == [1, 2, 3]
