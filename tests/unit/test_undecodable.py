"""What a source could not decode blocks nothing, and keeps its place when it is retried."""

import json
import time
from itertools import permutations

import pytest

from restante import DELETED, Delivery, Publisher, RestanteError, Topology
from restante.runtime.messages.packing import pack
from restante.runtime.operations import control
from restante.runtime.operations.failures import Selection
from restante.runtime.operations.review import Review
from restante.runtime.ports.source import Pulled, Undecodable
from restante.runtime.publishing import sql_outbox
from restante.runtime.scheduling.pool import KeyLane
from restante.runtime.store import latest, node, registered_keys
from tests.conformance.test_outbox import only_app, with_outbox
from tests.support import Customer, Invoice, app_file, into_list, restante, shop


class Queue:
    """A source whose feed gives what a listener gives for a message that does not fit the class of the day."""

    def __init__(self, harness, app=None, seen=None):
        self.seen, self._waiting = into_list(app := shop()) if app is None else seen, []
        app.sources["erp"].feed(name="queue")(self._pull)
        self.exchange = harness(app)
        self.context, self.out = self.exchange._context, self.exchange.publisher("erp")
        self.review = Review(self.context)

    def _pull(self, cursor):
        while self._waiting:
            yield Pulled([("Customer", self._waiting.pop(0))]), 0

    def fail(self, id_, key, email=None):
        body = json.dumps({"id": key, "email": email or id_}).encode()
        self._waiting.append({id_: Undecodable("It does not fit.", "queue", body, id_)})
        self.exchange.drain()

    def retry(self, id_=None, **options):
        failures = self.review.chosen(Selection(["erp"], keys=id_ and [id_]))
        outcomes = self.review.decide("retry", failures, **options)
        self.exchange.drain()
        return outcomes

    def stored(self, table):
        with self.context.node.read() as txn:
            return dict(table.items(txn))


@pytest.fixture
def queue(harness):
    return Queue(harness)


def test_a_retry_is_superseded_by_a_later_version_or_delete_and_by_nothing_else(queue):
    queue.out.publish(Customer(3, "earlier"), id="earlier")
    for key in (1, 2, 3):
        queue.fail(f"old {key}", key)
    queue.out.publish_many([Customer(1, "new"), Invoice(3, None)])
    queue.out.delete(Customer, 2)
    queue.out.publish(Customer(3, "earlier"), id="earlier")
    queue.exchange.drain()
    queue.seen.clear()
    assert queue.retry() == {"superseded": 2, "done": 1}
    assert queue.seen == [Customer(3, "old 3")] and not queue.exchange.failures()
    assert queue.exchange.drain().as_json()["sources"]["erp"]["superseded"] == 2
    assert not queue.out.publish(Customer(1, "old 1"), id="old 1")


@pytest.mark.parametrize("order", ["".join(order) for order in permutations("abc")])
def test_several_versions_end_with_the_newest_in_any_order(queue, order):
    for version in "abc":
        queue.fail(version, 1)
    for version in order:
        queue.retry(version)
    rising = [version for at, version in enumerate(order) if version == max(order[: at + 1])]
    assert [message.email for message in queue.seen] == rising


def test_a_retry_of_all_skips_no_version(queue):
    for version in "cab":
        queue.fail(version, 1)
    assert queue.retry() == {"done": 3} and [message.email for message in queue.seen] == ["c", "a", "b"]


def test_an_edit_keeps_its_place_too(queue):
    queue.fail("old", 1)
    queue.out.publish(Customer(2, "new"))
    (failure,) = queue.exchange.failures()
    assert queue.review.edit(failure, Customer(2, "edited")) == {"superseded": 1}
    with pytest.raises(RestanteError, match="settled meanwhile"):
        queue.review.edit(failure, Customer(1, "again"))
    queue.exchange.drain()
    assert queue.seen == [Customer(2, "new")]


def test_a_redelivery_keeps_the_first_place_and_another_body_is_kept_beside_it(queue):
    queue.fail("old", 1)
    queue.out.publish(Customer(1, "new"))
    queue.fail("old", 1)
    queue.fail("old", 2)
    assert len(queue.exchange.failures()) == 2 and queue.retry("old") == {"superseded": 1}


def test_keys_are_noted_only_while_something_is_undecodable(queue):
    queue.out.publish(Customer(1))
    queue.fail("a", 1)
    queue.fail("b", 1)
    queue.out.publish_many([Customer(2), Invoice(1, None)])
    queue.retry("a")
    assert queue.stored(latest.LATEST).keys() == {("erp", "Customer", 1), ("erp", "Customer", 2)}
    queue.review.discard(Selection(["erp"]))
    queue.out.publish(Customer(3))
    assert not queue.stored(latest.LATEST) and not queue.stored(latest.WATCHED)
    assert queue.exchange.drain().as_json()["sources"]["erp"]["discarded"] == 1


@pytest.mark.parametrize(("scope", "outcome"), [("shared", "superseded"), ("source", "done")])
def test_another_sources_version_counts_where_keys_are_shared(harness, scope, outcome):
    app = Topology("shop")
    app.message(key="id", scope=scope)(Customer)
    app.source("erp")
    seen = into_list(app, classes=[Customer], delivery=Delivery.AT_LEAST_ONCE)
    app.route(app.source("web"), app.receivers["warehouse"])
    queue = Queue(harness, app, seen)
    queue.fail("old", 1)
    queue.exchange.publish(Customer(1, "new"), source="web")
    assert queue.retry() == {outcome: 1}


