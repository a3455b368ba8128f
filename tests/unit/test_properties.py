"""What holds for every class, value, key and frame."""

import datetime as dt
import json
import math
from dataclasses import make_dataclass, replace
from decimal import Decimal
from typing import Any
from uuid import UUID
from zlib import crc32

import msgpack
import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from restante import InvalidMessage
from restante.runtime.messages.frames import DELETE, PUT, Frame, FrameView, Label, ParentColumn, join
from restante.runtime.messages.json_messages import JsonReader
from restante.runtime.messages.packing import EXTENDED_TYPES, pack, seal, unpack, unpack_values
from restante.runtime.messages.reading import read_messages
from restante.runtime.messages.splitting import json_batches, line_batches, msgpack_batches
from restante.runtime.messages.values import pack_value
from restante.topology.errors import DamagedRecord
from tests import generated as some
from tests.generated import annotations, codec_of, holder, read_back, seeded


def messages_of(data, leaves):
    annotation, values = data.draw(annotations(leaves))
    cls = (data.draw(some.HOLDERS) if leaves is some.IN_PYTHON else holder)(annotation)
    drawn = data.draw(st.lists(values, min_size=1, max_size=3))
    return codec_of(cls), [cls(id=at, value=value) for at, value in enumerate(drawn)]


@pytest.mark.slow
@seeded(100)
@given(st.data())
def test_a_value_that_fits_arrives_equal(data):
    codec, messages = messages_of(data, some.IN_PYTHON)
    assert read_back(codec, codec.frame(messages)) == messages


@pytest.mark.slow
@seeded(150)
@given(st.data())
def test_any_value_arrives_equal_or_is_refused_by_its_field(data):
    cls = data.draw(some.HOLDERS)(data.draw(WIDE_OR_NOT))
    codec, message = codec_of(cls), cls(id=1, value=data.draw(data.draw(annotations(some.IN_PYTHON)).values))
    try:
        frame = codec.frame([message])
    except InvalidMessage as error:
        assert "Holder.value" in str(error)
    else:
        assert read_back(codec, frame) == [message]


@pytest.mark.slow
@seeded(120)
@given(st.data())
def test_a_pydantic_message_arrives_equal_and_its_own_json_gives_it_again(data):
    annotation, values = data.draw(some.PYDANTIC_ANNOTATIONS)
    cls = pydantic.create_model("Holder", id=int, value=annotation, tags=(list[str], []))
    codec, message = codec_of(cls), cls(id=1, value=data.draw(values))
    (arrived,) = read_back(codec, codec.frame([message]))
    assert arrived == message and arrived.model_dump(exclude_unset=True) == message.model_dump(exclude_unset=True)
    reader, text = JsonReader(codec), message.model_dump_json(by_alias=True).encode()
    assert reader.messages([text]) == [reader.message(text)] == [message]
    (row,) = read_back(codec, codec.frame([message]), as_objects=False)
    assert len(row) == 3 and msgspec.json.encode(row)  # a table gets plain data


WIDE_OR_NOT = annotations(some.IN_PYTHON).map(lambda typed: typed.annotation) | st.sampled_from(
    [Any, list, dict, tuple, set, list[Any] | dict[Any, Any] | str | float, some.Box]
)


@seeded(50)
@given(st.data())
def test_a_payload_of_the_first_release_is_read_as_it_was_meant(data):
    codec, messages = messages_of(data, some.IN_JSON)
    rows = msgspec.to_builtins([(each.id, each.value) for each in messages], builtin_types=(bytes, *EXTENDED_TYPES))
    payloads = list(map(pack, rows))
    frame = replace(codec.frame(messages), payloads=payloads, checks=list(map(crc32, payloads)))
    assert read_back(codec, frame) == messages


@seeded(60)
@given(some.PLAIN_DATA)
def test_plain_data_is_remembered_equal(value):
    assert unpack_values(pack_value("It", value)) == value


FORMATS = [
    (json_batches, msgspec.json.encode),
    (json_batches, lambda all_: json.dumps(msgspec.to_builtins(all_, str_keys=True), indent=1).encode()),
    (line_batches, msgspec.json.Encoder().encode_lines),
    (msgpack_batches, msgspec.msgpack.encode),
]


@pytest.mark.slow
@seeded(80)
@given(st.data(), st.sampled_from(FORMATS))
def test_json_and_msgpack_give_the_message_that_was_written(data, form):
    (codec, messages), (batches, encode) = messages_of(data, some.IN_JSON), form
    reader = JsonReader(codec, is_msgpack=batches is msgpack_batches)
    (texts,) = batches(encode(messages))
    assert reader.messages(texts) == list(map(reader.message, texts)) == messages
    assert read_back(codec, codec.frame(reader.messages(texts))) == messages


@pytest.mark.slow
@seeded(80)
@given(st.data(), st.sampled_from(FORMATS), st.lists(st.tuples(st.integers(0, 999), st.binary(max_size=2)), max_size=2))
def test_damaged_text_is_refused_or_read_alike_both_ways(data, form, changes):
    (codec, messages), (batches, encode) = messages_of(data, some.IN_JSON), form
    body, reader = bytearray(encode(messages)), JsonReader(codec, is_msgpack=batches is msgpack_batches)
    for at, new in changes:
        body[at % len(body) : at % len(body) + 1] = new

    def payloads(read):
        try:
            return [codec.frame(read(texts)).payloads for texts in batches(bytes(body)) if texts]
        except InvalidMessage:
            return None

    assert payloads(reader.messages) == payloads(lambda texts: list(map(reader.message, texts)))


def near(*values):
    return st.sampled_from(values)


