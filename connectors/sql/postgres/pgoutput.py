"""Turns the messages of pgoutput, version 1 in text form, into the keys of changed rows. It does no I/O.

The server sends whole transactions in the order of their commits, and sends the same ones again after a reconnect. So
a `StreamMark` names one spot in the stream for good, also inside a transaction.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from struct import Struct
from typing import Any, NamedTuple, Protocol

from restante.connectors.sql.capture.base import ADDED, ANY_ROW, StreamMark

BYTES_A_PAGE = 4 * 2**20  # of messages
NOTE = "note"  # the label of logical messages, whose keys are their LSNs
_MESSAGES_TO_SKIP = 50_000  # in one call
# A message of pgoutput follows a header of 25 bytes. That of a row goes on with its relation, and a tuple's kind.
_KIND, _BODY, _TUPLE, _FIRST_VALUE = 25, 26, 31, 33
_KEEPALIVE, _TEXT, _NULL, _OLD = b"ktnO"
_BEGIN, _COMMIT, _RELATION, _INSERT, _UPDATE, _DELETE, _TRUNCATE, _MESSAGE = b"BCRIUDTM"
_CHANGES = (_INSERT, _UPDATE, _DELETE, _TRUNCATE, _MESSAGE)
_begin = Struct(">QqI").unpack_from  # where its commit is, the commit's time, and its xid
_commit = Struct(">9xQ").unpack_from  # where it ends
_keepalive = Struct(">xQ8x?").unpack_from  # how far the server has sent, and whether it wants a reply
_int16, _int32, _int64 = Struct(">H").unpack_from, Struct(">I").unpack_from, Struct(">Q").unpack_from

Keys = dict[str, list[Any]]  # by label and mark. A key is the text of its one column, or a tuple of such; or None


class Diverged(Exception):
    """The server's log is not the one that was read up to the mark."""


class Messages(Protocol):
    def receive(self, is_async: int, /) -> tuple[int, Any]:
        """The size and bytes of a message that is at hand. The size is not positive if there is none."""


class Followed(NamedTuple):
    label: str
    key: tuple[bytes, ...]  # the names of its columns


class Page(NamedTuple):
    keys: Keys
    start: StreamMark
    xid: int | None  # of its only transaction, if that was not known to be visible
    rows: int
    size: int


class _Plan(NamedTuple):
    label: str
    key_at: list[int] | None  # None if the messages do not have the key


