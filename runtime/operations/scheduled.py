"""Lists scheduled messages, and cancels them or makes them due for an operator.

An action covers only what was scheduled when it began. Otherwise it would chase a handler that schedules anew. Each
page commits with its record, so the log says exactly what an interrupted action has done.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from restante.runtime.messages.frames import Key
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.operations.calendar_rules import NOW
from restante.runtime.operations.key_text import key_text, parse_key
from restante.runtime.operations.review import Review
from restante.runtime.operations.schedule_status import is_routed
from restante.runtime.operations.time_text import time_text
from restante.runtime.scheduling.streams import Stream
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import node, schedule
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.schedule import Scheduled
from restante.runtime.store.schedule_records import SLOT
from restante.topology.errors import UsageError, brief, choices

CANCEL = "cancel"
_A_PAGE = 8192


@dataclass
class Choice:
    streams: Sequence[Stream]
    keys: Sequence[Key] | None = None  # the readings of one key

    def page(self, txn: Txn, after: bytes, most: int) -> list[Scheduled]:
        if self.keys is None:
            return schedule.page(txn, self.streams, after=after, most=most)
        found = (each for stream in self.streams for key in self.keys for each in schedule.of_object(txn, stream, key))
        return sorted((each for each in found if each.slot > after), key=attrgetter("slot"))[:most]


def choice_of(context: NodeContext, source: str | None, name: str | None, key: str | None) -> Choice:
    """From what an operator typed. A source or class that has left the topology counts while it has messages."""
    with context.node.read() as txn:
        stored = list(schedule.totals(txn))
    sources = dict.fromkeys([*context.app.sources, *(each for each, _ in stored)])
    if source is not None and source not in sources:
        raise UsageError(f"{brief(source)} is not a source on this node. {choices(source, sources)}")
    if name is not None and (key is not None or name not in {each for _, each in stored}):
        name = context.app.message_class(name).name
    streams = [stream for stream in stored if source in (None, stream[0]) and name in (None, stream[1])]
    return Choice(streams, None if name is None or key is None else parse_key(context.codecs[name], key))


def title_of(message: Scheduled) -> str:
    return f"a damaged {message.name}" if message.key is None else ObjectId.of(message.name, message.key).title


def as_json(message: Scheduled) -> dict[str, Any]:
    key = None if message.key is None else key_text(message.key)
    due = time_text(message.due)
    return {"due": due, "source": message.source, "name": message.name, "key": key, "is_delete": message.is_delete}


def listed(context: NodeContext, choice: Choice, most: int) -> list[Scheduled]:
    """In the order in which they will be sent."""
    with context.node.read() as txn:
        return choice.page(txn, b"", most)


def cancel(context: NodeContext, review: Review, choice: Choice) -> int:
    with context.node.read() as txn:
        number = node.last_number(txn)
    return _act(context, review, CANCEL, choice, lambda txn, page: _cancel(txn, page, context.clock(), number))


def make_due(context: NodeContext, review: Review, choice: Choice) -> int:
    if unrouted := [stream for stream in choice.streams if not is_routed(context.layout, stream)]:
        source, name = unrouted[0]
        raise UsageError(f"No route carries {name} from {source!r}; put it back, or choose other messages.")
    count = _act(context, review, NOW, choice, lambda txn, page: schedule.bring_forward(txn, page, context.clock()))
    for source in {source for source, _ in choice.streams}:
        context.folder.ring(schedule.worker_for(context.layout, source))
    return count


def prune(context: NodeContext, txn: Txn) -> None:
    """Gives up those that no route carries."""
    streams, after = [stream for stream in schedule.totals(txn) if not is_routed(context.layout, stream)], b""
    while page := schedule.page(txn, streams, after=after, most=_A_PAGE):
        _cancel(txn, page, context.clock(), None)
        after = page[-1].slot
    while schedule.next_due(txn, streams) is not None:  # only damaged ones are left, which this sets aside
        schedule.take_due(txn, streams, math.inf)


def _cancel(txn: Txn, page: Sequence[Scheduled], now: float, before: int | None) -> int:
    objects = dict.fromkeys(((each.source, each.name), each.key) for each in page if each.key is not None)
    return sum(schedule.cancel(txn, stream, key, now, before=before) for stream, key in objects)


def _act(
    context: NodeContext, review: Review, verb: str, choice: Choice, act: Callable[[Txn, Sequence[Scheduled]], int]
) -> int:
    if choice.keys is not None:
        _refuse_several(listed(context, choice, _A_PAGE))
    return sum(_pages(context, review, verb, choice, act))


def _pages(
    context: NodeContext, review: Review, verb: str, choice: Choice, act: Callable[[Txn, Sequence[Scheduled]], int]
) -> Iterator[int]:
    with context.node.read() as txn:
        serials, after = schedule.STATE.get(txn, "serial", 0), b""
    while True:
        with context.node.write() as txn:
            if not (page := choice.page(txn, after, _A_PAGE)):
                return
            after, own = page[-1].slot, [each for each in page if SLOT.unpack(each.slot)[1] < serials]
            if count := act(txn, own):
                sources = list(dict.fromkeys(each.source for each in own))
                review.record_in(txn, verb, sources, count=count, objects=list(map(title_of, own[:100])))
        yield count


def _refuse_several(messages: Sequence[Scheduled]) -> None:
    if len(objects := dict.fromkeys(f"{title_of(each)} of {each.source!r}" for each in messages)) > 1:
        raise UsageError(f"That names several objects: {', '.join(objects)}. Choose a source with --source.")
