"""A stage's surroundings: the topology, the stores, the connectors and the clock."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from restante.runtime.ledger.ledger import Observer
from restante.runtime.messages.codec import Codecs
from restante.runtime.ports.bus import Bus
from restante.runtime.ports.source import SourceDriver
from restante.runtime.ports.target import Target
from restante.runtime.processes.threads import Threads
from restante.runtime.scheduling.layout import Layout
from restante.runtime.scheduling.pool import Worker
from restante.runtime.store import opening
from restante.runtime.store.folder import Folder
from restante.runtime.store.lmdb_file import LmdbFile
from restante.topology.app import Topology
from restante.topology.receivers import Receiver
from restante.topology.sources import Source

if TYPE_CHECKING:
    from restante.runtime.telemetry.recorder import Recorder


@dataclass
class NodeContext:
    """In a cluster each process has its own; the testing kit has one for all."""

    app: Topology
    folder: Folder
    open_target: Callable[[Receiver, "NodeContext"], Target]
    open_source: Callable[[Source, "NodeContext"], SourceDriver]
    open_bus: Callable[[Topology], Bus]
    clock: Callable[[], float] = time.time
    is_worker: bool = False  # others open a store without its write lock, which a suspended process may hold
    polls_databases: bool = True  # the testing kit stops that while it knows that nobody writes to them
    is_durable: bool = True  # whether commits wait for the disk
    wait_for: Callable[[Worker], object] = lambda worker: time.sleep(0.005)  # gives it a moment to take a step
    on_error: Callable[[BaseException], None] = lambda error: None  # hears what users' code raises
    recorder: "Recorder | None" = None  # of spans and metrics, if the environment asks for either
    observers: dict[str, Observer] = field(default_factory=dict)  # by receiver, for the testing kit
    threads: Threads = field(default_factory=Threads)
    files: dict[Any, LmdbFile] = field(default_factory=dict)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.app)

    @cached_property
    def codecs(self) -> Codecs:
        return Codecs(self.app)

    @property
    def node(self) -> LmdbFile:
        return self._file("node", lambda: opening.open_node(self.folder, self.app.max_bytes, durable=self.is_durable))

    def pool(self, receiver: str) -> LmdbFile:
        return self._file(
            ("pool", receiver),
            lambda: opening.open_pool(self.folder.pool(receiver), self.app.max_bytes, durable=self.is_durable),
        )

    def report_store(self, receiver: str) -> LmdbFile:
        return self._file(
            ("reports", receiver),
            lambda: opening.open_report_store(self.folder.report_store(receiver), durable=self.is_durable),
        )

    def _file(self, key: Any, open_file: Callable[[], LmdbFile]) -> LmdbFile:
        if key not in self.files:
            file = open_file()
            if self.is_worker:
                # A writer that was killed just after its commit leaves readers one commit behind until the next write.
                # Its successor would go on from that older state.
                with file.write(is_repeatable=True):
                    pass
            self.files[key] = file
        return self.files[key]
