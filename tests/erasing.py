"""A topology that takes objects down every path, and a search of the raw bytes of its data folder."""

import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from restante import DELETED, Defer, Delivery, Reject, Topology
from restante.actors import wiring
from restante.actors.driven import DrivenExchange
from restante.runtime.operations import audit
from restante.runtime.operations.failures import Selection
from restante.runtime.operations.forgetting import procedure
from restante.runtime.operations.review import Review
from tests.unit.test_numbering import settle

KEY, FIELD = "zq-key-7", "zq-field"  # whatever has either has "zq-"
LATER = timedelta(hours=1)


@dataclass
class Person:
    id: str
    note: str = ""


@dataclass
class Visit:
    id: str
    person: str | None
    note: str = ""


@dataclass
class Payment:
    id: str
    note: str = ""


@dataclass
class Reading:
    id: str
    taken: int
    note: str = ""


@dataclass
class Seat:
    hall: str
    number: int
    note: str = ""


@dataclass
class Letter:
    id: str
    note: str = ""


def clinic(url=None, **options):
    """Returns the topology, and the list that gets each call. With a URL, persons and seats also go to its tables."""
    app = Topology("clinic", data_dir=Path("data").absolute(), **options)
    app.message(key="id")(Person)
    app.message(key="id", parents={"person": Person}, latest_wins=True)(Visit)
    app.message(key="id", once=True)(Payment)
    app.message(key="id", version="taken")(Reading)
    app.message(key=("hall", "number"))(Seat)
    app.message(key="id")(Letter)
    erp, seen = app.source("erp"), []
    patience = Defer(attempts=3, pauses=(1000,))
    desk, post = (
        app.receiver(each, delivery=Delivery.AT_LEAST_ONCE, workers=1, defer=patience) for each in ("desk", "post")
    )

    @erp.former(Person)
    def form(key):
        if "broken" in key:
            raise Reject(f"no {key}")
        return DELETED if "absent" in key else Person(key, FIELD)

    def handle(message, ctx):
        if "bad" in message.note:
            raise Reject(f"not {message}")
        seen.append(message)
        if "remember" in message.note:
            ctx.remember(message.note)
        if "write" in message.note:
            ctx.publish(Letter(message.id, FIELD))

    classes = [Person, Visit, Payment, Reading, Seat]
    for cls in classes:
        desk.handler(cls)(handle)
        desk.handler(cls, on="delete")(lambda key, ctx, cls=cls: seen.append((cls, key)))
    post.handler(Letter)(lambda message, ctx: seen.append(message))
    app.route(erp, desk, where=lambda message: "hidden" not in message.note)
    app.route(desk, post)
    if url:
        archive = app.receiver("archive", database=url)
        archive.table(Person, "persons")
        archive.table(Seat, "seats")
        app.route(erp, archive)
    return app, seen


SCHEMA = """
    CREATE TABLE persons (id text PRIMARY KEY, note text);
    CREATE TABLE seats (hall text, number int, note text, PRIMARY KEY (hall, number));
"""


class Running:
    def __init__(self, exchange):
        self.exchange, self.context = exchange, exchange.context
        self.out = next(iter(exchange.publishers.values()))
        self.review = Review(self.context)

    def publish(self, *messages):
        self.out.publish_many(messages)
        self.settle()

    def settle(self):
        settle(self.exchange)

    def stuck(self, name, key):
        return self.review.chosen(Selection(self.context.app.endpoint_names(), name, [key]), payloads=True)

    def discard(self, name, key):
        assert self.review.decide("discard", self.stuck(name, key)).total()
        self.settle()


@contextmanager
def running(app):
    exchange = DrivenExchange(app, app.data_dir)
    try:
        yield Running(exchange)
    finally:
        exchange.close()


def stopped(app):
    context = wiring.context_of(app)
    context.is_durable = False
    return context


def forget(app, name, key, source=None):
    context = stopped(app)
    done = procedure.forget(context, procedure.objects_meant(context, name, key, source), lambda costs: None)
    assert audit.damage(context) == []
    return done


def holding(text, folder="data"):
    """The names of the files that have these bytes anywhere."""
    # Another process reads them, since closing a lock file here would end this one's locks.
    found = subprocess.run(["grep", "-rlF", "-D", "skip", text, folder], capture_output=True, text=True).stdout
    return sorted(Path(line).name for line in found.splitlines())
