"""What an operator sees and does: `status`, `why`, `errors`, `resume --accept`, `compact`, `forget` and backups."""

import shutil
from collections import Counter

from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.operations import control
from restante.runtime.operations.cleaning import Cleaning
from restante.runtime.operations.failures import Selection
from restante.runtime.operations.forgetting import procedure
from restante.runtime.operations.review import Review
from restante.runtime.operations.status import StatusReader
from restante.runtime.operations.why import Why
from restante.topology.errors import RestanteError
from tests.simulation.interrupts import require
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
        self.stop_cleaning()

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

    def clean(self):
        """Goes on with a cleaning until it has to wait for a receiver, or begins the next."""
        if next(self._cleaning, None) is None:
            node = self._world.random.choice(self._cluster.nodes)
            self._world.note("a cleaning of {} begins", node)
            self._cleaning = Cleaning(self._cluster.exchanges[node].context, is_stopped=False).of_all()

    def stop_cleaning(self):
        self._cleaning = iter(())

    def forget(self):
        """An invite has no children, so its record only orders its parents' deletes. Those must keep their order."""
        world, context, config = self._world, self._cluster.receiving_context, self._world.config
        with world.stopped():
            for obj in [obj for obj in world.accepted.of_object if obj.name == "Invite"][:4]:
                (key,) = context.codecs[obj.name].keys([config.key_of(obj.id)])
                object_id = ObjectId.of(obj.name, key, config.source_of(obj) if "source_scope" in config else None)
                try:
                    done = procedure.forget(context, [object_id], lambda costs: None)
                except RestanteError as refusal:
                    require("cannot be forgotten yet" in str(refusal), "of forget", "{}", refusal)
                    continue
                world.note("{} is forgotten: {}", obj, done.costs)
                # The other source's invite with that number has its title as its memo.
                left = [each for each in done.remains if not ("source_scope" in config and "in memos" in each)]
                require(not left, "of forget", "{} is left in {}", obj, left)
            for file in context.files.values():
                file.close()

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
