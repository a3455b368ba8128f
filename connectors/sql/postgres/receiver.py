"""Receives a slot's stream as pages of keys. A connection that is lost is opened again, and goes on where it was."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.capture.base import StreamMark, label_of
from restante.connectors.sql.change_log import forked
from restante.connectors.sql.postgres.pgoutput import Decoder, Diverged, Followed, Page
from restante.connectors.sql.postgres.slot import Slot
from restante.connectors.sql.postgres.stream import Stream, StreamLost, losing
from restante.connectors.sql.postgres.visibility import Snapshot
from restante.connectors.sql.reader import Altered
from restante.runtime.ports.source import Forked

_FLUSH_SECONDS = 0.002  # in which somebody else's commit may flush the log
_ASKING_SECONDS = 0.05
_READ_SECONDS = 0.4
_UNDECODABLE = ("42704", "58P01")  # the publication was missing for a while, or a file of the log is
_NO_END = 2**64


@dataclass
class Goal:
    """All that the snapshot sees was committed before the LSN."""

    snapshot: Snapshot
    lsn: int
    is_flushed: bool  # the server streams only what is


class Receiver:
    def __init__(self, slot: Slot, stream_name: str, mark: StreamMark) -> None:
        self._slot = slot
        self._stream_name = stream_name
        self._database = slot.reader.database
        self.mark = mark
        self.is_drained = False  # the last `poll` has left nothing unread
        self._stored = mark.lsn
        self._confirmed = 0
        self._open: tuple[Stream, Decoder] | None = None
        self._bounds: Mapping[int, BoundTable] = {}
        self._lost_at: StreamMark | None = None

    def follow(self, bounds: Mapping[int, BoundTable]) -> None:
        self._bounds = bounds
        if self._open:
            codec = self._slot.codec
            self._open[1].follow(
                {
                    oid: Followed(label_of(bound), tuple(key.encode(codec, "surrogateescape") for key in bound.key))
                    for oid, bound in bounds.items()
                }
            )

    def _connect(self) -> tuple[Stream, Decoder]:
        slot = self._slot
        self._require_slot()
        with losing(self._database):
            # The last transaction comes again, unless it has been confirmed, and shows that the log is the same.
            stream = Stream(self._database, slot.name, slot.publication.name, self.mark.commit)
        try:
            # Asked again, because nobody else can move the slot now.
            confirmed, end = self._require_slot()
            if self._stored and (confirmed > self._stored or end < self.mark.lsn):
                raise forked(slot.reader)
        except BaseException:
            stream.close()
            raise
        self._open = stream, Decoder(self.mark, confirmed, slot.publication.name.encode())
        slot.codec, self._confirmed = stream.codec, confirmed
        self.follow(self._bounds)
        return self._open

    def _require_slot(self) -> tuple[int, int]:
        state = self._slot.state(is_fresh=True)
        if not state.stream or state.stream != self._stream_name:
            raise Altered(f"The replication slot {self._slot.name} of {self._database} has to be made anew.")
        return state.confirmed, state.end

    def has_reached(self, goal: Goal) -> bool:
        return bool(self._open and self._open[1].has_reached(goal.lsn))

    def read(self, goal: Goal, most: int) -> Page | None:
        """Goes towards the goal for a fraction of a second at most."""
        deadline, self.is_drained = time.monotonic() + _READ_SECONDS, False

        def wait(stream: Stream) -> bytes:
            seconds = _ASKING_SECONDS if goal.is_flushed else _FLUSH_SECONDS
            while time.monotonic() < deadline:
                if message := stream.wait(seconds):
                    return message
                if not goal.is_flushed:
                    self._slot.flush(goal.lsn)
                    goal.is_flushed, seconds = True, _ASKING_SECONDS
                else:
                    stream.report(self.mark.lsn, asks=True)
            return b""

        try:
            if not self._open:
                self._connect()
            return None if self.has_reached(goal) else self._read(wait, goal.snapshot.sees, goal.lsn, most)
        except StreamLost as lost:
            if lost.code in _UNDECODABLE:
                self._slot.drop()
                raise Altered(str(lost)) from None
            if self._lost_at == self.mark:
                raise
            self._lost_at = self.mark
            return None

    def poll(self, most: int) -> Page | None:
        """Does not wait, nor connect. A page has a single transaction, which may not be visible yet."""

        def wait(stream: Stream) -> bytes:
            self.is_drained = not (message := stream.wait(0))
            return message

        self.is_drained = False
        with suppress(StreamLost, Forked):  # `read` opens it again, and raises what stands in the way
            return self._read(wait, lambda xid: False, _NO_END, most)
        return None

    def _read(self, wait: Callable[[Stream], bytes], sees: Callable[[int], bool], until: int, most: int) -> Page | None:
        if not self._open:
            return None
        stream, decoder = self._open
        try:
            with losing(self._database):
                page = decoder.read(stream, lambda: wait(stream), sees, until, most)
        except BaseException as error:  # what it had read is lost, so the connection is ahead of the mark
            self.close()
            if isinstance(error, Diverged):
                raise forked(self._slot.reader) from None
            raise
        self.mark = decoder.mark
        self._report()
        return page

    def confirm(self, lsn: int) -> None:
        self._stored = lsn
        self._report()

    def _report(self) -> None:
        if not self._open:
            return
        stream, decoder = self._open
        try:
            with losing(self._database):
                # Until the replay has ended, the stored LSN may be one of a log that a restore has replaced.
                if self._stored > self._confirmed and not decoder.is_replaying:
                    stream.report(self.mark.lsn, self._stored)
                    self._confirmed = self._stored
                if decoder.is_asked or stream.is_report_due:
                    stream.report(self.mark.lsn)
                    decoder.is_asked = False
        except StreamLost:
            self.close()

    @property
    def descriptors(self) -> list[int]:
        return [self._open[0].descriptor] if self._open else []

    def close(self) -> None:
        if self._open:
            self._open[0].close()
        self._open, self.is_drained = None, False
