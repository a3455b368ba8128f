"""The ledger's queues of heads that are ready, of timers and of chores. They hold pages, and stay on disk."""

import enum
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, Self, TypeVar

from restante.runtime.ledger.records import MessageRef, Objects
from restante.runtime.ledger.tables import Table
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import Record, reader

PAGE = 256  # objects
ONE_CYCLE = -1  # stands for the op in a ready lane whose pages are whole cycles
Name = TypeVar("Name")
Page = TypeVar("Page")

read_objects = reader(Objects)
_read_messages = reader(list[MessageRef])


class ReadyLane(NamedTuple):
    """Names a queue of heads that may run, and can share a batch."""

    name: str
    op: int
    priority: int
    cap: int = 0  # the largest batch, or 0 for any


class ObjectPage(tuple[ObjectId, ...]):
    @classmethod
    def read(cls, stored: object) -> Self:
        return cls(read_objects(stored))


class MessagePage(tuple[MessageRef, ...]):
    @classmethod
    def read(cls, stored: object) -> Self:
        return cls(_read_messages(stored))


class TimerKind(enum.IntEnum):
    LOOKUP = 0  # ask the target for missing parents
    CYCLE_CHECK = 1
    RERUN = 2  # call again a handler that waited
    RETRY = 3  # call again a handler that raised
    SUPERSEDE = 4  # see whether a later version may supersede a stuck one by now
    POLL = 5  # ask the target whether the rows that have failed a delete are gone
    COMPARE = 6  # ask the target whether the rows of waiting messages are newer than those
    ASK = 7  # ask again for parents whose former has failed
    EXPIRE = 8  # repeat requests that were lost, and forget old ones


class TimerQueue(NamedTuple):
    """Names a queue of timers. They all have the same pause, so the queue is in the order of their due times."""

    name: str
    pause: int | float  # part of each page's key, where 1 and 1.0 are different bytes
    kind: TimerKind


class Timer(Record, frozen=True):
    """One timer for a page of heads."""

    due: float
    kind: TimerKind
    round: int = 0  # how often it has fired for them
    attempts: int = 0  # that they have used
    object_ids: Objects = ()
    message_ids: tuple[int, ...] = ()


Chore = str | tuple[str, str]  # names a queue of work that is too large for one step


class Ends(Record, frozen=True):
    first: int
    end: int  # one beyond the last


class Queues(Generic[Name, Page]):
    """Any number of first-in, first-out queues of pages. Only the ends of each stay in memory.

    All queues share one table, which cannot know the type of a stored page. So that is given its type here.
    """

    def __init__(
        self, pages: Table[object, object], ends: dict[Name, Ends], kind: type[Page], read: Callable[[object], Page]
    ) -> None:
        self._pages = pages
        self._kind = kind
        self._read = read
        self._last_read: dict[Name, tuple[object, Page]] = {}  # a timer queue's first page is looked at on every turn
        self._spellings = {name: name for name in ends}
        self.ends = ends  # a queue that is empty has none

    def push(self, name: Name, page: Page, *, front: bool = False) -> None:
        # Names with a pause of 1 and of 1.0 are equal here but not on disk, so the first spelling stays.
        name = self._spellings.setdefault(name, name)
        ends = self.ends.get(name) or Ends(0, 0)
        self._pages.put((name, ends.first - 1 if front else ends.end), page)
        self.ends[name] = Ends(ends.first - 1, ends.end) if front else Ends(ends.first, ends.end + 1)

    def peek(self, name: Name, at: int = 0) -> Page:
        stored = self._pages.require((name, self.ends[name].first + at))
        if isinstance(stored, self._kind):
            return stored
        read_from, page = self._last_read.get(name, (None, None))
        if page is None or read_from is not stored:
            self._last_read[name] = stored, (page := self._read(stored))
        return page

    def pop(self, name: Name) -> Page:
        page, ends = self.peek(name), self.ends.pop(name)
        self._last_read.pop(name, None)
        self._pages.put((name, ends.first), None)
        if ends.first + 1 < ends.end:
            self.ends[name] = Ends(ends.first + 1, ends.end)
        return page

    def length(self, name: Name) -> int:
        return ends.end - ends.first if (ends := self.ends.get(name)) else 0

    def pages(self, name: Name) -> Iterator[tuple[int, Page]]:
        """Each page with its position. The queue may change between two, and those that have left it are skipped."""
        began = self.ends.get(name) or Ends(0, 0)
        for position in range(began.first, began.end):
            if (ends := self.ends.get(name)) and ends.first <= position < ends.end:
                yield position, self.peek(name, position - ends.first)

    def replace(self, name: Name, position: int, page: Page) -> None:
        self._pages.put((self._spellings[name], position), page)
