"""The program that publishes a history, and its formers."""

from collections import deque
from itertools import count, groupby

from restante import DELETED, Deletion
from tests.simulation.model import CLASSES, Change


class Application:
    def __init__(self, world, history):
        self._world = world
        self._config = world.config
        self._versions = count(1)
        self.rows = dict(history.old_rows)
        self.unpublished = deque(history.bursts)

    def publish(self, bursts):
        """Publishes so many bursts, in as few calls as their sources allow."""
        taken = [self.unpublished.popleft() for _ in range(min(bursts, len(self.unpublished)))]
        changes = [(self._source_of(change.obj), change) for burst in taken for change in burst]
        calls = [
            (source, is_formed, [change for _, change in run])
            for (source, is_formed), run in groupby(changes, lambda pair: (pair[0], self._is_formed(pair[1])))
        ]
        with self._world.cluster.undisturbed():
            published = [self._call(*call) for call in calls]
        # Across the link, what a later call accepts may still be on its way when the receiver acts.
        for burst in published if "link" in self._config else [[change for call in published for change in call]]:
            self._world.accepted.add_burst(burst)

    def _source_of(self, obj):
        config = self._config
        return self._world.random.choice(config.sources) if "shared_scope" in config else config.source_of(obj)

    def _is_formed(self, change):
        return change.obj.name in self._config.formed

    def _call(self, source, is_formed, changes):
        """Returns the messages that it had accepted."""
        world, publisher = self._world, self._world.cluster.publisher(source)
        self.rows.update(changes)
        if is_formed:
            for obj, _ in changes:
                world.note("{} registers {}", source, obj)
                publisher.register(CLASSES[obj.name], self._config.key_of(obj.id))
            return []
        changes = [self._versioned(*change) for change in changes]
        world.note("{} publishes {}", source, changes)
        publisher.publish_many([self._message(*change) for change in changes])
        return changes

    def _versioned(self, obj, row):
        return Change(obj, row and row._replace(version=next(self._versions)))

    def _message(self, obj, row):
        return self._config.message_of(obj, row) if row else Deletion(CLASSES[obj.name], self._config.key_of(obj.id))

    def former(self, name, source):
        world = self._world

        def form(key):
            obj = self._config.obj_of(name, key, source)
            change = self._versioned(obj, self.rows.get(obj))
            world.cluster.at_next_commit(self._accept_formed, change)
            world.cluster.instant()
            return self._message(*change) if change.row else DELETED

        return form

    def _accept_formed(self, changes):
        self._world.note("formed {}", changes)
        self._world.accepted.add_burst(changes)
