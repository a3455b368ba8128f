"""A run in which a publisher, handlers and an operator schedule and cancel, beside a calendar."""

import sqlite3
from collections import Counter, defaultdict, deque
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import count
from unittest import mock

from restante import Delivery, Retry, Topology, Unavailable
from restante.connectors.sql.sqlite.target import SqliteTarget
from restante.runtime.operations import control, scheduled
from restante.runtime.operations.review import Review
from restante.runtime.operations.why import Why
from restante.runtime.scheduling.pool import FORMATION
from restante.runtime.store import schedule
from restante.runtime.store.outbox import Outbox
from tests.simulation.config import SOURCES
from tests.simulation.model import Obj
from tests.simulation.operating import Operator
from tests.simulation.scheduling_oracle import CalendarOracle, Message, MessageOracle, require
from tests.simulation.target import PASSING_FAULT
from tests.simulation.topology import FAR, LONGEST_PAUSE, MAIN, NEAR
from tests.simulation.world import CLOCK_ERRORS, World

SOURCE = SOURCES[0]
_DELAYS = (-1, 0, 0.01, 0.05, 0.3, 0.3, 1, 1, 2, 5, 10**6)
_REARMED = 10  # added to a deadline's id, for the one that its handler schedules
_AFTER_RESTORE = 100  # added to the ids, so that nothing which a restore replays touches the new objects
_WITH_NODE = ("folder", "node store")  # the restores that put a schedule back
_CALM_SECONDS = 6  # longer than any delay that is waited for, and than the pause of a calendar that has failed


@dataclass
class Reminder:
    """Scheduled by the publisher."""

    id: int
    version: int


@dataclass
class Deadline:
    """Scheduled by handlers, for their own receiver."""

    id: int
    version: int


@dataclass
class Request:
    """Its handler schedules and cancels a deadline."""

    id: int
    version: int


@dataclass
class Tick:
    """Made by the calendar."""

    id: int
    version: int


CLASSES = {cls.__name__: cls for cls in (Reminder, Deadline, Request, Tick)}


def _call_all(functions):
    for function in functions:
        function()


