"""Cuts a stream of messages into drafts: frames that are complete but for the numbers, which the outbox gives."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from operator import add
from typing import Any, NamedTuple

from restante.runtime.messages.chunks import Chunker
from restante.runtime.messages.codec import Codec, Codecs
from restante.runtime.messages.deletions import refuse_unmade
from restante.runtime.messages.frames import DELETE, FULL_BYTES, MAX_MESSAGES, Frame, FrameView, join
from restante.runtime.messages.packing import pack_plain
from restante.runtime.messages.timing import CANCEL, Timing, split_timing, with_timing
from restante.runtime.messages.trace_marks import current_origin
from restante.topology.classes import Deletion
from restante.topology.errors import InvalidMessage, TopologyError, brief


@dataclass(slots=True)
class Draft:
    frame: Frame
    positions: Sequence[int]  # of its messages among those that were given
    ids: Sequence[Any] | None  # deduplication ids, by which a message is recognised if it is published again
    timing: Timing = None

    def __iter__(self) -> Iterator[Any]:
        """Unpacks a draft that is sent at once."""
        if self.timing is not None:
            raise TypeError("A draft that has a timing must be read by its fields.")
        return iter((self.frame, self.positions, self.ids))

    def published_at(self, instant: float) -> "Draft":
        """For a draft that reaches the outbox only later. Until then its numbers tell the time."""
        frame = replace(self.frame, numbers=[int(instant * 1e9)] * len(self.frame))
        return Draft(frame, self.positions, self.ids, self.timing)

    def stored(self, now: float = 0.0) -> tuple[bytes, Sequence[Any] | None]:
        """For a draft that has to wait somewhere before it reaches the outbox."""
        return with_timing(self.timing, self.published_at(now).frame.encode()), self.ids

    @classmethod
    def restored(cls, data: bytes, ids: Sequence[Any] | None) -> "Draft":
        timing, data = split_timing(data)
        return cls(frame := FrameView(data).decode(), range(len(frame)), ids, timing)


class Accepted(NamedTuple):
    """What became of drafts, by their messages' positions."""

    duplicates: list[int]
    cancelled: dict[int, int]  # for each cancel whose effect is known by now: how many messages it removed


class Drafter:
    """Makes the drafts of one source."""

    def __init__(self, codecs: Codecs, source: str) -> None:
        self._codecs = codecs
        self._source = source
        self._routed: dict[type | str, Codec] = {}

    def codec(self, cls: type | str) -> Codec:
        """The codec of a class that this source may publish: a message that no route carries would go nowhere."""
        if cls not in self._routed:
            try:
                codec = self._codecs[cls]
            except TopologyError as error:
                raise InvalidMessage(str(error)) from None
            if not self._codecs.app.routes_of(self._source, codec.name):
                raise InvalidMessage(
                    f"No route carries {codec.name} from source {self._source!r}; "
                    "give a receiver a handler or table for it, and a route from this source."
                )
            self._routed[cls] = codec
        return self._routed[cls]

    def chunks(self, messages: Iterable[Any], identify: Callable[[Any], Any] | None = None) -> Iterator[list[Draft]]:
        """Drafts of about a frame's size at a time, so that memory does not grow with the stream."""
        done = 0
        for chunk in Chunker().cut(messages):
            try:
                drafts = self.drafts(chunk, identify and list(map(identify, chunk)))
            except InvalidMessage as error:
                error.position += done
                raise
            yield drafts
            done += len(chunk)

    def drafts(
        self, messages: Sequence[Any], ids: Sequence[Any] | None = None, due: float | None = None
    ) -> list[Draft]:
        """Drafts of one class each, of a frame's size at most. No message is moved past a delete."""
        kinds = list(map(type, messages))
        distinct = set(kinds)
        groups: list[Sequence[int]] = []
        if Deletion in distinct:
            by_delete = groupby(range(len(kinds)), lambda at: messages[at].cls if kinds[at] is Deletion else None)
            for deleted, run in by_delete:
                groups += [list(run)] if deleted else _by_class(kinds, run)
        else:
            groups += [range(len(kinds))] if len(distinct) == 1 else _by_class(kinds, range(len(kinds)))
        parts = (group[at : at + MAX_MESSAGES] for group in groups for at in range(0, len(group), MAX_MESSAGES))
        drafts = [part for positions in parts for part in _cut(self._draft(messages, positions, ids, due))]
        if origin := current_origin():
            for draft in drafts:
                marked = range(min(len(draft.frame), self._codecs.app.traces_per_second))
                draft.frame.traces = dict.fromkeys(marked, origin)
        return drafts

    def cancel(self, cls: type | str, keys: Sequence[Any]) -> Draft:
        """Cancels the scheduled messages of these objects."""
        codec, count = self.codec(cls), len(keys)
        frame = Frame(codec.label, bytes([DELETE]) * count, codec.keys(keys), [], [b""] * count, [0] * count)
        refuse_unmade(codec, keys)
        return Draft(frame, range(count), None, CANCEL)

    def _draft(
        self, messages: Sequence[Any], positions: Sequence[int], ids: Sequence[Any] | None, due: float | None
    ) -> Draft:
        group = messages if len(positions) == len(messages) else list(map(messages.__getitem__, positions))
        try:
            if type(group[0]) is Deletion:
                keys, versions = [each.key for each in group], [each.version for each in group]
                frame = (codec := self.codec(group[0].cls)).deletes(keys, versions)
                refuse_unmade(codec, keys)
            elif isinstance(group[0], dict | list | tuple | str | type | None):
                raise InvalidMessage(f"{brief(group[0])} is not a message; give an instance of a message class.")
            else:
                codec = self.codec(type(group[0]))
                frame = codec.frame(group)
                if codec.declared.once and due is None:  # the outbox checks a scheduled one by its key and its id
                    return Draft(frame, positions, [(codec.name, key) for key in frame.keys])
        except InvalidMessage as error:
            error.position = positions[error.position]
            raise
        return Draft(frame, positions, None if ids is None else [ids[at] for at in positions], due)