NOON = dt.datetime(2027, 1, 31, 12)
KEY_TYPES = [
    *some.KEYS,
    (int, near(1, some.Size.SMALL, 2**64, -(2**64))),
    (str, near("1", some.Text("1"), "é", "e\u0301", "")),
    (bytes, st.binary(max_size=1)),
    (bool, st.booleans()),
    (float, near(0.0, -0.0, 0, 1, 1.0, 0.1, 2**53, 2.0**53, 2**53 + 1, 1e300, math.inf)),
    (
        Decimal,
        near(0, 100, *map(Decimal, ["-0.0", "1E2", "100.00", "1e5000", "10e4999", "1e-9999999"])) | some.DECIMALS,
    ),
    (dt.datetime, near(NOON, NOON.replace(fold=1)) | some.OFFSETS.map(NOON.replace(tzinfo=dt.UTC).astimezone)),
    (dt.datetime, some.INSTANTS),
    (dt.time, st.times()),
    (int | str, near(1, "1")),
    (UUID, near(UUID(int=1), UUID(int=2))),
]


@seeded(100)
@given(st.data(), st.lists(st.sampled_from(KEY_TYPES), min_size=1, max_size=2))
def test_equal_values_are_one_key_and_others_are_not(data, parts):
    cls = make_dataclass("Keyed", [(f"part{at}", annotation) for at, (annotation, _) in enumerate(parts)])
    codec = codec_of(cls, key=tuple(cls.__annotations__))
    rows = data.draw(st.lists(st.tuples(*(values for _, values in parts)), min_size=2, max_size=6))
    given_keys = [row if len(row) > 1 else row[0] for row in rows]
    keys = codec.frame([cls(*row) for row in rows]).keys
    assert [[pack(a) == pack(b) for b in keys] for a in keys] == [[a == b for b in rows] for a in rows]
    assert codec.keys(given_keys) == keys == list(unpack(pack(keys)))
    assert codec.typed_keys(keys) == given_keys


LABEL = Label("erp", 7, "Thing", 1, ("id", "text"), "0")
FRAME_KEYS = st.integers(-(2**70), 2**70) | some.TEXTS | st.tuples(st.binary(max_size=2), some.FLOATS)
ENTRIES = st.lists(
    st.tuples(
        st.sampled_from([PUT, DELETE]), FRAME_KEYS, st.none() | FRAME_KEYS, st.integers(0, 2**32 - 1), st.booleans()
    ),
    min_size=1,
    max_size=5,
)


def frame_of(entries):
    ops, keys, parents, numbers, _ = map(list, zip(*entries))
    payloads = [pack([number, "text"]) if op == PUT else b"" for op, number in zip(ops, numbers)]
    traces = {at: number for at, (*_, number, is_traced) in enumerate(entries) if is_traced}
    checks = list(map(crc32, payloads))
    return Frame(LABEL, bytes(ops), keys, [ParentColumn("Up", parents)], payloads, checks, numbers, traces, numbers)


@seeded(60)
@given(st.data(), ENTRIES, ENTRIES)
def test_frames_are_encoded_selected_and_joined_without_loss(data, first, second):
    decoded = [FrameView(frame_of(entries).encode()).decode() for entries in (first, second)]
    assert join(decoded).encode() == frame_of(first + second).encode()
    positions = data.draw(st.lists(st.integers(0, len(first) - 1), min_size=1))
    assert decoded[0].select(positions).encode() == frame_of([first[at] for at in positions]).encode()
    assert list(decoded[0].keys) == [entry[1] for entry in first]


def contents(data):
    view = FrameView(data)
    rows = read_messages(None, view, [at for at in range(view.count) if view.ops[at] == PUT], as_objects=False)
    return (view.label, view.index, view.traces, list(view.numbers), list(view.writers), bytes(view.ops)), rows


@seeded(15)
@given(ENTRIES, st.integers(1, 255))
def test_damage_to_any_byte_of_a_frame_is_noticed(entries, flip):
    data = frame_of(entries).encode()
    headers, rows = contents(data)
    flipped = (data[:at] + bytes([data[at] ^ flip]) + data[at + 1 :] for at in range(len(data)))
    for damaged in (*flipped, *(data[:at] for at in range(len(data)))):
        with pytest.raises(DamagedRecord):
            seen_headers, seen = contents(damaged)
            errors = [row for row, before in zip(seen, rows, strict=True) if row != before]
            assert seen_headers == headers and all(isinstance(error, DamagedRecord) for error in errors)
            raise errors[0]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("count", "index"),
    [
        (1, b"\xc1"),
        (1, pack(7)),
        (1, pack([[], []])),
        (1, pack([[1], [["Up", []]]])),
        (1, b"\xd4\x7f\0"),
        (9, b""),
        ("1", b""),
    ],
)
def test_a_frame_that_a_faulty_writer_has_sealed_is_damaged(version, count, index):
    columns = bytes(21 if version == 2 else 17) + index
    envelope = seal(pack((LABEL, count, len(columns), crc32(columns, 2 if version == 2 else 0), {})))
    with pytest.raises(DamagedRecord):
        FrameView(bytes([version]) + len(envelope).to_bytes(4, "little") + envelope + columns).decode()


def nested_tuples(depth):
    return pack(msgpack.ExtType(9, b"\x91" + nested_tuples(depth - 1))) if depth else b"\x00"


@pytest.mark.parametrize("value", [b"\xc1", b"\xd4\x7f\0", b"\xd4\x00x", b"\x81\x90\x01", nested_tuples(300)], ids=len)
def test_a_payload_that_is_no_value_is_damaged_and_spares_its_neighbour(value):
    payloads = [b"\x91" + value, pack([7])]
    frame = Frame(LABEL, bytes(2), [1, 2], [], payloads, list(map(crc32, payloads)))
    bad, good = read_back(None, frame, as_objects=False)
    assert isinstance(bad, DamagedRecord) and good == [7]
