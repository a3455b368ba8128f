"""A message arrives as it was published, or is refused by the field that could not."""

import datetime as dt
import enum
import json
from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field, make_dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, Generic, NotRequired, TypedDict, TypeVar
from uuid import UUID
from zlib import crc32
from zoneinfo import ZoneInfo

import msgpack
import msgspec
import pytest
from typing_extensions import TypeAliasType

from restante import Delivery, InvalidMessage, Topology
from restante.runtime.messages.json_messages import JsonReader
from restante.runtime.messages.packing import pack
from restante.runtime.messages.values import pack_value
from tests.generated import Colour, Instant, Real, Text, codec_of, holder, read_back
from tests.support import into_list

T = TypeVar("T")
STOCKHOLM = ZoneInfo("Europe/Stockholm")


def arrived(message):
    codec = codec_of(type(message))
    (read,) = read_back(codec, codec.frame([message]))
    return read


@dataclass(frozen=True, slots=True)
class Fee:
    cents: int

    def __post_init__(self):
        object.__setattr__(self, "cents", self.cents * 100)


class Tax(msgspec.Struct, frozen=True):
    cents: int

    def __post_init__(self):
        msgspec.structs.force_setattr(self, "cents", self.cents * 100)


@dataclass
class Bill:
    id: int
    cents: int
    fees: list[Fee]
    tax: Tax | None = None
    total: int = field(init=False, default=0)
    scale: InitVar[int] = 100

    def __post_init__(self, scale):
        self.cents *= scale
        self.total = self.cents + sum(fee.cents for fee in self.fees)


def figures(bill):
    return bill.cents, bill.fees[0].cents, bill.tax.cents, bill.total


BILL = {"id": 1, "cents": 5, "fees": [{"cents": 2}], "tax": {"cents": 3}}
MADE_ONCE = (500, 200, 300, 700)


def test_post_init_runs_once_from_a_publisher_a_feed_a_former_and_a_handler(harness):
    def bill(key):
        return Bill(key, 5, [Fee(2)], Tax(3))

    app = Topology("bills")
    app.message(key="id")(Bill)
    erp = app.source("erp")
    erp.former(Bill)(bill)
    erp.feed(every=60)(lambda cursor: [] if cursor else [([bill(3)], 1)])
    relay, seen = app.receiver("relay", delivery=Delivery.AT_LEAST_ONCE), []
    relay.handler(Bill)(lambda message, ctx: ctx.publish(message))
    books = app.receiver("books", delivery=Delivery.AT_LEAST_ONCE)
    books.handler(Bill)(lambda message, ctx: seen.append(message))
    app.route(erp, relay, where=lambda message: message.cents == 500)
    app.route(relay, books)
    exchange = harness(app, raises=True)
    exchange.publisher("erp").publish(bill(1))
    exchange.publisher("erp").register(Bill, 2)
    exchange.drain()
    assert {each.id: figures(each) for each in seen} == dict.fromkeys([1, 2, 3], MADE_ONCE)


def test_post_init_runs_once_from_a_source_table(harness, new_db):
    db = new_db("sqlite", "CREATE TABLE t (id int PRIMARY KEY, value text)")
    db("""INSERT INTO t VALUES (1, '[{"cents": 2}]'), (2, '[{"cents": 2, "sents": 1}]')""")
    app, cls = Topology("fees"), holder(list[Fee])
    app.message(key="id")(cls)
    app.source("erp", database=db.url).table(cls, "t")
    seen = into_list(app, classes=[cls])
    (exchange := harness(app)).drain()
    assert seen == [cls(1, [Fee(2)])]
    assert "Holder.value[0] has no field 'sents'" in exchange.failures()[0].error


@pytest.mark.parametrize("encode", [lambda value: json.dumps(value).encode(), msgpack.packb], ids=["JSON", "msgpack"])
def test_post_init_runs_once_from_text(encode):
    reader = JsonReader(codec_of(Bill), is_msgpack=encode is msgpack.packb)
    for made in (reader.message(encode(BILL)), *reader.messages([encode(BILL)])):
        assert figures(arrived(made)) == MADE_ONCE


