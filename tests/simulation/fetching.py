"""A run in which the receiver starts late, and fetches the parents that were made before. It has its own oracle."""

from collections import Counter, deque
from itertools import count

from restante import DELETED, Deletion, Unavailable
from tests.simulation.interrupts import require
from tests.simulation.model import CLASSES, children_in, parents_of
from tests.simulation.target import PASSING_FAULT, read_rows
from tests.simulation.world import World


class Source:
    """A row keeps its version until it changes, so a fetch and a message may bring the same."""

    def __init__(self, world, history):
        self._world = world
        self._config = world.config
        self._versions = count(1)
        self.rows, self.past = {}, {}  # by object, and by version
        self.changed, self.deleted = set(), set()  # since the receiver has been there
        self.reads = Counter()
        self.late_versions = set()
        self._late = []  # changes that the formers see already, and that are yet to be published
        self._lateness = world.random.choice((0, 0.5))
        before = world.random.randrange(len(history.bursts))
        for burst in history.bursts[:before]:
            for change in burst:
                self._make(*change)
        self.unpublished = deque(history.bursts[before:])

    def _make(self, obj, row):
        version = next(self._versions)
        self.rows[obj] = row = row and row._replace(version=version)
        self.past[version] = obj, row
        return version

    def publish(self, bursts):
        for _ in range(min(bursts, len(self.unpublished))):
            self._send_late()
            self._late = [self._make(*change) for change in self.unpublished.popleft()]
            if self.unpublished and self._world.random.random() < self._lateness:
                self._world.note("the source makes {}", [self.past[version] for version in self._late])
                self.late_versions.update(self._late)
            else:
                self._send_late()

    def _send_late(self):
        world, config = self._world, self._config
        with world.cluster.undisturbed():
            for version in self._late:
                obj, row = self.past[version]
                source = world.random.choice(config.sources) if "shared_scope" in config else config.source_of(obj)
                publisher, cls, key = world.cluster.publisher(source), CLASSES[obj.name], config.key_of(obj.id)
                self.changed.add(obj)
                self.deleted.update([] if row else [obj])
                if obj.name in config.formed:
                    world.note("{} registers {}", source, obj)
                    publisher.register(cls, key)
                else:
                    world.note("{} publishes {} {}", source, obj, row or "deleted")
                    publisher.publish(config.message_of(obj, row) if row else self._deletion(obj, version))
        self._late = []

    def _deletion(self, obj, version):
        return Deletion(CLASSES[obj.name], self._config.key_of(obj.id), version if "versions" in self._config else None)

    def former(self, name, source):
        world, config = self._world, self._config

        def form(key):
            obj = config.obj_of(name, key, source)
            if (
                world.cluster.is_rough
                and name not in config.formed
                and (luck := world.random.random()) < config.error_odds
            ):
                world.note("the former of {} raises", obj)
                raise Unavailable if luck < config.error_odds / 3 else OSError(PASSING_FAULT)
            self.reads[obj, source] += 1
            row, last = self.rows.get(obj), max((n for n, (own, _) in self.past.items() if own == obj), default=0)
            self.deleted.update([obj] if name in config.formed and obj in self.changed and not row else [])
            world.note("{} reads {} {}", source, obj, row)
            world.cluster.instant()
            return config.message_of(obj, row) if row else self._deletion(obj, last) if last else DELETED

        return form