class Program:
    """The publisher, the handlers and the calendar's function. Each tells the oracle what it has committed."""

    def __init__(self, world, history):
        self._world, self._config, self._random = world, world.config, world.random
        self._versions = count(1)
        self._ids = world.random.choice((1, 2, 4))
        self._calls = {}  # by number: what to tell the oracle if the target commits that call
        self._call_numbers = count(1)
        self.unpublished = deque(range(3 * len(history.bursts)))  # what each does is drawn when its turn comes

    def publish(self, bursts):
        """This also runs inside workers' steps, so that is where time passes and operators act, too."""
        world, random = self._world, self._random
        acts = {self._remind: 6, self._cancel: 2, self._request: 6, self._steer: 1.5, self._wait: 1}
        acts[self._step_clock] = "clock_steps" in self._config
        for _ in range(min(bursts, len(self.unpublished))):
            self.unpublished.popleft()
            with world.cluster.undisturbed():
                random.choices(list(acts), list(acts.values()))[0]()

    def _any(self, name):
        return Obj(name, self._random.randrange(self._ids) + _AFTER_RESTORE * self._world.promises.is_restored)

    def _draft(self, obj, odds=0.75):
        """Returns the oracle's record, and the arguments of `publish`. Rounding makes some due times equal."""
        version, at = next(self._versions), None
        if self._random.random() < odds:
            due = round(self._world.now(obj) + self._random.choice(_DELAYS), self._random.choice((0, 2, 2)))
            at = datetime.fromtimestamp(due, UTC)
        is_later = at and at.timestamp() > self._world.now(obj)
        return (
            Message(version, obj, at.timestamp() if is_later else None, self._world.now(obj)),
            CLASSES[obj.name](obj.id, version),
            at,
        )

    @contextmanager
    def _transaction(self):
        if "sql_outbox" not in self._config or self._random.random() < 0.3:
            yield {}
            return
        with closing(sqlite3.connect(self._world.source_path, isolation_level=None)) as db:
            db.executescript("PRAGMA synchronous = OFF; BEGIN")
            yield {"db": db}
            db.execute("COMMIT")

    def _publish(self, obj, odds):
        world = self._world
        record, message, at = self._draft(obj, odds)
        world.note("{} publishes {}{}", SOURCE, record, world.due_text(record))
        world.promises.messages.published(record)
        with self._transaction() as options:
            world.cluster.publisher(SOURCE).publish(message, at=at, **options)

    def _remind(self):
        self._publish(self._any("Reminder"), 0.75)

    def _request(self):
        self._publish(self._any("Request"), 0)

    def _cancel(self):
        world, obj = self._world, self._any("Reminder")
        with self._transaction() as options:
            removed = world.cluster.publisher(SOURCE).cancel(Reminder, obj.id, **options)
        world.note("{} cancels {}, which returns {}", SOURCE, obj, removed)
        world.promises.messages.cancelled(obj, removed)

    def _steer(self):
        operator = self._world.operator
        self._random.choice((operator.cancel, operator.make_due))(
            self._any(self._random.choice(("Reminder", "Deadline")))
        )

    def _wait(self):
        self._world.cluster.skip_time(self._random.choice((0.02, 0.02, 0.3, 1)))

    def _step_clock(self):
        cluster = self._world.cluster
        cluster.set_clock(self._random.choice(cluster.nodes), self._random.choice(CLOCK_ERRORS))

    def _misbehave(self, who):
        if self._world.cluster.is_rough and (luck := self._random.random()) < self._config.error_odds:
            self._world.note("the call for {} raises", who)
            raise Unavailable if luck < self._config.error_odds / 5 else OSError(PASSING_FAULT)

    def handle(self, message, ctx):
        world, oracle, obj = self._world, self._world.promises.messages, Obj(type(message).__name__, message.id)
        world.cluster.instant()
        oracle.key_given(ctx.idempotency_key, obj, message.version)
        news = [partial(world.note, "{} v{} takes effect", obj, message.version)]
        news.append(partial(oracle.applied, obj, message.version))
        may_rearm = obj.name == "Deadline" and obj.id % _AFTER_RESTORE < _REARMED
        if obj.name == "Request" or (may_rearm and self._random.random() < 0.4):
            news += self._arm(self._deadline_of(obj), ctx)
        if "database" in self._config:
            world.cluster.dawdle()
            self._calls[number := next(self._call_numbers)] = news
            ctx.db.execute("INSERT INTO calls VALUES (?)", (number,))
        self._misbehave(obj)
        world.cluster.instant()
        if "database" not in self._config:  # then a call commits with the worker's next report
            world.cluster.at_next_commit(self._committed, news)

    def _deadline_of(self, obj):
        """With no database, the calls for different objects have no order. Then each deadline belongs to one."""
        if "database" in self._config:
            return Obj("Deadline", obj.id - obj.id % _AFTER_RESTORE + self._random.randrange(self._ids))
        return Obj("Deadline", obj.id + _REARMED * (obj.name == "Deadline"))

    def _arm(self, obj, ctx):
        world, oracle, news = self._world, self._world.promises.messages, []
        for _ in range(self._random.choice((0, 1, 1, 1, 2, 3))):
            if self._random.random() < 0.4:
                ctx.cancel(Deadline, obj.id)
                news += [partial(world.note, "its call cancels {}", obj), partial(oracle.cancelled, obj)]
            else:
                record, message, at = self._draft(obj)
                ctx.publish(message, at=at)
                news.append(partial(world.note, "its call publishes {}{}", record, world.due_text(record)))
                news.append(partial(oracle.published, record))
        return news

    def target_committed(self):
        numbers = self._world.target.db.execute("SELECT * FROM calls ORDER BY rowid").fetchall()
        self._committed([self._calls.pop(number, ()) for (number,) in numbers])

    def _committed(self, calls):
        for news in calls:
            _call_all(news)
        self._race()

    def _race(self):
        """Now and then a message falls due, and its source's workers look, just after its cancel has committed."""
        cluster = self._world.cluster
        near = [each for each in self._world.promises.messages.cancelled_dues() if 0 < each < 3]
        if near and cluster.is_rough and self._random.random() < 0.3:
            cluster.skip_time(min(near) + 0.001)
            for _ in range(3):
                cluster.step_another([each for each in cluster.processes if each.worker.stage == FORMATION])

    def occur(self, due):
        world = self._world
        world.note("the calendar is called for {:%d %X}", due)
        happened = world.promises.calendar.called(due.timestamp())
        world.cluster.instant()
        self._misbehave("the calendar")
        record, message, _ = self._draft(self._any("Tick"), 0)
        world.cluster.at_next_commit(_call_all, happened)
        world.cluster.at_next_commit(_call_all, partial(world.promises.messages.published, record))
        return message


