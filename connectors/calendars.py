"""Runs a source's calendars as feeds, so that an occurrence's messages and the new position share one commit."""

import inspect
from collections.abc import AsyncIterable, Awaitable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import anyio

from restante.runtime.faults.logs import log
from restante.runtime.messages.chunks import Chunker
from restante.runtime.messages.drafts import Draft, Drafter
from restante.runtime.operations import calendar_rules as rules
from restante.runtime.operations.calendar_rules import Order, Position
from restante.runtime.operations.calendars import Named
from restante.runtime.operations.time_text import time_text
from restante.runtime.ports.source import Pulled
from restante.runtime.stages.context import NodeContext
from restante.topology.classes import Deletion
from restante.topology.errors import InvalidMessage, brief
from restante.topology.sources import Feed, Source


class Calendars:
    def __init__(self, context: NodeContext, source: Source) -> None:
        self._context = context
        self._seen = {Named(source.name, name): list[Order]() for name in source.calendars}
        self.feeds = {each.feed: _CalendarFeed(context, each).feed for each in self._seen}

    def news(self) -> list[str]:
        """The feeds for which an operator has left an order."""
        if not self._seen:
            return []
        with self._context.node.read() as txn:
            before, self._seen = self._seen, {each: each.orders(txn) for each in self._seen}
        return [each.feed for each, orders in self._seen.items() if orders != before[each]]


class _CalendarFeed:
    """A pull stores one thing and ends. So the function is never called by a worker that is stopping."""

    def __init__(self, context: NodeContext, own: Named) -> None:
        self._context = context
        self._own = own
        self._calendar = own.of(context.app)
        self._drafter = Drafter(context.codecs, own.source)
        self._due = 0.0
        self._drained_at: float | None = None  # what falls due after this does not hold up the present drain
        self.feed = Feed(self._pull, 1, self._has_caught_up, reads_to_the_end=True, pause=self._pause)

    def _pull(self, cursor: Sequence[Any] | None) -> Iterator[tuple[Pulled, Position]]:
        calendar, stored, now = self._calendar, Position.stored(cursor), self._context.clock()
        with self._context.node.read() as txn:
            orders = self._own.orders(txn)
        position = rules.take_up(calendar, rules.current(calendar, stored, orders, now), orders, now)
        if position != stored:
            yield Pulled(), position
            self._log_left_out(stored, position)
        elif position.owed is not None and rules.next_due(calendar, position, orders) <= now:
            drafts, position = self._occur(position.owed), rules.done(position)
            yield Pulled(drafts=drafts), position
        self._due = rules.next_due(calendar, position, orders)

    def _pause(self) -> float:
        return max(0.0, self._due - self._context.clock())

    def _has_caught_up(self) -> bool:
        now = self._context.clock()
        self._drained_at = min(now, self._drained_at or now)
        if self._due <= self._drained_at:
            return False
        self._drained_at = None
        return True

    def _occur(self, due: int) -> list[Draft]:
        made = self._calendar.function(self._calendar.timetable.local(due))
        if inspect.isawaitable(made) or isinstance(made, AsyncIterable):
            with ThreadPoolExecutor(1) as thread:  # in a test, this thread may have an event loop already
                return thread.submit(lambda: anyio.run(self._awaited, made)).result()
        return self._drafts(made)

    async def _awaited(self, made: Awaitable[Any] | AsyncIterable[Any]) -> list[Draft]:
        if not isinstance(made, AsyncIterable):
            return self._drafts(await made)
        chunker, drafts = Chunker(), list[Draft]()
        async for message in made:
            drafts += self._drafts(chunker.add(message))
        return drafts + self._drafts(chunker.rest())

    def _drafts(self, made: Any) -> list[Draft]:
        if type(made) is Deletion or any(type(made) is each.cls for each in self._context.app.classes.values()):
            made = [made]
        if made is not None and (not isinstance(made, Iterable) or isinstance(made, str | bytes | dict)):
            raise InvalidMessage(f"The function returned {brief(made)}; return or yield messages, or return None.")
        drafts = [draft for chunk in self._drafter.chunks(() if made is None else made) for draft in chunk]
        for frame, *_ in drafts:
            frame.label = frame.label._replace(was_scheduled=True)
        return drafts

    def _log_left_out(self, before: Position | None, after: Position) -> None:
        first, until = after.left_out_from, after.left_out_until
        if before and first and until and (first, until) != (before.left_out_from, before.left_out_until):
            times = (time_text(each, self._calendar.timetable.zone) for each in (first, until))
            log.warning("%s leaves out its occurrences from %s until before %s.", self._own.title, *times)
