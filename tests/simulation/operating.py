"""What an operator sees and does: `status`, `why`, `errors`, `resume --accept`, backups and restores."""

import shutil
from collections import Counter

from restante.runtime.operations import control
from restante.runtime.operations.review import Review, Selection
from restante.runtime.operations.status import StatusReader
from restante.runtime.operations.why import Why
from tests.simulation.target import read_rows
from tests.simulation.topology import AUDIT, MAIN

UNSETTLED = ("registered", "queued", "waiting", "retrying", "failed")


class Operator:
    def __init__(self, world):
        self._world = world
        self._cluster = world.cluster
        self._receivers = [MAIN, *([AUDIT] if "follow_ups" in world.config else [])]
        self._node = world.random.choice(world.cluster.nodes)  # whose folder is backed up
        self._backup = world.folder / "backup"
        self.has_seen_a_halt = False

    def statuses(self):
        return [StatusReader(exchange.context.app).read() for exchange in self._cluster.exchanges.values()]

    def unsettled(self):
        """By state, on all nodes. What a receiver that is away for good holds is left out."""
        counts = Counter()
        for status in self.statuses():
            receivers = [status.receivers[name] for name in self._receivers if name in status.receivers]
            for end in (*status.sources.values(), *receivers):
                for own in end.classes.values():
                    counts.update({state: own[state] for state in UNSETTLED})
        return +counts

    def why(self, obj):
        """The finding on an object's oldest unsettled message, if it has one."""
        context, config = self._cluster.receiving_context, self._world.config
        findings = Why(context).about(obj.name, context.codecs[obj.name].keys([config.key_of(obj.id)]), [MAIN])
        if "source_scope" in config:
            findings = [each for each in findings if each.title.endswith(config.source_of(obj))]
        return next((each for each in findings if each.state in UNSETTLED), None)

    def retry(self, error):
        context = self._cluster.receiving_context
        if count := Review(context).retry(Selection(context.app.endpoint_names(), error=error)):
            self._world.note("the operator retries {} that failed with {!r}", count, error)
        return count

    def lift_halts(self):
        context = self._cluster.receiving_context
        receivers = StatusReader(context.app).read().receivers
        halts = {name: halt for name in self._receivers if (halt := receivers[name].summary.halt)}
        if halts:
            self._world.note("the operator accepts {}", halts)
            self.has_seen_a_halt = True
            control.accept(context, Review(context), list(halts))
        return halts

    def _files(self):
        """Those that the run's kind of restore puts back."""
        folder = self._cluster.exchanges[self._node].context.folder
        pools = self._cluster.receiving_context.folder
        return {
            "folder": list(folder.store.glob("*.lmdb")),
            "node store": [folder.node],
            "pool": [pools.pool(MAIN), pools.report_store(MAIN)],
            "target": [],
        }[self._world.config.restored]

    def back_up(self):
        """A snapshot between two steps."""
        self._world.note("backup of the {} (if a node's: {})", self._world.config.restored, self._node)
        self._backup.mkdir()
        for path in self._files():
            shutil.copy(path, self._backup)
        self._world.target.back_up()

    def restore(self):
        world, files = self._world, self._files()
        world.note("restore")
        with world.stopped():
            for path in files:
                path.unlink()
                shutil.copy(self._backup / path.name, path)
            if world.config.restored == "target":
                world.target.restore()
            world.promises.note_restore(read_rows(world.target.db))