class SchedulingOperator(Operator):
    has_accepted = False

    def _choice(self, obj):
        context = self._world.context_of(obj)
        return context, scheduled.choice_of(context, None, obj.name, str(obj.id))

    def _listed(self, context, choice):
        """The versions."""
        listed = scheduled.listed(context, choice, 1000)
        with context.node.read() as txn:
            frames = [schedule.message(txn, each) for each in listed]
        return [version for frame in frames for _, version in self._world.read(frame)]

    def cancel(self, obj):
        context, choice = self._choice(obj)
        versions, count = self._listed(context, choice), scheduled.cancel(context, Review(context), choice)
        self._world.note("the operator cancels {}: {}", obj, versions)
        self._world.promises.messages.cancelled_by_operator(obj, versions, count)

    def make_due(self, obj):
        self._make_due(*self._choice(obj))

    def make_all_due(self):
        contexts = [exchange.context for exchange in self._cluster.exchanges.values()]
        return sum(self._make_due(each, scheduled.choice_of(each, None, None, None)) for each in contexts)

    def _make_due(self, context, choice):
        self._world.note("the operator makes {} due", versions := self._listed(context, choice))
        self._world.promises.messages.brought_forward(versions)
        return scheduled.make_due(context, Review(context), choice)

    def fate(self, obj):
        context = self._world.context_of(obj)
        findings = Why(context).about(obj.name, context.codecs[obj.name].keys([obj.id]), [])
        return " ".join(finding.sentence for finding in findings)

    def ended(self):
        counts = defaultdict(Counter)
        for each in (each for status in self.statuses() for each in status.schedules):
            counts[each.name].update(scheduled=each.scheduled, fired=each.ended.fired, cancelled=each.ended.cancelled)
        return counts

    def _restored_context(self):
        return self._cluster.exchanges[self._node].context if self._world.config.restored in _WITH_NODE else None

    def back_up(self):
        super().back_up()
        if context := self._restored_context():
            choice = scheduled.choice_of(context, None, None, None)
            self._world.promises.messages.note_backup(self._listed(context, choice))

    def restore(self):
        has_calendar = self._node == NEAR and self._restored_context()
        super().restore()
        self._world.promises.messages.note_restore()
        if has_calendar:
            self._world.promises.calendar.note_restore()

    def lift_halts(self):
        """Also sends the messages that a restored store holds back."""
        halts = super().lift_halts()
        self.has_accepted |= bool(halts)
        for exchange in self._cluster.exchanges.values():
            if any("restored or copied" in each.problem.text for each in exchange.heartbeats.values()):
                self._world.note("the operator accepts what may have been sent")
                self.has_accepted = halts = True
                control.accept(exchange.context, Review(exchange.context))
        return halts


class Oracles:
    is_restored = False

    def __init__(self, world):
        self.messages = MessageOracle(world)
        self.calendar = CalendarOracle(world.period, world.missed, partial(world.cluster.clock, NEAR))

    def clock_moved(self):
        self.messages.clock_moved()
        self.calendar.clock_moved()

    def note_restore(self, rows):
        self.is_restored = True

    def look(self):
        """Calls are heard of as they commit."""