def test_an_edit_changes_only_what_it_names():
    codec = codec_of(Bill)
    (row,) = read_back(None, codec.frame([Bill(1, 5, [Fee(2)], Tax(3))]), as_objects=False)
    stored, reader = dict(zip(codec.field_names, row)), JsonReader(codec)
    assert figures(reader.edited(stored, {"tax": b'{"cents": 4}'})) == (500, 200, 4, 700)
    assert figures(reader.message(json.dumps(stored), is_new=False)) == MADE_ONCE
    with pytest.raises(InvalidMessage, match=r"Bill\.tax\.cents is 'x'"):
        reader.edited(stored, {"tax": b'{"cents": "x"}'})
    data = [b"x", Decimal("1.10"), (dt.date(2027, 1, 1),)]
    assert JsonReader(codec_of(holder(Any))).edited({"id": 1, "value": data}, {"id": b"2"}).value == data


def test_an_upgrade_gets_stored_values_and_runs_no_post_init():
    frame = codec_of(Bill).frame([Bill(1, 5, [Fee(2)], Tax(3))])
    codec = codec_of(Bill, revision=2)
    codec.declared.upgrades[1] = lambda fields: {**fields, "tax": Tax(4)}
    assert figures(*read_back(codec, frame)) == (500, 200, 400, 700)
    codec.declared.upgrades[1] = lambda fields: {**fields, "fees": [{"cents": 1, "why": ""}]}
    assert "Bill.fees[0] has no field 'why'" in str(*read_back(codec, frame))


@dataclass
class OwnInit:
    id: int

    def __init__(self, id):
        self.id = id + 1


@dataclass
class Needy:
    id: int
    secret: InitVar[str]
    size: int = field(init=False)

    def __post_init__(self, secret):
        self.size = len(secret)

    @cached_property
    def double(self):
        return 2 * self.size


def test_a_class_is_restored_without_its_init():
    assert arrived(OwnInit(1)).id == 2
    assert (needy := Needy(1, "abc")).double == arrived(needy).double == 6


def test_what_post_init_sets_outside_the_fields_is_refused():
    cls = make_dataclass("Sum", [("id", int)], namespace={"__post_init__": lambda self: setattr(self, "total", 3)})
    with pytest.raises(InvalidMessage, match=r"Sum\.total is 3: .*field\(init=False\)"):
        arrived(cls(1))
    with pytest.raises(InvalidMessage, match=r"Holder\.value\[0\]\.total is 3"):
        arrived(holder(list[cls])(1, [cls(1)]))
    with pytest.raises(InvalidMessage, match=r"Late\.size has no value"):
        arrived(make_dataclass("Late", [("id", int), ("size", int, field(init=False))])(1))


@dataclass
class Payment:
    amount: int


@dataclass
class Card(Payment):
    last4: str


@dataclass
class Event(Generic[T]):
    id: int
    data: T


@dataclass
class Batch(Event[list[T]]):
    first: T | None = None


@dataclass
class Paid(Batch[Payment]):
    pass


def test_a_generic_base_gets_the_arguments_of_its_subclass():
    assert arrived(paid := Paid(1, [Payment(3)], Payment(4))) == paid
    with pytest.raises(InvalidMessage, match=r"Paid\.data\[0\] is 3"):
        arrived(Paid(1, [3]))


class Cat(msgspec.Struct, tag=True, omit_defaults=True):
    lives: int = 9


class Dog(msgspec.Struct, tag=True):
    name: str | msgspec.UnsetType = msgspec.UNSET


class Options(TypedDict):
    size: int
    note: NotRequired[str]


@dataclass
class Tree:
    children: "list[Tree]"


class Mood(enum.StrEnum):
    GOOD = "good"


class Nanos(dt.datetime):
    """As pandas' Timestamp is, with digits that a datetime lacks."""

    def __eq__(self, other):
        return False

    def __ne__(self, other):
        return True


