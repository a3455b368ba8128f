"""Pulls from feeds. A feed yields pairs of messages and a cursor, and each step stores one pair.

The messages and the cursor share a commit, so nothing is skipped or read twice. A feed is asked for its next pair only
after that commit, so it may then acknowledge the last one to its broker.

A drain is named by a token in the store. A feed has caught up for it once its `FeedState.drained` is that token.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from restante.runtime.faults import calling
from restante.runtime.faults.backoff import backoff
from restante.runtime.faults.logs import log
from restante.runtime.faults.text import error_line, error_trace, safe
from restante.runtime.messages.frames import FULL_BYTES
from restante.runtime.messages.packing import pack, unpack_values
from restante.runtime.messages.values import pack_value
from restante.runtime.ports.source import Forked, Pulled
from restante.runtime.processes.heartbeat import Call, Heartbeat
from restante.runtime.scheduling.pauses import Pause
from restante.runtime.scheduling.pool import KeyLane, Worker
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.formation.decoders import Decoders
from restante.runtime.stages.formation.formers import RETRY, TIMEOUT, Formers
from restante.runtime.store import registered_keys, sent_rows
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import FEEDS, META, SETTLED, FeedState
from restante.topology.calendars import CALENDAR_FEED
from restante.topology.errors import InvalidMessage, RestanteError, Unavailable, brief
from restante.topology.sources import OUTBOX_FEED, TABLES_FEED, Feed

_ROUNDS_TO_CATCH_UP = 1000
_UNREADY_SECONDS = 0.01
_IN_A_FEED = -1  # stands for the batch in the worker's heartbeat while a feed is called


@dataclass
class _Pull:
    """A run of a feed, which goes on over many steps."""

    pairs: Iterator[Any]
    drain: int  # the latest drain when the run began
    advanced: bool = False  # there may be more to read, so the end of this run does not finish the drain


class Feeds:
    def __init__(
        self, context: NodeContext, worker: Worker, heartbeat: Heartbeat, feeds: Mapping[str, Feed], formers: Formers
    ) -> None:
        self._context = context
        self._source = worker.owner
        self._heartbeat = heartbeat
        self._feeds = feeds
        self._formers = formers
        self._decoders = Decoders(context, heartbeat, formers.drafter, formers.outbox)
        pool, names = context.layout.formation(worker.owner), context.app.sources[worker.owner].feed_names
        self._names = [name for at, name in enumerate(names) if pool.worker_for(at) == worker]
        self._stops_once_drained = context.app.sources[worker.owner].stops_once_drained
        self._pulls: dict[str, _Pull] = {}
        self.pauses: dict[str, Pause] = {}
        self._hurried: set[str] = set()  # feeds whose broker has announced a message
        self._asked_for: dict[str, int] = {}  # by feed: the drain for which it was first asked if it has caught up
        self._begun: set[str] = set()  # feeds that need room before their first pull, and have had it
        self._failures = Counter[str]()  # in a row; storing a pair with no messages does not end that
        self._unready = Counter[str]()  # how often in a row a feed has had nothing new, and not caught up either

    def _state(self, txn: Txn, name: str) -> FeedState:
        return FeedState(*FEEDS.get(txn, (self._source, name), ()))

    def hurry(self, names: Iterable[str]) -> None:
        self._hurried.update(names)

    def resume(self, txn: Txn) -> None:
        """Ends the pauses that follow a failure. A healthy feed keeps its interval."""
        self.pauses = {name: pause for name, pause in self.pauses.items() if not self._state(txn, name).failures}

    def due(self, txn: Txn) -> dict[str, float]:
        """When each of this worker's feeds is next to be pulled."""
        drain, due, now = META.get(txn, "drain", 0), dict[str, float](), self._context.clock()
        rests_until = Pause(*META.get(txn, "feeds rest", ())).ends(now)  # a drain asks this of feeds that caught up
        for name in self._names:
            state = self._state(txn, name)
            is_draining = state.drained != drain and self._unready[name] < 2
            is_wanted = not state.failures and (is_draining or name in self._hurried)
            if name in self._pulls or is_wanted:
                due[name] = 0
            elif name in (OUTBOX_FEED, TABLES_FEED) and not (self._context.polls_databases or state.failures):
                continue
            elif state.failures or state.drained != drain or not self._stops_once_drained:
                due[name] = self.pauses.get(name, Pause()).ends(now)
            if name in due and state.drained == drain:
                due[name] = max(due[name], rests_until)
        return due

    def run(self, name: str) -> set[str]:
        """Stores one pair of a feed. Returns the classes that got messages."""
        context, feed = self._context, self._feeds[name]
        with context.node.read() as txn:
            state, drain = self._state(txn, name), META.get(txn, "drain", 0)
            if feed.needs_room and name not in self._begun:
                self._formers.outbox.require_room(txn, min(FULL_BYTES, context.app.max_bytes // 2))
                self._begun.add(name)
        pull = self._pulls.pop(name, None)  # put back only when its pair is stored
        self._heartbeat.enter(_IN_A_FEED, self._names.index(name), 0, TIMEOUT)
        try:
            if pull is None:
                self._hurried.discard(name)
                pull = _Pull(calling.iterate(feed.pull, state.cursor and unpack_values(state.cursor)), drain)
            pulled, cursor = self._next_pair(pull)
            drafts = [*pulled.drafts, *(draft for pair in pulled.states for draft in self._formers.draft(*pair))]
            if cursor is None and (feed.reads_to_the_end or not pull.advanced) and state.drained != pull.drain:
                pull.advanced = not self._has_caught_up(name, pull.drain)
                self._unready[name] = (self._unready[name] + 1) * pull.advanced
        except BaseException as error:
            self._failed(name, calling.failure(error))
            return set()
        finally:
            self._heartbeat.beat()
        decoded = self._decoders.decode(pulled.undecoded)
        has_news = bool(drafts or decoded)
        if cursor is None:
            every = feed.pause() if feed.pause else feed.every
            self.pauses[name] = Pause.of(
                min(every, _UNREADY_SECONDS) if self._unready[name] else every, context.clock()
            )
            changed = FeedState(state.cursor, state.drained if pull.advanced else pull.drain)
        else:
            pull.advanced |= has_news and cursor != state.cursor
            is_still_halted = state.is_forked and not has_news  # a cursor alone does not show that the loss is over
            changed = state._replace(cursor=cursor) if is_still_halted else FeedState(cursor, state.drained)
        if cursor is None or has_news:
            self._failures[name] = 0
        copy = tuple(feed.state(state.copy, any(pulled) or changed.cursor != state.cursor))
        changed = changed._replace(problems=tuple(map(safe, feed.problems())), copy=copy)
        for text in changed.problems:
            if text not in state.problems:
                log.warning("%s", text)
        if any(pulled) or changed != state:
            has_cancels = name == OUTBOX_FEED  # its rows come in their order, so none that is earlier is left
            with (
                self._formers.outbox.knowing_cancels(math.inf) if has_cancels else nullcontext(),
                context.node.write() as txn,
            ):
                if state.is_forked and not self._state(txn, name).is_forked:
                    return set()  # an operator has just accepted the loss, and given the feed another cursor
                self._formers.outbox.append(txn, drafts, context.clock())
                for kind, states in pulled.states:
                    self._formers.record(txn, kind, states, {})
                self._decoders.accept(txn, decoded)
                for kind, keys in pulled.registered:
                    registered_keys.register(txn, KeyLane(self._source, kind), keys, context.clock())
                for kind, rows in pulled.sent:
                    sent_rows.put(txn, self._source, kind, rows)
                for kind, count in pulled.applied.counts.items() if pulled.applied else ():
                    key = self._source, kind, "applied"
                    SETTLED.put(txn, key, SETTLED.get(txn, key, 0) + count)
                FEEDS.put(txn, (self._source, name), changed)
            if pulled.applied and context.recorder:
                (receiver,) = context.app.receivers
                context.recorder.cut_applied(receiver, *pulled.applied)
            if pulled.registered:
                for worker in context.layout.formation(self._source).workers:
                    context.folder.ring(worker)
        if cursor is not None:
            self._pulls[name] = pull
        return {draft.frame.label.name for own in (drafts, *(each.drafts for each in decoded)) for draft in own}

    def _has_caught_up(self, name: str, drain: int) -> bool:
        """A feed may take several calls to say yes. A yes that it began for an earlier drain does not count."""
        self._asked_for.setdefault(name, drain)
        return self._feeds[name].has_caught_up() and self._asked_for.pop(name) == drain

    def catch_up(self, name: str) -> set[str] | None:
        """Pulls to the end. Returns the classes that got messages, or None if the feed fails or has no end soon.

        A run that is under way may end with what it read some time ago, so another follows it.
        """
        formed, is_fresh = set(), False
        for _ in range(_ROUNDS_TO_CATCH_UP):
            is_fresh |= name not in self._pulls
            formed |= self.run(name)
            if name not in self._pulls:
                with self._context.node.read() as txn:
                    if self._state(txn, name).failures:
                        return None
                if is_fresh:
                    return formed
        return None

    def finish(self, names: Iterable[str]) -> None:
        """Lets feeds acknowledge what has been stored. Whatever they yield next is read again by the next run."""
        for name in self._pulls.keys() & set(names):
            try:
                next(self._pulls[name].pairs, None)
            except BaseException as error:
                calling.failure(error)

    def _next_pair(self, pull: _Pull) -> tuple[Pulled, bytes | None]:
        """The next messages and their packed cursor, or no cursor when the run has ended."""
        for pair in pull.pairs:
            if not isinstance(pair, tuple) or len(pair) != 2 or not isinstance(pair[0], Iterable):
                raise InvalidMessage(f"The feed yielded {brief(pair)}; yield a list of messages and a cursor.")
            if isinstance(pair[0], Pulled):
                return pair[0], pack(pair[1])
            drafts = [draft for chunk in self._formers.drafter.chunks(pair[0]) for draft in chunk]
            return Pulled(drafts=drafts), pack_value("The feed's cursor", pair[1])
        return Pulled(), None

    def blame(self, call: Call) -> None:
        """Counts the last worker's death against the feed that it was pulling, if any."""
        self._decoders.blame(call)
        if call.batch == _IN_A_FEED and call.first < len(self._names):
            self._failed(self._names[call.first], RestanteError(f"{call.cause}."))

    def _failed(self, name: str, error: BaseException) -> None:
        self._context.on_error(error)
        is_explained = isinstance(error, RestanteError | Unavailable)
        text = safe(str(error)) if is_explained else error_line(error)
        with self._context.node.write() as txn:
            state = self._state(txn, name)
            self._failures[name] = count = max(state.failures, self._failures[name]) + 1
            failed = FeedState(
                state.cursor,
                state.drained,
                failures=count,
                error=text,
                is_forked=isinstance(error, Forked),
                is_away=isinstance(error, Unavailable),
                accepted=pack(error.cursor) if isinstance(error, Forked) and error.cursor else None,
                copy=state.copy,
            )
            FEEDS.put(txn, (self._source, name), failed)
        pause = backoff(RETRY.pauses, count - 1)
        self.pauses[name] = Pause.asked(error, pause, self._context.clock())
        if state.error != text:
            detail = text if is_explained else "\n" + error_trace(error).rstrip()
            if name.startswith(CALENDAR_FEED):
                own = name.removeprefix(CALENDAR_FEED)
                log.error("Calendar %r of %r failed, and will be called again: %s", own, self._source, detail)
            else:
                log.error("Feed %r of %r failed, and will be pulled again: %s", name, self._source, detail)
