"""Decoders on RabbitMQ, NATS and Kafka."""

import os
import time
from pathlib import Path

import pytest

from restante import Deletion, from_json, parse_json
from tests.brokers import Payment, Topic, payments_app
from tests.conformance.subjects import only
from tests.support import app_file, restante, status_of


def decoding(url, queue, database, by_envelope=False):
    app = payments_app(database)
    app.receivers["bank"].handler(Payment, on="delete")(
        lambda key, ctx: ctx.db.execute("INSERT INTO charges VALUES (?, 'deleted')", (key,))
    )
    identify = (lambda body, headers: parse_json(body)["event"]) if by_envelope else None

    @app.sources["erp"].listener(url, queue, id=identify, timeout=2)
    def decode(body, headers):
        assert headers.subject == queue
        if body is None:
            yield Deletion(Payment, int(headers.key))
            return
        event = parse_json(body)
        yield from (from_json(app, Payment, fields) for fields in event["payments"])
        assert headers["TENANT"] == "ours"
        if not Path("mended").exists():
            {"crash": lambda: os._exit(1), "hang": lambda: time.sleep(600), "raise": lambda: 1 / 0}.get(
                event["event"], bool
            )()

    return app


def event(name, *keys, amount=0):
    return {"event": name, "payments": [{"id": key, "amount": amount} for key in keys]}


@pytest.fixture
def deploy(broker, new_db):
    db = new_db("sqlite", "CREATE TABLE charges (id int, amount text)")
    return lambda *more: (*app_file(decoding, broker.url, broker.queue, db.url, *more), db)


@pytest.mark.slow
def test_envelopes_repeats_and_a_retry_that_overwrites_nothing(broker, deploy):
    file, app, db = deploy(True)
    events = [event("a", 1, 2), event("none"), event("raise", 3, 4), event("a", 1, 2), event("b", 3, amount=0.1)]
    broker.send(events, Tenant="ours")
    if is_kafka := isinstance(broker, Topic):
        broker.delete([1])
    restante("run", file, "--drain", code=3)
    Path("mended").touch()
    restante("errors", file, "retry", "--all")
    restante("run", file, "--drain")
    expected = [(1, "0"), *[(1, "deleted")] * is_kafka, (2, "0"), (3, "0.1"), (4, "0")]
    assert db("SELECT * FROM charges ORDER BY id, rowid") == expected
    assert (status_of(app).total("duplicate"), status_of(app).total("superseded")) == (2, 1)


@pytest.mark.slow
@only("rabbitmq")
def test_a_crash_and_a_hang_fail_alone_and_redeliveries_are_recognised(broker, deploy):
    file, _, db = deploy()
    events = [event("a", 1, 2), event("crash", 3), event("hang", 4), event("b", 5)]
    broker.send([*zip(events, "wxyz"), (events[0], "w"), (event("no id", 6), "")], Tenant="ours")
    restante("run", file, "--drain", code=3)
    assert sorted(db.column("SELECT id FROM charges")) == [1, 2, 5]
    errors = " ".join(each["error"] for each in restante("errors", file, "list", "--json")["errors"])
    assert "3 times" in errors and "timeout" in errors and "no message_id" in errors
