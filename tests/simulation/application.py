"""The program that publishes a history, and its formers."""

from collections import deque
from itertools import count, groupby

from restante import DELETED, Deletion
from tests.simulation.model import CLASSES, Change, Event, Row


class Application:
    def __init__(self, world, history):
        self._world = world
        self._config = world.config
        self._versions = count(1)
        self.rows = dict(history.old_rows)
        self.unpublished = deque(history.bursts)
        self._events = []  # that were published directly
        if "shuffled" in self._config:
            self._shuffle()

    def _shuffle(self):
        """All changes happen at the start. The oracle hears of them in order, and the receiver does not."""
        events = [self._event(*change) for burst in self.unpublished for change in burst]
        for event in events:
            self._world.accepted.expect([event.change])
        self.rows.update(change for burst in self.unpublished for change in burst)
        random, reach = self._world.random, self._world.random.choice((3, 10, 100))
        self.unpublished = deque(
            [each] for each in sorted(events, key=lambda each: each.version + reach * random.random())
        )

    def publish(self, bursts):
        """Publishes so many bursts, in as few calls as their sources allow."""
        if "stale" in self._config:
            self._send_stale()
        taken = [self.unpublished.popleft() for _ in range(min(bursts, len(self.unpublished)))]
        if "shuffled" in self._config:
            self._send([event for (event,) in taken])
            return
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
        if "versions" in self._config:
            # At a handler, what the filter leaves out supersedes nothing.
            tables = self._config.tables
            newest = {
                obj: version for (obj, row), version in self._events if not row or row.is_shown or obj.name in tables
            }
            old = [event for event in self._events if event.version < newest.get(event.change.obj, 0)]
            self._send(self._world.random.sample(old, min(len(old), 2)))

    def _send_stale(self):
        """Of these, only the table knows that they are old."""
        random, events = self._world.random, []
        for obj, row in self._world.old_rows.items():
            if obj.name in self._config.tables and random.random() < 0.3:
                version = -random.randrange(1, 9)
                puts = [row._replace(version=version), Row(version, is_shown=obj.name not in self._config.filtered)]
                events.append(Event(Change(obj, random.choice([*puts, None])), version))
        self._send(events)

    def _send(self, events):
        """For events whose place in their objects' histories the oracle knows already."""
        world = self._world
        for source, run in groupby(events, lambda event: self._source_of(event.change.obj)):
            world.note("{} publishes {}, out of order", source, run := list(run))
            with world.cluster.undisturbed():
                world.cluster.publisher(source).publish_many(map(self._message, run))
            world.accepted.sent.update(event.change.obj.name for event in run)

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
        events = [self._event(*change) for change in changes]
        world.note("{} publishes {}", source, events)
        publisher.publish_many(map(self._message, events))
        self._events += events
        return [event.change for event in events]

    def _event(self, obj, row):
        version = next(self._versions) if row or "versions" in self._config else None
        return Event(Change(obj, row and row._replace(version=version)), version)

    def _message(self, event):
        (obj, row), config = event.change, self._config
        return config.message_of(obj, row) if row else Deletion(CLASSES[obj.name], config.key_of(obj.id), event.version)

    def former(self, name, source):
        world = self._world

        def form(key):
            obj = self._config.obj_of(name, key, source)
            event = self._event(obj, self.rows.get(obj))
            world.cluster.at_next_commit(self._accept_formed, event.change)
            world.cluster.instant()
            return self._message(event) if event.version else DELETED

        return form

    def _accept_formed(self, changes):
        self._world.note("formed {}", changes)
        self._world.accepted.add_burst(changes)
