"""Picks the connector for a database or a broker, and checks a topology against its databases."""

import importlib
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial
from types import ModuleType
from typing import Any

from restante.connectors.calendars import Calendars
from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.capture.base import Capture, log_name
from restante.connectors.sql.capture.source_tables import bind
from restante.connectors.sql.capture.table_feed import TableFeed
from restante.connectors.sql.dialect import Dialect, dialect_of
from restante.connectors.sql.outbox.feed import OutboxFeed
from restante.connectors.sql.reader import RequiredRights, SqlReader
from restante.connectors.sql.target import SyncTarget
from restante.runtime.faults.logs import log
from restante.runtime.messages.drafts import Drafter
from restante.runtime.operations.published_rows import StoredPublishedRows
from restante.runtime.ports.bus import Bus
from restante.runtime.ports.source import TableFormer
from restante.runtime.publishing.sql_outbox import POSITIONS, reader_name
from restante.runtime.stages.context import NodeContext
from restante.topology.app import Topology
from restante.topology.brokers import RABBITMQ, Broker
from restante.topology.databases import REGISTRY, Database
from restante.topology.errors import TopologyError, Unavailable, UsageError
from restante.topology.files import files_feed
from restante.topology.receivers import Receiver
from restante.topology.sources import OUTBOX_FEED, TABLES_FEED, Feed, Source
from restante.topology.tables import CaptureKind


def _imported(module: str, needed_by: object, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"{needed_by} needs {error.name}; install Restante with the extra `{extra}`.") from None


def connector(database: Database) -> Dialect:
    """The database's dialect. Raises UsageError if its driver is not installed."""
    registration = REGISTRY[database.dialect]
    _imported(registration.driver, database, registration.extra)
    return dialect_of(database)


def broker_connector(broker: Broker) -> ModuleType:
    """The module for the broker. Each has a Consumer."""
    return _imported(f"restante.connectors.brokers.{broker.kind}", broker, broker.kind)


def open_reader(database: Database, *, writable: bool = False) -> SqlReader:
    return connector(database).reader(database, writable=writable)


def open_target(receiver: Receiver, context: NodeContext) -> SyncTarget:
    """It connects on first use."""
    assert receiver.database
    dialect = connector(receiver.database)
    return (dialect.django_target if receiver.database.framework else dialect.target)(receiver, context)


def capture_of(reader: SqlReader, topology: str, source: str, kind: str = "") -> Capture:
    return capture_named(reader, log_name(reader_name(topology, source)), kind)


def capture_named(reader: SqlReader, name: str, kind: str = "") -> Capture:
    dialect = connector(reader.database)
    if kind == CaptureKind.LOG and not dialect.has_readable_log:
        raise UsageError(f"{reader.database} has no log that changes can be captured from; ask for triggers instead.")
    return dialect.capture(reader, name, kind)


def capture_logs(reader: SqlReader) -> list[str]:
    return connector(reader.database).capture_logs(reader)


def _is_followed(source: Source) -> bool:
    return any(mapping.is_followed for mapping in source.tables.values())


def _is_sync(end: Source | Receiver) -> bool:
    """Whether it is an end of a sync, whose tables were checked when it was planned and may change at any time."""
    return any(mapping.mirror for mapping in end.tables.values())


class SourceConnections:
    """A source's built-in feeds. Each connects on its first use, so only in the worker that pulls it."""

    def __init__(self, source: Source, context: NodeContext) -> None:
        codecs = context.codecs
        self.feeds: dict[str, Feed] = {}
        self.formers: dict[str, TableFormer] = {}
        self.snapshots: dict[str, Callable[[], Iterable[Any]]] = {}
        self._readers: list[SqlReader] = []  # one for each feed, since a feed may rest inside a transaction
        self._consumers: dict[str, Any] = {}
        self._tables: TableFeed | None = None
        if source.database and source.tables:
            reader = self._open(source.database, writable=_is_followed(source))
            capture = (
                capture_of(reader, context.app.name, source.name, source.capture) if _is_followed(source) else None
            )
            if capture and not context.is_durable:  # in a test, whose clock does not wait for news to arrive
                capture.poll_exactly()
            mirror = next(iter(source.tables.values())).mirror
            target = self._open(mirror.target) if mirror else None
            recall, writer = (
                StoredPublishedRows(context, source.name),
                partial(_sync_target, context) if mirror else None,
            )
            self._tables = tables = TableFeed(reader, capture, target, source.tables, codecs, recall, writer)
            self.feeds[TABLES_FEED] = Feed(
                tables.pull,
                reader.poll_seconds,
                tables.has_caught_up,
                problems=tables.problems,
                reads_to_the_end=True,
                pause=tables.pause,
                state=tables.state,
            )
            self.formers = {name: partial(tables.lookups.form, name) for name in source.tables}
            self.snapshots = {name: partial(tables.lookups.keys, name) for name in source.tables}
        for name in source.drops:
            from restante.connectors.folders.feed import DroppedFiles

            files = DroppedFiles(context, source, name)
            self.feeds[files_feed(name)] = Feed(
                files.pull, 1, files.has_caught_up, problems=files.problems, pause=files.pause
            )
        if source.database and source.has_outbox:
            reader = self._open(source.database, writable=True)
            outbox = OutboxFeed(reader, connector(source.database).outbox_log, context.app, source.name)
            self.feeds[OUTBOX_FEED] = Feed(
                outbox.pull, reader.poll_seconds, outbox.full_checks.has_caught_up, reads_to_the_end=True
            )
        for name, listener in source.listeners.items():
            from restante.connectors.brokers.listening import Listening

            consumer = broker_connector(listener.broker).Consumer(listener, f"{codecs.app.name}/{source.name}")
            listening = Listening(consumer, name, listener, Drafter(codecs, source.name), context.node)
            self._consumers[name] = consumer
            self.feeds[name] = Feed(listening.pull, 1, consumer.has_caught_up, listener.broker.kind == RABBITMQ)
        self._calendars = Calendars(context, source)
        self.feeds |= self._calendars.feeds

    def _open(self, database: Database, *, writable: bool = False) -> SqlReader:
        self._readers.append(reader := open_reader(database, writable=writable))
        return reader

    def _announcing(self) -> dict[str, Any]:
        return {**self._consumers, TABLES_FEED: self._tables} if self._tables else self._consumers

    def watched(self) -> list[int]:
        return [descriptor for each in self._announcing().values() for descriptor in each.watched()]

    def news(self) -> list[str]:
        return [name for name, each in self._announcing().items() if each.has_news()] + self._calendars.news()

    def close(self) -> None:
        for connection in [*self._announcing().values(), *self._readers]:
            connection.close()


