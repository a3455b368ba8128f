"""Django's transactions and test databases around `publish`, on each database."""

import pytest
from django.db import (
    OperationalError,
    connection,
    transaction,
)
from starlette.testclient import TestClient

from restante import AsyncPublisher, Publisher, Webhooks
from restante.django import Django
from restante.testing import Harness
from restante.topology.errors import UsageError
from tests.depot import setup
from tests.depot.setup import delivered, drop_connections, exchange, on_postgres, on_sqlite
from tests.support import Customer

project = setup.project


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
