"""JSON and msgpack are read exactly, or refused by the field and the line."""

import datetime as dt
import io
import json
from decimal import Decimal
from typing import Any

import msgpack
import pytest

from restante import InvalidMessage
from restante.runtime.messages.documents import Malformed
from restante.runtime.messages.json_messages import JsonReader
from restante.runtime.messages.splitting import JsonStream, json_batches, line_batches, msgpack_batches
from tests.generated import codec_of, holder
from tests.unit.test_arrival import Payment

TEN = dt.datetime(2026, 1, 1, 10, tzinfo=dt.UTC)


def read(annotation, text, **options):
    reader = JsonReader(codec_of(holder(annotation)), **options)
    return reader.messages([b'{"id": 1, "value": %s}' % text.encode()])[0].value


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (dt.datetime, '"2026-01-01 10:00:00+00"', TEN),
        (dt.datetime | None, '"2026-01-01T10:00:00.1234560Z"', TEN.replace(microsecond=123456)),
        (dt.time, '"10:00:00+00"', TEN.timetz()),
        (int, "7.0", 7),
        (int | float, "7.0", 7.0),
        (float, str(2**53 + 1), 2**53 + 1),
        (list[Decimal], '[49.00, "1.10", 3]', [Decimal("49.00"), Decimal("1.10"), Decimal(3)]),
        (Decimal, "9" * 5000, Decimal("9" * 5000)),
        (dict[int, str], '{"1": "a:b"}', {1: "a:b"}),
        (str, r'"\u003a\\u003a"', ":\\u003a"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_value_is_read_exactly(annotation, text, expected):
    assert repr(read(annotation, text)) == repr(expected)


@pytest.mark.parametrize("ignore_unknown", [False, True])
@pytest.mark.parametrize(
    ("annotation", "text", "says"),
    [
        (int, '1, "value": 2', "'value' of Holder is given twice"),
        (int, r'1, "v\u0061lue" : 2', "given twice"),
        (str, r'"a", "value": "\u003a"', "given twice"),
        (list[Payment], '[{"amount": 1, "amount": 2}]', r"'amount' of Holder\.value\[0\] is given twice"),
        (Any, '{"a": {"b": 1, "b": 1}}', r"'b' of Holder\.value\.a is given twice"),
        (dict[Decimal, int], '{"1": 1, "1.0": 2}', "given twice, also as '1.0'"),
        (dt.datetime, '"2026-12-31T23:59:59.9999999Z"', "six digits"),
        (list[dt.time], '["23:59:59.0000001"]', "six digits"),
        (dt.timedelta, '"PT0.0000001S"', "six digits"),
        (dt.datetime, '"2026-01-01"', "Write it as in"),
        (Decimal | None, "NaN", "is NaN"),
        (Any, "[-Infinity]", r"\[0\] is -Infinity"),
        (float, "1e999", "no float is that large"),
        (Any, "1e99999999999999999999", "too large"),
        (int, "1.5", "Expected `int`"),
        (int, "9007199254740993.0", "Expected `int`"),
        (int, "9" * 5000, "Expected `int`"),
        (str, r'"cut \ud83d"', "surrogate"),
        (set[Any], "[[1]]", "a set cannot hold"),
        (set[Decimal], '["sNaN"]', "a set cannot hold"),
        (Payment, "{}", r"'amount' of Holder\.value is missing"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field(annotation, text, says, ignore_unknown):
    with pytest.raises(InvalidMessage, match=says) as refusal:
        read(annotation, text, ignore_unknown=ignore_unknown)
    assert refusal.value.field == "value" and "value" in str(refusal.value)


def test_an_unknown_nested_field_is_dropped_only_on_request():
    assert read(list[Payment], '[{"amount": 1, "at": "10:00"}]', ignore_unknown=True) == [Payment(1)]
    with pytest.raises(InvalidMessage, match=r"Holder\.value\[0\] has no field 'at'"):
        read(list[Payment], '[{"amount": 1, "at": "10:00"}]')


@pytest.mark.parametrize(
    ("annotation", "value", "says"),
    [
        (int, None, "given twice"),
        (Any, b"\x82\x01\x01\xc3\x02", "given twice"),
        (Any, b"\x81\x90\x01", "a key must be a single value"),
        (Any, msgpack.packb(msgpack.ExtType(9, b"\x90")), "extension 9"),
        (dt.datetime, msgpack.packb(msgpack.Timestamp(1, 999_999_999)), "six digits"),
        (Any, msgpack.packb([msgpack.Timestamp(2**60)]), "years"),
        (bytes, msgpack.packb("abcd"), "Expected `bytes`"),
    ],
)
def test_msgpack_is_held_to_the_same_rules(annotation, value, says):
    text = b"\x82\xa2id\x01\xa5value" + value if value else b"\x83\xa2id\x01\xa5value\x01\xa5value\x02"
    with pytest.raises(InvalidMessage, match=says) as refusal:
        JsonReader(codec_of(holder(annotation)), is_msgpack=True).messages([text])
    assert refusal.value.field == "value"


def test_a_source_table_does_not_round_a_seventh_digit():
    field = codec_of(holder(dt.datetime)).fields["value"]
    assert field.from_key(["2026-01-01 10:00:00+00"]) == [TEN]
    with pytest.raises(InvalidMessage, match=r"Holder\.value cannot hold .*six digits"):
        field.from_key(["2026-12-31 23:59:59.9999999"])


def in_file(body):
    return (texts for _, texts in JsonStream(io.BytesIO(body)).numbered())


@pytest.mark.parametrize("window", [1, 7, 30, 64, 1000])
@pytest.mark.parametrize("value", [1, [{"a": {}}, {"b": '"},{'}], "\\"])
def test_where_a_window_ends_changes_nothing(monkeypatch, window, value):
    monkeypatch.setattr("restante.runtime.messages.splitting._WINDOW", window)
    items = [{"id": n, "value": value} for n in range(9)]
    lines = "\r\n".join(map(json.dumps, items)).encode()
    for batches in (
        json_batches(json.dumps(items).encode()),
        line_batches(lines),
        in_file(lines),
        in_file(json.dumps(items, indent=2).encode()),
    ):
        assert [json.loads(bytes(text)) for texts in batches for text in texts] == items
    assert [msgpack.unpackb(text) for texts in msgpack_batches(msgpack.packb(items)) for text in texts] == items


@pytest.mark.parametrize(
    ("batches", "body"),
    [
        *((json_batches, body) for body in (b"[", b"[{},", b"[{} {}]", b"[{}] 1", b"[{}][{}]", b"[" * 100_000)),
        *((msgpack_batches, body) for body in (b"\x92\x80", b"\x91\x80\x80", b"\xdd\xff\xff\xff\xff", b"\x91" * 9999)),
    ],
    ids=lambda value: repr(value[:9]) if isinstance(value, bytes) else "",
)
def test_a_broken_array_is_refused(batches, body):
    with pytest.raises(Malformed):
        list(batches(body))


def test_a_line_that_is_not_closed_does_not_swallow_the_file():
    stream = io.BytesIO(b'{"id": 1, "value": 1\n' + b'{"id": 2, "value": 1}\n' * 200_000)
    _, texts = next(JsonStream(stream).numbered())
    with pytest.raises(Malformed, match="not JSON") as refusal:
        JsonReader(codec_of(holder(int))).messages(texts)
    assert refusal.value.line == 2 and stream.tell() < 2**21
