"""Accepts a source's messages into the node's store."""

import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from restante.runtime.messages import trace_marks
from restante.runtime.messages.drafts import Accepted, Draft
from restante.runtime.messages.frames import PUT, Frame, Key
from restante.runtime.scheduling.precedence import Precedence
from restante.runtime.store import high_water, latest, schedule, schedule_turns, writer_tags
from restante.runtime.store.ids import Ids
from restante.runtime.store.lmdb_file import LmdbFile, Txn
from restante.runtime.store.node import (
    DUPLICATES,
    FRAMES,
    META,
    OUTBOX,
    RESENDS,
    TOUCHED,
    Unrouted,
    claim,
    next_numbers,
)
from restante.runtime.store.records import Entry
from restante.runtime.store.schedule_records import records_of
from restante.topology.app import Topology

INTAKE_RESERVES = 2  # of disk, so that intake stops before the later stages do


class Outbox:
    """Accepts one source's messages: drops duplicates, numbers the rest, and stores them as frames."""

    def __init__(self, node: LmdbFile, app: Topology, source: str, cancels_known: float = math.inf) -> None:
        """Cancels that committed after `cancels_known` may have yet to be appended.

        `append` raises NotItsTurn for a message that has to follow a scheduled one which fell due after that.
        """
        self.node = node
        self.source = source
        self._epoch = claim(node, app)
        self._precedence = Precedence(app, source)
        self._ids = Ids(source, app.retention)
        self._max_bytes = app.max_bytes
        self._traces_per_second = app.traces_per_second
        self._once = {name for name, declared in app.classes.items() if declared.once}
        self._counts_scheduled = True
        self._cancels_known = cancels_known

    def require_room(self, txn: Txn, size: int) -> None:
        self.node.require_room(txn, size, self._max_bytes, INTAKE_RESERVES, counts_scheduled=self._counts_scheduled)

    @contextmanager
    def overdrawing(self) -> Iterator[None]:
        """Leaves scheduled messages out of max_bytes, for what has to be stored before they may fire and make room."""
        self._counts_scheduled = False
        try:
            yield
        finally:
            self._counts_scheduled = True

    @contextmanager
    def knowing_cancels(self, until: float) -> Iterator[None]:
        """For whoever appends the cancels themselves."""
        before, self._cancels_known = self._cancels_known, until
        try:
            yield
        finally:
            self._cancels_known = before

    def append(self, txn: Txn, drafts: Iterable[Draft], now: float) -> Accepted:
        accepted = Accepted([], {})
        for draft in drafts:
            frame, positions, timing = draft.frame, draft.positions, draft.timing
            if isinstance(timing, str):
                accepted.cancelled.update(self._cancel(txn, draft, now))
                continue
            if len(new := self._new(txn, draft, range(len(frame)), now)) < len(frame):
                accepted.duplicates.extend(sorted(set(positions).difference(positions[at] for at in new)))
                frame = frame.select(new)
            if new and timing is None:
                stream = self.source, frame.label.name
                is_plain = not frame.label.was_scheduled  # a calendar's message is not, and yet needs room
                for part in schedule_turns.in_turn(txn, self.node.path, stream, frame, now, self._cancels_known):
                    self._store(txn, part, now, has_room=is_plain and part.label.was_scheduled)
            elif new and timing is not None:
                self._schedule(txn, frame, timing, next_numbers(txn, 1, now)[0])
        return accepted

    def fire(self, txn: Txn, names: Iterable[str], until: float, now: float) -> set[str]:
        """Moves the first scheduled messages that are due by `until` into the outbox, and returns their classes."""
        frames = schedule.take_due(txn, [(self.source, name) for name in names], until)
        for frame in frames:
            self._store(txn, frame, now, has_room=True)
        return {frame.label.name for frame in frames}

    def append_late(self, txn: Txn, draft: Draft, number: int, now: float) -> tuple[int, list[Key]]:
        """Appends messages that could not be decoded when they came, at `number`, and that are retried now.

        One whose object has had a newer message since is left out. Returns how many were, and the keys for which the
        newer message was a resend, which reached one receiver only. Where their versions differ, the receivers decide.
        """
        frame, stream = draft.frame, (self.source, draft.frame.label.name)
        if isinstance(draft.timing, str):
            self._cancel(txn, draft, now, number)
            return 0, []
        if draft.timing is not None:
            wanted = [at for at, key in enumerate(frame.keys) if latest.last_cancel(txn, stream, key) <= number]
            if new := self._new(txn, draft, wanted, now):
                self._schedule(txn, frame.select(new), draft.timing, number)
            return len(frame) - len(wanted), []
        new = self._new(txn, draft, range(len(frame)), now)
        versions = frame.versions.versions if frame.versions else [None] * len(frame)
        lasts = {at: latest.of(txn, stream, frame.keys[at]) for at in new}
        overtaken = {at: last for at, last in lasts.items() if last.supersedes(number, versions[at])}
        if current := [at for at in new if at not in overtaken]:
            self._store(txn, frame.select(current), now, number)
        resent = [frame.keys[at] for at, last in overtaken.items() if last.is_resent]
        return len(new) - len(current), resent

    def remember_request(self, txn: Txn, key: str, digest: bytes, now: float) -> bool:
        """Returns whether the HTTP request with this Idempotency-Key is new."""
        return self._ids.remember_request(txn, key, digest, now)

    def is_repeat(self, txn: Txn, id_: Any, drafts: Iterable[Draft], now: float) -> bool:
        """Whether a delivery with this id was accepted before. If so, its messages are counted as duplicates."""
        if id_ is None or not self._ids.is_known(txn, id_, now):
            return False
        for draft in drafts:
            self._count_duplicates(txn, draft.frame, len(draft.frame))
        return True

    def remember(self, txn: Txn, id_: Any, now: float) -> None:
        """Stores the id of a whole delivery."""
        self._ids.remember(txn, [id_], now)

    def _count_duplicates(self, txn: Txn, frame: Frame, count: int) -> None:
        lane = (self.source, frame.label.name)
        DUPLICATES.put(txn, lane, DUPLICATES.get(txn, lane, 0) + count)

    def _new(self, txn: Txn, draft: Draft, among: Sequence[int], now: float) -> Sequence[int]:
        """Remembers the ids of some of a draft's messages, and returns the positions of the new ones."""
        frame, new, due = draft.frame, among, 0.0 if isinstance(draft.timing, str | None) else draft.timing
        if (ids := draft.ids) is not None:
            new = [new[at] for at in self._ids.remember(txn, [ids[at] for at in new], now, due)]
        if draft.timing is not None and self._is_once(frame):  # a cancel sets the key free, but not the id
            keys = [(frame.label.name, frame.keys[at]) for at in new]
            new = [new[at] for at in self._ids.remember(txn, keys, now, due)]
        if len(new) < len(among):
            self._count_duplicates(txn, frame, len(among) - len(new))
        return new

    def _is_once(self, frame: Frame) -> bool:
        return frame.label.name in self._once and frame.ops[0] == PUT

    def _schedule(self, txn: Txn, frame: Frame, due: float, number: int) -> None:
        records = list(records_of(frame, is_once=self._is_once(frame)))
        self.require_room(txn, sum(map(len, records)))
        schedule.add(txn, (self.source, frame.label.name), frame.keys, records, due, number)

    def _cancel(self, txn: Txn, draft: Draft, now: float, came_at: int | None = None) -> dict[int, int]:
        """Returns how many each of the draft's cancels has removed. One that comes again removes none."""
        stream, cancelled = (self.source, draft.frame.label.name), dict.fromkeys(draft.positions, 0)
        for at in self._ids.remember(txn, draft.ids or [None] * len(draft.frame), now):
            key = draft.frame.keys[at]
            made_at = min(now, draft.frame.numbers[at] / 1e9 or now) if draft.frame.numbers else now
            cancelled[draft.positions[at]] = schedule.cancel(txn, stream, key, made_at, before=came_at)
            if latest.WATCHED.count(txn):
                latest.note_cancel(txn, stream, key, came_at or next_numbers(txn, 1, now)[0])
        return cancelled

    def _store(self, txn: Txn, frame: Frame, now: float, came_at: int | None = None, *, has_room: bool = False) -> None:
        """A scheduled message has had its room since it was accepted."""
        lane = source, name = self.source, frame.label.name
        frame.label = frame.label._replace(source=source, epoch=self._epoch)
        frame.numbers = numbers = next_numbers(txn, len(frame), now)
        frame.writers = array("I", [writer_tags.tag_for(self._epoch, numbers)]) * len(frame)
        frame.traces = self._choose_traces(txn, frame, now)
        data, last, only = frame.encode(), frame.numbers[-1], frame.label.only
        if not has_room:
            self.require_room(txn, len(data))
        FRAMES.put(txn, (source, name, last), data)
        after = high_water.advance(txn, frame, related := self._precedence[name])
        OUTBOX.append(txn, lane, [Entry(last, len(frame), Unrouted(len(data), after, only))])
        sharing = [lane, *related.siblings]  # the streams that have the frame's keys
        for resent in (each for each in sharing if not only and RESENDS.get(txn, each)):
            TOUCHED.append(txn, resent, [Entry(last, len(frame), list(frame.keys))])
        if latest.WATCHED.count(txn) and not frame.label.is_refusal:
            latest.note(txn, sharing, frame, came_at or last)

    def _choose_traces(self, txn: Txn, frame: Frame, now: float) -> dict[int, trace_marks.Mark]:
        """Chooses the messages to trace. The budget is a token bucket, stored so that all processes share it."""
        rate = self._traces_per_second
        left, refilled_at = META.get(txn, "traces", (rate, now))
        left = min(rate, left + abs(now - refilled_at) * rate)
        if marks := trace_marks.chosen(frame.traces, len(frame), int(left), now):
            META.put(txn, "traces", (left - len(marks), now))
        return marks