def test_a_version_that_was_resent_to_one_receiver_then_reaches_all(harness):
    seen, other = into_list(app := shop()), into_list(app, "other")
    app.sources["erp"].former(Customer)(lambda key: Customer(key, "present") if key else DELETED)
    queue = Queue(harness, app, seen)
    queue.fail("old", 1)
    with queue.context.node.write() as txn:
        registered_keys.register(txn, KeyLane("erp", "Customer", "other"), [1], queue.exchange.now)
    queue.exchange.drain()
    assert queue.retry() == {"superseded": 1}
    assert seen == [Customer(1, "present")] and other == 2 * seen


def test_one_that_was_stored_with_no_place_is_applied_only_by_force(queue):
    received = {"listener": "queue", "body": b'{"id": 1}', "id": None}
    note = {
        "error": "It does not fit.",
        "traceback": "",
        "attempts": 1,
        "history": [(1.0, "failed")],
        "only": "",
        "received": received,
    }
    with queue.context.node.write() as txn:
        node.UNFORMED.put(txn, ("erp", "Customer", "old"), note)
    assert queue.retry() == {"failed": 1}
    (failure,) = queue.exchange.failures()
    with pytest.raises(RestanteError, match=r"earlier release.*--force"):
        queue.review.edit(failure, Customer(1))
    assert "--force" in failure.error and not queue.seen
    assert queue.retry(force=True) == {"done": 1} and queue.seen == [Customer(1)]


def insert(db, body):
    db("INSERT INTO restante_outbox (nonce, reader, body) VALUES (7, 'shop/erp', ?)", body)


def test_unreadable_rows_of_the_outbox_are_listed_and_block_nothing(harness, new_db, kind):
    app, seen = with_outbox((db := new_db(kind)).url)
    out = (exchange := harness(app)).publisher()
    out.publish(Customer(0), db=db.connection)
    (whole,) = db.column("SELECT body FROM restante_outbox")
    (draft,) = out.drafter.drafts([Customer(9)])
    bodies = [b"", b"\xffjunk", "text", whole[:-30], pack((99, [])), pack((1, [(b"", [])], []))]
    bodies += [pack((1, [(draft.stored()[0], ids)], [])) for ids in ([{}], [1, 2])]
    bodies += [pack((1, [], [("Customer", 5)])), sql_outbox.encode([], [("Stranger", [1])])]
    for key, body in enumerate(bodies, 1):
        insert(db, body)
        out.publish(Customer(key), db=db.connection)
    assert exchange.drain().total("failed") == len(bodies)
    assert [message.id for message in seen] == list(range(len(bodies) + 1)) and not db.count("restante_outbox")
    errors = {failure.body: failure.error for failure in exchange.failures()}
    assert "cannot be read" in errors["\\xffjunk"] and "cannot be read" in errors["text"]
    assert all(any(part in error for error in errors.values()) for part in ("format 99", "'Stranger'"))


def test_a_row_of_a_later_format_is_retried_after_the_upgrade_in_its_place(harness, new_db, monkeypatch):
    app, seen = with_outbox((db := new_db()).url)
    out = (exchange := harness(app)).publisher()
    out.publish(Customer(2, "before"), db=db.connection)
    with monkeypatch.context() as later:
        later.setattr(sql_outbox, "FORMAT", 99)
        out.publish_many([Customer(1, "old"), Customer(2, "first"), Customer(2, "second")], db=db.connection)
        out.register(Customer, 3, db=db.connection)
    out.publish(Customer(1, "new"), db=db.connection)
    exchange.drain()
    exchange.retry()
    assert len(exchange.failures()) == 2
    monkeypatch.setattr(sql_outbox, "FORMAT", 99)
    exchange.retry()
    assert not exchange.drain().unsettled
    assert [message.email for message in seen] == ["before", "new", "first", "second", "formed"]


@pytest.mark.slow
def test_the_command_line_shows_retries_and_discards_a_row(new_db):
    file, app = app_file(only_app, (db := new_db()).url)
    Publisher(app, "erp").publish(Customer(1), db=db.connection)
    insert(db, b"\xffjunk")
    restante("run", file, "--drain", code=3)
    assert "\\xffjunk" in restante("errors", file, "show", "restante_outbox", "2/7")
    assert "Still failed: 1" in restante("errors", file, "retry", "--all", code=3)
    assert restante("errors", file, "discard", "restante_outbox", "2/7", "--json") == {"discard": 1}


@pytest.mark.slow
def test_after_a_restore_a_row_whose_id_may_be_forgotten_is_set_aside(harness, new_db, monkeypatch):
    app, seen = with_outbox((db := new_db()).url)
    out = (exchange := harness(app)).publisher()
    long_ago, review = time.time_ns() - 8 * 86400 * 10**9, Review(exchange._context)

    def publish_long_ago(key):
        with monkeypatch.context() as past:
            past.setattr(time, "time_ns", lambda: long_ago)
            out.publish(Customer(key), db=db.connection)

    publish_long_ago(1)
    backup = db("SELECT * FROM restante_outbox")
    exchange.drain()
    exchange._exchange.now += 8 * 86400
    out.publish(Customer(2), db=db.connection)
    backup += [(2, *row[1:]) for row in db("SELECT * FROM restante_outbox")]
    exchange.drain()
    db("DELETE FROM restante_positions")
    db.connection.executemany("INSERT INTO restante_outbox VALUES (?, ?, ?, ?)", backup)
    with pytest.raises(RestanteError, match="restored"):
        exchange.drain()
    control.accept(exchange._context, review)
    exchange.drain()
    publish_long_ago(3)
    exchange.retry()
    assert exchange.drain().total("duplicate") == 1 and [message.id for message in seen] == [1, 2, 3]
    (failure,) = exchange.failures()
    assert "restored database" in failure.error
    assert review.decide("retry", [failure], force=True) == {"done": 1}
