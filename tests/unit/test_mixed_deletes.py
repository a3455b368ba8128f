"""A parent goes after its children, whichever of them are tables or handlers, and whatever order the source names."""

import itertools
from dataclasses import astuple, dataclass, make_dataclass
from pathlib import Path
from unittest import mock

import pytest

from restante import Deletion, Delivery, Reject, Retry, Topology
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.operations import control
from restante.runtime.operations.review import Review
from restante.runtime.operations.why import Why
from tests.support import TABLES, Customer, Invoice, Line, into_list, shop, shop_schema

MIXES = list(itertools.product(["table", "handler"], repeat=3))
BEFORE = [Customer(1), Invoice(10, 1), Line(100, 10), Line(101, 10)]


def mixed(db, mix, *, priorities=(9, 1, 1), where=None, before=lambda message: None, finds=False, **options):
    app = shop(priorities, **options)
    receiver = app.receiver("warehouse", database=db.url, retry=Retry(pauses=(30,)))
    for (cls, table), way in zip(TABLES.items(), mix):
        if way == "table":
            receiver.table(cls, table)
            continue

        def save(message, ctx, table=table):
            before(message)
            row, names = astuple(message), list(vars(message))
            changes = ", ".join(f"{name} = excluded.{name}" for name in names)
            sql = f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))}) ON CONFLICT (id) DO UPDATE SET {changes}"
            ctx.db.execute(db.marked(sql), row)

        receiver.handler(cls)(save)
        receiver.handler(cls, on="delete")(
            lambda key, ctx, table=table: ctx.db.execute(db.marked(f"DELETE FROM {table} WHERE id = ?"), (key,))
        )
        if finds:
            receiver.exists(cls)(
                lambda key, ctx, table=table: ctx.db.execute(f"SELECT 1 FROM {table} WHERE id = {key}").fetchone()
            )
    app.route(app.sources["erp"], receiver, where=where)
    return app


def fails_once(unlucky):
    left = [unlucky]

    def before(message):
        if message in left:
            left.clear()
            raise OSError("once")

    return before


@pytest.mark.parametrize("mix", MIXES, ids="-".join)
@pytest.mark.parametrize("parent_first", [False, True])
@pytest.mark.parametrize("was_there", [False, True])
def test_a_cascade_never_overtakes_a_move(harness, new_db, mix, parent_first, was_there):
    db = new_db("sqlite", shop_schema("CASCADE"))
    exchange = harness(mixed(db, mix, before=fails_once(Invoice(10, 2)), finds=was_there))
    if was_there:
        db.script("INSERT INTO customers VALUES (1, NULL); INSERT INTO invoices VALUES (10, 1, 0);")
        db.script("INSERT INTO lines VALUES (100, 10), (101, 10);")
    else:
        exchange.publisher().publish_many(BEFORE)
        exchange.drain()
    changes = [Invoice(10, 2), Deletion(Customer, 1)]
    exchange.publish(Customer(2), *(reversed(changes) if parent_first else changes))
    assert not exchange.drain().unsettled
    assert (db.column("SELECT id FROM customers"), db.count("lines")) == ([2], 2)


@pytest.mark.parametrize("order", list(itertools.permutations([Customer, Invoice, Line])))
@pytest.mark.parametrize("was_there", [False, True])
def test_handlers_delete_children_first_in_whatever_order_they_are_named(harness, order, was_there):
    seen = into_list(app := shop((9, 5, 1)))
    for cls in TABLES if was_there else ():
        app.receivers["warehouse"].exists(cls)(lambda key, ctx: True)
    exchange = harness(app)
    exchange.publish(*[] if was_there else [Customer(1), Invoice(1, 1), Line(1, 1)])
    exchange.drain()
    exchange.publisher().publish_many(Deletion(cls, 1) for cls in order)
    exchange.drain()
    assert seen[-3:] == [(Line, 1), (Invoice, 1), (Customer, 1)]


@pytest.mark.parametrize("mix", MIXES, ids="-".join)
def test_a_child_finds_a_parent_that_was_there_although_its_delete_follows(harness, new_db, mix):
    db = new_db("sqlite", shop_schema() + "INSERT INTO customers VALUES (1, NULL);")
    exchange = harness(mixed(db, mix, finds=True))
    exchange.publisher().publish_many([Invoice(1, 1), Deletion(Invoice, 1), Deletion(Customer, 1)])
    exchange.advance(0)
    assert exchange.counts().keys() <= {"applied", "superseded"} and not db.count("customers")


