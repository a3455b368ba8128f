"""What every part of a SQL target stands on: its connection, its bound tables, and the meaning of its errors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.column_types import TypeSystem
from restante.connectors.sql.schema import Table
from restante.runtime.faults.calling import leaves
from restante.runtime.ports.target import Callback, Fault, KeyClash, UnfitValue, WrongParent
from restante.topology.errors import Reject, TopologyError
from restante.topology.receivers import Receiver
from restante.topology.tables import TableMapping

_NOBODYS_FAULT = (Fault.OUTAGE, Fault.CONFLICT, Fault.LOCKED)  # these mean the same however they are wrapped


class EngineSettings(NamedTuple):
    """What SQLAlchemy's `create_engine` needs in order to work on a target's connection."""

    url: str
    options: Mapping[str, object]


class TargetBase(ABC):
    types: TypeSystem
    engine: EngineSettings
    has_dear_savepoints = False

    def __init__(self, receiver: Receiver) -> None:
        assert receiver.database
        self.receiver = receiver
        self.database = receiver.database
        self._tables: dict[str, Table] | None = None
        self._bound: dict[str, BoundTable] = {}
        self._sessions: Any = None
        self._async_sessions: Any = None
        self._connect_error: BaseException | None = None
        self.db: Any = None

    @abstractmethod
    def reflect(self) -> dict[str, Table]: ...

    @abstractmethod
    def own_fault(self, error: BaseException) -> Fault | None:
        """None for an error that this target's connection did not raise."""

    def fault(self, error: BaseException) -> Fault:
        if isinstance(error, WrongParent | KeyClash):
            return Fault.REFERENCE if isinstance(error, WrongParent) else Fault.UNIQUE
        if isinstance(error, UnfitValue | TopologyError):
            return Fault.REFUSED
        if isinstance(error, BaseExceptionGroup):
            return next((fault for fault in map(self.fault, leaves(error)) if fault in _NOBODYS_FAULT), Fault.OTHER)
        seen: BaseException | None = error
        for _ in range(10):  # a handler or its library may have wrapped the driver's error
            if seen is None:
                break
            if fault := Fault.OUTAGE if seen is self._connect_error else self.own_fault(seen):
                return fault if seen is error or fault in _NOBODYS_FAULT else Fault.OTHER
            seen = seen.__cause__ or seen.__context__
        return Fault.OTHER

    def forget_schema(self) -> None:
        self._tables, self._bound = None, {}

    def bound(self, mapping: TableMapping) -> BoundTable:
        name = mapping.message_class.name
        if name not in self._bound:
            tables, self._tables = self._tables or self.reflect(), None  # a failure makes it reflect again
            self._bound[name] = BoundTable(mapping, tables, self).for_writing()
            self._tables = tables
        return self._bound[name]

    def wrapped(self, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return function

    def async_db(self) -> AbstractAsyncContextManager[Any]:
        raise NotImplementedError

    def take_callbacks(self) -> Sequence[Callback]:
        return ()

    def async_session(self, db: Any) -> Any:
        try:
            from restante.connectors.sql.async_sessions import AsyncSessions
        except ImportError:
            raise Reject("An async ctx.session needs sqlalchemy[asyncio]; install it, and retry.") from None
        self._async_sessions = self._async_sessions or AsyncSessions(self.engine.url, self.engine.options)
        return self._async_sessions.open(db)

    def session(self) -> Any:
        try:
            from restante.connectors.sql.sessions import Sessions
        except ImportError:
            raise Reject("ctx.session needs SQLAlchemy; install it, and retry.") from None
        if self._sessions is None or self._sessions.connection is not self.db:
            self._sessions = Sessions(self.engine.url, self.engine.options, self.db)
        return self._sessions.open()
