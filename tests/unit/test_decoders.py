"""The decode step: what one delivery gives is accepted once and together, or else kept as failed in its place."""

import json
import random
from dataclasses import dataclass
from decimal import Decimal
from itertools import count
from pathlib import Path

import pytest

from restante import Deletion, Headers, InvalidMessage, Topology, TopologyError, from_json, parse_json
from restante.runtime.faults.calling import Abort
from restante.runtime.operations.failures import Selection
from restante.runtime.operations.review import Review
from restante.runtime.ports.source import Pulled
from restante.runtime.scheduling.pool import FORMATION
from restante.runtime.store import latest, node
from restante.runtime.store.unformed import Received
from tests.support import Customer, Invoice, app_file, into_list, restante, shop

URL = "amqp://localhost/"


def customer(body, headers):
    return Customer(**json.loads(body))


class Queue:
    """A source with the listener "q", whose decoder can be replaced. `queued` reaches it as from a broker."""

    def __init__(self, harness, decode=customer, **options):
        self.decode, self.queued, self.seen = decode, [], into_list(app := shop())
        app.sources["erp"].listener(URL, "q", **options)(lambda body, headers: self.decode(body, headers))
        app.sources["erp"].feed(name="broker")(self._pull)
        self.exchange = harness(app)
        self.review = Review(self.exchange._context)

    def _pull(self, cursor):
        if len(self.queued) > (cursor or 0):
            given = self.queued[cursor or 0 :]
            received = [Received("rabbitmq q", body, None, headers={}, sender_id=id_) for body, id_ in given]
            yield Pulled(undecoded=received), len(self.queued)

    def send(self, body, headers=None, **options):
        self.exchange.deliver("q", body, headers, **options)
        return self.exchange.drain()

    def retry(self):
        outcomes = self.review.decide("retry", self.review.chosen(Selection(["erp"])))
        self.exchange.drain()
        return outcomes


@pytest.mark.parametrize(
    ("result", "seen"),
    [
        (None, []),
        (Customer(1), [Customer(1)]),
        (Deletion(Customer, 1), [(Customer, 1)]),
        ((Invoice(2, 1), Customer(1)), [Customer(1), Invoice(2, 1)]),
        ([Customer(1), Deletion(Customer, 1), Customer(1, "b")], [Customer(1), (Customer, 1), Customer(1, "b")]),
    ],
)
def test_what_a_decoder_may_return(harness, result, seen):
    queue = Queue(harness, lambda body, headers: result)
    queue.send(b"")
    assert queue.seen == seen and not queue.exchange.failures()


@dataclass
class Event:
    id: int
    sequence: int
    state: str


@pytest.mark.parametrize("is_repeated", [False, True])
@pytest.mark.parametrize(
    ("later", "seen"),
    [
        ([1], ["1", "retried"]),
        ([3], ["3"]),
        ([2], ["2"]),
        ([2, 1], ["2"]),
        ([1, 2], ["1", "2"]),
    ],
)
def test_a_retried_delivery_is_superseded_by_version_and_then_by_position(harness, later, seen, is_repeated):
    app = shop()
    app.message(key="id", version="sequence")(Event)
    applied, unknown = into_list(app, classes=[Event]), {"retried"}

    @app.sources["erp"].listener(URL, "q", id=lambda body, headers: body.decode())
    def decode(body, headers):
        if (event := from_json(app, Event, body)).state in unknown:
            raise ValueError("unknown state")
        return event

    exchange = harness(app)
    bodies = [
        json.dumps({"id": 7, "sequence": n, "state": state})
        for n, state in [(2, "retried"), *zip(later, map(str, later))]
    ]
    for body in bodies:
        exchange.deliver("q", body)
        exchange.drain()
    assert len(exchange.failures()) == 1
    unknown.clear()
    if is_repeated:
        exchange.deliver("q", bodies[0])
    else:
        (review := Review(exchange._context)).decide("retry", review.chosen(Selection(["erp"])))
    exchange.drain()
    assert [event.state for event in applied] == seen and not exchange.failures()


class Falsy(Exception):
    def __len__(self):
        return 0


def then(last):
    def decode(body, headers):
        yield from map(Customer, range(3000))
        if isinstance(last, BaseException):
            raise last
        yield last

    return decode


