"""Sources, with the functions and inputs that users attach to them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from pathlib import Path
from typing import Any, Literal

from restante.topology.brokers import KAFKA, NATS, RABBITMQ, Broker, Listener, parse_broker
from restante.topology.calendars import CALENDAR_FEED, Calendar, Missed, Timetable
from restante.topology.classes import checked_name
from restante.topology.databases import Database
from restante.topology.decoders import Decoder, Headers, OfDelivery, checked_path
from restante.topology.errors import TopologyError, brief
from restante.topology.files import Drop, FileOptions, files_feed
from restante.topology.functions import F, Resolve, attach_once, check_table, checked_function
from restante.topology.policies import seconds
from restante.topology.tables import TableMapping

TABLES_FEED, OUTBOX_FEED = "restante.tables", "restante.outbox"


def _listener_name(role: str, broker: Broker, queue: object) -> str:
    if not isinstance(queue, str) or not queue:
        raise TopologyError(f"{role} has the queue {brief(queue)}; give the name of a queue, topic or subject.")
    return f"{broker.kind} {queue}"


def _decoder(role: str, origin: str, function: Any, identify: Any, at_least_once: bool, timeout: float) -> Decoder:
    checked_function(role, function, "body", "headers")
    if identify is not None:
        checked_function(f"{role}: id=", identify, "body", "headers")
    if not seconds(f"{role}: timeout=", timeout):
        raise TopologyError(f"{role} has timeout=0; give the seconds that a call may take.")
    return Decoder(origin, function, identify, at_least_once, timeout)


@dataclass(frozen=True)
class Feed:
    pull: Callable[[Any], Any]
    every: float
    has_caught_up: Callable[[], bool] = lambda: True  # for a drain, once a pull has ended with nothing new
    needs_room: bool = False  # its first pull waits for room in the store, since a broker counts each delivery
    problems: Callable[[], Sequence[str]] = tuple  # what `status` is to show, while the rest of it goes on
    reads_to_the_end: bool = False  # in each pull, so a drain need not wait for one with nothing new
    pause: Callable[[], float] | None = None  # gives the seconds after each pull, in place of `every`
    # Gives its `CopyState`, from the stored one and from whether this step stores something in any case.
    state: Callable[[Sequence[Any], bool], Sequence[Any]] = lambda stored, is_stored_anyway: ()


@dataclass(eq=False)
class Source:
    """A system that messages come from. Made by `Topology.source`."""

    name: str
    database: Database | None
    workers: int
    node: str
    resolve: Resolve = field(repr=False)
    snapshots: dict[str, Callable[[], Iterable[Any]]] = field(default_factory=dict)
    listeners: dict[str, Listener] = field(default_factory=dict)
    formers: dict[str, Callable[[Any], Any]] = field(default_factory=dict)
    feeds: dict[str, Feed] = field(default_factory=dict)
    tables: dict[str, TableMapping] = field(default_factory=dict)
    capture: str = ""  # the kind that was asked for, if any
    has_outbox: bool = True
    stops_once_drained: bool = False  # for a run that then exits, which busy writers would otherwise keep going
    problems: Sequence[str] = ()  # of a sync: migrations that the target has yet to get
    has_follow_ups: bool = False  # those of the receiver of the same name
    drops: dict[str, list[Drop]] = field(default_factory=dict)  # by class
    home: Path = field(default_factory=Path)  # the folder of the file that makes the topology
    decoders: dict[str, Decoder] = field(default_factory=dict)  # under a listener's name, or "webhook PATH"
    calendars: dict[str, Calendar] = field(default_factory=dict)

    @property
    def webhooks(self) -> dict[str, Decoder]:
        return {name: decoder for name, decoder in self.decoders.items() if decoder.verify}

    @property
    def formed(self) -> list[str]:
        """The classes whose keys can be registered."""
        return [*self.formers, *self.tables]

    @property
    def feed_names(self) -> list[str]:
        """Restante's own feeds come first. A feed's position in this list decides which worker pulls it."""
        own = []
        if self.tables:
            own.append(TABLES_FEED)
        if self.database and self.has_outbox:
            own.append(OUTBOX_FEED)
        own += map(files_feed, self.drops)
        return [*own, *self.listeners, *self.feeds, *(CALENDAR_FEED + name for name in self.calendars)]

    def table(
        self, cls: type, name: str, *, columns: Mapping[str, str] | None = None, ignore: Sequence[str] = ()
    ) -> None:
        """Publishes a table's rows, and then each change to them, which change data capture notices.

        `columns` maps a field to its column where the names differ. A column with no field must be listed in `ignore`,
        so that a new one is never dropped unnoticed.
        """
        message_class = self.resolve(cls)
        role = f"The table of {message_class.name} at source {self.name!r}"
        check_table(role, name, self.database)
        if self.database and (framework := self.database.framework):
            raise TopologyError(
                f"{role} would read values otherwise than the ORM of {framework} does; publish from the program."
            )
        ignored = (ignore,) if isinstance(ignore, str) else tuple(ignore)
        attach_once(
            self.tables, message_class.name, TableMapping(message_class, name, dict(columns or {}), ignored), role
        )

    def files(
        self,
        pattern: str | Path,
        cls: type,
        *,
        encoding: str = "utf-8",
        delimiter: str | None = None,
        decimal: Literal[".", ","] | None = None,
        dates: str | None = None,
        sheet: str | None = None,
        columns: Mapping[str, str] | None = None,
        ignore_unknown: bool = False,
        settle: float | None = None,
        marker: str | None = None,
        repeats: Literal["read", "skip"] | None = None,
        late: Literal["hold", "read"] = "hold",
    ) -> None:
        """Publishes the rows of each CSV, TSV, JSON, JSON Lines or xlsx file that matches a glob pattern, once.

        A relative pattern starts beside the file that makes the topology. A file is read when it has not changed for
        `settle` seconds, or with `marker=".done"` when NAME.done is there. With neither, that is 5 seconds, and the
        file has to end with a line end. A bad row is kept as failed, and a file that cannot be read shows in `status`.
        Files are never changed or removed.
        """
        declared = self.resolve(cls)
        role = f"files() for {declared.name} at source {self.name!r}"
        if not isinstance(pattern, str | Path) or not Path(pattern).name or (self.home / pattern).is_dir():
            raise TopologyError(f"{role} has the pattern {brief(pattern)}; give one for files, such as 'drop/*.csv'.")
        if marker is not None and (not isinstance(marker, str) or not marker or "/" in marker):
            raise TopologyError(f"{role} has marker={brief(marker)}; give the end of a name, such as '.done'.")
        if late not in ("hold", "read"):
            raise TopologyError(f"{role} has late={brief(late)}; give 'hold' or 'read'.")
        if repeats not in (None, "read", "skip"):
            raise TopologyError(f"{role} has repeats={brief(repeats)}; give 'read' or 'skip'.")
        options = FileOptions(encoding, delimiter, decimal, dates, sheet, dict(columns or {}), ignore_unknown)
        options.check(declared)
        quiet = 5 if settle is None else seconds("files(settle=)", settle)
        drop = Drop(str(pattern), self.home, options, quiet, settle is not None or bool(marker), marker, repeats, late)
        if any(other.pattern == drop.pattern for other in self.drops.get(declared.name, ())):
            raise TopologyError(f"{role}, with {drop.pattern!r}, is declared twice; keep one.")
        self.drops.setdefault(declared.name, []).append(drop)

    def file_options(self, name: str, pattern: str) -> FileOptions:
        """Today's options for a file that once matched `pattern`. If that is gone, those of the class's only one."""
        drops = self.drops.get(name, [])
        own = [drop for drop in drops if drop.pattern == pattern or len(drops) == 1]
        return own[0].options if own else FileOptions()

    def former(self, cls: type) -> Callable[[F], F]:
        """Declares `form(key)`, which returns the object's current message, or `DELETED`, for a registered key."""
        name = self.resolve(cls).name

        def attach(function: F) -> F:
            role = f"The former of {name} at source {self.name!r}"
            checked_function(role, function, "key")
            attach_once(self.formers, name, function, role)
            return function

        return attach

    def snapshot(self, cls: type) -> Callable[[F], F]:
        """Declares `keys()`, which yields the key of every object. `restante resend` has the former build each."""
        name = self.resolve(cls).name

        def attach(function: F) -> F:
            role = f"The snapshot of {name} at source {self.name!r}"
            checked_function(role, function)
            attach_once(self.snapshots, name, function, role)
            return function

        return attach

    def listen(
        self,
        url: str,
        queue: str,
        cls: type,
        *,
        id: str | None = None,
        at_least_once: bool = False,
        ignore_unknown: bool = False,
    ) -> None:
        """Consumes JSON from a RabbitMQ queue, a Kafka topic or a JetStream subject, acknowledging after fsync.

        A redelivery is recognised by the broker's own id for the message, or by the field named `id`. A RabbitMQ
        message with neither is failed, unless `at_least_once`. So is one with a field that the class lacks, unless
        `ignore_unknown`. A Kafka tombstone deletes the object that its key names. If a topic or a stream has dropped
        messages before they were read, the listener halts until `restante resume --accept`.
        """
        name = self.resolve(cls).name
        role = f"The listener for {name} at source {self.name!r}"
        broker = parse_broker(f"The URL of listen() for {name}", url, RABBITMQ, KAFKA, NATS)
        listener = Listener(broker, queue, name, id, at_least_once, ignore_unknown)
        attach_once(self.listeners, _listener_name(role, broker, queue), listener, f"{role}, on {queue!r},")

    def listener(
        self, url: str, queue: str, *, id: OfDelivery | None = None, at_least_once: bool = False, timeout: float = 30
    ) -> Callable[[F], F]:
        """Declares `decode(body, headers)`, which yields the messages and Deletions in each delivery of a broker.

        They are accepted together or not at all. A delivery is kept as failed if the function raises, crashes, or runs
        for `timeout` seconds. A repeat is recognised by the broker's id, or by what `id(body, headers)` returns.
        """
        role = f"The listener on {brief(queue)} at source {self.name!r}"
        broker = parse_broker(f"The URL of listener() on {brief(queue)}", url, RABBITMQ, KAFKA, NATS)
        name = _listener_name(role, broker, queue)

        def attach(function: F) -> F:
            decoder = _decoder(role, queue, function, id, at_least_once, timeout)
            attach_once(self.listeners, name, Listener(broker, queue, "", None, at_least_once, False), role)
            self.decoders[name] = decoder
            return function

        return attach

    def webhook(
        self,
        path: str,
        *,
        verify: Callable[[bytes, Headers], bool],
        id: OfDelivery | None = None,
        at_least_once: bool = False,
        timeout: float = 10,
    ) -> Callable[[F], F]:
        """Declares `decode(body, headers)`, as `listener` does, for the requests that are posted to `path`.

        A request is refused unless `verify(body, headers)` returns True. A repeat is recognised by what
        `id(body, headers)` returns, or else by the header Webhook-Id or Idempotency-Key.
        """
        role = f"The webhook {brief(path)} of source {self.name!r}"
        checked_path(role, path)
        checked_function(f"{role}: verify=", verify, "body", "headers")

        def attach(function: F) -> F:
            decoder = replace(_decoder(role, path, function, id, at_least_once, timeout), verify=verify)
            attach_once(self.decoders, f"webhook {path}", decoder, role)
            return function

        return attach

    def feed(self, *, every: float = 5, name: str | None = None) -> Callable[[F], F]:
        """Declares `pull(cursor)`, which yields `(messages, cursor)` pairs. Each pair is stored as one.

        The first cursor is None. It is stored under `name`, by default the function's.
        """
        pause = seconds("feed(every=)", every)

        def attach(function: F) -> F:
            feed_name = checked_name("a feed", name or getattr(function, "__name__", None))
            role = f"Feed {feed_name!r} of source {self.name!r}"
            if feed_name.startswith(CALENDAR_FEED):
                raise TopologyError(f"{role} has a name that is kept for calendars; give another name=.")
            checked_function(role, function, "cursor")
            attach_once(self.feeds, feed_name, Feed(function, pause), role)
            return function

        return attach

    def cron(
        self, expression: str, *, tz: str | tzinfo | None = None, missed: Missed = "latest", name: str | None = None
    ) -> Callable[[F], F]:
        """Declares `occur(due)`, which returns or yields the messages and Deletions of each occurrence of a calendar.

        They are accepted together, once, and never early. If the function raises, it is called again for the same
        occurrence. Of those that were missed only the latest happens, unless `missed="all"`. `tz` is required. The
        calendar's position is stored under `name`, by default the function's.
        """
        role = f"A calendar of source {self.name!r}"
        timetable = Timetable(expression, tz, role)
        if missed not in ("latest", "all"):
            raise TopologyError(f"{role} has missed={brief(missed)}; give 'latest' or 'all'.")

        def attach(function: F) -> F:
            own_name = checked_name("a calendar", getattr(function, "__name__", None) if name is None else name)
            role = f"Calendar {own_name!r} of source {self.name!r}"
            checked_function(role, function, "due", may_be_async=True)
            if own_name in self.calendars:
                raise TopologyError(f"{role} is declared twice; give each its own name=.")
            self.calendars[own_name] = Calendar(function, timetable, missed)
            return function

        return attach
