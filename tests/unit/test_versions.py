"""With version=, an old event never overwrites a newer one."""

import datetime
from dataclasses import dataclass, make_dataclass, replace
from decimal import Decimal
from itertools import permutations
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import pytest

from restante import DELETED, Deletion, InvalidMessage, Publisher, Reject, Topology, TopologyError
from restante.actors.driven import DrivenExchange
from restante.runtime.operations.failures import Selection
from restante.runtime.operations.resend import resend
from restante.runtime.operations.review import Review
from restante.runtime.operations.why import Why
from restante.runtime.store.journal import Journal
from restante.topology.errors import UsageError
from restante.topology.validation import validate
from tests.support import into_list
from tests.unit.test_numbering import run

UTC, BERLIN = datetime.UTC, ZoneInfo("Europe/Berlin")
ITEMS = "CREATE TABLE items (id bigint PRIMARY KEY, v bigint, text text, parent bigint REFERENCES items)"


@dataclass
class Item:
    id: int
    v: int | None
    text: str = ""
    parent: int | None = None


def declared(cls=Item, version="v", source=(), **options):
    app = Topology("shop", data_dir=Path("data").absolute())
    app.message(key="id", version=version, **options)(cls)
    app.source("erp", **dict(source))
    return app


def handled(cls=Item, before=lambda message: None, **options):
    app = declared(cls, **options)
    return app, into_list(app, classes=[cls], before=before)


def tabled(db, where=None, cls=Item, others=("web",), **options):
    app = declared(cls, **options)
    receiver = app.receiver("warehouse", database=db.url)
    receiver.table(cls, "items")
    for source in (app.sources["erp"], *map(app.source, others)):
        app.route(source, receiver, where=where)
    return app


def with_field(kind):
    return make_dataclass("Item", [("id", int), ("v", kind)])


def refuse_bad(item):
    if item.text == "bad":
        raise Reject("no")


def why(exchange, key):
    return Why(exchange._context).about("Item", [key], ["warehouse"])[0].sentence


@pytest.mark.parametrize(
    ("kind", "older", "newer"),
    [
        (int, 9, 10),
        (int, -1, 0),
        (int, 2**70, 2**70 + 1),
        (float, 9.5, 10),
        (Decimal, Decimal("9.00000000000000000000000000000001"), Decimal("9.00000000000000000000000000000002")),
        (Decimal, 99, Decimal("1E+2")),
        (datetime.date, datetime.date(999, 12, 31), datetime.date(2026, 1, 1)),
        (
            datetime.datetime,
            datetime.datetime(2026, 1, 1, 1, 30, tzinfo=BERLIN),
            datetime.datetime(2026, 1, 1, 1, tzinfo=UTC),
        ),
        (
            datetime.datetime,
            datetime.datetime(2026, 10, 25, 2, 50, tzinfo=BERLIN),
            datetime.datetime(2026, 10, 25, 2, 10, fold=1, tzinfo=BERLIN),
        ),
        (
            datetime.datetime,
            datetime.datetime.max.replace(tzinfo=UTC, microsecond=999_998),
            datetime.datetime.max.replace(tzinfo=UTC),
        ),
    ],
)
def test_versions_compare_by_value(harness, kind, older, newer):
    app, seen = handled(cls := with_field(kind))
    exchange = harness(app)
    exchange.publish(cls(1, newer), cls(1, older), cls(2, older), cls(2, newer))
    exchange.drain()
    exchange.publish(cls(2, older), Deletion(cls, 1, older))
    exchange.drain()
    assert sorted(seen, key=lambda item: item.id) == [cls(1, newer), cls(2, older), cls(2, newer)]
    assert exchange.counts() == {"applied": 3, "superseded": 3}


@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        (int | None, None, "version"),
        (int, 10**100, "100 digits"),
        (int, "7", "Item.v"),
        (float, float("nan"), "cannot be a version"),
        (Decimal, Decimal("Infinity"), "cannot be a version"),
        (datetime.datetime, datetime.datetime(2026, 1, 1), "time zone"),
        (datetime.datetime, datetime.date(2026, 1, 1), "Item.v"),
        (datetime.date, datetime.datetime(2026, 1, 1, tzinfo=UTC), "Item.v"),
    ],
)
def test_a_value_with_no_safe_order_is_refused(kind, value, words):
    app, _ = handled(cls := with_field(kind))
    with Publisher(app, "erp") as out:
        with pytest.raises(InvalidMessage, match=words):
            out.publish(cls(1, value))
        with pytest.raises(InvalidMessage, match=words):
            out.delete(cls, 1, version=value)


@pytest.mark.parametrize("kind", [str, bool, Any, int | datetime.date, datetime.date | datetime.datetime, list[int]])
def test_a_field_with_no_safe_order_is_refused(kind):
    with pytest.raises(TopologyError, match=r"version field Item\.v .* no safe order"):
        validate(handled(with_field(kind))[0])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"version": "w"}, "Item lacks"),
        ({"version": 3}, "one field"),
        ({"version": "id"}, "both"),
        ({"once": True}, "once"),
    ],
)
def test_a_wrong_declaration_is_refused(options, words):
    with pytest.raises(TopologyError, match=words):
        validate(handled(**options)[0])