@pytest.mark.parametrize(
    "decode",
    [
        *map(then, [KeyError("type"), SystemExit(0), Falsy(), Customer("seven"), {"id": 1}, None]),
        lambda body, headers: {},
        lambda body, headers: False,
        lambda body, headers: (Customer(n, "x" * 2**20) for n in count()),
    ],
)
def test_a_rejected_delivery_gives_nothing_and_keeps_its_bytes(harness, decode):
    queue = Queue(harness, decode)
    queue.send(b"\xff body", {"Type": "a", "Authorization": "hunter2"}, key=b"k")
    (failure,) = queue.exchange.failures()
    assert not queue.seen and failure.body == "\\xff body"
    assert failure.headers == {"(subject)": "q", "(key)": "k", "type": "a", "authorization": "***"}
    assert b"hunter2" not in queue.exchange._context.folder.node.read_bytes()


def test_the_harness_raises_what_the_decoder_raised(harness):
    with pytest.raises(json.JSONDecodeError):
        Queue(lambda app: harness(app, raises=True)).send(b"{")


def test_a_repeat_adds_nothing_even_if_the_decoder_has_changed(harness):
    queue = Queue(harness, lambda body, headers: [Customer(1), Customer(2)])
    queue.send(b"", id="a")
    queue.decode = lambda body, headers: [Invoice(5, 1), Customer(1), Customer(2)]
    assert queue.send(b"", id="a").total("duplicate") == 3
    queue.decode = then(ValueError())
    queue.send(b"", id="a")
    assert queue.seen == [Customer(1), Customer(2)] and not queue.exchange.failures()


@pytest.mark.parametrize("id_", [None, "", True, 1.5, (), ("a", None), "x" * 5000, "\ud800"])
def test_an_id_that_names_nothing_fails_its_delivery(harness, id_):
    queue = Queue(harness, id=lambda body, headers: id_)
    queue.send(b'{"id": 1}')
    assert len(queue.exchange.failures()) == 1 and not queue.seen


def test_a_discarded_delivery_does_not_come_back_over_a_later_one(harness):
    queue = Queue(harness, then(ValueError()), id=lambda body, headers: body.decode())
    queue.send(old := b'{"id": 1, "email": "old"}')
    queue.decode = customer
    queue.send(b'{"id": 1, "email": "new"}')
    assert queue.review.discard(Selection(["erp"])) == 1
    assert queue.send(old).total("duplicate") == 1 and queue.seen == [Customer(1, "new")]


def test_what_may_be_a_credential_is_not_kept(harness):
    queue = Queue(harness, then(ValueError()))
    plain = {"x-event-key": "repo:push", "idempotency-key": "7", "x-original-url": "/hook?shop=1"}
    secret = {
        "ocp-apim-subscription-key": "a",
        "x-amzn-oidc-data": "a",
        "x-original-uri": "/?a=1&token=a",
        "x-user": "eyJhbGciOi.e30.c",
    }
    queue.send(b"", plain | secret)
    assert queue.exchange.failures()[0].headers == {"(subject)": "q", **plain, **dict.fromkeys(secret, "***")}


def test_a_retry_has_the_key_and_the_tombstone_and_no_secret(harness):
    queue = Queue(harness, then(ValueError()))
    queue.send(None, {"X-Token": "t"}, key=b"7")
    queue.decode = lambda body, headers: headers.get("x-token")
    assert queue.retry() == {"failed": 1} and "was not kept" in queue.exchange.failures()[0].error
    queue.decode = lambda body, headers: Deletion(Customer, int(headers.key)) if body is None else 1 / 0
    assert queue.retry() == {"done": 1} and queue.seen == [(Customer, 7)]


@pytest.mark.parametrize("seed", range(8))
def test_each_event_applies_at_most_once_and_never_after_a_later_one(harness, seed):
    """Events fail, are repeated and are retried at random. Their serial is the order in which they first came."""
    chance, broken, sent = random.Random(seed), set(), []

    def decode(body, headers):
        serial, keys = json.loads(body)
        yield from (Customer(key, str(serial)) for key in keys)
        assert serial not in broken

    queue = Queue(harness, decode, id=lambda body, headers: json.loads(body)[0])
    for _ in range(8):
        for _ in range(6):
            if chance.random() < 0.4:
                broken.add(len(sent))
            sent.append((len(sent), chance.sample(range(6), 2)))
            queue.queued += [(json.dumps(event).encode(), None) for event in (sent[-1], chance.choice(sent))]
        queue.exchange.drain()
        broken -= {serial for serial in broken if chance.random() < 0.5}
        if chance.random() < 0.3:
            queue.retry()
    broken.clear()
    queue.retry()
    for key in range(6):
        serials = [int(message.email) for message in queue.seen if message.id == key]
        assert serials == sorted(set(serials)) and serials[-1] == max(at for at, keys in sent if key in keys)
    assert len(queue.seen) + queue.exchange.drain().total("superseded") == 2 * len(sent)
    with queue.exchange._context.node.read() as txn:
        assert not (node.UNFORMED.count(txn) or latest.WATCHED.count(txn) or latest.LATEST.count(txn))


