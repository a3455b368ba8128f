"""Django's ORM in handlers, and its transactions around `publish`, on each database."""

import datetime
import os
import threading
import uuid
from contextlib import suppress
from decimal import Decimal
from types import SimpleNamespace
from urllib.parse import urlsplit

import django
import psycopg
import pytest
from django.conf import settings
from django.db import (
    IntegrityError,
    OperationalError,
    close_old_connections,
    connection,
    connections,
    router,
    transaction,
)
from django.db.backends.signals import connection_created
from django.db.models.functions import ExtractHour
from starlette.testclient import TestClient

from restante import AsyncPublisher, Defer, Publisher, Reject, Retry, Topology, TopologyError, Webhooks
from restante.django import Django
from restante.testing import Harness
from restante.topology.errors import UsageError
from tests.support import Customer, Invoice

ONCE = Retry(attempts=1)
on_postgres = pytest.mark.parametrize("kind", ["postgres"])
on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


def settings_of(db):
    if db.is_sqlite:
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": db.path}
    url = urlsplit(db.url)
    place = {"NAME": url.path[1:], "USER": url.username, "PASSWORD": url.password, "HOST": url.hostname}
    return {"ENGINE": "django.db.backends.postgresql", "PORT": url.port, **place}


@pytest.fixture
def project(kind, new_db, stack):
    """Django, with the aliases "default", of this kind, and "other"."""
    if not settings.configured:
        settings.configure(
            INSTALLED_APPS=["tests.depot"],
            DEFAULT_AUTO_FIELD="django.db.models.AutoField",
            TIME_ZONE="America/New_York",
            LOGGING_CONFIG=None,
        )
        django.setup()
    from tests.depot.models import Entry, Party

    def forget_connections():
        for each in connections.all(initialized_only=True):
            each.close()
            del connections[each.alias]

    def use(db, **more):
        forget_connections()
        databases = {"default": {**settings_of(db), **more}, "other": settings_of(other)}
        connections.settings = connections.configure_settings(databases)

    def migrate(alias="default"):
        with connections[alias].schema_editor() as editor:
            editor.create_model(Party)
            editor.create_model(Entry)

    other, db = new_db(), new_db(kind)
    stack.callback(forget_connections)
    use(db)
    migrate()
    migrate("other")

    def numbers():
        return db.column("SELECT number FROM depot_entry ORDER BY number")

    return SimpleNamespace(db=db, other=other, use=use, migrate=migrate, numbers=numbers, Entry=Entry, Party=Party)


def exchange(handle, source=None, database=None, retry=ONCE, **options):
    app = Topology("shop")
    app.message(key="id")(Customer)
    receiver = app.receiver("wh", database=database or Django(), retry=retry, workers=1, **options)
    receiver.handler(Customer)(handle)
    app.route(app.source("erp", database=source), receiver)
    return app


def delivered(test, *ids):
    """The error of each message that has failed, by its key."""
    test.publisher().publish_many(map(Customer, ids))
    test.drain()
    return {int(failure.object_id.title.split()[-1]): failure.error for failure in test.failures()}


