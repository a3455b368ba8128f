"""Values arrive exact, or their one row fails and names the column."""

import datetime as dt
import enum
import math
from dataclasses import dataclass, make_dataclass
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest

from restante import InvalidMessage, Topology
from restante.connectors.sql.postgres.values import storable
from restante.connectors.sql.schema import Column
from restante.runtime.ports.target import UnfitValue
from tests.cluster.test_follow import follow
from tests.cluster.test_sync import contents
from tests.servers import wait_until
from tests.support import into_list, restante

WIDE = Decimal("1234567890123456789012345678.9012345678")


class Mood(enum.Enum):
    GOOD = "good"


def into_column(harness, db, annotation, values):
    """Returns what the table holds, and the error of each row that failed."""
    cls = make_dataclass("Row", [("id", int), ("value", annotation)])
    app = Topology("values")
    app.message(key="id")(cls)
    (target := app.receiver("target", database=db.url)).table(cls, "t")
    app.route(app.source("erp"), target)
    exchange = harness(app)
    exchange.publisher().publish_many(cls(*row) for row in enumerate(values))
    exchange.drain()
    return dict(db("SELECT * FROM t")), {int(failure.key): failure.error for failure in exchange.failures()}


NOON = dt.datetime(2027, 1, 31, 12, 0, 0, 123456)
COLUMNS = [
    ("postgres", "bigint", int, [-(2**63), 2**63 - 1, 2**53 + 1], [2**63]),
    ("postgres", "int", Any, [7], [1.5, "seven", b"7"]),
    ("postgres", "numeric", Decimal, [WIDE, Decimal("1e-20")], []),
    ("postgres", "numeric(6, 2)", Decimal, [Decimal("1.50000"), Decimal(1000)], [Decimal("1.005"), Decimal(10**4)]),
    ("postgres", "float8", int | float, [0.1, 1e-20, math.inf, -math.inf, 2**53], [2**53 + 1]),
    ("postgres", "float4", float, [0.1, 0.5], [0.123456789012, 1e300]),
    ("postgres", "varchar(3)", str, ["", "ééé", "\\N", "\t\n"], ["abcd", "abc ", "a\0"]),
    ("postgres", "bytea", bytes, [b"", bytes(range(256)), b"\\x41"], []),
    ("postgres", "timestamp", dt.datetime, [NOON, dt.datetime.min, dt.datetime.max], [NOON.replace(tzinfo=dt.UTC)]),
    ("postgres", "timestamp(0)", dt.datetime, [NOON.replace(microsecond=0)], [NOON]),
    ("postgres", "timestamptz", dt.datetime, [NOON.replace(tzinfo=ZoneInfo("Asia/Kolkata"))], [NOON]),
    ("postgres", "date", Any, [NOON.date()], [NOON, "today", 20270131]),
    ("postgres", "interval", dt.timedelta, [dt.timedelta(-1, 5, 7)], []),
    ("postgres", "uuid", UUID, [UUID(int=2**127)], []),
    ("postgres", "jsonb", dict[str, Any], [{"a": [1, None, "é"], "b": 2**70}], [{"a": "\0"}]),
    ("postgres", "text[]", list[str | None], [[], ['a,"b"', None, "NULL", "\\"]], []),
    ("postgres", "int[]", list[list[int]], [[[1, 2], [3, 4]]], [[[1], [2, 3]]]),
    ("postgres", "numeric(6, 2)[]", list[Decimal], [[Decimal("1.50")]], [[Decimal(1), Decimal("1.005")]]),
    ("postgres", "real[]", list[list[float]], [[[0.5]]], [[[16777217.0]]]),
    ("postgres", "timestamp[]", list[dt.datetime], [[NOON]], [[NOON.replace(tzinfo=dt.UTC)]]),
    ("postgres", "timestamptz[]", list[dt.datetime], [[NOON.replace(tzinfo=dt.UTC)]], [[NOON]]),
    ("postgres", "varchar(3)[]", list[str], [["abc"]], [["abc "]]),
    ("postgres", "bytea[]", list[bytes], [[b"\0\\"]], []),
    ("postgres", "interval(1)", dt.timedelta, [dt.timedelta(0, -5.5)], [dt.timedelta(0, 5.55)]),
    ("postgres", "interval hour to minute", dt.timedelta, [dt.timedelta(0, 60)], [dt.timedelta(0, 61)]),
    ("postgres", "jsonb", list[float | None], [[None, 0.5]], [[None, math.nan], [math.inf]]),
    ("postgres", "jsonb", pydantic.JsonValue, ["123", "null", "hello", True, 1.5, ["1"]], []),
    ("postgres", "jsonb", dict[str, pydantic.JsonValue], [{"a": "1", "b": [1.5]}], []),
    ("postgres", "boolean", bool, [True, False], []),
    ("sqlite", "INTEGER", int, [-(2**63), 2**63 - 1], [2**63 + 1]),
    ("sqlite", "NUMERIC", Decimal, [Decimal("1.5"), Decimal(2**60)], [WIDE]),
    ("sqlite", "REAL", int | float, [1e-20, math.inf], [math.nan, 2**53 + 1]),
    ("sqlite", "TEXT", str, ["", "a\0b", "0x41"], []),
    ("sqlite", "BLOB", bytes, [b"", bytes(range(256))], []),
]