@pytest.mark.parametrize(("deaths", "timed_out", "failed"), [(2, False, 0), (3, False, 1), (1, True, 1)])
def test_only_repeated_crashes_or_a_timeout_fail_a_delivery(harness, deaths, timed_out, failed):
    pages = []

    def decode(body, headers):
        if b"2" in body and len(pages) < deaths:
            pages.append(bytes(heartbeat._page))
            raise Abort
        return customer(body, headers)

    queue = Queue(harness, decode)
    exchange = queue.exchange._exchange
    ((worker, heartbeat),) = [pair for pair in exchange.heartbeats.items() if pair[0].stage == FORMATION]
    queue.queued += [(b'{"id": %d}' % n, str(n)) for n in (1, 2, 3)]
    for _ in range(deaths):
        with pytest.raises(Abort):
            queue.exchange.drain()
        heartbeat._page[:] = pages[-1]
        if timed_out:
            heartbeat.mark_timed_out()
        exchange.restart(worker)
    queue.exchange.drain()
    assert len(queue.exchange.failures()) == failed == 3 - len(queue.seen)
    console = Review(exchange.context, is_in_cluster=True)
    assert console.decide("retry", queue.exchange.failures())["failed"] == failed == queue.retry()["done"]
    assert sorted(message.id for message in queue.seen) == [1, 2, 3]
    with exchange.context.node.read() as txn:
        assert node.META.get(txn, ("decoder deaths", "erp")) is None


def hooked():
    into_list(app := shop())
    app.sources["erp"].webhook("/in", verify=lambda body, headers: True)(customer)
    return app


@pytest.mark.slow
def test_an_operator_shows_edits_and_discards():
    from starlette.testclient import TestClient

    from restante import Webhooks

    file, app = app_file(hooked)
    for id_ in "ab":
        TestClient(Webhooks(app, "erp")).post("/in", content=b"{", headers={"Webhook-Id": id_, "Cookie": "hunter2"})
    named = ("restante_delivery", "/in/a")
    shown = restante("errors", file, "show", *named)
    assert "webhook-id: a" in shown and "cookie: ***" in shown and "JSONDecodeError" in shown
    assert "--file" in restante("errors", file, "edit", *named, "--set", "id=1", code=2)
    assert "nothing was changed" in restante("errors", file, "edit", *named, "--file", "-", input="[", code=2)
    Path("body").write_text('{"id": 1}')
    assert "Edited" in restante("errors", file, "edit", *named, "--file", "body")
    assert "Discarded 1" in restante("errors", file, "discard", "restante_delivery")
    output = restante("run", file, "--drain")
    assert "Applied 1 message" in output and "serves no webhook (/in). Add --http" in output


@dataclass
class Price:
    id: int
    amount: Decimal
    weight: float = 0.0


def test_json_becomes_a_message_exactly():
    (app := Topology("prices")).message(key="id")(Price)
    text = b'{"id": 9007199254740993, "amount": 0.10000000000000000001000, "weight": 1e-3}'
    for given in (text, parse_json(text)):
        price = from_json(app, Price, given)
        assert (price.id, str(price.amount), price.weight) == (2**53 + 1, "0.10000000000000000001000", 0.001)
    assert from_json(app, Price, {"id": 1, "amount": 2, "more": 3}, ignore_unknown=True) == Price(1, Decimal(2))
    for wrong, hint in [
        ({"id": 1, "amount": 0.1}, "parse_json"),
        ({"id": 1, "amount": 2, "more": 3}, "more"),
        ({"id": 1, "amount": object()}, "JSON can hold"),
        (None, "not a message"),
    ]:
        with pytest.raises(InvalidMessage, match=hint):
            from_json(app, Price, wrong)
    with pytest.raises(InvalidMessage, match="tombstone"):
        parse_json(None)


def test_headers_have_any_case_and_print_no_value():
    headers = Headers({"X-Secret": "hunter2"})
    assert headers["x-SECRET"] == "hunter2" and "X-secret" in headers and "hunter2" not in f"{headers}"


def test_wrong_declarations_are_refused():
    async def later(body, headers): ...

    erp = shop().sources["erp"]
    erp.listen(URL, "taken", Customer)
    for queue, options, decode in [
        ("taken", {}, customer),
        ("", {}, customer),
        ("q", {"id": "event"}, customer),
        ("q", {"timeout": 0}, customer),
        ("q", {}, later),
        ("q", {}, lambda body: None),
    ]:
        with pytest.raises(TopologyError):
            erp.listener(URL, queue, **options)(decode)
    assert not erp.decoders