def drop_connections(db):
    others = "datname = current_database() AND pid <> pg_backend_pid()"
    db(f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE {others}")


def test_writes_commit_with_the_receipt_and_a_failed_call_leaves_none(project, harness):
    def handle(customer, ctx):
        project.Entry.objects.create(number=customer.id)
        if customer.id == 2:
            raise ValueError("no")

    test = harness(exchange(handle))
    test.crash_before_acknowledging()
    assert delivered(test, 1, 2, 3) == {2: "ValueError: no"}
    assert project.numbers() == [1, 3]
    assert not connection.in_atomic_block


def test_atomic_nests_and_an_error_that_is_caught_outside_one_fails_the_call(project, harness):
    project.Party.objects.create(name="taken")

    def handle(customer, ctx):
        close_old_connections()
        project.Entry.objects.create(number=customer.id)
        try:
            with transaction.atomic(savepoint=customer.id != 2):
                project.Entry.objects.create(number=-1)
                project.Party.objects.create(name="taken")
        except IntegrityError:
            pass

    errors = delivered(harness(exchange(handle)), 1, 2, 3)
    assert list(errors) == [2] and "marked its transaction for rollback" in errors[2]
    assert project.numbers() == [1, 3]


def test_a_handler_cannot_end_the_transaction(project, harness):
    ways = [
        transaction.commit,
        transaction.rollback,
        lambda: transaction.set_autocommit(True),
        lambda: transaction.atomic(durable=True).__enter__(),
        lambda: transaction.set_rollback(True),
        lambda: connection.close(),
        lambda: connection.connect(),
        lambda: connection.connection.commit(),
        lambda: connection.cursor().execute("COMMIT"),
        lambda: connection.cursor().execute("SELECT 1; COMMIT"),
        lambda: None,
    ]

    def handle(customer, ctx):
        project.Entry.objects.create(number=customer.id)
        ways[customer.id]()

    errors = delivered(harness(exchange(handle)), *range(len(ways)))
    assert sorted(errors) == list(range(len(ways) - 1))
    assert project.numbers() == [len(ways) - 1]


def test_callbacks_run_once_after_the_commit_of_their_call(project, harness, caplog):
    seen = []

    def handle(customer, ctx):
        project.Entry.objects.create(number=customer.id, party_id=404 if customer.id == 3 else None)
        transaction.on_commit(lambda: 1 / 0)
        transaction.on_commit(lambda: seen.append((customer.id, customer.id in project.numbers())))
        transaction.on_commit(lambda: project.Party.objects.create(name=customer.id))
        with transaction.atomic():
            transaction.on_commit(lambda: seen.append("undone"))
            transaction.set_rollback(True)
        if customer.id == 2:
            raise ValueError("no")

    assert sorted(delivered(harness(exchange(handle)), 1, 2, 3, 4)) == [2, 3]
    assert sorted(seen) == [(1, True), (4, True)]
    assert project.db.count("depot_party") == 2 and "ZeroDivisionError" in caplog.text


def test_a_deferred_foreign_key_fails_its_own_message_and_names_the_value(project, harness):
    def handle(customer, ctx):
        project.Entry.objects.create(number=customer.id, party_id=404 if customer.id == 5 else None)

    errors = delivered(harness(exchange(handle)), *range(9))
    assert list(errors) == [5] and "party_id" in errors[5] and "404" in errors[5]
    assert project.numbers() == [0, 1, 2, 3, 4, 6, 7, 8]


@pytest.mark.parametrize("zone", [None, "Asia/Kolkata"])
def test_values_and_functions_are_as_in_any_django_code(project, harness, monkeypatch, zone):
    monkeypatch.setattr(settings, "DEBUG", bool(zone))
    project.use(project.db, TIME_ZONE=zone)
    values = {
        "at": datetime.datetime(2026, 7, 1, 12, 30, 0, 5, datetime.UTC),
        "lasts": datetime.timedelta(days=2, microseconds=7),
        "price": Decimal("12.30"),
        "token": uuid.uuid4(),
        "extra": {"a": [1, "100%"]},
    }

    def read(number):
        found = project.Entry.objects.filter(number=number, extra__a__1__regex="^1").annotate(hour=ExtractHour("at"))
        with connection.cursor() as cursor:
            cursor.execute("SELECT CAST(at AS text) FROM depot_entry WHERE number = %s", [number])
            return next(found.values(*values, "hour").iterator()), cursor.fetchone()

    seen = []

    def handle(customer, ctx):
        project.Entry.objects.create(number=customer.id, **values)
        seen.append(read(customer.id))

    assert delivered(harness(exchange(handle)), 1, 2) == {}
    project.Entry.objects.create(number=3, **values)
    assert seen == [read(1), read(3)] and seen[0][0] == {**values, "hour": 8}


@on_postgres
@pytest.mark.parametrize("binding", [False, True])
def test_postgres_options_and_connection_created_hold_for_every_call(project, harness, stack, postgres, binding):
    with postgres.admin() as admin:
        admin.execute(f'CREATE ROLE "the clerk {binding}" IN ROLE pg_read_all_data ROLE shop')
    project.db(f'GRANT CREATE ON SCHEMA public TO "the clerk {binding}"')
    options = {"options": "-c work_mem=5MB", "isolation_level": psycopg.IsolationLevel.SERIALIZABLE}
    project.use(project.db, OPTIONS={**options, "assume_role": f"the clerk {binding}", "server_side_binding": binding})

    def set_tenant(connection, **_):
        connection.cursor().execute("SELECT set_config('app.tenant', %s, false)", ["o'neil"])

    connection_created.connect(set_tenant)
    stack.callback(connection_created.disconnect, set_tenant)
    seen = []

    def handle(customer, ctx):
        with connection.cursor() as cursor:
            names = ("work_mem", "transaction_isolation", "app.tenant", "role")
            seen.append([cursor.execute("SELECT current_setting(%s)", [name]).fetchone()[0] for name in names])
            cursor.execute("SET app.tenant = 'mine'")

    test = harness(exchange(handle))
    assert delivered(test, 1, 2) == delivered(test, 3) == {}
    assert seen == [["5MB", "serializable", "o'neil", f"the clerk {binding}"]] * 3


@on_sqlite
def test_sqlite_options_hold_but_cannot_weaken_the_commit(project, harness):
    project.use(project.db, OPTIONS={"init_command": "PRAGMA cache_size = 77; PRAGMA synchronous = OFF"})
    seen = []

    def handle(customer, ctx):
        seen.extend(connection.cursor().execute(f"PRAGMA {name}").fetchone() for name in ("cache_size", "synchronous"))

    assert delivered(harness(exchange(handle)), 1) == {}
    assert seen == [(77,), (3,)]


@on_postgres
def test_a_dropped_connection_costs_no_attempt(project, harness):
    drops = [2]

    def handle(customer, ctx):
        if customer.id in drops:
            drops.clear()
            drop_connections(project.db)
        project.Entry.objects.create(number=customer.id)

    test = harness(exchange(handle))
    assert delivered(test, 1, 2, 3) == {}
    drop_connections(project.db)
    assert delivered(test, 4) == {}
    assert project.numbers() == [1, 2, 3, 4]


@on_postgres
def test_an_abandoned_iterator_does_not_reach_a_later_call(project, harness):
    kept = []

    def handle(customer, ctx):
        kept.clear()
        project.Entry.objects.create(number=customer.id)
        kept.append(rows := project.Entry.objects.iterator(1))
        next(rows)
        if customer.id == 1:
            raise ValueError("no")

    assert list(delivered(harness(exchange(handle)), 1, 2, 3)) == [1]


@on_postgres
def test_a_former_gets_a_new_connection_after_one_was_dropped(project, harness):
    seen = []
    app = exchange(lambda customer, ctx: seen.append(customer), source=Django())
    app.sources["erp"].former(Customer)(lambda key: Customer(key, project.Party.objects.get(id=key).name))
    test, party = harness(app), project.Party.objects.create(name="Ada")
    test.publisher().register(Customer, party.id)
    project.db("SELECT pg_terminate_backend(?, 5000)", connection.connection.info.backend_pid)
    test.advance(60)
    assert seen == [Customer(party.id, "Ada")]


@on_sqlite
@pytest.mark.parametrize("uncovered", [(), ["other"]])
def test_another_alias_may_be_read_and_written_only_if_it_is_listed(project, harness, uncovered):
    def handle(customer, ctx):
        with transaction.atomic("other"):
            project.Entry.objects.create(number=project.Entry.objects.using("other").count())
        if customer.id == 2:
            project.Entry.objects.using("other").create(number=2)

    errors = delivered(harness(exchange(handle, database=Django(uncovered=uncovered))), 1, 2)
    assert project.other.count("depot_entry") == len(uncovered)
    assert errors == {} if uncovered else list(errors) == [2] and "uncovered=['other']" in errors[2]
    project.Entry.objects.using("other").create(number=3)  # outside a call


def test_a_handler_reads_its_own_alias_where_a_router_has_a_replica(project, harness, monkeypatch):
    def handle(customer, ctx):
        project.Entry.objects.create(number=project.Entry.objects.count())
        assert not project.Party.objects.exists()

    class Replicated:
        def db_for_read(self, model, **hints):
            return "other"

        def db_for_write(self, model, **hints):
            return "default" if model is project.Entry else "other"

    project.Party.objects.create()
    monkeypatch.setattr(router, "routers", [Replicated()])
    assert delivered(harness(exchange(handle)), 1, 2, 3) == {}
    assert project.numbers() == [0, 1, 2] and not project.Entry.objects.exists()


@on_postgres
def test_a_thread_or_a_fork_of_a_call_never_shares_its_connection(project, harness):
    seen = []

    def elsewhere(own):
        try:
            is_apart = connection.cursor().execute("SELECT pg_backend_pid()").fetchone() != own
            project.Entry.objects.create(number=-1)
        except Exception as error:
            seen.append(is_apart and "another thread or process" in str(error))
        connections.close_all()

    def handle(customer, ctx):
        own, before = connection.cursor().execute("SELECT pg_backend_pid()").fetchone(), len(seen)
        if not (child := os.fork()):
            elsewhere(own)
            raise SystemExit(seen[before:] != [True])
        seen.append(os.waitpid(child, 0)[1] == 0)
        if customer.id == 2:
            (thread := threading.Thread(target=elsewhere, args=(own,))).start()
            thread.join()
        project.Entry.objects.create(number=customer.id)

    errors = delivered(harness(exchange(handle)), 1, 2, 3)
    assert list(errors) == [2] and "another thread or process" in errors[2]  # although the thread has caught it
    assert seen == [True] * 4 and project.numbers() == [1, 3]


@on_postgres
def test_a_thread_of_a_call_cannot_publish_past_the_receipt(project, harness):
    def handle(customer, ctx):
        (thread := threading.Thread(target=publish_elsewhere)).start()
        thread.join()

    def publish_elsewhere():
        with suppress(Reject):
            out.publish(Customer(2))
        connections.close_all()

    with Publisher(app := exchange(handle, source=Django()), "erp") as out:
        errors = delivered(harness(app), 1)
    assert list(errors) == [1] and "another thread or process" in errors[1]


def test_exists_uses_the_orm(project, harness):
    app = exchange(lambda customer, ctx: None, defer=Defer(attempts=2))
    app.message(key="id", parents={"customer_id": Customer})(Invoice)
    app.receivers["wh"].exists(Customer)(lambda key, ctx: project.Party.objects.filter(id=key).exists())
    app.receivers["wh"].handler(Invoice)(lambda invoice, ctx: project.Entry.objects.create(number=invoice.id))
    test = harness(app)
    test.publish(Invoice(1, project.Party.objects.create().id), Invoice(2, 404))
    test.advance(60)
    assert project.numbers() == [1]


def test_publish_commits_and_rolls_back_with_atomic(project, harness):
    seen = []
    app = exchange(lambda customer, ctx: seen.append(customer.id), source=Django())
    test, out = harness(app), Publisher(app, "erp")
    with transaction.atomic():
        out.publish(Customer(1))
        out.publish(Customer(2), db=connection)
        transaction.set_rollback(True)
    with transaction.atomic():
        out.publish_many([Customer(3)])
        with pytest.raises(ValueError), transaction.atomic():
            out.publish(Customer(4))
            raise ValueError
    out.publish(Customer(5))
    with transaction.atomic("other"), pytest.raises(UsageError, match="on the alias 'other'"):
        out.publish(Customer(6))
    test.drain()
    assert seen == [3, 5] and not app.data_dir.exists()


@on_postgres
def test_a_publisher_goes_on_after_its_connection_was_dropped(project):
    out = Publisher(exchange(lambda customer, ctx: None, source=Django()), "erp")
    out.publish(Customer(1))
    drop_connections(project.db)
    with pytest.raises(OperationalError):
        out.publish(Customer(2))
    out.publish(Customer(3))
    assert project.db.count("restante_outbox") == 2


def test_what_a_handler_publishes_to_its_own_alias_commits_with_the_call(project, harness):
    def handle(customer, ctx):
        project.Entry.objects.create(number=customer.id)
        if customer.id < 50:
            out.publish(Customer(customer.id + 10))
        if customer.id == 2:
            raise ValueError("no")

    out = Publisher(app := exchange(handle, source=Django()), "erp")
    test = harness(app)
    assert list(delivered(test, 1, 2)) == [2]
    assert project.numbers() == [1, 11, 21, 31, 41, 51]


def test_a_test_database_takes_the_place_of_the_declared_one(project, harness, new_db, kind):
    app = exchange(lambda customer, ctx: project.Entry.objects.create(number=customer.id), source=Django())
    out = Publisher(app, "erp")
    project.use(for_tests := new_db(kind))
    project.migrate()
    out.publish(Customer(1))
    harness(app).drain()
    assert for_tests.count("depot_entry") == 1 and project.numbers() == []
    with transaction.atomic(), pytest.raises(UsageError, match="TransactionTestCase"):
        Harness(app)
    with pytest.raises(UsageError, match="cannot replace Django"):
        Harness(app, databases={"wh": for_tests.url})


@on_sqlite
def test_a_test_database_in_memory_takes_messages_and_refuses_a_harness(project):
    out = Publisher(app := exchange(lambda customer, ctx: None, source=Django()), "erp")
    project.use(project.db, NAME="file:memorydb_default?mode=memory&cache=shared")
    out.publish(Customer(1))
    assert connection.cursor().execute("SELECT count(*) FROM restante_outbox").fetchone() == (1,)
    with pytest.raises(UsageError, match="in memory"):
        Harness(app)
    connection.connection.close()


@on_postgres
def test_what_cannot_work_is_refused_where_it_is_declared(project):
    async def later(customer, ctx):
        pass

    receiver = (app := exchange(lambda customer, ctx: None)).receivers["wh"]
    assert "hunter2" not in f"{receiver.database} {receiver!r}"
    for declare, says in [
        (lambda: Django("defualt"), "no alias 'defualt'.*'default'"),
        (lambda: Django(uncovered="default"), "its own alias"),
        (lambda: receiver.table(Customer, "depot_party"), "use a handler"),
        (lambda: app.source("other", database=Django()).table(Customer, "depot_party"), "would read"),
        (lambda: receiver.handler(Customer, on="delete")(later), "make it a `def`"),
    ]:
        with pytest.raises(TopologyError, match=says):
            declare()


@on_sqlite
def test_publishers_that_could_not_join_a_transaction_are_refused(project):
    app = exchange(lambda customer, ctx: None, source=Django())
    with pytest.raises(UsageError, match=r"AsyncPublisher could not join the atomic\(\).*sync_to_async"):
        AsyncPublisher(app, "erp")
    with pytest.raises(UsageError, match="leave url= out"):
        Publisher(app, "erp", url="http://127.0.0.1", token="unused")


def test_webhooks_of_a_django_source_go_through_its_outbox_in_order(project, harness):
    seen = []
    app = exchange(lambda customer, ctx: seen.append(customer), source=Django())
    webhook = app.sources["erp"].webhook(
        "/in", verify=lambda body, headers: True, id=lambda body, headers: body.decode()
    )
    webhook(lambda body, headers: Customer(1, body.decode()))
    client, out = TestClient(Webhooks(app, "erp")), Publisher(app, "erp")
    assert client.post("/in", content="first").status_code == 200
    out.publish(Customer(1, "second"))
    assert [client.post("/in", content=body).status_code for body in ("third", "first")] == [200, 200]
    harness(app).drain()
    assert seen == [Customer(1, "first"), Customer(1, "second"), Customer(1, "third")]
