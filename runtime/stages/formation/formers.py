"""Builds the messages of registered keys. A key has one worker, and is formed again if it is registered meanwhile.

A resend also races with programs that publish directly. While it lasts the outbox notes their keys, and a state that
was read before such a message came is dropped: the message goes to every receiver, and is at least as new. With
`version=` it may be older, so there the key is formed again. The keys that a receiver has asked for are a resend too,
except that a failure goes back to that receiver, which asks again.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import NoneType
from typing import NamedTuple

from restante.runtime.faults.backoff import backoff
from restante.runtime.faults.halving import isolating
from restante.runtime.faults.logs import log
from restante.runtime.faults.text import error_line, error_trace
from restante.runtime.messages.drafts import Draft, Drafter
from restante.runtime.messages.frames import Key, Reply
from restante.runtime.ports.source import States, Undecodable
from restante.runtime.processes.heartbeat import Call, Heartbeat
from restante.runtime.scheduling.pauses import Pause
from restante.runtime.scheduling.pool import KeyLane, Worker
from restante.runtime.scheduling.precedence import Precedence
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.formation import replies
from restante.runtime.stages.formation.former_calls import FormerCalls
from restante.runtime.store import node, registered_keys, schedule, unformed
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import REGISTERED, RESENDS, TOUCHED, UNFORMED
from restante.runtime.store.outbox import Outbox
from restante.runtime.store.records import Entry
from restante.runtime.store.registered_keys import Registered
from restante.runtime.store.unformed import Address, SourceFailure
from restante.topology.classes import Deletion
from restante.topology.errors import InvalidMessage, Reject, Unavailable, brief
from restante.topology.policies import Policy, Retry
from restante.topology.sources import OUTBOX_FEED

RETRY, TIMEOUT = Retry(), Policy().timeout
_KEYS_A_STEP = 4096
_SECONDS_A_STEP = 0.05


class Task(NamedTuple):
    """Registered keys that are formed together."""

    name: str  # their class
    only: str  # the one receiver that a resend is for, or that has asked for the keys
    is_requested: bool

    @classmethod
    def of(cls, lane: KeyLane) -> "Task":
        return cls(lane.name, lane.only, lane.is_requested)


class _Page(NamedTuple):
    """An entry of REGISTERED that a step has taken."""

    lane: KeyLane
    entry: Entry
    registered: Registered

    @classmethod
    def of(cls, lane: KeyLane, entry: Entry) -> "_Page":
        return cls(lane, entry, Registered(*entry.value))


class Formers:
    def __init__(
        self, context: NodeContext, worker: Worker, heartbeat: Heartbeat, formers: Mapping[str, FormerCalls]
    ) -> None:
        self._context = context
        self._worker = worker
        self._heartbeat = heartbeat
        self._formers = formers
        self._source = worker.owner
        self._precedence = Precedence(context.app, worker.owner)
        self.pauses: dict[str, Pause] = {}  # by class
        self.drafter = Drafter(context.codecs, worker.owner)
        source = context.app.sources[worker.owner]
        has_late_cancels = source.has_follow_ups or OUTBOX_FEED in source.feed_names
        self.outbox = Outbox(context.node, context.app, source.name, -math.inf if has_late_cancels else math.inf)
        # Stores what waits in the SQL outbox, so that a resend sees which keys were published there meanwhile.
        # It returns the classes that got messages, or None if it could not reach the end.
        self.catch_up: Callable[[], set[str] | None] = set

    def _lanes(self, txn: Txn) -> list[KeyLane]:
        return [
            lane for lane in registered_keys.lanes(txn) if lane.source == self._source and lane.name in self._formers
        ]

    def _own(self, lanes: list[KeyLane]) -> list[KeyLane]:
        return [lane for lane in lanes if self._context.layout.former(lane) == self._worker]

    def due(self, txn: Txn) -> dict[Task, float]:
        """When each class that has registered keys is next to be formed. A resend takes parents first."""
        lanes, depth = self._lanes(txn), self._context.layout.lineage.depth
        resent = {
            (lane.only, depth(lane.name)) for lane in lanes if lane.only and not (lane.failures or lane.is_requested)
        }
        due: dict[Task, float] = {}
        now = self._context.clock()
        for lane in self._own(lanes):
            when = _pause_of(next(REGISTERED.entries(txn, lane))).ends(now) if lane.failures else 0
            if not lane.is_requested and any(only == lane.only and level < depth(lane.name) for only, level in resent):
                when = now + _SECONDS_A_STEP
            when, task = max(when, self.pauses.get(lane.name, Pause()).ends(now)), Task.of(lane)
            due[task] = min(when, due.get(task, when))
        return due

    def run(self, task: Task) -> set[str]:
        """Forms some of a task's keys. Their messages are stored, and the keys removed, in one commit."""
        (name, only, is_requested), now = task, self._context.clock()
        with self._context.node.read() as txn:
            lanes = [lane for lane in self._own(self._lanes(txn)) if Task.of(lane) == task]
            share = _KEYS_A_STEP // len(lanes)
            pages = [_Page.of(lane, entry) for lane in lanes for entry in REGISTERED.first(txn, lane, share)]
            read_after = node.last_number(txn)
        due = (page for page in pages if not _pause_of(page.entry).holds(now))
        taken = sorted(due, key=lambda page: page.entry.number)
        try:
            states = self._call(task, taken)
        finally:
            self._heartbeat.beat()
        if (formed := self.catch_up() if only else set()) is None:
            self.pauses[name] = Pause.of(1, now)
            return set()
        drafts = self._draft_fetched(name, states) if is_requested else self.draft(name, states)
        _continue_traces(drafts, taken)
        with self._context.node.write() as txn:
            if only:
                touched = {
                    key for entry in TOUCHED.entries(txn, (self._source, name), read_after) for key in entry.value
                }
                later = self._scheduled_events(txn, name, states) if is_requested else {}
                drafts = _for_resend(drafts, task, touched | later.keys())
                states |= later
                if self._context.app.classes[name].version:
                    states = {key: state for key, state in states.items() if key not in touched}
            self.outbox.append(txn, drafts, now)
            self._unregister(txn, name, taken, states)
        return formed | {name}

    def _scheduled_events(self, txn: Txn, name: str, keys: Iterable[Key]) -> States:
        """An object with `once=` has one message. If that is scheduled, fetching it would send it early."""
        if not (self._context.app.classes[name].once and schedule.DUE.count(txn)):
            return {}
        error = Reject("It happens once, and is scheduled for later.")
        streams = [(self._source, name), *self._precedence[name].siblings]
        scheduled = (each for key in keys for stream in streams for each in schedule.of_object(txn, stream, key))
        return {each.key: error for each in scheduled if each.key is not None and not each.is_delete}

    def _call(self, task: Task, taken: Sequence[_Page]) -> States:
        """Calls the former for each key, until the step's time is up or the source is unavailable."""
        former, clock = self._formers[task.name], self._context.clock
        states: States = {}
        time_slice = Pause.of(_SECONDS_A_STEP, clock())
        try:
            for page in taken:
                enter = partial(self._enter, page.entry.number)
                for _ in former.form(page.registered.keys, states, enter, is_requested=task.is_requested):
                    if not time_slice.holds(clock()):
                        return states
        except Unavailable as error:
            self.pauses[task.name] = Pause.asked(error, 1, clock())
            unread = (key for page in taken for key in page.registered.keys) if task.is_requested else ()
            return dict.fromkeys(unread, error) | states
        return states

    def _enter(self, entry_number: int, at: int) -> None:
        self._heartbeat.enter(entry_number, at, at, TIMEOUT)

    def draft(self, name: str, states: States) -> list[Draft]:
        """Drafts of the messages that fit their class. For each of the others, `states` gets the error."""
        keys = [*states]
        if _any_failed(states) or NoneType in set(map(type, states.values())):
            keys = [key for key, state in states.items() if not isinstance(state, BaseException | None)]
        return self._draft(name, keys, states)

    def _draft_fetched(self, name: str, states: States) -> list[Draft]:
        found = {key: state for key, state in states.items() if type(state) is not Deletion}
        drafts = self.draft(name, found)
        states.update(found)
        return drafts

    def _draft(self, name: str, keys: list[Key], states: States) -> list[Draft]:
        def attempt(some: Sequence[Key]) -> list[Draft]:
            drafts = [draft for chunk in self.drafter.chunks([states[key] for key in some]) for draft in chunk]
            if (made := [key for draft in drafts for key in draft.frame.keys]) != some:
                raise InvalidMessage(f"The {name} was formed with the key {brief(made[0])}; keep the key given.")
            return drafts

        def blame(key: Key, error: InvalidMessage) -> list[Draft]:
            states[key] = error
            return []

        return [draft for drafts in isolating(keys, attempt, InvalidMessage, blame) for draft in drafts]

    def _unregister(self, txn: Txn, name: str, taken: Sequence[_Page], states: States) -> None:
        """Removes the keys that have a state. The others keep their entry's number, and so their position."""
        lanes: dict[Key, KeyLane] = {}
        for lane, entry, registered in taken:
            keys = registered.keys
            if len(left := [key for key in keys if key not in states]) < len(keys):
                REGISTERED.remove(txn, lane, [entry])
                if left:
                    REGISTERED.append(txn, lane, [Entry(entry.number, len(left), registered._replace(keys=left))])
                lanes.update(dict.fromkeys(keys, lane))
        if taken and taken[0].lane.is_requested:
            self._refuse(txn, taken[0].lane, states)
        else:
            self.record(txn, name, states, lanes)
        is_resend = bool(taken and taken[0].lane.only)
        if is_resend and not any(lane.only and lane.name == name for lane in self._lanes(txn)):
            RESENDS.put(txn, (self._source, name), None)
            TOUCHED.clear(txn, (self._source, name))

    def _refuse(self, txn: Txn, lane: KeyLane, states: States) -> None:
        """Tells a receiver which of the parents that it has asked for it does not get, and why."""
        context, errors = self._context, {key: each for key, each in states.items() if isinstance(each, BaseException)}
        for route in context.app.routes_of(lane.source, lane.name):
            if route.receiver.name == lane.only:
                self.outbox.append(txn, replies.refusals(context.codecs[lane.name], route, states), context.clock())
        if errors:
            key, error = next(iter(errors.items()))
            others = f" and {len(errors) - 1:,} more" * (len(errors) > 1)
            is_explained = isinstance(error, Unavailable | Reject | InvalidMessage)
            detail = error_line(error) if is_explained else error_trace(error).rstrip()
            title = Address(lane.source, lane.name, key).object_id.title
            log.warning("%s%s could not be fetched from %r for %r: %s", title, others, lane.source, lane.only, detail)

    def record(self, txn: Txn, name: str, states: States, lanes: Mapping[Key, KeyLane]) -> None:
        """Retries or sets aside each key that failed, and clears the failures of those that did not."""
        source, now = self._source, self._context.clock()
        if not UNFORMED.count(txn) and not _any_failed(states):
            return
        for key, error in states.items():
            lane, address = lanes.get(key, KeyLane(source, name)), Address(source, name, key)
            earlier = unformed.get(txn, address)
            if not isinstance(error, BaseException):
                # A resend to one receiver does not make up for a change that the others have missed.
                if earlier and lane.only in ("", earlier.only):
                    unformed.remove(txn, address, earlier)
                continue
            self._context.on_error(error)
            count, hopeless = lane.failures + 1, isinstance(error, Reject | InvalidMessage)
            if count < RETRY.attempts and not hopeless:
                registered_keys.register(
                    txn, lane._replace(failures=count), [key], now, backoff(RETRY.pauses, count - 1)
                )
                continue
            failure = SourceFailure(
                error=error_line(error),
                kind=type(error).__name__,
                traceback="" if hopeless else error_trace(error),
                attempts=count,
                only=lane.only if not earlier or earlier.only == lane.only else "",
                received=error.received if isinstance(error, Undecodable) else None,
            )
            if failure.received:
                self.outbox.require_room(txn, 0)
            unformed.put(txn, address, failure.with_event(now, "failed"), now)
            detail = failure.traceback.rstrip() or failure.error
            log.error("%s could not be formed at %r: %s", address.object_id.title, source, detail)
            if self._context.recorder:
                self._context.recorder.failed("create", address.object_id, source, failure.kind)

    def blame(self, call: Call) -> None:
        """Counts the last worker's death against the key that it was forming."""
        with self._context.node.write() as txn:
            for lane in self._own(self._lanes(txn)):
                entry = next(REGISTERED.entries(txn, lane, call.batch - 1), None) if call.batch > 0 else None
                if entry and entry.number == call.batch and call.first < entry.messages:
                    page = _Page.of(lane, entry)
                    states = {page.registered.keys[call.first]: ChildProcessError(call.cause)}
                    self._unregister(txn, lane.name, [page], states)


def _for_resend(drafts: list[Draft], task: Task, touched: set[Key]) -> list[Draft]:
    """Addresses drafts to the resend's receiver, without the keys that were published since they were read."""
    frames = [frame.select([at for at, key in enumerate(frame.keys) if key not in touched]) for frame, *_ in drafts]
    for frame in frames:
        frame.label = frame.label._replace(only=task.only, reply=Reply.FETCHED if task.is_requested else Reply.NONE)
    return [Draft(frame, range(len(frame)), None) for frame in frames]


def _pause_of(entry: Entry) -> Pause:
    return Pause(Registered(*entry.value).due, max(RETRY.pauses))


def _any_failed(states: States) -> bool:
    return any(issubclass(kind, BaseException) for kind in set(map(type, states.values())))


def _continue_traces(drafts: list[Draft], taken: Sequence[_Page]) -> None:
    """Gives each message the trace during which its key was registered."""
    if origins := {key: each.origin for _, _, each in taken if each.origin for key in each.keys}:
        for frame, *_ in drafts:
            frame.traces = {at: origins[key] for at, key in enumerate(frame.keys) if key in origins}
