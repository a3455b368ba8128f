"""One run. The seed decides the topology, the source's history, who steps when, and every fault.

The rings of bells are hints, which are reordered, repeated and dropped. Before and after each durable step, and inside
each handler, the worker may be killed or other workers may run.
"""

import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random
from unittest import mock

from restante import Defer, Deletion, Delivery, Topology, Unavailable
from restante.actors.driven import DrivenExchange
from restante.connectors.sqlite.target import SqliteTarget
from restante.runtime.folder import Folder
from restante.runtime.operations.review import Review, Selection
from restante.runtime.operations.why import Why
from restante.runtime.rules import dispatch
from restante.runtime.rules.mailbox import Mailbox
from restante.runtime.rules.pool import DEFERRAL, PROCESSING
from restante.runtime.store.journal import Journal
from restante.runtime.store.lmdb_file import LmdbFile
from tests.simulation.history import PARENT, History, Notice, family
from tests.simulation.promises import Promises
from tests.simulation.targets import Target, Violation, require

MOST_STEPS = 20_000


class Killed(BaseException):
    pass


class World:
    def __init__(self, seed, folder):
        self.random = random = Random(seed)
        self.kind = random.choice(("tables", "transactions", "calls"))
        promises = [Delivery.EFFECTIVELY_ONCE] * 3 + ([] if self.kind == "tables" else list(Delivery))
        self.delivery = random.choice(promises)
        self.latest_wins = random.random() < 0.3
        self.may_skip = self.latest_wins or self.kind == "tables"
        has_deletes = random.random() < 0.6
        self.may_have_lost_deletes = has_deletes and self.delivery.may_lose
        self.history = History(random, random.randrange(5, 40), deletes=has_deletes)
        self.kill_odds, self.drop_odds = random.choice((0, 0.02, 0.08)), random.choice((0, 0, 0.2))
        self.is_rough = True
        puts = [one for one in self.history.messages if not isinstance(one, Deletion) and family(one.id)]
        self.poison = {one.version for one in puts if self.kind != "tables" and random.random() < 0.1}
        self.sent, self.notices, self.hints, self.stepping, self.steps = [], [], [], [], 0

        url = None if self.kind == "calls" else f"sqlite:///{folder}/target.db"
        self.target = Target(self, url)
        self.exchange = DrivenExchange(self._topology(url), folder / "data")
        self.site = self.exchange.site
        self.promises = Promises(self)

    def _topology(self, url):
        random = self.random
        app = Topology("world", sending=random.choice((1, 1, 2)), routing=random.choice((1, 1, 2)))
        for cls, parent in PARENT.items():
            priority = random.choice((2, 5, 5, 9))
            app.message(key="id", parents={"parent": parent.__name__}, priority=priority, latest_wins=self.latest_wins)(
                cls
            )
        source = app.source("source")
        defer = Defer(random.choice((1, 10)), (0.5, 2))
        main = app.receiver("main", database=url, workers=random.choice((1, 2, 3)), delivery=self.delivery, defer=defer)
        self.target.attach(main, batch=random.random() < 0.3)
        app.route(source, main)
        self.receivers = ["main"]
        if self.kind != "tables":
            app.message(key="version")(Notice)
            audit, keys = app.receiver("audit", workers=1, delivery=Delivery.EFFECTIVELY_ONCE), set()

            @audit.handler(Notice)
            def hear(notice, ctx):
                self.notices += [notice.version] * (ctx.idempotency_key not in keys)
                keys.add(ctx.idempotency_key)

            app.route(main, audit)
        if random.random() < 0.2:
            down = app.receiver("down", workers=1, delivery=Delivery.AT_LEAST_ONCE)
            for cls in PARENT:
                down.handler(cls)(_refuse)
                down.handler(cls, on="delete")(_refuse)
            app.route(source, down)
            self.receivers.append("down")
        return app

    def instant(self, *, others_may_run=True):
        if self.stepping and self.is_rough:
            luck = self.random.random()
            if luck < self.kill_odds:
                raise Killed
            if luck > 0.85 and others_may_run and len(self.stepping) < 3:
                writing = self.target.is_transactional and any(each.stage == PROCESSING for each in self.stepping)
                idle = [each for each in self.exchange.slots if each not in self.stepping]
                self.step(self.random.choice([each for each in idle if not (writing and each.stage == PROCESSING)]))

    def step(self, worker):
        self.steps += 1
        require(self.steps < MOST_STEPS, 5, f"the exchange never comes to rest: {self.steps}")
        self.stepping.append(worker)
        try:
            turn = self.exchange.step(worker)
        except Killed:
            self.stepping.pop()
            self.restart(worker)
        else:
            self.stepping.pop()
            self.hints += [worker] * turn.again
            for told in sorted(turn.tell):
                self.hint(told)
            if worker.stage == DEFERRAL and worker.owner == "main":
                self._check_ledger(self.exchange.stages[worker]._loaded[0])
        self.promises.after_step()

    def _check_ledger(self, journal):
        with self.site.pool("main").read() as journal.txn:
            self.promises.urgency_is_inherited(journal.ledger)

    def hint(self, worker):
        if not self.is_rough or self.random.random() >= self.drop_odds:
            self.hints += [worker] * (1 + (self.random.random() < 0.1))

    def restart(self, worker):
        """As in a cluster, a new worker and its followers all look in the store."""
        stepping, self.stepping = self.stepping, []
        self.exchange.restart(worker)
        self.stepping = stepping
        self.hints += [worker, *self.site.layout.followers(worker)]

    def publish(self):
        rest = self.history.messages[len(self.sent) :]
        messages = rest[: self.random.choice((1, 1, 3, 20))]
        self.exchange.publishers["source"].publish_many(messages)
        self.sent += messages

    def _take_hint(self):
        worker = self.hints.pop(self.random.randrange(len(self.hints)))
        if self.random.random() < 0.8:
            self.hints = [other for other in self.hints if other != worker]
        self.step(worker)

    def _pass_time(self, until):
        exchange = self.exchange
        exchange.now = max(exchange.now + 1e-3, min(until, exchange.next_timer() or until))
        for worker, due in exchange.wake_at.items():
            if due is not None and due <= exchange.now:
                self.hints.append(worker)

    def come_to_rest(self, seconds=12.0):
        end = self.exchange.now + seconds
        if self.drop_odds:  # only such a run gets the rescan that makes up for a lost hint
            self.hints += self.exchange.slots
        while self.hints or self.exchange.now < end:
            self._take_hint() if self.hints else self._pass_time(end)

    def stuck(self):
        return [cause.sentence for cause in Why(self.site).causes(["main"]).largest]

    def run(self):
        random = self.random
        for _ in range(random.randrange(20, 150)):
            luck = random.random()
            if luck < 0.15:
                self.publish()
            elif luck < 0.15 + self.kill_odds / 8:
                for worker in self.exchange.slots:
                    self.restart(worker)
            elif luck < 0.25 or not self.hints:
                self._pass_time(self.exchange.now + random.choice((0.01, 1)))
            else:
                self._take_hint()
        while len(self.sent) < len(self.history.messages):
            self.publish()
        self.is_rough = False
        self.come_to_rest()
        review = Review(self.site)
        for error in ("passing fault", "worker died"):
            if not self.delivery.may_lose and review.retry(Selection(["main", "audit"], error=error)):
                self.come_to_rest()
        self.promises.trouble_is_local()
        if self.poison and not self.delivery.may_lose:
            self.poison.clear()
            review.retry(Selection(["main"], error="poison"))
            self.come_to_rest()
        self.promises.after_step()
        self.promises.at_the_end()


