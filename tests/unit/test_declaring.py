"""A wrong topology or a wrong value is refused, by name, before anything is stored."""

import datetime
import os
import subprocess
import sys
import threading
from dataclasses import dataclass, make_dataclass
from decimal import Decimal
from typing import Annotated, Any

import msgspec
import pytest

import restante as package
from restante import Cluster, Delivery, InvalidMessage, Publisher, Retry, Topology, TopologyError
from tests.support import Customer, Line, into_list, shop, shop_schema, status_of, table_shop


def test_the_public_names():
    assert " ".join(package.__all__) == (
        "AsyncPublisher Cluster Context DELETED Defer Deletion Delivery Headers InvalidMessage MissingParent Publisher "
        "Ref Reject RestanteError Retry StoreFull Topology TopologyError Unavailable Webhooks from_json parse_json"
    )
    assert all(getattr(package, name) for name in package.__all__)


def test_a_publisher_imports_no_part_of_the_cluster():
    heavy = "{'thespian', 'anyio', 'opentelemetry', 'typer', 'psycopg', 'starlette'}"
    script = f"import sys; from restante import Publisher, Topology; print({heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def thing(*fields):
    return make_dataclass("Thing", [("id", int), *fields])


async def later(message, ctx):
    pass


WRONG = [
    (lambda app: app.message(key="di")(thing()), "names the field 'di', which Thing lacks"),
    (lambda app: app.message(key="id")(type("Plain", (), {})), "put @dataclass below"),
    (lambda app: app.message(key="id", priority=11)(thing()), "priority= of Thing is 11"),
    (lambda app: app.message(key="id", parents={"id": "Custmer"})(thing()), "Did you mean 'Customer'"),
    (lambda app: app.message(key="id", parents={"up": Customer})(thing(("up", str))), "would never be found"),
    (lambda app: app.message(key="tags")(thing(("tags", list[str]))), "The key field Thing.tags"),
    (lambda app: app.message(key="id")(Customer), "declared twice"),
    (lambda app: app.upgrade(Customer, 1), "give the class revision=2"),
    (lambda app: app.source("idle"), "Source 'idle' has no route"),
    (lambda app: app.route(app.source("web"), app.receivers["warehouse"]), "scope='source'"),
    (lambda app: app.route(app.sources["erp"], app.sources["erp"]), "as its receiver"),
    (lambda app: into_list(app, "mail", delivery=None), "must name its promise"),
    (lambda app: into_list(app, "mail", concurrency=5), "no `async def` handler"),
    (lambda app: app.receiver("mail", retry=Retry(pauses=())), "give a tuple of seconds"),
    (lambda app: app.receiver("mail", rate=0), "rate= of receiver 'mail' is 0"),
    (lambda app: app.receiver("mail").handler(Line)(lambda line: None), r"write `def <lambda>\(message, ctx\)`"),
    (lambda app: app.receiver("mail").table(Line, "lines"), "needs a database"),
    (lambda app: app.receiver("db", database="sqlite:///x.db").handler(Line)(later), "cannot share"),
    (lambda app: app.receiver("db", database="mysql://me:hunter2@db/x"), "has the scheme 'mysql'; write"),
    (lambda app: app.sources["erp"].snapshot(Line)(list), "but no former"),
    (lambda app: app.sources["erp"].listen("http://me:hunter2@mq", "q", Line), "not a broker's URL"),
    (lambda app: app.at("hq"), "has no bus"),
]


@pytest.mark.parametrize(("spoil", "says"), WRONG, ids=[says[:30] for _, says in WRONG])
def test_a_wrong_topology_is_refused_before_any_process_starts(spoil, says):
    into_list(app := shop())
    with pytest.raises(TopologyError, match=says) as refusal:
        spoil(app)
        Cluster(app)
    assert "hunter2" not in str(refusal.value) and not app.data_dir.exists()


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ("DROP TABLE lines", "has no table 'lines'"),
        ("ALTER TABLE invoices RENAME total TO totl", "no column 'total'.*Did you mean 'totl'"),
        ("DROP TABLE lines; CREATE TABLE lines (id int, invoice_id int)", "needs a primary key or unique index"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(new_db, kind, change, says):
    with pytest.raises(TopologyError, match=says):
        Cluster(table_shop(new_db(kind, shop_schema() + change).url))


@dataclass
class Address:
    city: str


class Rich(msgspec.Struct, rename="camel", kw_only=True):
    id: str
    unit_price: Decimal = Decimal(0)
    count: Annotated[int, msgspec.Meta(ge=0)] = 0
    when: datetime.datetime | None = None
    address: Address | None = None
    tags: frozenset[str] = frozenset()
    extra: Any = None


@pytest.fixture
def rich(harness):
    app = Topology("rich")
    app.message(key="id")(Rich)
    app.source("erp")
    seen = into_list(app, classes=[Rich])
    return harness(app), seen


def test_a_message_arrives_as_it_was_published(rich):
    exchange, seen = rich
    when = datetime.datetime(2027, 1, 1, tzinfo=datetime.timezone(datetime.timedelta(hours=5.5)))
    message = Rich(
        id="é\0",
        unit_price=Decimal("1.50"),
        when=when,
        address=Address("Ås"),
        tags=frozenset("ab"),
        extra=[2**80, b"x"],
    )
    exchange.publish(message)
    exchange.drain()
    assert seen == [message] and (str(seen[0].unit_price), seen[0].when.utcoffset()) == ("1.50", when.utcoffset())


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"count": "3"}, "Rich.count is '3': Expected `int`"),
        ({"count": True}, "Rich.count is True"),
        ({"count": -1}, ">= 0"),
        ({"unit_price": 1.5}, "Rich.unit_price is 1.5"),
        ({"when": "2027-01-01T00:00:00"}, "Rich.when"),
        ({"address": Address(7)}, "address.city"),
        ({"id": None}, "Rich.id is None"),
        ({"id": "x" * 5000}, "the limit is 4 KiB"),
        ({"id": "\ud800"}, "Rich.id"),
        ({"extra": object()}, "Rich.extra"),
        ({"extra": bytes(2**24)}, "the limit is 16 MiB"),
        ({"extra": nested(101)}, "more than 100 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_value_is_refused_at_publish(rich, fields, says):
    exchange, _ = rich
    with pytest.raises(InvalidMessage, match=f"Message 2: .*{says}.* Nothing was published"):
        exchange.publisher().publish_many([Rich(id="good"), Rich(**{"id": "bad", **fields})])
    assert exchange.counts() == {}


def test_a_class_that_no_route_carries_is_refused(harness):
    into_list(app := shop(), classes=[Customer])
    with pytest.raises(InvalidMessage, match="No route carries Line"):
        harness(app).publish(Line(1, 1))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_publisher_is_shared_by_threads_and_survives_a_fork():
    into_list(app := shop(), delivery=Delivery.AT_LEAST_ONCE)
    with Publisher(app, "erp") as out:
        if (child := os.fork()) == 0:
            os._exit(out.publish_many(map(Customer, range(100))))
        threads = [
            threading.Thread(target=lambda: [out.publish(Customer(n), id=n) for n in range(50)]) for _ in range(4)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 100
    assert status_of(app).counts("warehouse")["queued"] == 150


@pytest.mark.parametrize("url", ["amqp://me:hun@ter2@mq/", "kafka://mq?sasl.password=hun@ter2", "nats://hunter2@mq"])
def test_a_brokers_password_is_never_shown(url):
    (erp := shop().sources["erp"]).listen(url, "lines", Line)
    assert "ter2" not in repr(erp.listeners) and "://mq" in repr(erp.listeners)
