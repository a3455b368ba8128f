"""Picks the connector for a database or a broker, and checks a topology against its databases."""

import importlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from restante.connectors.capture import Capture
from restante.connectors.outbox_feed import OutboxFeed
from restante.connectors.schema import BoundTable
from restante.connectors.sql_reader import SqlReader
from restante.connectors.table_feed import TableFeed, bind
from restante.runtime.bus import Bus
from restante.runtime.codec import Codecs
from restante.runtime.drafts import Drafter
from restante.runtime.site import Site
from restante.runtime.sql_outbox import reader_name
from restante.runtime.target import Target
from restante.topology.app import Topology
from restante.topology.brokers import RABBITMQ, Broker
from restante.topology.databases import SQLITE, Database
from restante.topology.endpoints import OUTBOX_FEED, TABLES_FEED, Feed, Receiver, Source
from restante.topology.errors import Unavailable, UsageError


def _imported(module: str, needed_by: object, extra: str) -> Any:
    try:
        return importlib.import_module(f"restante.connectors.{module}")
    except ImportError as error:
        raise UsageError(f"{needed_by} needs {error.name}; install Restante with the extra `{extra}`.") from None


def connector(database: Database) -> Any:
    """The package for the database. Each has a Reader, a Target, a Capture and `create`."""
    return _imported("sqlite" if database.dialect == SQLITE else "postgres", database, "postgres")


def broker_connector(broker: Broker) -> Any:
    """The module for the broker. Each has a Consumer."""
    return _imported(f"brokers.{broker.kind}", broker, broker.kind)


def open_reader(database: Database, *, writable: bool = False) -> SqlReader:
    return connector(database).Reader(database, writable=writable)  # type: ignore[no-any-return]


def open_target(receiver: Receiver, site: Site) -> Target:
    """It connects on first use."""
    assert receiver.database
    return connector(receiver.database).Target(receiver, site)  # type: ignore[no-any-return]


def capture_of(reader: SqlReader, topology: str, source: str) -> Capture:
    return connector(reader.database).Capture(reader, reader_name(topology, source))  # type: ignore[no-any-return]


def _is_followed(source: Source) -> bool:
    return any(mapping.is_followed for mapping in source.tables.values())


class Inlets:
    """A source's tables, outbox and brokers. Each connects on its first use, so only in the worker that pulls it."""

    def __init__(self, source: Source, codecs: Codecs) -> None:
        self.feeds: dict[str, Feed] = {}
        self.formers: dict[str, Callable[[Any], Any]] = {}
        self.snapshots: dict[str, Callable[[], Iterable[Any]]] = {}
        self._inlets: dict[str, Any] = {}  # one for each feed, since a feed may rest inside a transaction
        if source.database and source.tables:
            self._inlets[TABLES_FEED] = reader = open_reader(source.database, writable=_is_followed(source))
            tables = TableFeed(reader, capture_of(reader, codecs.app.name, source.name), source.tables, codecs)
            self.feeds[TABLES_FEED] = Feed(tables.pull, reader.poll_seconds if _is_followed(source) else 3600)
            self.formers = {name: partial(tables.form, name) for name in source.tables}
            self.snapshots = {name: partial(tables.keys, name) for name in source.tables}
        if source.database and source.has_outbox:
            self._inlets[OUTBOX_FEED] = reader = open_reader(source.database, writable=True)
            outbox = OutboxFeed(reader, codecs.app, source.name)
            self.feeds[OUTBOX_FEED] = Feed(outbox.pull, reader.poll_seconds)
        for name, listener in source.listeners.items():
            from restante.connectors.brokers.listening import Listening

            consumer = broker_connector(listener.broker).Consumer(listener, f"{codecs.app.name}/{source.name}")
            listening = Listening(consumer, name, listener, Drafter(codecs, source.name))
            self._inlets[name] = consumer
            self.feeds[name] = Feed(listening.pull, 1, consumer.has_caught_up, listener.broker.kind == RABBITMQ)

    def watched(self) -> list[int]:
        return [descriptor for inlet in self._inlets.values() for descriptor in inlet.watched()]

    def news(self) -> list[str]:
        return [name for name, inlet in self._inlets.items() if inlet.has_news()]

    def close(self) -> None:
        for inlet in self._inlets.values():
            inlet.close()


def open_bus(app: Topology) -> Bus:
    assert app.bus
    return _imported("brokers.nats_bus", app.bus, "nats").Bus(app.bus, app.name, app.node)  # type: ignore[no-any-return]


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
        if end.database:
            try:
                with open_reader(end.database) as reader:
                    tables = reader.tables()
                    if isinstance(end, Source):
                        bind(reader, end.tables)
            except Unavailable as outage:
                outages.append(str(outage))
                continue
            for mapping in end.tables.values() if isinstance(end, Receiver) else ():
                BoundTable(mapping, tables, end.database).for_writing()
    return outages


def install_capture(app: Topology) -> None:
    for source in app.sources.values():
        if source.database and _is_followed(source):
            try:
                with open_reader(source.database, writable=True) as reader:
                    bounds = [table.bound for table in bind(reader, source.tables)[0].values()]
                    capture_of(reader, app.name, source.name).install(bounds)
            except Unavailable:
                continue  # the feed says so, or goes on with the triggers that are there


def uninstall_capture(database: Database, topology: str, source: str) -> bool:
    """Returns whether there was anything to remove."""
    with open_reader(database, writable=True) as reader:
        return capture_of(reader, topology, source).uninstall()