def _sync_target(context: NodeContext) -> SyncTarget:
    (receiver,) = context.app.receivers.values()
    return open_target(receiver, context)


def open_bus(app: Topology) -> Bus:
    assert app.bus
    bus: Bus = _imported("restante.connectors.brokers.nats_bus", app.bus, "nats").Bus(app.bus, app.name, app.node)
    return bus


def check_brokers(app: Topology) -> None:
    """Refuses a broker whose client is not installed."""
    listened = [listener.broker for source in app.sources.values() for listener in source.listeners.values()]
    for broker in filter(None, [app.bus, *listened]):
        broker_connector(broker)


def check_databases(app: Topology) -> list[str]:
    """Refuses a wrong URL, and a table or column that is not there. Returns the outages that kept it from looking."""
    outages = []
    ends: list[Source | Receiver] = [*app.sources.values(), *app.receivers.values()]
    for end in ends:
        if end.database and end.database.framework:
            end.database.framework.check(end.database)
        if end.database and not _is_sync(end):
            try:
                with open_reader(end.database) as reader:
                    tables = reader.tables()
                    if isinstance(end, Source):
                        for mapping in end.tables.values():
                            bind(mapping, end.tables, tables, reader)
            except Unavailable as outage:
                outages.append(str(outage))
                continue
            for mapping in end.tables.values() if isinstance(end, Receiver) else ():
                BoundTable(mapping, tables, reader).for_writing()
    return outages


def install_capture(app: Topology, *, of_sync: bool = False) -> list[str]:
    """Installs the capture of a topology's sources, or with `of_sync` that of a sync. Returns its descriptions.

    A sync does this once, and not for each cluster that it starts. The feed mends the capture after a migration.
    """
    descriptions = []
    for source in app.sources.values():
        if source.database and _is_followed(source) and _is_sync(source) == of_sync:
            with (
                suppress(Unavailable, TopologyError) if of_sync else suppress(Unavailable),
                open_reader(source.database, writable=True) as reader,
            ):
                tables, capture = reader.tables(), capture_of(reader, app.name, source.name, source.capture)
                bounds = [bind(mapping, source.tables, tables, reader) for mapping in source.tables.values()]
                own = [bound.table for bound in bounds]
                require_rights(reader, RequiredRights(own, ["SELECT"], own, own_table=POSITIONS))
                with closing(capture):
                    capture.install(bounds)
                    descriptions.append(capture.description())
                    for text in capture.warnings():
                        log.warning("%s", text)
    return descriptions


def release_logs(app: Topology) -> None:
    """For a data folder that is thrown away: removes each capture for which a server would keep its log."""
    for source in app.sources.values():
        if source.database and _is_followed(source):
            with suppress(Unavailable, UsageError), open_reader(source.database, writable=True) as reader:
                if (capture := capture_of(reader, app.name, source.name)).retained_bytes() is not None:
                    capture.uninstall()


def require_rights(reader: SqlReader, needs: RequiredRights) -> None:
    if statements := reader.lacking(needs):
        raise UsageError(
            f"Restante lacks rights in {reader.database}. Have an administrator run there:\n"
            + "\n".join(f"  {statement};" for statement in statements)
        )


def uninstall_capture(database: Database, topology: str, source: str) -> list[str]:
    """Returns what it has removed."""
    with open_reader(database, writable=True) as reader:
        return capture_of(reader, topology, source).uninstall()