def circle():
    tree = Tree([])
    tree.children += [tree, tree]
    return tree


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (TypeAliasType("Id", UUID), UUID(int=1), ...),
        (TypeAliasType("Many", list[T], type_params=(T,))[Payment], [Payment(1)], ...),
        (str, Text("a"), "a"),
        (str, Mood.GOOD, "good"),
        (Mood, "good", Mood.GOOD),
        (Text, Text("a"), ...),
        (float, Real(1.5), 1.5),
        (float, 3, 3.0),
        (float, 2**53 + 1, ...),
        (list[Decimal], [3], [Decimal(3)]),
        (dt.datetime, Instant(2027, 1, 1), dt.datetime(2027, 1, 1)),
        (dt.datetime, dt.datetime(2027, 10, 31, 2, 30, tzinfo=STOCKHOLM, fold=1), ...),
        (dt.datetime, dt.datetime(2027, 10, 31, 2, 30, fold=1), ...),
        (dt.time, dt.time(2, 30, tzinfo=STOCKHOLM), ...),
        (Any, [(1, {2}), frozenset(), {3: ()}], ...),
        (Sequence[int], (1, 2), ...),
        (list[Cat | Dog], [Cat(), Dog(), Cat(1), Dog("Bo")], ...),
        (Options, {"size": 1}, ...),
        (Tree, Tree([Tree([])]), ...),
    ],
)
def test_a_value_arrives_with_its_type(annotation, value, expected):
    read, expected = arrived(holder(annotation)(1, value)).value, value if expected is ... else expected
    assert (type(read), repr(read)) == (type(expected), repr(expected))


@pytest.mark.parametrize(
    ("annotation", "value", "says"),
    [
        (list[Payment], [Payment(1), Card(5, "4242")], r"\[1\] is Card.*would arrive as a Payment"),
        (Payment, {"amount": 1}, "Expected `Payment`"),
        (dict[str, int], Payment(1), "Expected `dict`"),
        (Any, {"a": [Payment(1)]}, r"\.a\[0\] is Payment.*Declare its type"),
        (Any, Colour.RED, "Declare its type"),
        (Colour, "red", "Give Colour.RED"),
        (list[int], (1, 2), "Expected `list`, got `tuple`"),
        (tuple[int, ...], [1], "Expected `tuple`, got `list`"),
        (list[int], {1}, "got `set`"),
        (dict[tuple[int, int], int], {(1, 2): 5}, "keys must be single values"),
        (Any, {(1, 2): 5}, "keys must be single values"),
        (list[float], [Decimal("0.1")], "Expected `float`"),
        (dt.date, dt.datetime(2027, 1, 1), "Expected `date`"),
        (dt.datetime, Nanos(2027, 1, 1), "cannot hold all of it"),
        (Options, {"size": 1, "sise": 2}, "no field 'sise'"),
        (Payment | Card, Card(5, "4242"), "Tag its classes"),
        (Any, ("\ud83d",), "surrogates"),
        (str, 10**5000, "very long number"),
        (Tree, circle(), "contains itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_value_that_would_change_is_refused(annotation, value, says):
    with pytest.raises(InvalidMessage, match=rf"Holder\.value.*{says}"):
        arrived(holder(annotation)(1, value))


def test_a_table_gets_lists_and_offsets():
    codec, at = codec_of(cls := holder(Any)), dt.datetime(2027, 10, 31, 2, 30, tzinfo=STOCKHOLM, fold=1)
    ((_, (items, instant)),) = read_back(codec, codec.frame([cls(1, ({2}, at))]), as_objects=False)
    assert (items, instant.isoformat(), type(instant.tzinfo)) == ([2], "2027-10-31T02:30:00+01:00", dt.timezone)


@pytest.mark.parametrize("zone", ["Nowhere/Land", "Asia/Tokyo"])
def test_the_instant_counts_where_the_zone_is_unknown_or_has_other_rules(zone):
    codec = codec_of(cls := holder(dt.datetime))
    payload = pack([1, msgpack.ExtType(7, f"2027-01-01T12:00:00+01:00 0 {zone}".encode())])
    frame = replace(codec.frame([cls(1, dt.datetime.min)]), payloads=[payload], checks=[crc32(payload)])
    assert read_back(codec, frame)[0].value.isoformat() == "2027-01-01T12:00:00+01:00"


def test_a_key_that_cannot_be_stored_is_refused():
    codec = codec_of(holder(Any), key="value")
    for key in ("\ud83d", 16**5000, float("nan"), dt.datetime.min.replace(tzinfo=STOCKHOLM), (1, 2)):
        with pytest.raises(InvalidMessage, match="Holder"):
            codec.deletes([key])


def test_a_value_that_could_not_be_looked_up_is_not_remembered():
    with pytest.raises(InvalidMessage, match=r"The memo\.bins is .*keys must be single values"):
        pack_value("The memo", {"bins": {(1, 2): 5}})
