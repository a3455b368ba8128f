"""Memory is bounded by bytes, whatever the sizes of the messages and however many there are."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import pytest

from restante import Deletion, InvalidMessage, Publisher, Topology
from restante.cli.files import publish_file
from restante.runtime.messages.codec import Codecs
from restante.runtime.messages.drafts import Drafter, regrouped
from restante.runtime.messages.json_messages import JsonReader
from restante.runtime.messages.splitting import json_batches, line_batches, msgpack_batches
from restante.topology.errors import MessageTooLarge, UsageError
from tests.support import into_list, status_of

MIB = 2**20


@dataclass
class Doc:
    id: int | str
    body: Any = None


@pytest.fixture
def app():
    app = Topology("docs", data_dir=Path("data").absolute())
    app.message(key="id")(Doc)
    app.source("erp")
    into_list(app, classes=[Doc])
    return app


@pytest.fixture
def drafter(app):
    return Drafter(Codecs(app), "erp")


@contextmanager
def memory_below(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def sizes(drafts):
    return [len(draft.stored()[0]) for draft in drafts]


def test_large_messages_after_small_ones_are_taken_a_few_at_a_time(drafter):
    stream = (Doc(n, [bytes(10 if n < 5000 else MIB // 4)]) for n in range(5400))
    with memory_below(30 * MIB):
        assert sum(len(draft.frame) for drafts in drafter.chunks(stream) for draft in drafts) == 5400


@pytest.mark.parametrize("make", [lambda n: Doc(n, bytes(4000)), lambda n: Deletion(Doc, f"{n:04000}")])
def test_frames_are_cut_by_bytes_and_keep_their_positions_and_ids(drafter, make):
    drafts = drafter.drafts(list(map(make, range(1000))), [str(n) for n in range(1000)])
    assert len(drafts) == 4 and max(sizes(drafts)) < 1.1 * MIB
    for column in ("positions", "ids"):
        assert list(map(int, chain(*(getattr(draft, column) for draft in drafts)))) == list(range(1000))
    assert [int(key) for draft in drafts for key in draft.frame.keys] == list(range(1000))


def test_small_frames_are_joined_up_to_a_frames_bytes(drafter):
    joined = regrouped([draft for n in range(30) for draft in drafter.drafts([Doc(n, bytes(100_000))])])
    assert [list(draft.frame.keys) for draft in joined] == [list(range(n, n + 10)) for n in (0, 10, 20)]


@pytest.mark.parametrize(
    ("batches", "make"),
    [
        (json_batches, lambda: b"[" + b"0," * (16 * MIB - 2) + b"0]"),
        (json_batches, lambda: b"[" + b"[]," * (10 * MIB) + b"0]"),
        (line_batches, lambda: b"00\n" * (10 * MIB)),
        (msgpack_batches, lambda: b"\xdd" + (30 * MIB).to_bytes(4) + b"\x80" * (30 * MIB)),
    ],
    ids=["numbers", "arrays", "lines", "msgpack"],
)
def test_a_large_body_is_refused_at_its_first_item(drafter, batches, make):
    reader, body = JsonReader(drafter.codec(Doc), is_msgpack=batches is msgpack_batches), make()
    with memory_below(64 * MIB), pytest.raises(InvalidMessage):
        for texts in batches(body):
            reader.messages(texts)


@pytest.mark.parametrize("is_msgpack", [False, True])
def test_one_message_has_a_limit_on_its_values(drafter, is_msgpack):
    arrays = b"\xdc\x04\x00" + (b"\xdc\x04\x00" + b"\x00" * 1024) * 1024
    text = b"\x82\xa2id\x01\xa4body" + arrays if is_msgpack else b'{"id": 1, "body": [' + b"0," * MIB + b"0]}"
    with pytest.raises(MessageTooLarge, match="1,000,000 values"):
        JsonReader(drafter.codec(Doc), is_msgpack=is_msgpack).messages([text])


def test_commas_in_text_are_no_values(drafter):
    text = b'{"id": 1, "body": "' + b'\\",[' * MIB + b'"}'
    assert JsonReader(drafter.codec(Doc)).messages([text]) == [Doc(1, '",[' * MIB)]


LINE = b'{"id": 1, "body": "' + b"x" * 100_000 + b'"}\n'


def test_a_file_is_streamed_and_published_whole_or_not_at_all(app):
    (file := Path("docs.jsonl")).write_bytes(LINE * 400 + b'{"id": []}')
    with pytest.raises(UsageError, match=r"line 401: Doc\.id .* Nothing was published"):
        publish_file(app, "erp", "Doc", file)
    assert not status_of(app).unsettled
    file.write_bytes(LINE * 400)
    with memory_below(20 * MIB):
        assert publish_file(app, "erp", "Doc", file) == (400, 0)
    assert status_of(app).total("queued") == 400


def test_others_publish_while_a_slow_pipe_is_read(app):
    os.mkfifo(pipe := Path("pipe"))
    with ThreadPoolExecutor() as threads, Publisher(app, "erp") as out:
        reading = threads.submit(publish_file, app, "erp", "Doc", pipe)
        with pipe.open("wb") as writer:
            writer.write(LINE * 30)  # returns once all but the pipe's buffer has been read
            assert out.publish(Doc(2)) and status_of(app).total("queued") == 1
        assert reading.result() == (30, 0)
