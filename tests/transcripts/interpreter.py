"""Runs a transcript against the real stages and stores, except that the transcript plays the processing worker.

A transcript is a series of blocks: commands, a line `----`, what they print, and an empty line. `#` starts a comment.
`python -m tests.transcripts` rewrites the output in every file, for review as a diff.

    class NAME handler|table [latest_wins] [version] [-> PARENT ...]   declares a class; these come first
    publish CLASS KEY [vN] [-> PARENT KEY ...]                         and moves it as far as the receiver's local pool
    delete CLASS KEY [vN]
    step [and die]              the deferral actor works until it is idle; or is killed just before its first commit
    restart                     kills the deferral actor between two steps
    report BATCH [KEY=OUTCOME ...]     the worker's report; all others of the batch were applied
    report BATCH found [KEY ...]       its answer to a lookup
    advance SECONDS
    retry|discard CLASS KEY     as an operator
    why CLASS KEY
"""

import sqlite3
from contextlib import closing, nullcontext, suppress
from dataclasses import field, make_dataclass
from unittest import mock

from restante import Defer, Topology
from restante.actors.driven import DrivenExchange
from restante.runtime.faults.calling import Abort
from restante.runtime.ledger import outcomes
from restante.runtime.ledger.batches import CycleBatch, LookupBatch, Report
from restante.runtime.ledger.causes import Tracer
from restante.runtime.ledger.records import Kind
from restante.runtime.ledger.transitions import BEHIND, NEEDS_OPERATOR, WAITING
from restante.runtime.messages.frames import DELETE
from restante.runtime.operations.failures import Selection
from restante.runtime.operations.ledger_view import view
from restante.runtime.operations.review import Review
from restante.runtime.operations.why import Why
from restante.runtime.scheduling.pool import DEFERRAL, PROCESSING
from restante.runtime.store.journal import Journal
from restante.runtime.store.local_pool import REPORTS

RECEIVER = "target"
OUTCOMES = {
    "not-started": outcomes.NOT_STARTED,
    "may-have-run": outcomes.MAY_HAVE_RUN,
    "raised": outcomes.Raised("ValueError: no", "ValueError", budget=outcomes.RetryBudget(2, (1.0,))),
}


def rewritten(text, folder):
    """The transcript with the output that its commands have now."""
    blocks = [block.partition("\n----")[0] for block in text.strip().split("\n\n")]
    commands = [[line.split() for line in block.splitlines() if not line.startswith("#")] for block in blocks]
    with closing(Session([words[1:] for own in commands for words in own if words[0] == "class"], folder)) as session:
        for at, own in enumerate(commands):
            if own:
                printed = [line for verb, *words in own for line in getattr(session, f"do_{verb}")(*words) or ()]
                blocks[at] = "\n".join([blocks[at], "----", *(printed or ["ok"])])
    return "\n\n".join(blocks) + "\n"


def _topology(declarations, database):
    app = Topology("transcript")
    target = app.receiver(RECEIVER, database=f"sqlite:///{database}", defer=Defer(attempts=2, pauses=(10,)))
    with closing(sqlite3.connect(database)) as db:
        for name, how, *rest in declarations:
            parents = {parent.lower(): parent for parent in rest if parent[0].isupper()}
            version = "version" if "version" in rest else None
            names = [*parents, version] if version else list(parents)
            cls = make_dataclass(name, [("id", int), *((column, int | None, field(default=None)) for column in names)])
            app.message(key="id", parents=parents, version=version, latest_wins="latest_wins" in rest)(cls)
            if how == "table":
                columns = ", ".join(["id int PRIMARY KEY", *(f'"{column}" int' for column in names)])
                db.execute(f'CREATE TABLE "{name}" ({columns})')
                target.table(cls, name)
            else:
                for on in ("put", "delete"):
                    target.handler(cls, on=on)(lambda message, ctx: None)
    app.route(app.source("source"), target)
    return app


def _version_in(words):
    return next(({"version": int(word[1:])} for word in words if word.startswith("v")), {})