def test_an_edit_that_moves_a_child_holds_its_new_parent(harness, new_db):
    db, later = new_db("sqlite", shop_schema("CASCADE")), fails_once(Invoice(10, 1, total=2))

    def before(message):
        later(message)
        if message == Invoice(10, 1, total=1):
            raise Reject("wrong customer")

    exchange = harness(mixed(db, ["handler"] * 3, before=before))
    exchange.publish(*BEFORE, Customer(2), Invoice(10, 1, total=1), Invoice(10, 1, total=2))
    exchange.drain()
    Review(exchange._context).edit(*exchange.failures(), Invoice(10, 2, total=1))
    exchange.advance(1)
    exchange.publish(Deletion(Customer, 2))
    assert not exchange.drain().unsettled and db.count("lines") == 2


@pytest.mark.parametrize(("answer", "is_held"), [(False, False), (True, True), (OSError(), True)])
def test_a_failed_child_holds_other_parents_only_if_it_may_be_in_the_target(harness, answer, is_held):
    def before(message):
        if isinstance(message, Invoice):
            raise Reject("no")

    def exists(key, ctx):
        if isinstance(answer, OSError):
            raise answer
        return answer

    seen = into_list(app := shop(), before=before)
    app.receivers["warehouse"].exists(Customer)(lambda key, ctx: True)
    app.receivers["warehouse"].exists(Invoice)(exists)
    exchange = harness(app)
    exchange.publish(Invoice(1, 1), Deletion(Customer, 2))
    exchange.advance(60)
    assert seen == [(Customer, 2)] * (not is_held)


def test_deletes_that_fill_the_pool_leave_room_for_the_child_that_they_wait_for(harness):
    seen = into_list(app := shop(max_bytes=2**20), classes=[Invoice, Line])
    app.receivers["warehouse"].handlers.clear()
    for cls in (Invoice, Line):
        app.receivers["warehouse"].handler(cls, on="delete", batch=True)(lambda keys, ctx: seen.extend(keys))
    exchange = harness(app)
    control.pause(exchange._context, Review(exchange._context), ["warehouse"], None)
    for start in range(0, 3000, 300):
        exchange.publisher().publish_many(Deletion(Invoice, key << 2000) for key in range(start, start + 300))
        exchange.advance(1)
    exchange.publish(Deletion(Line, -1))
    exchange.advance(1)
    control.resume(exchange._context, Review(exchange._context), ["warehouse"], None)
    exchange.advance(5)
    assert len(seen) == 3001 and seen[0] == -1


def test_a_delete_waits_for_a_child_of_another_source(harness):
    app, seen = shop((9, 1, 1)), []
    receiver = app.receiver("warehouse", delivery=Delivery.AT_LEAST_ONCE)
    for cls in (Customer, Invoice):
        receiver.handler(cls)(lambda message, ctx: seen.append(message))
        receiver.handler(cls, on="delete")(lambda key, ctx, cls=cls: seen.append(Deletion(cls, key)))
    app.route(app.sources["erp"], receiver, classes=[Invoice])
    app.route(app.source("crm"), receiver, classes=[Customer])
    exchange = harness(app)
    history = [Customer(1), Invoice(1, 1), Deletion(Invoice, 1), Deletion(Customer, 1), Customer(1), Invoice(2, 1)]
    for message in history:
        exchange.publish(message, source="crm" if Customer in (type(message), getattr(message, "cls", 0)) else "erp")
    exchange.drain()
    assert seen == history


@dataclass
class Person:
    id: int
    partner: int | None


def test_deletes_that_wait_for_each_other_give_way(harness):
    app, deleted = Topology("couples"), []
    app.message(key="id", parents={"partner": "Person"})(Person)
    receiver = app.receiver("registry", delivery=Delivery.AT_LEAST_ONCE)
    receiver.handler(Person)(lambda person, ctx: None)
    receiver.handler(Person, on="delete")(lambda key, ctx: deleted.append(key))
    app.route(app.source("office"), receiver)
    exchange = harness(app)
    exchange.publish(Person(1, None), Person(2, 1), Person(1, 2))
    exchange.drain()
    exchange.publisher().publish_many([Deletion(Person, 1), Deletion(Person, 2)])
    assert not exchange.drain().unsettled and deleted == [1, 2]


def registry(exists=lambda key, ctx: True, **options):
    """A topology whose target had people before, and the keys that it deletes."""
    app, deleted = Topology("couples"), []
    app.message(key="id", parents={"partner": "Person"})(Person)
    receiver = app.receiver("registry", delivery=Delivery.AT_LEAST_ONCE)
    receiver.exists(Person)(exists)
    receiver.handler(Person)(lambda person, ctx: None)
    receiver.handler(Person, on="delete", **options)(lambda key, ctx: deleted.append(key))
    app.route(app.source("office"), receiver)
    return app, deleted


def test_deletes_of_which_either_may_be_the_child_fail_by_name(harness):
    app, deleted = registry()
    exchange = harness(app)
    exchange.publisher().publish_many([Deletion(Person, 1), Deletion(Person, 2)])
    exchange.drain()
    exchange.advance(5)
    assert not deleted and len(failures := exchange.failures()) == 2
    assert all("children_first=True" in failure.error for failure in failures)


