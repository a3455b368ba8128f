"""Builds the stage that a worker runs. The cluster and the testing kit both do it here."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from restante.connectors.opening import (
    Inlets,
    check_brokers,
    check_databases,
    install_capture,
    open_bus,
    open_target,
)
from restante.runtime.folder import Folder
from restante.runtime.rules import pool
from restante.runtime.rules.pool import Worker
from restante.runtime.site import Site
from restante.runtime.slot import Slot
from restante.runtime.stages.base import Stage
from restante.runtime.stages.deferral import Deferral, check_scopes, name_pool
from restante.runtime.stages.formation import Formation
from restante.runtime.stages.link import Link
from restante.runtime.stages.processing import Processing
from restante.runtime.stages.receiving import Receiving
from restante.runtime.stages.routing import Routing
from restante.runtime.stages.sending import Sending
from restante.runtime.store import node
from restante.runtime.store.file_locks import WriteLock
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
    """All that can be known to be wrong before a process starts."""
    validate(app)
    check_brokers(app)
    check_databases(app)


def site_of(app: Topology) -> Site:
    return Site(app, Folder(app.data_dir), open_target, Inlets, open_bus)


def prepared_site(app: Topology) -> Site:
    """For operating on the stores, with or without a cluster."""
    site = site_of(app)
    site.folder.prepare()
    node.claim(site.node, app)
    return site


def prepare(site: Site) -> None:
    node.claim(site.node, site.app.name)
    for receiver in site.app.receivers:
        check_scopes(site, receiver)
        name_pool(site, receiver)
        site.desk(receiver).clear_dead_readers()  # made now: on a full disk, a new lock file would fault its worker
    install_capture(site.app)


@contextmanager
def _excused(slot: Slot) -> Iterator[None]:
    """A worker that waits for another process's write lock does not hang. A call of users' code keeps its timeout."""
    if slot.is_in_call or threading.current_thread() is not threading.main_thread():
        yield
        return
    slot.beat(math.inf)
    try:
        yield
    finally:
        slot.beat()


def build_stage(site: Site, worker: Worker, slot: Slot) -> Stage:
    WriteLock.waiting = partial(_excused, slot)
    site.is_worker = True
    return _STAGES[worker.stage](site, worker, slot)