class SchedulingWorld(World):
    new_application = Program
    new_operator = SchedulingOperator

    def __init__(self, seed, config, folder):
        self.source_path = folder / "source.db"
        super().__init__(seed, config, folder)
        self.target.db.execute("CREATE TABLE calls (number)")
        self.cluster.clock_moved = self.promises.clock_moved
        if "sql_outbox" in config:
            with closing(sqlite3.connect(self.source_path)) as db:
                db.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL")

    def new_oracle(self):
        self.missed = self.random.choice(("latest", "all"))
        is_sparse = self.missed == "all" and "clock_steps" in self.config  # or a step of a day would owe thousands
        self.period = 3 * 3600 if is_sparse else self.random.choice((3, 5, 10))
        self._expression = "0 */3 * * *" if is_sparse else f"*/{self.period} * * * * *"
        return Oracles(self)

    def declare(self):
        config, random = self.config, self.random
        bus = "nats://unused" if "link" in config else None
        app = Topology("world", data_dir=self.folder, sending=random.choice((1, 2)), bus=bus)
        url = f"sqlite:///{self.source_path}" if "sql_outbox" in config else None
        source = app.source(SOURCE, node=NEAR, database=url, workers=random.choice((1, 2)))
        source.cron(self._expression, tz="UTC", missed=self.missed)(self.application.occur)
        options = {"retry": Retry(3, (0.1, LONGEST_PAUSE)), "delivery": Delivery.EFFECTIVELY_ONCE}
        main = app.receiver(MAIN, node=FAR, database=self.target.url, workers=config.workers, **options)
        for cls in CLASSES.values():
            app.message(key="id", priority=random.choice((2, 5, 9)) if "priorities" in config else 5)(cls)
            main.handler(cls)(self.application.handle)
        app.route(main, main, classes=[Deadline])
        app.route(source, main)
        return app

    def _node_of(self, obj):
        return self.cluster.nodes[-1] if obj.name == "Deadline" else NEAR

    def now(self, obj):
        return self.cluster.clock(self._node_of(obj))

    def context_of(self, obj):
        return self.cluster.exchanges[self._node_of(obj)].context

    def due_text(self, message):
        return "" if message.due is None else f", due in {message.due - self.now(message.obj):.3f} s"

    def has_detours(self, obj):
        """Whether its schedules and cancels may commit before the node's store has them."""
        return obj.name == "Deadline" or "sql_outbox" in self.config

    def is_exact(self, obj):
        """Not if a restore may have lost or replayed its messages."""
        return not self.promises.is_restored or obj.id >= _AFTER_RESTORE

    def read(self, frame):
        """The object and the version of each message."""
        codec = self.cluster.receiving_context.codecs[name := frame.label.name]
        return [
            (Obj(name, each.id), each.version)
            for each in codec.objects(codec.rows(frame.label, frame.payloads, is_plain=False))
        ]

    def taps(self):
        """A message is sent when an outbox commits it, and a call takes effect when its target does."""
        store, commit = Outbox._store, SqliteTarget.commit

        def tapped_store(outbox, txn, frame, *arguments, **options):
            store(outbox, txn, frame, *arguments, **options)
            for each in self.read(frame):
                self.cluster.at_next_commit(_call_all, partial(self.promises.messages.sent, *each))

        def tapped_commit(target):
            commit(target)
            self.application.target_committed()

        return [
            mock.patch.object(Outbox, "_store", tapped_store),
            mock.patch.object(SqliteTarget, "commit", tapped_commit),
        ]

    def _anything(self):
        if self.random.random() > 0.004:
            super()._anything()
            return
        self.note("the cluster stops")
        start = self.cluster.clock(NEAR)
        with self.stopped():
            self.cluster.skip_time(self.random.choice((1, 25)))
        if "clock_steps" not in self.config:
            self.promises.calendar.note_stop(start)

    def run(self):
        super().run()
        while self.operator.make_all_due():  # their handlers may schedule more
            self._recover()
        self.promises.messages.at_the_end()

    def check_on_the_way(self):
        """The oracles hear of each commit, so there is nothing to ask."""

    def _recover(self):
        cluster = self.cluster
        if "clock_steps" in self.config:
            cluster.rescan()  # a worker's timer does not notice a clock that is set forward
        for _ in range(2):  # the first gets over halts and failures, after which calls may schedule more
            self._began = {node: cluster.clock(node) for node in cluster.nodes}
            cluster.run_for(_CALM_SECONDS)
            left = self.settle()
        require(not left, "{} never settle", dict(left))
        self.promises.messages.at_rest(lambda obj: self._began[self._node_of(obj)])
        self.promises.calendar.at_rest(self._began[NEAR])
