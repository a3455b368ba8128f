"""What a run that schedules is held to. Times are by the clock of the message's source."""

import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from functools import partial
from itertools import count

from tests.simulation import interrupts


def require(holds, text, *values):
    interrupts.require(holds, "of scheduling", text, *values)


@dataclass(eq=False)
class Message:
    version: int
    obj: object
    due: float | None  # None for at once
    published_at: float
    highest: float = -math.inf  # that its source's clock has shown since it was committed
    position: int = 0  # in the order of commits
    cancel: int | None = None  # the position of the first cancel that came after it
    must_not_fire: bool = False
    is_brought_forward: bool = False
    is_sent: bool = False
    is_applied: bool = False

    def __repr__(self):
        return f"{self.obj} v{self.version}"


class MessageOracle:
    """Hears what commits: schedules, cancels, what enters an outbox, and the handlers' calls."""

    def __init__(self, world):
        self._world = world
        self._positions = count(1)
        self.messages = {}  # by version
        self._of_object = defaultdict(list)
        self._on_their_way = defaultdict(deque)  # by object, in the order of sending
        self._is_blurred = set()  # objects for which an operator's cancel may have overtaken others
        self._keys = {}
        self._backed_up = []
        self._held = set()  # messages that a restored store would send again, and must know to be in doubt

    def _is_exact(self, obj):
        return self._world.is_exact(obj)

    def clock_moved(self):
        for message in self.messages.values():
            message.highest = max(message.highest, self._world.now(message.obj))

    def published(self, message):
        message.position, message.highest = next(self._positions), self._world.now(message.obj)
        self.messages[message.version] = message
        self._of_object[message.obj].append(message)

    def _pending(self, obj):
        own = self._of_object[obj]
        return [each for each in own if each.due is not None and not (each.is_sent or each.cancel)]

    def cancelled_dues(self):
        """For each message that a cancel is to stop, the seconds until it is due."""
        own = (each for each in self.messages.values() if each.must_not_fire)
        return [each.due - self._world.now(each.obj) for each in own]

    def cancelled(self, obj, count=None):
        """A cancel that went straight to the store says how many it removed. Any other races what is due."""
        position, pending = next(self._positions), self._pending(obj)
        if count is not None and self._is_exact(obj):
            require(count == len(pending), "a cancel removed {} of {}", count, pending)
        for message in pending:
            message.must_not_fire = count is not None or message.highest < message.due
        for message in self._of_object[obj]:
            message.cancel = message.cancel or position

    def cancelled_by_operator(self, obj, versions, count):
        """An operator reaches only those that are listed."""
        require(count == len(versions), "an operator cancelled {} of {}", count, versions)
        if not self._world.has_detours(obj):
            return self.cancelled(obj, count) if count else None
        self._is_blurred.add(obj)
        for message in map(self.messages.get, versions):
            message.cancel, message.must_not_fire = next(self._positions), True

    def brought_forward(self, versions):
        for message in map(self.messages.get, versions):
            if (now := self._world.now(message.obj)) < message.due:
                message.due, message.is_brought_forward = now, True

    def sent(self, obj, version):
        message, now = self.messages.get(version), self._world.now(obj)
        require(message and message.obj == obj, "{} v{} was sent, and its call has not committed", obj, version)
        self._world.note("{} is sent", message)
        if message.due is not None:
            early = message.due - now
            require(early <= 0, "{} was sent {} s early", message, early)
        if message in self._held:
            require(self._world.operator.has_accepted, "{} was sent again after a restore, unannounced", message)
        if self._is_exact(obj):
            require(not message.is_sent, "{} was sent twice", message)
            require(not message.must_not_fire, "{} was sent, though cancelled in time", message)
            if message.due is not None and not message.is_brought_forward:
                for other in self._pending(obj):
                    is_ahead = other.position < message.position and other.due <= message.due
                    require(not is_ahead or other.is_brought_forward, "{} was sent before {}", message, other)
            for other in self._pending(obj) if message.due is None else ():
                was_due = other.position < message.position and other.due <= min(message.published_at, now)
                require(not was_due or other.is_brought_forward, "{} overtook {}, which was due", message, other)
            self._on_their_way[obj].append(message)
        message.is_sent = True

    def key_given(self, key, obj, version):
        if self._is_exact(obj):
            require(self._keys.setdefault(version, key) == key, "{} v{} came under a second key", obj, version)

    def applied(self, obj, version):
        if self._is_exact(obj):
            message, coming = self.messages[version], self._on_their_way[obj]
            require(not message.is_applied, "{} took effect twice", message)
            require(coming and coming[0] is message, "{} took effect while {} were on their way", message, list(coming))
            coming.popleft().is_applied = True

    def note_backup(self, versions):
        """`versions` are scheduled in a store that will be put back."""
        self._backed_up = [(message := self.messages[version], message.due) for version in versions]

    def note_restore(self):
        for message, due in self._backed_up:
            if message.is_sent and due <= self._world.now(message.obj):
                self._held.add(message)
            message.due, message.is_sent = min(due, message.due), False

    def at_rest(self, began):
        """`began` gives each object's time when the last stretch of calm began."""
        for message, due in self._backed_up:
            is_owed = due <= began(message.obj) and not message.cancel
            require(message.is_sent or not is_owed, "{} was in the backup, and is never sent", message)
        for message in self.messages.values():
            is_owed = message.due is None or (message.due <= began(message.obj) and not message.cancel)
            if self._is_exact(message.obj) and (is_owed or message.is_sent):
                require(message.is_sent, "{} is never sent", message)
                is_recent = message.due is not None and message.due > began(message.obj)
                require(message.is_applied or is_recent, "{} is held up", message)

    def at_the_end(self):
        """Nothing is scheduled or on its way any more."""
        operator, ended = self._world.operator, defaultdict(Counter)
        for obj, messages in self._of_object.items():
            timed = [each for each in messages if each.due is not None]
            ended[obj.name].update("fired" if each.is_sent else "cancelled" for each in timed)
            if timed and self._is_exact(obj) and obj not in self._is_blurred:
                last = [each for each in timed if each.cancel == timed[-1].cancel]
                words = "was sent; a cancel at" if last[0].cancel else "was sent."
                words = words if all(each.is_sent for each in last) else "was cancelled at"
                require(words in (told := operator.fate(obj)), "why says {!r} of {}, and not {!r}", told, last, words)
        if not self._world.promises.is_restored:
            shown = operator.ended()
            for name, own in ended.items():
                require(+own == +shown[name], "status has {} for {}, and not {}", shown[name], name, own)