@pytest.mark.parametrize("copies", [1, 70], ids=["alone", "in bulk"])
@pytest.mark.parametrize(
    ("kind", "column", "annotation", "exact", "unfit"), COLUMNS, ids=[f"{c[0]} {c[1]}" for c in COLUMNS]
)
def test_a_value_is_exact_or_its_row_fails(harness, new_db, kind, column, annotation, exact, unfit, copies):
    db, good = new_db(kind, f"CREATE TABLE t (id int PRIMARY KEY, value {column})"), [*exact, None] * copies
    stored, errors = into_column(harness, db, annotation if annotation is Any else annotation | None, [*good, *unfit])
    assert stored == dict(enumerate(good))
    assert sorted(errors) == list(range(len(good), len(good) + len(unfit)))
    assert all("t.value" in error or "column value" in error for error in errors.values()), errors


EXTREMES = r"""
    INSERT INTO t VALUES
    ('2027-10-31 02:30+02', '0001-01-01', 'NaN', 'NaN', '{"n": 1234567890123456789012345678.9012345678}',
        '\x00ff', '1 mon -2 days', '[0:1]={1,NULL}', ''),
    ('2027-10-31 02:30+01', '9999-12-31 23:59:59.999999', 1e-20, '-Infinity', '{"a":1,  "a":2}', '', '0', '{}', '\x41'),
    ('infinity', '-infinity', 1.500, 5e-324, 'null', NULL, NULL, NULL, repeat('x', 1000000)),
    ('0044-03-15 12:00+00 BC', NULL, NULL, -0.0, NULL, NULL, NULL, NULL, NULL)"""


@pytest.mark.slow
@pytest.mark.parametrize("target_kind", ["postgres", "sqlite"])
def test_the_first_copy_and_later_changes_agree(new_db, start, target_kind, monkeypatch):
    monkeypatch.setenv("TZ", "America/St_Johns")
    columns = (
        "at timestamptz PRIMARY KEY, naive timestamp, n numeric, f float8, j json, b bytea, i interval, a int[], s text"
    )
    source, target = new_db("postgres", f"CREATE TABLE t ({columns}); {EXTREMES}"), new_db(target_kind)
    source("SET TimeZone = 'Europe/Stockholm'")
    failing = int(target.is_sqlite)  # it has no NaN
    follow(start, source, target)
    wait_until(lambda: target.count("t") == 4 - failing)
    copied = contents(target)
    source("DELETE FROM t")
    wait_until(lambda: target.count("t") == 0)
    source.script(EXTREMES + "; UPDATE t SET n = n")
    wait_until(lambda: contents(target) == copied)
    source("SET TimeZone = 'UTC'")
    if failing:
        assert "t.f cannot hold nan" in restante("errors", "sync")
    else:
        assert copied == contents(source)
        restante("verify", source.url, target.url, "--data", "sync")


@dataclass
class Typed:
    at: dt.datetime
    naive: dt.datetime
    amount: Decimal
    data: dict[str, Any]
    tags: list[str]
    mood: Mood
    id: UUID
    span: dt.timedelta


