"""What the conformance suite needs to know of each database and broker.

To add a database, list an adapter in DATABASES, give tests/conftest.py a fixture for its server, and teach
`tests.support.Db` its driver. To add a broker, write its sender in tests/brokers.py and list an adapter in BROKERS.
The tests name neither: what differs comes from a dialect's flags or from an adapter.
"""

from collections.abc import Callable
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pytest

from restante import Deletion, Publisher
from restante.connectors.sql.column_types import Kind
from restante.topology.databases import load_dialect
from tests.brokers import Broker, Payment, Rabbit, Stream, Topic, WorkQueue, listening, payments_app


@dataclass(frozen=True)
class DatabaseAdapter:
    name: str  # in the registry
    kind: str  # as the fixture `new_db` calls it
    sqlalchemy_scheme: str
    leave_autocommit: Callable[[Any], None]  # for a connection from `Db.connect`
    kept_as_text: frozenset[Kind]  # the neutral types for which it declares a plain text column
    types_script: str = ""  # makes all its other types available

    @property
    def dialect(self):
        return load_dialect(self.name)


DATABASES = [
    DatabaseAdapter(
        name="sqlite",
        kind="sqlite",
        sqlalchemy_scheme="sqlite",
        leave_autocommit=lambda connection: setattr(connection, "isolation_level", "DEFERRED"),
        kept_as_text=frozenset(Kind) - {Kind.BOOLEAN, Kind.INTEGER, Kind.FLOAT, Kind.DECIMAL, Kind.BYTES},
    ),
    DatabaseAdapter(
        name="postgresql",
        kind="postgres",
        sqlalchemy_scheme="postgresql+psycopg",
        leave_autocommit=lambda connection: setattr(connection, "autocommit", False),
        kept_as_text=frozenset({Kind.TEXT, Kind.PADDED_TEXT, Kind.OTHER}),
        types_script="CREATE EXTENSION citext",
    ),
]


@dataclass(frozen=True)
class BrokerAdapter:
    """A broker has one adapter for each kind of queue that its connector reads in another way."""

    name: str
    kind: str  # as topology/brokers.py calls it
    new_queue: Callable[[Callable[[str], Any]], Broker]  # is given a function that finds a fixture by name
    has_position: bool = True  # the cursor says how far the queue has been read
    has_deletes: bool = False  # then its queue has the method `delete`


BROKERS = [
    BrokerAdapter("rabbitmq", "rabbitmq", lambda fixture: Rabbit(fixture("rabbitmq")), has_position=False),
    BrokerAdapter("rabbitmq stream", "rabbitmq", lambda fixture: Rabbit(fixture("rabbitmq"), queue_type="stream")),
    BrokerAdapter("nats", "nats", lambda fixture: Stream(fixture("nats"))),
    BrokerAdapter("work queue", "nats", lambda fixture: WorkQueue(fixture("nats"))),
    BrokerAdapter("kafka", "kafka", lambda fixture: Topic(), has_deletes=True),
]


def databases(where=lambda adapter: True, argument="database"):
    """Parametrises a test over the databases for which a promise holds."""
    return pytest.mark.parametrize(argument, list(filter(where, DATABASES)), ids=lambda adapter: adapter.name)


def only(*names):
    """Narrows the fixture `broker` to these adapters."""
    return pytest.mark.parametrize("broker", names, indirect=True)


class WayIn:
    """A topology whose source "erp" has one feed of payments, and the means to write to that source."""

    has_position = True  # the cursor alone tells what has been stored
    has_every_version = True  # otherwise the feed may skip to an object's newest version

    def send(self, *changes):
        """Commits or sends each Payment or Deletion, in order."""
        raise NotImplementedError

    def send_bad(self):
        """Sends something that is no Payment. Returns patterns for the name of its failure, and for the error."""
        raise NotImplementedError

    def close(self):
        pass


class DatabaseWayIn(WayIn):
    def __init__(self, db):
        self.db, self.app = db, payments_app("sqlite:///unused.db", source=db.url)

    def send(self, *changes):
        with self.transaction("COMMIT") as write:
            write(*changes)

    @contextmanager
    def transaction(self, end):
        """Gives a function like `send` that writes in one transaction, on a connection of its own."""
        with closing(self.db.connect()) as connection:
            connection.execute("BEGIN")
            yield lambda *changes: [self.write(connection, change) for change in changes]
            connection.execute(end)

    def write(self, connection, change):
        raise NotImplementedError


class CapturedTable(DatabaseWayIn):
    has_every_version = False

    def __init__(self, db):
        super().__init__(db)
        db("CREATE TABLE payments (id bigint PRIMARY KEY, after bigint, amount text)")
        self.app.sources["erp"].table(Payment, "payments")

    def write(self, connection, change):
        def run(sql, *parameters):
            return connection.execute(self.db.marked(sql), parameters).rowcount

        if isinstance(change, Deletion):
            run("DELETE FROM payments WHERE id = ?", change.key)
        elif not run("UPDATE payments SET amount = ? WHERE id = ?", str(change.amount), change.id):
            run("INSERT INTO payments VALUES (?, NULL, ?)", change.id, str(change.amount))

    def send_bad(self):
        self.db("INSERT INTO payments VALUES (404, NULL, 'lots')")
        return "404", "amount"


class SqlOutbox(DatabaseWayIn):
    def __init__(self, db):
        super().__init__(db)
        self._publisher = Publisher(self.app, "erp")

    def write(self, connection, change):
        if isinstance(change, Deletion):
            self._publisher.delete(change.cls, change.key, db=connection)
        else:
            self._publisher.publish(change, db=connection)

    def send_bad(self):
        self.db("INSERT INTO restante_outbox (nonce, reader, body) VALUES (404, 'listening/erp', ?)", b"\xffjunk")
        return r"\d+/404", "cannot be read"

    def close(self):
        self._publisher.close()


class Listener(WayIn):
    def __init__(self, adapter, queue):
        self.has_position, self._queue = adapter.has_position, queue
        self.app = listening(queue.url, queue.queue, "sqlite:///unused.db", {})

    def send(self, *changes):
        for is_delete, run in groupby(changes, lambda change: isinstance(change, Deletion)):
            if is_delete:
                self._queue.delete([deletion.key for deletion in run])
            else:
                self._queue.send([{"id": payment.id, "amount": str(payment.amount)} for payment in run])

    def send_bad(self):
        self._queue.send([{"id": 404, "amount": "lots"}])
        return f"{self._queue.queue}/.+", "amount"


def ways_in(database=lambda adapter: True, broker=lambda adapter: True):
    """Parametrises the fixture `way` over the ways in of the databases and brokers for which a promise holds."""

    def of_database(adapter, cls, name):
        return pytest.param(lambda fixture: cls(fixture("new_db")(adapter.kind)), id=f"{adapter.name} {name}")

    def of_broker(adapter):
        return pytest.param(
            lambda fixture: Listener(adapter, adapter.new_queue(fixture)), id=adapter.name, marks=pytest.mark.slow
        )

    ways = [of_database(adapter, CapturedTable, "table") for adapter in filter(database, DATABASES)]
    ways += [of_database(adapter, SqlOutbox, "outbox") for adapter in filter(database, DATABASES)]
    return pytest.mark.parametrize("way", [*ways, *map(of_broker, filter(broker, BROKERS))], indirect=True)
