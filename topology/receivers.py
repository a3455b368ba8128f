"""Receivers, with the handlers and tables that users attach to them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

from restante.topology.databases import Database
from restante.topology.errors import TopologyError, brief
from restante.topology.functions import F, Resolve, attach_once, check_table, checked_function, is_async
from restante.topology.policies import Defer, Delivery, Policy, Retry
from restante.topology.signatures import Takes
from restante.topology.tables import TableMapping

M = TypeVar("M")
DEFAULT_CONCURRENCY = 16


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
            attach_once(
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
        check_table(role, name, self.database)
        if self.database and (framework := self.database.framework):
            raise TopologyError(f"{role} would store values otherwise than the ORM of {framework} does; use a handler.")
        attach_once(self.tables, message_class.name, TableMapping(message_class, name, dict(columns or {})), role)

    def exists(self, cls: type) -> Callable[[F], F]:
        """Declares `exists(key, ctx)`, which says whether a parent that never came by Restante is in the target."""
        name = self.resolve(cls).name

        def attach(function: F) -> F:
            role = f"exists({name}) at receiver {self.name!r}"
            self._check_call(role, function, "key")
            attach_once(self.finders, name, function, role)
            return function

        return attach

    @property
    def handled(self) -> list[str]:
        """The classes that have a table or a handler here."""
        return list(dict.fromkeys([*self.tables, *(name for name, _ in self.handlers)]))

    def policy_for(self, name: str, on: str = "put") -> Policy:
        handler = self.handlers.get((name, on))
        return handler.policy if handler else self.policy