class Oracle:
    """It hears from the handlers and the target what `Promises` does in other runs."""

    is_restored = False

    def __init__(self, world):
        self._world = world
        self._config = world.config
        self._source = world.application
        self._versions = {}  # by object: the last that took effect
        self._rows = {}
        self._has_cascaded = False

    def key_given(self, key, subject, content):
        if content:
            require(
                self._source.past.get(content.version) == (subject, content), 9, "{} {} never was", subject, content
            )

    def came_again(self, obj, is_announced):
        require(is_announced, 4, "{} came again unannounced", obj)

    def put_called(self, obj, row, missing):
        require(not missing or self._has_cascaded, 2, "{} {} came before {}", obj, row, missing)

    def parent_looked_up(self, obj, parent, found):
        require(found == repr(parent) or self._has_cascaded, 2, "{} found {} remembered as {}", obj, parent, found)

    def delete_began(self, obj, rows):
        """A source that names a delete before those of its children has no more promised than that."""
        if children := children_in(rows, obj):
            is_excused = "parent_first" in self._config or self._config.formed or all(map(self._was_hidden, children))
            require(is_excused, 2, "{} was deleted while {} refer to it", obj, children)
            self._has_cascaded = True

    def _was_hidden(self, obj):
        """A handler does not hear of a version that the filter leaves out, so its row stays as it was."""
        later = (row for n, (own, row) in self._source.past.items() if own == obj and n > self._versions.get(obj, 0))
        return obj.name in self._config.handled and any(row and not row.is_shown for row in later)

    def look(self):
        config, source = self._config, self._source
        if effects := self._world.target.new_effects():
            self._world.note("the target takes {}", effects)
        for obj, row in effects if not self._has_cascaded else ():
            if row:
                last = self._versions.get(obj, 0)
                require(row.is_shown or "filter" not in config, 9, "{} {} got through the filter", obj, row)
                require(row.version >= last, 3, "{} {} took effect after v{}", obj, row, last)
                require(row.version > last or self._may_repeat(obj, row), 4, "{} {} took effect twice", obj, row)
                require(obj in source.changed or self._is_a_parent(obj), 9, "nothing refers to {}", obj)
                self._versions[obj] = row.version
            elif not (obj.name in config.tables and "filter" in config):
                require(obj in source.deleted, 4, "{} was deleted, and no message asks for that", obj)

    def _may_repeat(self, obj, row):
        config, source = self._config, self._source
        if obj.name in config.tables or obj.name in config.formed or "clock_steps" in config:
            return True
        return row.version in source.late_versions and (
            source.deleted or ("errors" in config and config.may_skip(obj.name))
        )

    def _is_a_parent(self, obj):
        return any(obj in parents_of(*change) for change in self._source.past.values())

    def at_rest(self):
        world, config, source = self._world, self._config, self._source
        left, rows = world.operator.unsettled(), read_rows(world.target.db)
        stuck = {obj: finding for obj in source.rows if left and (finding := world.operator.why(obj))}
        sentences = [finding.sentence for finding in stuck.values()]
        require(left.keys() <= {"waiting", "failed"}, "of liveness", "{} never settle: {}", dict(left), sentences)
        for obj, finding in stuck.items():
            is_named = any(link.state == "failed" for link in (finding, *finding.chain))
            require(is_named, "of liveness", "{} waits for ever, and nothing has failed: {}", obj, sentences)
        # A handler gets every version, and so may get one whose parent has gone, or that closes a cycle.
        causes = {"tree", "loop", *["deletes"] * ("states" not in config)}
        may_stick = "filter" in config or (config.handled and causes & set(config.features))
        require(may_stick or not left, 5, "a valid history is held up: {}", sentences)
        for obj, row in source.rows.items() if not self._has_cascaded else ():
            if obj not in stuck and (obj in rows or obj in source.changed) and (not row or row.is_shown):
                require(
                    rows.get(obj) == row, 9, "the target has {} as {}, and the source as {}", obj, rows.get(obj), row
                )
        if not {"kills", "link", "deletes", "clock_steps", "filter", "formers", "versions"} & set(config.features):
            require(max(source.reads.values(), default=0) <= 1, 4, "a parent was read twice: {}", source.reads)


class FetchingWorld(World):
    new_application = Source

    def new_oracle(self):
        return Oracle(self)

    def run(self):
        self.note("the source has {}", dict(self.application.rows))
        super().run()

    def check_on_the_way(self):
        """How many messages there should be depends on what has been fetched, so there is no count to check."""

    def check_at_rest(self):
        self.promises.at_rest()