@pytest.mark.parametrize("options", [{"children_first": True}, {"exists": lambda key, ctx: key == 7}])
def test_deletes_of_unknown_parents_apply_if_their_order_is_declared_or_cannot_matter(harness, options):
    app, deleted = registry(**options)
    exchange = harness(app)
    exchange.publisher().publish_many([Deletion(Person, key) for key in range(50)])
    assert not exchange.drain().unsettled and sorted(deleted) == list(range(50))
    assert "exists" in options or deleted == list(range(50))


def test_deletes_in_a_declared_order_share_batches_and_stop_at_one_that_fails(harness):
    app, deleted, errors = Topology("couples"), [], [Reject("not yet")]
    app.message(key="id", parents={"partner": "Person"})(Person)
    receiver = app.receiver("registry", database="sqlite:///registry.db")
    receiver.exists(Person)(lambda key, ctx: True)
    receiver.handler(Person)(lambda person, ctx: None)
    Path("registry.db").touch()

    @receiver.handler(Person, on="delete", children_first=True)
    def delete(key, ctx):
        if key == 300 and errors:
            raise errors.pop()
        deleted.append(key)

    app.route(app.source("office"), receiver)
    exchange = harness(app, raises=False)
    exchange.publisher().publish_many([Deletion(Person, key) for key in range(500)])
    with mock.patch.object(Ledger, "open_batch", autospec=True, side_effect=Ledger.open_batch) as opened:
        exchange.drain()
    assert deleted == list(range(300)) and opened.call_count < 100
    exchange.retry()
    assert not exchange.drain().unsettled and deleted == list(range(500))


def test_a_known_parent_waits_for_the_later_delete_of_one_that_may_be_its_child(harness):
    app, deleted = registry()
    exchange = harness(app)
    exchange.publish(Person(1, None))
    exchange.drain()
    exchange.publisher().publish_many([Deletion(Person, 1), Deletion(Person, 2)])
    assert not exchange.drain().unsettled and deleted == [2, 1]


def test_a_known_child_goes_first_although_its_parent_might_be_its_child(harness):
    app, deleted = registry()
    exchange = harness(app)
    exchange.publish(Person(3, 5))
    exchange.drain()
    exchange.publisher().publish_many([Deletion(Person, 5), Deletion(Person, 3)])
    assert not exchange.drain().unsettled and deleted == [3, 5]


def test_a_delete_does_not_supersede_a_move_that_an_earlier_delete_may_be_waiting_for(harness):
    app = Topology("teams")
    cls = make_dataclass("Node", [("id", int), ("parent", int | None)])
    app.message(key="id", parents={"parent": "Node"}, latest_wins=True)(cls)
    app.source("erp")
    seen = into_list(app, classes=[cls], before=fails_once(cls(3, None)))
    app.receivers["warehouse"].exists(cls)(lambda key, ctx: True)
    exchange = harness(app)
    exchange.publisher().publish_many([cls(3, None), Deletion(cls, 5), Deletion(cls, 3)])
    exchange.drain()
    assert seen == [cls(3, None), (cls, 5), (cls, 3)]


def test_a_cycle_through_a_delete_is_failed_by_name(harness):
    """The first line wants an invoice that comes only after the delete which that line holds up."""
    app = Topology("shop")

    @dataclass
    class Note:
        id: int
        customer_id: int
        invoice_id: int

    app.message(key="id")(Customer)
    app.message(key="id", parents={"customer_id": Customer})(Invoice)
    app.message(key="id", parents={"customer_id": Customer, "invoice_id": Invoice})(Note)
    app.source("erp")
    into_list(app, classes=(Customer, Invoice, Note))
    exchange = harness(app)
    exchange.publish(Customer(1), Note(1, 1, 5), Deletion(Customer, 1), Customer(1), Invoice(5, 1))
    exchange.drain()
    failures = exchange.failures()
    assert {failure.title for failure in failures} == {"Customer 1", "Invoice 5", "Note 1"}
    assert all("wait for each other" in failure.error for failure in failures)


@pytest.mark.parametrize("child", ["table", "handler"])
def test_a_row_that_leaves_the_filter_goes_after_its_children(harness, new_db, child):
    db = new_db("sqlite", shop_schema("CASCADE"))
    exchange = harness(mixed(db, ("table", child, child), where=lambda message: message != Customer(1, "gone")))
    exchange.publish(Customer(1), Invoice(10, 1))
    exchange.drain()
    exchange.publish(Customer(1, "gone"))
    exchange.advance(3600)
    assert db.count("invoices") == 1 and exchange.state(Customer, 1) == "failed"
    (found,) = Why(exchange._context).about("Customer", [1], ["warehouse"])
    assert found.sentence.startswith("Customer 1 has left the filter, and its removal has failed")
    if child == "table":
        assert found.chain[0].sentence.startswith("Invoice 10 is in the way of the delete of Customer 1")
    exchange.publish(Deletion(Invoice, 10))
    assert not exchange.drain().unsettled and not db.count("customers")