class Decoder:
    """For one connection. It passes over all up to `mark`, and checks that this is what was read before."""

    def __init__(self, mark: StreamMark, first_lsn: int, prefix: bytes) -> None:
        self.mark = mark if mark.lsn else StreamMark(first_lsn)
        self.is_asked = False  # for a reply
        self._prefix = prefix + b"\0"  # of the logical messages that are meant for this reader
        self._followed: Mapping[int, Followed] = {}
        self._relations: dict[int, bytes] = {}
        self._plans: dict[int, _Plan] = {}
        self._xid = 0
        self._is_commit_due = first_lsn <= self.mark.commit
        self._to_skip = 0.0  # changes of the transaction that is being passed over
        self.is_replaying = self._is_commit_due or first_lsn < self.mark.lsn

    def follow(self, followed: Mapping[int, Followed]) -> None:
        """Takes the tables by the oids of their parts. Changes to others are dropped."""
        self._followed, self._plans = followed, {}
        for message in self._relations.values():
            self._describe(message)

    def has_reached(self, lsn: int) -> bool:
        """Whether each transaction that was committed before it has been read."""
        return self.mark.lsn >= lsn and not self.is_replaying

    def read(
        self, messages: Messages, wait: Callable[[], bytes], sees: Callable[[int], bool], until: int, most: int
    ) -> Page | None:
        """Reads up to the LSN `until`, or `most` changes, or until `wait` gives no message. None if no key was in that.

        A transaction that fails `sees` shares a page with no other. If a call raises, the mark stays where it was.
        """
        if self.is_replaying:
            self._replay(messages, wait)
            return None
        start, receive, xid = self.mark, messages.receive, self._xid
        lsn, commit, time, is_open = start.lsn, start.commit, start.time, start.changes is not None
        keys: Keys = defaultdict(list)
        shortcuts: dict[bytes, Callable[[bytes], None]] = {}
        hidden = xid if is_open and not sees(xid) else None
        rows, size, first_row = 0, 0, -(start.changes or 0)
        while rows < most and size < BYTES_A_PAGE:
            length, view = receive(1)
            if length > 0:
                message = bytes(view)
            elif not (length := len(message := wait())):
                break
            size += length
            if add := shortcuts.get(message[_KIND:34]):
                add(message[38 : 38 + _int32(message, 34)[0]])
                rows += 1
            elif message[0] == _KEEPALIVE:
                sent, is_asked = _keepalive(message)
                lsn = lsn if is_open else max(lsn, sent)
                self.is_asked |= is_asked
                if is_asked or lsn >= until:
                    break
            elif (kind := message[_KIND]) == _BEGIN:
                commit, time, xid = _begin(message, _BODY)
                lsn, is_open, first_row = commit, True, rows
                if lsn >= until:
                    break
                if not sees(xid):
                    if keys:
                        break
                    hidden = xid
            elif kind == _COMMIT:
                (lsn,), is_open = _commit(message, _BODY), False
                if lsn >= until or (hidden is not None and keys):
                    break
                hidden = None
            elif kind in _CHANGES:
                if is_open:
                    self._change(kind, message, keys, shortcuts)
                    rows += 1
            elif kind == _RELATION:
                self._describe(message)
                shortcuts.clear()
        self.mark, self._xid = StreamMark(lsn, commit, time, rows - first_row if is_open else None), xid
        return Page(dict(keys), start, hidden, rows, size) if keys else None

    def _change(self, kind: int, message: bytes, keys: Keys, shortcuts: dict[bytes, Callable[[bytes], None]]) -> None:
        if kind == _MESSAGE:
            if message.startswith(self._prefix, _BODY + 9):
                keys[NOTE].append(_int64(message, _BODY + 1)[0])
        elif kind == _TRUNCATE:
            for at in range(_int32(message, _BODY)[0]):
                if plan := self._plans.get(_int32(message, _BODY + 5 + 4 * at)[0]):
                    keys[plan.label + ANY_ROW] = []
        elif plan := self._plans.get(_int32(message, _BODY)[0]):
            label, key_at = plan
            if key_at is None or (kind != _INSERT and message[_TUPLE - 1] != _OLD):
                keys[label + ANY_ROW] = []
            elif kind == _UPDATE and key_at == [0] and (same := _same_first_value(message)):
                keys[label].append(same[5:])
            elif kind == _UPDATE:
                old, end = _values(message, _TUPLE, key_at, None, is_whole=True)
                new, _ = _values(message, end + 1, key_at, old)
                keys[label].append(old[0] if len(old) == 1 else tuple(old))
                if new != old:
                    keys[label + ADDED].append(new[0] if len(new) == 1 else tuple(new))
            else:
                own, key = keys[label + ADDED * (kind == _INSERT)], _values(message, _TUPLE, key_at, None)[0]
                own.append(key[0] if len(key) == 1 else tuple(key))
                if key_at == [0] and message[_FIRST_VALUE] == _TEXT:
                    # Any message that begins like this one has its key in the same spot, and for the same list.
                    shortcuts[message[_KIND:34]] = own.append

    def _describe(self, message: bytes) -> None:
        (oid,) = _int32(message, _BODY)
        self._relations[oid] = message
        if not (followed := self._followed.get(oid)):
            return
        at = message.index(0, message.index(0, _BODY + 4) + 1) + 2  # after the schema, the name and the identity
        (count,), at, places = _int16(message, at), at + 2, {}
        for number in range(count):
            end = message.index(0, at + 1)
            places[message[at + 1 : end]], at = number, end + 9
        has_key = all(name in places for name in followed.key)
        self._plans[oid] = _Plan(followed.label, [places[name] for name in followed.key] if has_key else None)

    def _replay(self, messages: Messages, wait: Callable[[], bytes]) -> None:
        mark = self.mark
        for _ in range(_MESSAGES_TO_SKIP):
            length, view = messages.receive(1)
            if not (message := bytes(view) if length > 0 else wait()):
                return
            if message[0] == _KEEPALIVE:
                sent, is_asked = _keepalive(message)
                if self._is_commit_due and sent > mark.commit:
                    raise Diverged
                self.is_replaying = bool(self._is_commit_due or self._to_skip or sent < mark.lsn)
                if is_asked:
                    self.is_asked = True
                    return
            elif (kind := message[_KIND]) == _BEGIN:
                self._replay_begin(*_begin(message, _BODY))
            elif kind == _COMMIT:
                if self._to_skip != float("inf"):
                    raise Diverged
                self._to_skip = 0
                self.is_replaying = self._is_commit_due or _commit(message, _BODY)[0] < mark.lsn
            elif kind == _RELATION:
                self._describe(message)
            elif kind in _CHANGES and self._to_skip:
                self._to_skip -= 1
                self.is_replaying = bool(self._to_skip)
            if not self.is_replaying:
                return

    def _replay_begin(self, commit: int, time: int, xid: int) -> None:
        mark, self._xid, self._to_skip = self.mark, xid, float("inf")
        if (commit, time) == (mark.commit, mark.time):
            self._is_commit_due = False
            if mark.changes is not None:
                self._to_skip, self.is_replaying = mark.changes, bool(mark.changes)
        elif commit >= mark.commit:
            if self._is_commit_due or commit < mark.lsn:
                raise Diverged
            self.mark, self.is_replaying = StreamMark(commit, commit, time, 0), False


def _same_first_value(message: bytes) -> bytes:
    """The first value of an update with its header, if that is a text and has not changed."""
    if message[_FIRST_VALUE] != _TEXT:
        return b""
    at = _FIRST_VALUE + 5 + _int32(message, _FIRST_VALUE + 1)[0]
    first = message[_FIRST_VALUE:at]
    for _ in range(_int16(message, _TUPLE)[0] - 1):
        at += 5 + _int32(message, at + 1)[0] if message[at] == _TEXT else 1
    return first if message.startswith(first, at + 3) else b""


def _values(
    message: bytes, at: int, wanted: list[int], old: list[bytes | None] | None, *, is_whole: bool = False
) -> tuple[list[bytes | None], int]:
    """Some values of the tuple at `at`, and with `is_whole` its end. Large ones that are unchanged come from `old`."""
    spots, count = [], _int16(message, at)[0] if is_whole else max(wanted) + 1
    at += 2
    for _ in range(count):
        spots.append(at)
        at += 5 + _int32(message, at + 1)[0] if message[at] == _TEXT else 1
    spots.append(at)
    values: list[bytes | None] = []
    for number in wanted:
        if (kind := message[spot := spots[number]]) == _TEXT:
            values.append(message[spot + 5 : spots[number + 1]])
        else:
            values.append(old[len(values)] if old and kind != _NULL else None)
    return values, at