def _refuse(message, ctx):
    raise Unavailable(retry_after=5)


@contextmanager
def _wired(world):
    write, commit, choose = LmdbFile.write, SqliteTarget.commit, Mailbox.choose

    @contextmanager
    def interrupted_write(file, **options):
        world.instant()
        with write(file, **options) as txn:
            yield txn
            world.instant(others_may_run=False)
        world.instant()

    def interrupted_commit(target):
        world.instant()
        commit(target)
        world.instant()

    def watched_choice(mailbox, lanes):
        world.promises.turn_is_fair(mailbox, lanes, chosen := choose(mailbox, lanes))
        return chosen

    random = world.random
    patches = [
        (LmdbFile, "write", interrupted_write),
        (SqliteTarget, "commit", interrupted_commit),
        (Mailbox, "choose", watched_choice),
        (Folder, "ring", lambda folder, worker: world.hint(worker)),
        # Small limits, so that short runs reach checkpoints, tables on disk and full batches.
        (Journal, "MAX_RECORDS", random.choice((2, 7, 5000))),
        (Journal, "SLICE", (2, 8000)[len(world.history.messages) % 2]),
        (Journal, "RESIDENT", random.choice((0, 20_000))),
        (dispatch, "_FIRST_BATCH", random.choice((1, 3, 16))),
        (dispatch.Dispatcher, "observe", lambda dispatcher, report: None),  # it reads the real clock
        (dispatch, "WORK_A_STEP", random.choice((600, 8192))),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield


def simulate(seed):
    """Raises AssertionError, with the seed, if a promise is broken."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as folder:
        world = World(seed, Path(folder))
        try:
            with _wired(world):
                world.run()
        except (Violation, Exception) as error:
            raise AssertionError(f"seed {seed} ({world.kind}, {world.delivery.value}): {error}") from error
        finally:
            world.exchange.close()
            world.target.db.close()
    return world.steps
