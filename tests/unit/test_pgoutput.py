"""The decoder of PostgreSQL's log, on messages that are written out here."""

from struct import pack

import pytest

from restante.connectors.sql.capture.base import StreamMark
from restante.connectors.sql.postgres.pgoutput import BYTES_A_PAGE, NOTE, Decoder, Diverged, Followed
from restante.connectors.sql.postgres.visibility import Snapshot

UNCHANGED = object()
NO_END = 2**64


def data(body):
    return b"w" + bytes(24) + body


def keepalive(lsn, asks=False):
    return b"k" + pack(">QQ?", lsn, 0, asks)


def relation(oid, *columns):
    described = b"".join(b"\0" + name + b"\0" + pack(">Ii", 25, -1) for name in columns)
    return data(b"R" + pack(">I", oid) + b"public\0t\0f" + pack(">H", len(columns)) + described)


def row(values):
    parts = (b"n" if v is None else b"u" if v is UNCHANGED else b"t" + pack(">I", len(v)) + v for v in values)
    return pack(">H", len(values)) + b"".join(parts)


def insert(*values, oid=1):
    return data(b"I" + pack(">I", oid) + b"N" + row(values))


def delete(*values, kind=b"O"):
    return data(b"D" + pack(">I", 1) + kind + row(values))


def update(old, new):
    return data(b"U" + pack(">I", 1) + (b"O" + row(old) if old else b"") + b"N" + row(new))


def transaction(lsn, *changes, time=7):
    """Its xid is its LSN, and it ends 10 further on."""
    return [data(b"B" + pack(">QqI", lsn, time, lsn)), *changes, data(b"C\0" + pack(">QQq", lsn, lsn + 10, time))]


class Server:
    def __init__(self, *messages, key=(b"id",), mark=None):
        self.left = [relation(1, b"id", b"name"), *messages][::-1]
        self.decoder = Decoder(mark or StreamMark(), 50, b"ours")
        self.decoder.follow({1: Followed("t", key)})

    def receive(self, _):
        return (len(message := self.left.pop()), memoryview(message)) if self.left else (0, b"")

    def read(self, sees=lambda xid: True, until=NO_END, most=1000):
        while self.decoder.is_replaying and self.left:
            self.decoder.read(self, bytes, sees, until, most)
        return self.decoder.read(self, bytes, sees, until, most)


@pytest.mark.parametrize(
    ("key", "changes", "keys"),
    [
        ([b"id"], [insert(b"1", b"a"), insert(b"22", None), insert(None, b"c")], {"t+": [b"1", b"22", None]}),
        ([b"id"], [delete(b"1", b"a"), delete(b"", b"b"), insert(b"1", b"a")], {"t": [b"1", b""], "t+": [b"1"]}),
        ([b"id"], [update([b"1", None], [b"1", b"b"])], {"t": [b"1"]}),
        ([b"id"], [update([b"1", b"a"], [b"12", b"a"])], {"t": [b"1"], "t+": [b"12"]}),
        ([b"id"], [update([b"1", b"a"], [UNCHANGED, b"b"])], {"t": [b"1"]}),
        ([b"name"], [insert(b"1", b"a"), insert(b"2", b"b")], {"t+": [b"a", b"b"]}),
        ([b"name", b"id"], [update([b"1", b"a"], [None, UNCHANGED])], {"t": [(b"a", b"1")], "t+": [(b"a", None)]}),
        ([b"gone"], [insert(b"1", b"a")], {"t!": []}),
        ([b"id"], [update(None, [b"1", b"a"])], {"t!": []}),
        ([b"id"], [delete(b"1", None, kind=b"K")], {"t!": []}),
        ([b"id"], [data(b"T" + pack(">IBII", 2, 0, 9, 1)), insert(b"1", b"a", oid=9)], {"t!": []}),
        ([b"id"], [insert(b"1", b"a"), relation(1, b"name", b"id"), insert(b"b", b"2")], {"t+": [b"1", b"2"]}),
        (
            [b"id"],
            [data(b"M\1" + pack(">Q", n) + b"%b\0" % p) for n, p in ((5, b"ours"), (6, b"ourselves"))],
            {NOTE: [5]},
        ),
    ],
)
def test_changes_become_keys(key, changes, keys):
    assert Server(*transaction(100, *changes), key=tuple(key)).read().keys == keys


def test_a_transaction_that_is_not_visible_has_a_page_to_itself():
    server = Server(*(each for lsn in range(100, 600, 100) for each in transaction(lsn, insert(b"%d" % lsn, None))))
    pages = [server.read(lambda xid: xid != 300, until=500) for _ in range(3)]
    assert [(page.keys["t+"], page.xid) for page in pages] == [
        ([b"100", b"200"], None),
        ([b"300"], 300),
        ([b"400"], None),
    ]
    assert pages[1].start.lsn == 300 and server.decoder.has_reached(500) and not server.decoder.has_reached(501)


def test_a_keepalive_moves_the_mark_only_between_transactions():
    begin, commit = transaction(100)
    server = Server(begin, keepalive(900, asks=True), commit, keepalive(20), keepalive(200))
    assert not server.read() and server.decoder.is_asked and server.decoder.mark.lsn == 100
    assert not server.read() and server.decoder.mark == StreamMark(200, 100, 7)


def test_wide_rows_make_short_pages():
    assert Server(*transaction(100, *[insert(b"1", bytes(BYTES_A_PAGE // 4))] * 9)).read().rows == 4


@pytest.mark.parametrize("most", range(1, 7))
def test_a_new_connection_goes_on_at_any_mark(most):
    rows = [insert(b"%d" % number, None) for number in range(7)]
    messages = [*transaction(100, *rows[:2]), keepalive(150), *transaction(200, *rows[2:])]
    page = (first := Server(*messages)).read(most=most)
    rest = Server(*messages, mark=first.decoder.mark).read()
    assert page.keys["t+"] + rest.keys["t+"] == [b"%d" % number for number in range(7)]


@pytest.mark.parametrize(
    "messages",
    [transaction(100, time=8), transaction(120), [keepalive(101)], [*transaction(100), *transaction(140)]],
    ids=["another in its spot", "a later one", "none", "one more"],
)
def test_a_log_that_is_not_the_one_that_was_read_is_noticed(messages):
    with pytest.raises(Diverged):
        Server(*messages, mark=StreamMark(150, 100, 7)).read()


def test_a_snapshot_sees_across_the_wrap_of_xids():
    snapshot = Snapshot(f"{2**33 - 2}:{2**33 + 5}:{2**33 - 2},{2**33 + 3}")
    assert [xid for xid in (2**32 - 3, 2**32 - 2, 2**32 - 1, 3, 4, 5, 6) if snapshot.sees(xid)] == [
        2**32 - 3,
        2**32 - 1,
        4,
    ]
