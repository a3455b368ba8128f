"""Builds the messages of registered keys. A key has one worker, and is formed again if it is registered meanwhile."""

from collections.abc import Callable, Mapping
from typing import Any

from restante.runtime.drafts import Draft, Drafter
from restante.runtime.frames import Key
from restante.runtime.logs import log
from restante.runtime.rules.lifecycle import title
from restante.runtime.rules.pool import Worker
from restante.runtime.slot import Call, Slot
from restante.runtime.source import States
from restante.runtime.stages.base import Site
from restante.runtime.store import node, registry
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import REGISTERED, UNFORMED
from restante.runtime.store.records import Entry
from restante.runtime.text import error_line, error_trace
from restante.topology.classes import DELETED, Deletion
from restante.topology.errors import InvalidMessage, Reject, Unavailable, brief
from restante.topology.policies import Policy, Retry

RETRY, TIMEOUT = Retry(), Policy().timeout
_KEYS_A_STEP = 1024
_SECONDS_A_STEP = 0.05
Taken = list[tuple[Any, Entry]]  # entries of REGISTERED, each with its lane


class Formers:
    def __init__(self, site: Site, worker: Worker, slot: Slot, formers: Mapping[str, Callable[[Any], Any]]) -> None:
        self._site = site
        self._worker = worker
        self._slot = slot
        self._formers = formers
        self._source = worker.owner
        self._not_before: dict[str, float] = {}
        self.drafter = Drafter(site.codecs, worker.owner)
        epoch = node.claim(site.node, site.app.name)
        self.outbox = node.Outbox(site.node, worker.owner, epoch, site.layout.lineage, site.app.max_bytes)

    def _lanes(self, txn: Txn) -> list[Any]:
        former = self._site.layout.former
        own = [lane for lane in REGISTERED.totals(txn) if lane[0] == self._source and lane[1] in self._formers]
        return [lane for lane in own if former(*lane[:3]) == self._worker]

    def due(self, txn: Txn) -> dict[str, float]:
        """When each class that has registered keys is next to be formed."""
        due: dict[str, float] = {}
        for lane in self._lanes(txn):
            retry_at = next(REGISTERED.entries(txn, lane)).value[0] if lane[3] else 0
            when = max(self._not_before.get(lane[1], 0), retry_at)
            due[lane[1]] = min(when, due.get(lane[1], when))
        return due

    def run(self, name: str) -> set[str]:
        now = self._site.clock()
        with self._site.node.read() as txn:
            lanes = [lane for lane in self._lanes(txn) if lane[1] == name]
            entries = [
                (lane, entry) for lane in lanes for entry in REGISTERED.first(txn, lane, _KEYS_A_STEP // len(lanes))
            ]
        taken = sorted((pair for pair in entries if pair[1].value[0] <= now), key=lambda pair: pair[1].number)
        try:
            states = self._call(name, taken)
        finally:
            self._slot.beat()
        drafts = self.draft(name, states)
        with self._site.node.write() as txn:
            self.outbox.append(txn, drafts, now)
            self._unregister(txn, name, taken, states)
        return {name} if drafts else set()

    def _call(self, name: str, taken: Taken) -> States:
        codec, former, clock = self._site.codecs[name], self._formers[name], self._site.clock
        states: States = {}
        deadline = clock() + _SECONDS_A_STEP
        for _, entry in taken:
            for at, key in enumerate(entry.value[1]):
                if key in states:
                    continue
                self._slot.enter(entry.number, at, at, TIMEOUT)
                try:
                    (typed,) = codec.typed_keys([key])
                    made = former(typed)
                    if made is not DELETED and type(made) is not codec.declared.cls:
                        raise InvalidMessage(f"The former returned {brief(made)}; return a {name} or DELETED.")
                    states[key] = Deletion(name, typed) if made is DELETED else made
                except Unavailable as pause:
                    self._not_before[name] = clock() + (pause.retry_after or 1)
                    return states
                except (Exception, SystemExit) as error:
                    states[key] = error
                if clock() > deadline:
                    return states
        return states

    def draft(self, name: str, states: States) -> list[Draft]:
        """Drafts of the messages that fit their class. For each of the others, `states` gets the error."""
        if any(issubclass(kind, BaseException) for kind in set(map(type, states.values()))):
            return self._draft(
                name, [key for key, state in states.items() if not isinstance(state, BaseException)], states
            )
        return self._draft(name, list(states), states)

    def _draft(self, name: str, keys: list[Key], states: States) -> list[Draft]:
        try:
            drafts = [draft for chunk in self.drafter.chunks(map(states.__getitem__, keys)) for draft in chunk]
            if (made := [key for draft in drafts for key in draft.frame.keys]) != keys:
                raise InvalidMessage(f"The former returned the {name} with key {brief(made[0])}; keep the key given.")
        except InvalidMessage as error:
            if len(keys) == 1:
                states[keys[0]] = error
                return []
            return self._draft(name, keys[: len(keys) // 2], states) + self._draft(name, keys[len(keys) // 2 :], states)
        return drafts

    def _unregister(self, txn: Txn, name: str, taken: Taken, states: States) -> None:
        attempts: dict[Key, int] = {}
        for lane, entry in taken:
            due, keys = entry.value
            if len(left := [key for key in keys if key not in states]) < len(keys):
                REGISTERED.remove(txn, lane, [entry])
                if left:
                    REGISTERED.append(txn, lane, [Entry(entry.number, len(left), (due, left))])
                attempts.update(dict.fromkeys(keys, lane[3]))
        self.record(txn, name, states, attempts)

    def record(self, txn: Txn, name: str, states: States, attempts: Mapping[Key, int]) -> None:
        """Retries or sets aside each key that failed, and clears the failures of those that did not."""
        source, now, any_unformed = self._source, self._site.clock(), UNFORMED.count(txn)
        if not any_unformed and not any(issubclass(kind, BaseException) for kind in set(map(type, states.values()))):
            return
        for key, error in states.items():
            if not isinstance(error, BaseException):
                UNFORMED.put(txn, (source, name, key), None)
                continue
            self._site.on_error(error)
            count, hopeless = attempts.get(key, 0) + 1, isinstance(error, Reject | InvalidMessage)
            if count < RETRY.attempts and not hopeless:
                registry.register(txn, source, name, [key], now, count, RETRY.pauses[count - 1])
                continue
            note = {
                "error": error_line(error),
                "kind": type(error).__name__,
                "traceback": "" if hopeless else error_trace(error),
            }
            UNFORMED.put(txn, (source, name, key), {**note, "attempts": count, "history": [(now, "failed")]})
            log.error(
                "%s could not be formed at %r: %s",
                title((name, key)),
                source,
                note["traceback"].rstrip() or note["error"],
            )

    def blame(self, call: Call) -> None:
        """Counts the last worker's death against the key that it was forming."""
        with self._site.node.write() as txn:
            for lane in self._lanes(txn):
                for entry in REGISTERED.first(txn, lane, _KEYS_A_STEP):
                    if entry.number == call.batch and call.first < entry.messages:
                        states = {entry.value[1][call.first]: ChildProcessError(call.cause)}
                        self._unregister(txn, lane[1], [(lane, entry)], states)