def test_a_followed_table_is_refused_since_its_deletes_have_no_version():
    app, _ = handled(source={"database": "sqlite:///source.db"})
    app.sources["erp"].table(Item, "items")
    with pytest.raises(TopologyError, match="a deleted row has no version"):
        validate(app)


def test_a_delete_has_no_version_unless_its_class_has():
    with pytest.raises(InvalidMessage, match=r"Message 2: .* Item has no version="):
        Publisher(handled(version=None)[0], "erp").publish_many([Deletion(Item, 1), Deletion(Item, 2, 5)])


def test_equal_versions_apply_in_order_across_sources(harness):
    app, seen = handled()
    app.route(app.source("web"), app.receivers["warehouse"])
    exchange, items = harness(app), [Item(1, 5, text) for text in "abcd"]
    for item, source in zip(items, ["web", "erp"] * 2):
        exchange.publish(item, source=source)
    exchange.drain()
    assert seen == items


def test_sources_with_keys_of_their_own_have_versions_of_their_own(harness):
    app, seen = handled(scope="source")
    app.route(app.source("web"), app.receivers["warehouse"])
    exchange = harness(app)
    for version, source in [(2, "erp"), (1, "web"), (1, "erp")]:
        exchange.publish(Item(1, version), source=source)
        exchange.drain()
    assert [item.v for item in seen] == [2, 1]


@pytest.mark.parametrize("is_stepwise", [False, True])
def test_a_table_ends_the_same_in_every_order(harness, new_db, is_stepwise):
    db = new_db("sqlite", ITEMS)
    exchange = harness(tabled(db, where=lambda item: item.text != "hidden"))
    orders = list(enumerate(permutations(range(3))))
    for turn in range(3):
        for number, order in orders:
            kept, deleted, hidden = range(3 * number, 3 * number + 3)
            for history in (
                [Item(kept, 1), Deletion(Item, kept, 2), Item(kept, 3)],
                [Item(deleted, 1), Item(deleted, 2), Deletion(Item, deleted, 3)],
                [Item(hidden, 1, "hidden"), Item(hidden, 2), Item(hidden, 3, "hidden")],
            ):
                exchange.publish(history[order[turn]], source=("erp", "web")[order[turn] % 2])
        if is_stepwise:
            exchange.drain()
    assert not exchange.drain().unsettled
    assert db("SELECT id, v FROM items ORDER BY id") == [(3 * number, 3) for number, _ in orders]
    sentences = [why(exchange, key).partition(" (")[0] for key in range(3)]
    assert sentences == ["Item 0 is applied", "Item 1 has been deleted", "Item 2 is left out by the route's filter"]


def test_at_a_handler_what_the_filter_leaves_out_supersedes_nothing(harness):
    app, seen = handled()
    app.routes[0] = replace(app.routes[0], where=lambda item: item.text != "hidden")
    exchange = harness(app)
    for message in [Item(1, 2), Item(1, 4, "hidden"), Item(1, 1), Deletion(Item, 1, 3), Item(1, 2)]:
        exchange.publish(message)
        exchange.drain()
    assert seen == [Item(1, 2), (Item, 1)]


def test_an_edit_keeps_the_version_and_a_discard_withdraws_it(harness):
    app, seen = handled(before=refuse_bad)
    exchange = harness(app)
    exchange.publish(Item(1, 5, "bad"), Item(1, 4), Item(2, 2), Item(2, 9999, "bad"), Item(2, 3))
    exchange.drain()
    review, (first, _) = Review(exchange._context), sorted(exchange.failures(), key=lambda each: each.key)
    for version in (4, 6):
        with pytest.raises(UsageError, match="cannot change the version"):
            review.edit(first, Item(1, version))
    review.edit(first, Item(1, 5, "mended"))
    review.discard(Selection(["warehouse"], "Item", [2]))
    exchange.publish(Item(1, 4), Item(2, 1), Item(2, 3))
    assert not exchange.drain().unsettled
    assert sorted((item.id, item.v) for item in seen) == [(1, 5), (2, 2), (2, 3)]


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_late_put_goes_first_if_the_newer_one_waits_for_its_child(harness, has_failed):
    app, seen = handled(parents={"parent": "Item"})
    exchange, history = harness(app), [Item(1, 1), Item(2, 1, parent=1), Item(1, 2, parent=2)]
    exchange.publish(history[2], history[1])
    if has_failed:
        exchange.drain()
        assert exchange.counts() == {"failed": 2}
    exchange.publish(history[0])
    exchange.drain()
    assert (seen, exchange.counts()) == (history, {"applied": 3})


def test_a_child_of_a_deleted_parent_fails_by_name_and_gives_way_to_its_next_version(harness):
    app, seen = handled(parents={"parent": "Item"})
    exchange = harness(app)
    exchange.publish(Deletion(Item, 1, 2), Item(1, 1), Item(2, 1, parent=1))
    exchange.advance(86400)
    assert "Its parent Item 1 has been deleted" in exchange.failures()[0].error
    exchange.publish(Item(2, 2))
    assert not exchange.drain().unsettled
    assert seen == [(Item, 1), Item(2, 2)]


