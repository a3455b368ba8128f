"""Sources and receivers, with the functions that users attach to them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from restante.topology.classes import MessageClass, checked_name
from restante.topology.databases import Database
from restante.topology.errors import TopologyError, brief
from restante.topology.policies import Defer, Delivery, Policy, Retry, seconds
from restante.topology.tables import TableMapping

F = TypeVar("F", bound=Callable[..., Any])
TABLES_FEED, OUTBOX_FEED = "restante.tables", "restante.outbox"
Resolve = Callable[[type | str], MessageClass]


def checked_function(role: str, function: Any, *parameters: str) -> None:
    """Refuses a function that could not be called as `function(*parameters)`."""
    wanted = f"def {getattr(function, '__name__', 'function')}({', '.join(parameters)})"
    if not callable(function):
        raise TopologyError(f"{role} is {brief(function)}; give a function, `{wanted}`.")
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise TopologyError(f"{role} is `async def`, which is not supported; write `{wanted}`.")
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        raise TopologyError(f"{role} takes {inspect.signature(function)}; write `{wanted}`.") from None


def _attach(registry: dict[Any, Any], slot: Any, value: Any, role: str) -> None:
    if slot in registry:
        raise TopologyError(f"{role} is declared twice; keep one.")
    registry[slot] = value


def _check_table(role: str, name: object, database: Database | None) -> None:
    if database is None:
        raise TopologyError(f"{role} needs a database; add database=URL where that is declared.")
    if not isinstance(name, str) or not name:
        raise TopologyError(f"{role} is {brief(name)}; give the table's name.")


@dataclass(frozen=True)
class Feed:
    pull: Callable[[Any], Any]
    every: float


@dataclass(eq=False)
class Source:
    """A system that messages come from. Made by `Topology.source`."""

    name: str
    database: Database | None
    workers: int
    resolve: Resolve = field(repr=False)
    formers: dict[str, Callable[[Any], Any]] = field(default_factory=dict)
    feeds: dict[str, Feed] = field(default_factory=dict)
    tables: dict[str, TableMapping] = field(default_factory=dict)
    has_outbox: bool = True

    @property
    def formed(self) -> list[str]:
        """The classes whose keys can be registered."""
        return [*self.formers, *self.tables]

    @property
    def feed_names(self) -> list[str]:
        """Restante's own first. A feed's position decides its worker."""
        own = [TABLES_FEED] * bool(self.tables) + [OUTBOX_FEED] * bool(self.database and self.has_outbox)
        return [*own, *self.feeds]

    def table(
        self, cls: type, name: str, *, columns: Mapping[str, str] | None = None, ignore: Sequence[str] = ()
    ) -> None:
        """Publishes a table's rows, and then each change to them, which capture triggers register.

        `columns` maps a field to its column where the names differ. A column with no field must be listed in `ignore`,
        so that a new one is never dropped unnoticed.
        """
        message_class = self.resolve(cls)
        role = f"The table of {message_class.name} at source {self.name!r}"
        _check_table(role, name, self.database)
        ignored = (ignore,) if isinstance(ignore, str) else tuple(ignore)
        _attach(self.tables, message_class.name, TableMapping(message_class, name, dict(columns or {}), ignored), role)

    def former(self, cls: type) -> Callable[[F], F]:
        """Declares `form(key)`, which returns the object's current message, or `DELETED`, for a registered key."""
        name = self.resolve(cls).name

        def attach(function: F) -> F:
            role = f"The former of {name} at source {self.name!r}"
            checked_function(role, function, "key")
            _attach(self.formers, name, function, role)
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


@dataclass(frozen=True)
class Handler:
    function: Callable[[Any, Any], Any]
    batch: bool
    policy: Policy


@dataclass(eq=False)
class Receiver:
    """A system that messages are applied to. Made by `Topology.receiver`."""

    name: str
    database: Database | None
    workers: int
    policy: Policy
    resolve: Resolve = field(repr=False)
    handlers: dict[tuple[str, str], Handler] = field(default_factory=dict)
    tables: dict[str, TableMapping] = field(default_factory=dict)
    finders: dict[str, Callable[[Any, Any], bool]] = field(default_factory=dict)

    def handler(
        self,
        cls: type,
        *,
        on: Literal["put", "delete"] = "put",
        batch: bool = False,
        delivery: Delivery | None = None,
        retry: Retry | Sequence[Retry] | None = None,
        defer: Defer | None = None,
        timeout: float | None = None,
    ) -> Callable[[F], F]:
        """Declares `handle(message, ctx)`. With `on="delete"` it gets the key, and with `batch=True` a list.

        Policies that are left out are the receiver's.
        """
        name = self.resolve(cls).name
        role = f"The {'delete ' if on == 'delete' else ''}handler of {name} at receiver {self.name!r}"
        if on not in ("put", "delete"):
            raise TopologyError(f"{role} has on={brief(on)}; give 'put' or 'delete'.")
        policy = self.policy.overridden(f"the handler of {name}", delivery, retry, defer, timeout)

        def attach(function: F) -> F:
            checked_function(role, function, "messages" if batch else "key" if on == "delete" else "message", "ctx")
            if inspect.isgeneratorfunction(function):
                raise TopologyError(f"{role} has a `yield`, so a call would do nothing; remove it.")
            _attach(self.handlers, (name, on), Handler(function, batch, policy), role)
            return function

        return attach

    def table(self, cls: type, name: str, *, columns: Mapping[str, str] | None = None) -> None:
        """Keeps a row of the table for each object, by bulk upsert and delete. Implies `latest_wins`.

        `columns` maps a field to its column where the names differ. Other columns are left alone.
        """
        message_class = self.resolve(cls)
        role = f"The table of {message_class.name} at receiver {self.name!r}"
        _check_table(role, name, self.database)
        _attach(self.tables, message_class.name, TableMapping(message_class, name, dict(columns or {})), role)

    def exists(self, cls: type) -> Callable[[F], F]:
        """Declares `exists(key, ctx)`, which says whether a parent that never came by Restante is in the target."""
        name = self.resolve(cls).name

        def attach(function: F) -> F:
            role = f"exists({name}) at receiver {self.name!r}"
            checked_function(role, function, "key", "ctx")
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
