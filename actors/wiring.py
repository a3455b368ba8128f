"""Builds the stage that a worker runs. The cluster and the testing kit both do it here."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from restante.connectors.opening import (
    SourceConnections,
    check_brokers,
    check_databases,
    install_capture,
    open_bus,
    open_target,
)
from restante.runtime.operations import calendars
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling import pool
from restante.runtime.scheduling.pool import Worker
from restante.runtime.stages.base import Stage
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.deferral import Deferral, check_scopes, name_pool
from restante.runtime.stages.formation.stage import Formation
from restante.runtime.stages.link.stage import Link
from restante.runtime.stages.processing.stage import Processing
from restante.runtime.stages.receiving import Receiving
from restante.runtime.stages.routing import Routing
from restante.runtime.stages.sending import Sending
from restante.runtime.store import node, schedule_restores
from restante.runtime.store.file_locks import WriteLock
from restante.runtime.store.folder import Folder
from restante.topology.app import Topology
from restante.topology.validation import validate

_STAGES: dict[str, type[Stage]] = {
    pool.FORMATION: Formation,
    pool.SENDING: Sending,
    pool.ROUTING: Routing,
    pool.LINK: Link,
    pool.RECEIVING: Receiving,
    pool.DEFERRAL: Deferral,
    pool.PROCESSING: Processing,
}


def check(app: Topology) -> None:
    """Raises for all that can be known to be wrong before a process starts."""
    validate(app)
    check_brokers(app)
    check_databases(app)


def context_of(app: Topology) -> NodeContext:
    return NodeContext(app, Folder(app.data_dir), open_target, SourceConnections, open_bus)


def prepared_context(app: Topology) -> NodeContext:
    """For operating on the stores, with or without a cluster."""
    context = context_of(app)
    context.folder.prepare()
    node.claim(context.node, app)
    return context


def prepare(context: NodeContext) -> None:
    """Sets up the stores and the sources' change capture, before any worker starts."""
    node.claim(context.node, context.app.name)
    schedule_restores.notice(context.node, context.clock())
    calendars.forget_undeclared(context)
    for receiver in context.app.receivers:
        check_scopes(context, receiver)
        name_pool(context, receiver)
        # This makes the store's lock file now. On a full disk, a worker that made it would die of SIGBUS.
        context.report_store(receiver).clear_dead_readers()
    install_capture(context.app)


@contextmanager
def _without_deadline(heartbeat: Heartbeat) -> Iterator[None]:
    """Lifts the deadline while a worker waits for another's write lock. A call of users' code keeps its timeout."""
    if heartbeat.is_in_call or threading.current_thread() is not threading.main_thread():
        yield
        return
    heartbeat.beat(math.inf)
    try:
        yield
    finally:
        heartbeat.beat()


def build_stage(context: NodeContext, worker: Worker, heartbeat: Heartbeat) -> Stage:
    WriteLock.waiting = partial(_without_deadline, heartbeat)
    context.is_worker = True
    return _STAGES[worker.stage](context, worker, heartbeat)