class Session:
    def __init__(self, declarations, folder):
        self._app = _topology(declarations, folder / "target.db")
        self._exchange = DrivenExchange(self._app, folder / "data")
        self._context = self._exchange.context
        self._context.observers[RECEIVER] = self
        self._deferral = self._context.layout.deferral(RECEIVER)
        self._batches = {}  # by id, in the order in which they were opened
        self._states = {}  # as last printed, by message id
        self._settled = []
        self._versions = {}  # by message id

    def close(self):
        self._exchange.close()

    def admitted(self, first_id, object_ids, frame):
        self._versions.update(enumerate(frame.versions.versions if frame.versions else (), first_id))

    def _named(self, object_id, message_id, op):
        version = f" v{self._versions[message_id]}" if message_id in self._versions else ""
        return f"{'delete ' if op == DELETE else ''}{object_id.title}{version}"

    def looked_at(self, object_ids):
        pass

    def settled(self, object_ids, heads, state):
        for object_id, head in zip(object_ids, heads):
            self._settled.append(f"{self._named(object_id, head.message_id, head.op)}: {state.name}")

    def do_class(self, *words):
        pass

    def do_publish(self, name, key, *words):
        parents = [word for word in words if word[0] not in "v-"]
        references = {parent.lower(): int(own) for parent, own in zip(parents[::2], parents[1::2])}
        self._exchange.publishers["source"].publish(
            self._app.classes[name].cls(int(key), **references, **_version_in(words))
        )
        self._deliver()

    def do_delete(self, name, key, *words):
        self._exchange.publishers["source"].delete(self._app.classes[name].cls, int(key), **_version_in(words))
        self._deliver()

    def _deliver(self):
        upstream = [worker for worker in self._exchange.stages if worker.stage not in (DEFERRAL, PROCESSING)]
        self._exchange.now += 0.1  # so that sending does not hold it back, to gather more
        while any([self._exchange.step(worker).again for worker in upstream]):  # noqa: C419
            pass

    def do_step(self, *words):
        with mock.patch.object(Journal, "commit", side_effect=Abort) if words else nullcontext(), suppress(Abort):
            while self._exchange.step(self._deferral).again:
                pass
        if words:
            self._settled = []
            self.do_restart()
        return self._news() or ["nothing has changed"]

    def do_restart(self):
        self._exchange.restart(self._deferral)

    def do_advance(self, seconds):
        self._exchange.now += float(seconds)

    def do_report(self, number, *words):
        batch = list(self._batches.values())[int(number) - 1]
        keys = [str(object_id.key) for object_id in batch.object_ids]
        if isinstance(batch, LookupBatch):
            report = Report(batch.id, {}, found=[keys.index(key) for key in words[1:]])
        else:
            given = dict(word.split("=") for word in words)
            crashed = outcomes.Crashed("The worker died", Kind.CRASH, suspects=[*given.values()].count("crashed"))
            known = OUTCOMES | {"crashed": crashed}
            report = Report(
                batch.id, {each: known[given[key]] for each, key in zip(batch.message_ids, keys) if key in given}
            )
        with self._context.report_store(RECEIVER).write() as txn:
            REPORTS.put(txn, batch.id, report)

    def do_retry(self, name, key):
        Review(self._context).retry(Selection([RECEIVER], name, [int(key)]))
        return self._news()

    def do_discard(self, name, key):
        Review(self._context).discard(Selection([RECEIVER], name, [int(key)]))
        return self._news()

    def do_why(self, name, key):
        (finding,) = Why(self._context).about(name, [int(key)], [RECEIVER])
        return [each.sentence for each in (finding, *finding.chain)]

    def _news(self):
        """What has changed in the committed ledger since this was last called."""
        news, self._settled = self._settled, []
        with view(self._context, RECEIVER) as seen:
            ledger, tracer = seen.ledger, Tracer(seen.ledger)
            ops, states = {}, {}
            for object_id, head in ledger.heads.items():
                for message_id, message in ledger.messages(head):
                    ops[message_id] = message.op
                    state = self._state(tracer, object_id, head) if message is head else BEHIND.name
                    states[message_id] = f"{self._named(object_id, message_id, message.op)}: {state}"
            news += [states[each] for each in sorted(states) if states[each] != self._states.get(each)]
            self._states = states
            for batch in sorted(ledger.batches.values(), key=lambda batch: batch.id):
                if batch.id not in self._batches:
                    self._batches[batch.id] = batch
                    news.append(f"batch {len(self._batches)}: {self._contents(batch, ops)}")
        return news

    @staticmethod
    def _state(tracer, object_id, head):
        if head.state is WAITING and (blocker := tracer.blocker(object_id)):
            return f"WAITING for {blocker.title}"
        return f"{head.state.name}. {head.note.error}" if head.state in NEEDS_OPERATOR else head.state.name

    def _contents(self, batch, ops):
        if isinstance(batch, LookupBatch):
            return f"look up {', '.join(object_id.title for object_id in batch.object_ids)}"
        messages = (
            self._named(object_id, message_id, ops[message_id]) + " (redelivered)" * (message_id in batch.redelivered)
            for object_id, message_id in zip(batch.object_ids, batch.message_ids)
        )
        return ", ".join(messages) + ", in one transaction" * isinstance(batch, CycleBatch)