def test_a_table_and_the_outbox_give_the_same_message_and_key(harness, new_db):
    db = new_db(
        "postgres",
        f"""
        CREATE TYPE mood AS ENUM ('good');
        CREATE TABLE t (at timestamptz PRIMARY KEY, naive timestamp, amount numeric, data jsonb, tags text[], mood mood,
            id uuid, span interval);
        INSERT INTO t
        SELECT at::timestamptz, '{NOON}', {WIDE}, '{{"n": {WIDE}}}', '{{a}}', 'good', '{UUID(int=1)}', '1 day 2 s'
        FROM unnest('{{2027-10-31 02:30+02,2027-10-31 02:30+01,infinity}}'::text[]) AS at""",
    )
    app = Topology("typed")
    app.message(key="at")(Typed)
    app.source("erp", database=db.url).table(Typed, "t")
    seen = into_list(app, classes=[Typed])
    exchange = harness(app)
    exchange.drain()
    for fold in (0, 1):
        at = dt.datetime(2027, 10, 31, 2, 30, tzinfo=ZoneInfo("Europe/Stockholm"), fold=fold)
        assert exchange.state(Typed, at) == "applied"
        message = Typed(at, NOON, WIDE, {"n": WIDE}, ["a"], Mood.GOOD, UUID(int=1), dt.timedelta(1, 2))
        exchange.publisher().publish(message, db=db.connection)
    exchange.drain()
    assert seen[:2] == seen[2:] and seen[0].at != seen[1].at
    (failure,) = exchange.failures()
    assert "Typed.at cannot hold 'infinity'" in failure.error


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (Any, 1, Decimal(1)),
        (Any, str(UUID(int=1)), UUID(int=1)),
        (int | Decimal, 1, Decimal(1)),
        (dt.time, dt.time(9, tzinfo=dt.UTC), dt.time(10, tzinfo=dt.timezone(dt.timedelta(hours=1)))),
    ],
)
def test_a_key_that_would_be_confused_with_another_or_split_from_its_equal_is_refused(harness, annotation, good, bad):
    (app := Topology("keys")).message(key="id")(cls := make_dataclass("Row", [("id", annotation)]))
    app.source("erp")
    seen = into_list(app, classes=[cls])
    out = (exchange := harness(app)).publisher()
    for publish in (lambda key: out.publish(cls(key)), lambda key: out.delete(cls, key)):
        publish(good)
        with pytest.raises(InvalidMessage, match=r"Row\.id holds .* cannot be a key there"):
            publish(bad)
    exchange.drain()
    assert seen == [cls(good), (cls, good)]


@pytest.mark.parametrize(
    ("column", "annotation", "wrap"), [("cents[]", list[Decimal], lambda one: [one]), ("money", Decimal, Decimal)]
)
def test_no_other_type_rounds_cents(harness, new_db, column, annotation, wrap):
    db = new_db(
        "postgres", f"CREATE DOMAIN cents AS numeric(6, 2); CREATE TABLE t (id int PRIMARY KEY, value {column})"
    )
    held, failed = into_column(harness, db, annotation, [wrap(Decimal("1.50")), wrap(Decimal("1.005"))])
    assert list(held) == [0] and "1.50" in held[0] and "would be rounded" in failed[1]


@pytest.mark.parametrize(("decimals", "mark", "spelled"), [(2, ",", "1234,00"), (3, ".", "1234.000"), (0, "", "1234")])
def test_money_is_spelled_as_the_servers_locale_reads_it(decimals, mark, spelled):
    column = Column("price", "money", base="money", modifier=decimals, decimal_mark=mark)
    assert storable("t", [column], [[Decimal("1234.0")], ["1.234,50 €"]], [False]) == [[spelled, "1.234,50 €"]]
    with pytest.raises(UnfitValue, match="would be rounded"):
        storable("t", [column], [[Decimal(5).scaleb(-decimals - 1)]], [False])


def test_json_does_not_get_two_keys_that_it_writes_alike(harness, new_db, kind):
    db = new_db(kind, "CREATE TABLE t (id int PRIMARY KEY, value jsonb)")
    held, failed = into_column(harness, db, dict[int | str, str], [{1: "a:", "2": "b"}, {1: "a", "1": "b"}])
    assert list(held) == [0] and "two of its keys alike" in failed[1]


def test_sqlite_does_not_write_nan_as_null(harness, new_db):
    db = new_db("sqlite", "CREATE TABLE t (id int PRIMARY KEY, value text)")
    held, failed = into_column(harness, db, dict[str, Any], [{"a": None}, {"a": [math.nan]}])
    assert held == {0: '{"a":null}'} and "JSON has no NaN" in failed[1]
