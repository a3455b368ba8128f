"""Django's ORM in handlers, on each database."""

import datetime
import os
import threading
import uuid
from contextlib import suppress
from decimal import Decimal

import psycopg
import pytest
from django.conf import settings
from django.db import (
    IntegrityError,
    close_old_connections,
    connection,
    connections,
    router,
    transaction,
)
from django.db.backends.signals import connection_created
from django.db.models.functions import ExtractHour

from restante import Defer, Publisher, Reject, TopologyError
from restante.django import Django
from tests.depot import setup
from tests.depot.setup import delivered, drop_connections, exchange, on_postgres, on_sqlite
from tests.support import Customer, Invoice

project = setup.project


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