def test_versions_pass_the_sql_outbox(harness, new_db, kind):
    db = new_db(kind)
    app, seen = handled(source={"database": db.url})
    exchange = harness(app)
    db("BEGIN")
    exchange.publisher().delete(Item, 1, version=2, db=db.connection)
    exchange.publisher().publish_many([Item(1, 1), Item(2, 2), Item(2, 1)], db=db.connection)
    db("COMMIT")
    exchange.drain()
    assert (sorted(seen, key=str), exchange.counts()["superseded"]) == ([(Item, 1), Item(2, 2)], 2)


def test_a_former_gives_its_delete_a_version(harness):
    app, seen = handled()
    app.sources["erp"].former(Item)({1: Deletion(Item, 1, 2), 2: DELETED, 3: Deletion(Item, 4, 2)}.get)
    exchange = harness(app)
    exchange.publisher().register(Item, 1, 2, 3)
    exchange.drain()
    exchange.publish(Item(1, 1))
    exchange.drain()
    errors = {failure.key: failure.error for failure in exchange.failures()}
    assert seen == [(Item, 1)] and "DELETED has no version" in errors["2"] and "keep the key" in errors["3"]


def test_an_old_event_does_not_stand_in_for_a_resend(harness, new_db):
    app, late = tabled(db := new_db("sqlite", ITEMS)), [Item(1, 4)]
    app.sources["erp"].snapshot(Item)(lambda: [1])

    @app.sources["erp"].former(Item)
    def form(key):
        while late:
            exchange.publish(late.pop(), source="erp")
        return Item(1, 5)

    exchange = harness(app)
    exchange.publish(Item(1, 5), source="web")
    exchange.drain()
    db("DELETE FROM items")
    resend(exchange._context, "warehouse")
    assert not exchange.drain().unsettled
    assert db("SELECT id, v FROM items") == [(1, 5)]


def test_versions_are_read_from_a_backlog_that_was_stored_without_them():
    with Publisher(handled(version=None)[0], "erp") as out:
        out.publish_many([Item(1, 5), Item(1, 4), Deletion(Item, 1), Item(1, 4), Item(2, None)])
    app, seen = handled()
    counts = run(app, Item(1, 3)).counts("warehouse")
    assert (seen, counts["superseded"], counts["failed"]) == ([Item(1, 5), (Item, 1)], 3, 1)


def test_version_is_not_added_under_an_unsettled_message():
    run(handled(version=None, before=refuse_bad)[0], Item(1, 5, "bad"))
    with pytest.raises(TopologyError, match="Item has gained version="):
        run(handled()[0])


def test_versions_of_another_scale_are_refused_even_after_a_run_without_any():
    run(handled()[0], Item(1, 5))
    run(handled(version=None)[0], Item(2, 5))
    for app, _ in (handled(version="parent"), handled(with_field(datetime.date))):
        with pytest.raises(TopologyError, match="knows its objects by the number 'v'"):
            run(app)
    with pytest.raises(TopologyError, match="scope='source'"):
        run(handled(scope="source")[0])
    app, seen = handled(cls := with_field(Decimal))
    run(app, cls(1, Decimal("4.5")), cls(1, Decimal("5.5")))
    assert seen == [cls(1, Decimal("5.5"))]


def test_an_upgrade_may_change_any_field_but_the_version():
    with Publisher(handled()[0], "erp") as out:
        out.publish_many([Item(1, 5), Item(2, 0)])
    app, seen = handled(revision=2)
    app.upgrade(Item, 1)(lambda fields: fields | {"v": 1000 * fields["v"], "text": "new"})
    assert run(app).counts("warehouse")["failed"] == 1 and seen == [Item(2, 0, "new")]


def test_the_routes_to_one_table_must_filter_alike(new_db):
    validate(app := tabled(new_db("sqlite", ITEMS), where=lambda item: item.text))
    app.route(app.source("crm"), app.receivers["warehouse"], where=lambda item: item.text)
    with pytest.raises(TopologyError, match="the same function as where="):
        validate(app)


def test_versions_live_on_disk(monkeypatch, new_db, stack):
    monkeypatch.setattr(Journal, "MAX_ENTRIES", 500)
    monkeypatch.setattr(Journal, "RESIDENT", 100)
    app = tabled(db := new_db("sqlite", ITEMS))
    exchange = DrivenExchange(app, app.data_dir)
    stack.callback(exchange.close)
    deferral = exchange.stages[exchange.context.layout.deferral("warehouse")]
    for version in (2, 1):
        for start in range(0, 4000, 200):
            exchange.publishers["erp"].publish_many(Item(key, version) for key in range(start, start + 200))
            exchange.now += 1
            exchange.run()
    ledger = deferral._loaded.journal.ledger
    assert ledger.last_versions.in_memory() + ledger.versions.in_memory() < 1000
    assert db("SELECT count(*), min(v) FROM items") == [(4000, 2)]