def _weights(frame: Frame) -> Iterable[int]:
    """The bytes of each message. A key or a reference that is in a payload does not count again."""
    weights: Iterable[int] = map(len, map(pack_plain, frame.keys) if frame.ops[0] == DELETE else frame.payloads)
    for name, refs in frame.parents:
        if name is None:
            weights = map(add, weights, map(len, map(pack_plain, refs)))
    return weights


def weight_of(frame: Frame) -> int:
    return sum(_weights(frame))


def _cut(draft: Draft) -> Iterator[Draft]:
    """A frame that is only a little too large stays whole: its last few messages need no frame of their own."""
    frame, positions, ids = draft.frame, draft.positions, draft.ids
    if len(frame) == 1 or weight_of(frame) <= FULL_BYTES + FULL_BYTES // 4:
        yield draft
        return
    for part in runs(list(accumulate(_weights(frame), initial=0)), FULL_BYTES):
        yield Draft(
            frame.select(part), positions[part.start : part.stop], ids and ids[part.start : part.stop], draft.timing
        )


def runs(offsets: Sequence[int], size: int) -> Iterator[range]:
    """Runs of items that each close with the item that brings them to `size`. Item n lies from offset n to n + 1."""
    start, count = 0, len(offsets) - 1
    while start < count:
        yield range(start, start := min(count, bisect_left(offsets, offsets[start] + size)))


def _by_class(kinds: list[type], positions: Iterable[int]) -> list[Sequence[int]]:
    groups: dict[type, list[int]] = {}
    for at in positions:
        try:
            groups[kinds[at]].append(at)
        except KeyError:
            groups[kinds[at]] = [at]
    return list(groups.values())


def regrouped(drafts: list[Draft]) -> list[Draft]:
    """Joins the small frames that are sent at once. Schedules and cancels keep their order, and move ahead of those.

    So the outbox has them when it decides what was due before a message. They stay behind a message whose id they have
    too, or could set free.
    """
    if all(draft.timing is None for draft in drafts):
        return _joined(drafts)
    done: list[Draft] = []
    plain: list[Draft] = []
    ids = set[Any]()  # of those
    for draft in drafts:
        if draft.timing is None:
            plain.append(draft)
            ids.update(id_ for id_ in draft.ids or () if id_ is not None)
            continue
        if not ids.isdisjoint([*(draft.ids or ()), *((draft.frame.label.name, key) for key in draft.frame.keys)]):
            done += _joined(plain)
            plain, ids = [], set()
        done.append(draft)
    return [*done, *_joined(plain)]


def _joined(drafts: list[Draft]) -> list[Draft]:
    """Class by class, without moving anything past a delete."""
    joined: list[Draft] = []
    for _, run in groupby(drafts, lambda draft: draft.frame.ops[0] == DELETE and draft.frame.label.name):
        groups: dict[str, list[list[Draft]]] = {}
        counts: dict[str, int] = {}
        weights: dict[str, int] = {}
        for draft in run:
            own = groups.setdefault(name := draft.frame.label.name, [])
            count, weight = len(draft.frame), weight_of(draft.frame)
            if (
                not own
                or own[-1][0].frame.shape != draft.frame.shape
                or counts[name] + count > MAX_MESSAGES
                or weights[name] + weight > FULL_BYTES
            ):
                own.append([])
                counts[name] = weights[name] = 0
            own[-1].append(draft)
            counts[name] += count
            weights[name] += weight
        for group in (group for own in groups.values() for group in own):
            ids = [id_ for draft in group for id_ in draft.ids or [None] * len(draft.frame)]
            joined.append(Draft(join([draft.frame for draft in group]), range(len(ids)), ids))
    return joined