class CalendarOracle:
    """For a calendar that occurs at each multiple of `period` seconds."""

    def __init__(self, period, missed, now):
        self._period, self._missed, self._now = period, missed, now
        self._last = self._owed = None
        self._first_clocks = []  # until the first call; the calendar began at one of these
        self._stops = []
        self._clock = self._peak = -math.inf  # the last reading, and the highest from which the clock has gone back

    def clock_moved(self):
        before, self._clock = self._clock, self._now()
        if self._clock < before:
            self._peak = max(self._peak, before)
        if self._last is None:
            self._first_clocks.append(self._now())

    def note_stop(self, start):
        """No clock step may follow, or what the stop has missed could come round again."""
        self._stops.append((start, self._now()))

    def note_restore(self):
        self._last = self._owed = None
        self._first_clocks, self._stops = [-math.inf, math.inf], []

    def called(self, due):
        period, last = self._period, self._last
        require(due % period == 0, "{} is no occurrence", due)
        require(due <= self._now(), "an occurrence came {} s early", due - self._now())
        require(self._owed in (None, due), "the occurrence {} gave way to {}", self._owed, due)
        if last is None:
            require(due > min(self._first_clocks), "an occurrence from before the first start happened")
            if self._missed == "all":
                require(due - period <= max(self._first_clocks), "the first occurrences were left out")
        else:
            require(due > last, "the occurrence {} came after {}", due, last)
            require(self._missed != "all" or due == last + period, "occurrences after {} were left out", last)
        if self._missed != "all":
            is_stale = any(start < due <= end - period for start, end in self._stops)
            require(not is_stale, "the missed occurrence {} was not the latest", due)
        self._owed = due
        return partial(self._happened, due)

    def _happened(self, due):
        self._last, self._owed = due, None

    def at_rest(self, began):
        latest = began // self._period * self._period
        has_begun = self._last is not None or max(self._first_clocks) < latest
        if has_begun and self._peak < latest + self._period:  # or it may be waiting for the clock to catch up
            require((self._last or 0) >= latest, "the occurrence {} never happens", latest)
