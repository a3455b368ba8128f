"""Sources and receivers, with the functions that users attach to them."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

from restante.topology.brokers import KAFKA, NATS, RABBITMQ, Broker, Listener, parse_broker
from restante.topology.classes import MessageClass, checked_name
from restante.topology.databases import Database
from restante.topology.decoders import Decoder, Headers, OfDelivery, checked_path
from restante.topology.errors import TopologyError, brief
from restante.topology.files import Drop, FileOptions, files_feed
from restante.topology.policies import Defer, Delivery, Policy, Retry, seconds
from restante.topology.signatures import Takes
from restante.topology.tables import TableMapping

F = TypeVar("F", bound=Callable[..., Any])
M = TypeVar("M")
TABLES_FEED, OUTBOX_FEED = "restante.tables", "restante.outbox"
DEFAULT_CONCURRENCY = 16
Resolve = Callable[[type | str], MessageClass]


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def checked_function(role: str, function: Any, *parameters: str, may_be_async: bool = False) -> None:
    """Refuses a function that could not be called as `function(*parameters)`."""
    wanted = f"def {getattr(function, '__name__', 'function')}({', '.join(parameters)})"
    if not callable(function):
        raise TopologyError(f"{role} is {brief(function)}; give a function, `{wanted}`.")
    if not may_be_async and (is_async(function) or inspect.isasyncgenfunction(function)):
        raise TopologyError(f"{role} is `async def`, which is not supported; write `{wanted}`.")
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        raise TopologyError(f"{role} takes {inspect.signature(function)}; write `{wanted}`.") from None


def _attach(registry: dict[Any, Any], key: Any, value: Any, role: str) -> None:
    if key in registry:
        raise TopologyError(f"{role} is declared twice; keep one.")
    registry[key] = value


def _check_table(role: str, name: object, database: Database | None) -> None:
    if database is None:
        raise TopologyError(f"{role} needs a database; add database=URL where that is declared.")
    if not isinstance(name, str) or not name:
        raise TopologyError(f"{role} is {brief(name)}; give the table's name.")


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
        return [*own, *self.listeners, *self.feeds]

    def table(
        self, cls: type, name: str, *, columns: Mapping[str, str] | None = None, ignore: Sequence[str] = ()
    ) -> None:
        """Publishes a table's rows, and then each change to them, which change data capture notices.

        `columns` maps a field to its column where the names differ. A column with no field must be listed in `ignore`,
        so that a new one is never dropped unnoticed.
        """
        message_class = self.resolve(cls)
        role = f"The table of {message_class.name} at source {self.name!r}"
        _check_table(role, name, self.database)
        ignored = (ignore,) if isinstance(ignore, str) else tuple(ignore)
        _attach(self.tables, message_class.name, TableMapping(message_class, name, dict(columns or {}), ignored), role)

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
        settle: float = 5,
        marker: str | None = None,
        repeats: Literal["read", "skip"] | None = None,
        late: Literal["hold", "read"] = "hold",
    ) -> None:
        """Publishes the rows of each CSV, TSV, JSON, JSON Lines or xlsx file that matches a glob pattern, once.

        A relative pattern starts beside the file that makes the topology. A file is read when it has not changed for
        `settle` seconds, or with `marker=".done"` when NAME.done is there. A bad row is kept as failed, and a file that
        cannot be read shows in `status`. Files are never changed or removed.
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
        drop = Drop(str(pattern), self.home, options, seconds("files(settle=)", settle), marker, repeats, late)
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
            _attach(self.formers, name, function, role)
            return function

        return attach

    def snapshot(self, cls: type) -> Callable[[F], F]:
        """Declares `keys()`, which yields the key of every object. `restante resend` has the former build each."""
        name = self.resolve(cls).name

        def attach(function: F) -> F:
            role = f"The snapshot of {name} at source {self.name!r}"
            checked_function(role, function)
            _attach(self.snapshots, name, function, role)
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
        _attach(self.listeners, _listener_name(role, broker, queue), listener, f"{role}, on {queue!r},")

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
            _attach(self.listeners, name, Listener(broker, queue, "", None, at_least_once, False), role)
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
            _attach(self.decoders, f"webhook {path}", decoder, role)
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
            checked_function(role, function, "cursor")
            _attach(self.feeds, feed_name, Feed(function, pause), role)
            return function

        return attach


class _Policies(TypedDict, total=False):
    """The options of `Receiver.handler` that do not change what a handler is given."""

    children_first: bool
    delivery: Delivery | None
    retry: Retry | Sequence[Retry] | None
    defer: Defer | None
    timeout: float | None


@dataclass(frozen=True)
class Handler:
    function: Callable[[Any, Any], Any]
    batch: bool
    policy: Policy
    children_first: bool = False
    has_transaction: bool = False  # that of its receiver's database, which takes one call at a time

    @property
    def is_concurrent(self) -> bool:
        return is_async(self.function) and not (self.batch or self.has_transaction)