def test_a_filtered_version_does_not_supersede_a_move_that_a_handler_has_yet_to_make(harness, new_db):
    db, mix = new_db("sqlite", shop_schema("CASCADE")), ("handler",) * 3
    passes, before = lambda message: getattr(message, "total", 0) < 100, fails_once(Invoice(10, 2))
    exchange = harness(mixed(db, mix, where=passes, before=before, latest_wins=True))
    exchange.publisher().publish_many(BEFORE)
    exchange.drain()
    exchange.publish(Customer(2), Invoice(10, 2), Invoice(10, 2, total=500), Deletion(Customer, 1))
    assert not exchange.drain().unsettled
    assert (db("SELECT * FROM invoices"), db.count("lines")) == ([(10, 2, 0)], 2)


@dataclass
class Team:
    id: int


@dataclass
class User:
    id: int
    team: int | None


@dataclass
class Invite:
    id: int
    user: int
    team: int


def teams(before):
    app = Topology("teams")
    app.message(key="id")(Team)
    app.message(key="id", parents={"team": Team}, latest_wins=True)(User)
    app.message(key="id", parents={"user": User, "team": Team})(Invite)
    app.source("erp")
    return app, into_list(app, classes=(Team, User, Invite), before=before)


def test_skipping_a_version_makes_no_cycle_of_a_valid_history(harness):
    app, seen = teams(fails_once(User(7, None)))
    exchange = harness(app)
    exchange.publish(
        Team(1), User(7, None), Invite(3, 7, 1), Deletion(Invite, 3), Deletion(Team, 1), Team(1), User(7, 1)
    )
    assert not exchange.drain().unsettled
    assert seen[-3:] == [(Team, 1), Team(1), User(7, 1)]


def test_a_failed_first_version_stays_for_a_parent_that_may_refer_back_to_it(harness):
    app, seen, errors = Topology("couples"), [], [Reject("not yet")]
    app.message(key="id", parents={"partner": "Person"}, latest_wins=True)(Person)
    receiver = app.receiver("registry", delivery=Delivery.AT_LEAST_ONCE)

    @receiver.handler(Person)
    def register(person, ctx):
        if errors:
            raise errors.pop()
        seen.append(person)

    app.route(app.source("office"), receiver)
    exchange = harness(app, raises=False)
    for person in (Person(1, None), Person(1, 2), Person(2, 1)):
        exchange.publish(person)
        exchange.drain()
    exchange.retry()
    assert not exchange.drain().unsettled and seen == [Person(1, None), Person(2, 1), Person(1, 2)]


def refuses_the_teamless(message):
    if message == User(7, None):
        raise Reject("no team")


@pytest.mark.parametrize("way", ["comes later", "comes with it", "was there"])
def test_a_failed_version_is_superseded_once_a_newer_one_has_its_parent(harness, way):
    app, seen = teams(refuses_the_teamless)
    app.receivers["warehouse"].exists(Team)(lambda key, ctx: way == "was there")
    exchange = harness(app)
    exchange.publish(User(7, None))
    exchange.drain()
    exchange.publish(User(7, 1), Team(1 if way == "comes with it" else 2))
    exchange.advance(2)
    exchange.publish(*[Team(1)] * (way == "comes later"))
    assert not exchange.drain().unsettled and seen[-1] == User(7, 1)


@pytest.mark.parametrize("way", ["a move", "a delete", "another program"])
@pytest.mark.parametrize("waits", ["drain", "advance"])
def test_a_delete_that_a_handlers_old_row_has_failed_goes_on_when_that_is_gone(harness, new_db, kind, way, waits):
    rows = "INSERT INTO customers VALUES (1, NULL), (2, NULL); INSERT INTO invoices VALUES (10, 1, 0);"
    db = new_db(kind, shop_schema("CASCADE") + rows)
    exchange = harness(mixed(db, ["table", "handler", "handler"]))
    exchange.publish(Deletion(Customer, 1))
    exchange.advance(1000)
    (failure,) = exchange.failures()
    exchange.advance(100)
    assert exchange.failures() == [failure] and db.count("invoices") == 1
    if way == "another program":
        db("DELETE FROM invoices")
    else:
        exchange.publish(Invoice(10, 2) if way == "a move" else Deletion(Invoice, 10))
    exchange.drain() if waits == "drain" else exchange.advance(11)
    assert not exchange.failures() and db.column("SELECT id FROM customers") == [2]
    assert db.count("invoices") == (way == "a move")