@dataclass(eq=False)
class Receiver:
    """A system that messages are applied to. Made by `Topology.receiver`."""

    name: str
    database: Database | None
    pool_size: int | None
    policy: Policy
    concurrency: int | None
    rate: float | None
    node: str
    resolve: Resolve = field(repr=False)
    handlers: dict[tuple[str, str], Handler] = field(default_factory=dict)
    tables: dict[str, TableMapping] = field(default_factory=dict)
    finders: dict[str, Callable[[Any, Any], Any]] = field(default_factory=dict)
    opener: Callable[[], Any] | None = None

    @property
    def is_concurrent(self) -> bool:
        return any(handler.is_concurrent for handler in self.handlers.values())

    @property
    def keeps_receipts(self) -> bool:
        policies = [self.policy, *(handler.policy for handler in self.handlers.values())]
        return bool(self.database) and any(each.delivery is Delivery.EFFECTIVELY_ONCE for each in policies)

    @property
    def workers(self) -> int:
        needs_one = self.is_concurrent or (self.database and self.database.has_one_writer)
        return self.pool_size or (1 if needs_one else 4)

    def calls_at_once(self, worker: int) -> int:
        """A worker's share of `concurrency`, or 0 if no handler is concurrent."""
        total = (self.concurrency or max(DEFAULT_CONCURRENCY, self.workers)) * self.is_concurrent
        return len(range(worker, total, self.workers))

    def lifespan(self, function: F) -> F:
        """Declares a generator, plain or async, that each worker runs once. What it yields is `ctx.resource`."""
        role = f"The lifespan of receiver {self.name!r}"
        checked_function(role, function, may_be_async=True)
        inner = inspect.unwrap(function)
        if not (inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)):
            raise TopologyError(f"{role} has no `yield`; open the resource, yield it, and close it afterwards.")
        if self.opener:
            raise TopologyError(f"{role} is declared twice; keep one.")
        self.opener = function
        return function

    def _check_call(self, role: str, function: Any, first: str) -> None:
        checked_function(role, function, first, "ctx", may_be_async=True)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TopologyError(f"{role} has a `yield`, so a call would do nothing; remove it.")
        if (database := self.database) and is_async(function) and (database.framework or not database.has_async_driver):
            raise TopologyError(
                f"{role} is `async def`, which cannot share the transaction of {database.framework or database}; "
                "make it a `def`, in which anyio.run() can call async code."
            )

    @overload
    def handler(
        self, cls: type[M], *, on: Literal["put"] = ..., batch: Literal[False] = ..., **policies: Unpack[_Policies]
    ) -> Takes[M]: ...

    @overload
    def handler(
        self, cls: type[M], *, on: Literal["put"] = ..., batch: Literal[True], **policies: Unpack[_Policies]
    ) -> Takes[list[M]]: ...

    @overload
    def handler(
        self, cls: type, *, on: Literal["delete"], batch: Literal[True], **policies: Unpack[_Policies]
    ) -> Takes[list[Any]]: ...

    @overload
    def handler(
        self, cls: type, *, on: Literal["put", "delete"] = ..., batch: bool = ..., **policies: Unpack[_Policies]
    ) -> Takes[Any]: ...

    def handler(
        self,
        cls: type,
        *,
        on: Literal["put", "delete"] = "put",
        batch: bool = False,
        children_first: bool = False,
        delivery: Delivery | None = None,
        retry: Retry | Sequence[Retry] | None = None,
        defer: Defer | None = None,
        timeout: float | None = None,
    ) -> Takes[Any]:
        """Declares `handle(message, ctx)`. With `on="delete"` it gets the key, and with `batch=True` a list.

        It may be `async def`, except on SQLite and Django. Policies that are left out are the receiver's.
        `children_first=True` says of a delete that the source names it only after those of its object's children.
        """
        name = self.resolve(cls).name
        role = f"The {'delete ' if on == 'delete' else ''}handler of {name} at receiver {self.name!r}"
        if on not in ("put", "delete"):
            raise TopologyError(f"{role} has on={brief(on)}; give 'put' or 'delete'.")
        if children_first and on != "delete":
            raise TopologyError(f"{role} has children_first=, which is about deletes; give that to the delete handler.")
        policy = self.policy.overridden(f"the handler of {name}", delivery, retry, defer, timeout)

        def attach(function: F) -> F:
            self._check_call(role, function, "messages" if batch else "key" if on == "delete" else "message")
            _attach(
                self.handlers, (name, on), Handler(function, batch, policy, children_first, bool(self.database)), role
            )
            return function

        return attach

    def table(self, cls: type, name: str, *, columns: Mapping[str, str] | None = None) -> None:
        """Keeps a row of the table for each object, by bulk upsert and delete. Implies `latest_wins`.

        `columns` maps a field to its column where the names differ. Other columns are left alone.
        """
        message_class = self.resolve(cls)
        role = f"The table of {message_class.name} at receiver {self.name!r}"
        _check_table(role, name, self.database)
        if self.database and (framework := self.database.framework):
            raise TopologyError(f"{role} would store values otherwise than the ORM of {framework} does; use a handler.")
        _attach(self.tables, message_class.name, TableMapping(message_class, name, dict(columns or {})), role)

    def exists(self, cls: type) -> Callable[[F], F]:
        """Declares `exists(key, ctx)`, which says whether a parent that never came by Restante is in the target."""
        name = self.resolve(cls).name

        def attach(function: F) -> F:
            role = f"exists({name}) at receiver {self.name!r}"
            self._check_call(role, function, "key")
            _attach(self.finders, name, function, role)
            return function

        return attach

    @property
    def handled(self) -> list[str]:
        """The classes that have a table or a handler here."""
        return list(dict.fromkeys([*self.tables, *(name for name, _ in self.handlers)]))

    def policy_for(self, name: str, on: str = "put") -> Policy:
        handler = self.handlers.get((name, on))
        return handler.policy if handler else self.policy
