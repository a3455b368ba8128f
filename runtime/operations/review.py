"""Lists failed messages, and carries out what an operator decides. Every action is recorded."""

import os
import pwd
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import msgspec

from restante.runtime.drafts import Drafter
from restante.runtime.frames import DELETE, FILTERED, Key
from restante.runtime.json_messages import JsonReader
from restante.runtime.operations.reading import LedgerView, key_text, parse_key, view
from restante.runtime.rules import admission, commands
from restante.runtime.rules.lifecycle import MID, NOTE, OP, STATE, WORDS, Head, Obj, title
from restante.runtime.site import Site
from restante.runtime.slot import Slot
from restante.runtime.source import id_of
from restante.runtime.stages.deferral import Deferral
from restante.runtime.store import local_pool, node, registry
from restante.runtime.store.records import Entry
from restante.topology.errors import DamagedRecord, InvalidMessage, RestanteError, UsageError

_A_COMMAND = 128
_PATIENCE = 30.0


@dataclass
class Selection:
    places: Sequence[str]  # receivers and sources
    name: str | None = None
    keys: Sequence[Key] | None = None
    error: str | None = None  # part of the error's text

    @property
    def is_everything(self) -> bool:
        return not (self.name or self.error)

    def admits(self, obj: Obj, note: Any) -> bool:
        return (
            self.name in (None, obj[0])
            and (self.keys is None or obj[1] in self.keys)
            and (self.error or "").casefold() in note.get("error", "").casefold()
        )


def selection_of(site: Site, at: str | None, name: str | None, key: str | None, error: str | None) -> Selection:
    """From what an operator typed."""
    name, keys = name and site.app.message_class(name).name, None
    if name and key is not None:
        with site.node.read() as txn:  # what could not be decoded stands under a name that need not be a key
            is_name = any(node.UNFORMED.get(txn, (source, name, key)) for source in site.app.sources)
        keys = [key] if is_name else parse_key(site.codecs[name], key)
    return Selection(site.app.places(at), name, keys, error)


@dataclass
class Failure:
    place: str
    name: str
    key: str
    title: str
    state: str
    error: str
    kind: str
    attempts: int
    history: list[tuple[float, str]]
    traceback: str
    is_delete: bool = False
    payload: dict[str, Any] | None = None
    body: str | None = None  # what a listener could not decode; bytes that are not UTF-8 are spelled \xNN
    obj: Obj = field(default=(), repr=False)
    mid: int = 0  # none at a source

    def payload_text(self) -> str:
        return "" if self.payload is None else msgspec.json.format(msgspec.json.encode(self.payload).decode())

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("obj", "mid")}


def _failure(place: str, obj: Obj, note: Any, state: str = "failed") -> Failure:
    attempts = note.get("attempts", 0) + note.get("crashes", 0)
    texts = note.get("error", ""), note.get("kind", "")
    history = list(note.get("history", ()))
    return Failure(
        place,
        obj[0],
        key_text(obj[1]),
        title(obj),
        state,
        *texts,
        attempts,
        history,
        note.get("traceback", ""),
        body=note["received"]["body"].decode(errors="backslashreplace") if "received" in note else None,
        obj=obj,
    )


class Review:
    def __init__(self, site: Site, by: str = "") -> None:
        self._site = site
        self._by = by or _user()

    def failures(self, selection: Selection, *, payloads: bool = False) -> Iterator[Failure]:
        """Failed messages. One that is named by its key is found even if it is only waiting or retrying."""
        with self._site.node.read() as txn:
            unformed = [(key[0], key[1:], note) for key, note in node.UNFORMED.items(txn) if key[0] in selection.places]
        yield from (_failure(source, obj, note) for source, obj, note in unformed if selection.admits(obj, note))
        for receiver in selection.places:
            if receiver in self._site.app.receivers:
                with view(self._site, receiver) as seen:
                    for obj, head in self._stuck(seen, selection):
                        failure = _failure(receiver, obj, head[NOTE] or {}, WORDS[head[STATE]])
                        failure.mid, failure.is_delete = head[MID], head[OP] in (DELETE, FILTERED)
                        failure.payload = seen.payload(obj[0], head) if payloads else None
                        yield failure

    def _stuck(self, seen: LedgerView, selection: Selection) -> Iterator[tuple[Obj, Head]]:
        objs: Any = (obj for _, obj in seen.ledger.failed.items())
        if selection.keys is not None:
            scopes = [(), *((source,) for source in self._site.app.sources)]
            objs = [(selection.name, key, *scope) for key in selection.keys for scope in scopes]
        for obj in objs:
            head = seen.ledger.heads.get(obj)
            if head and WORDS[head[STATE]] != "queued" and selection.admits(obj, head[NOTE] or {}):
                yield obj, head

    def retry(self, selection: Selection, rate: float | None = None) -> int:
        """Returns how many messages it named. With a `rate`, that many a second are let go."""
        return self._decide(commands.RETRY, selection, rate)

    def discard(self, selection: Selection) -> int:
        return self._decide(commands.DISCARD, selection, None)

    def _decide(self, verb: str, selection: Selection, rate: float | None) -> int:
        named: dict[str, list[tuple[Obj, int]]] = defaultdict(list)
        unformed = []
        for failure in self.failures(selection):
            if failure.mid:
                named[failure.place].append((failure.obj, failure.mid))
            else:
                unformed.append((failure.place, failure.name, failure.obj[1]))
        objs = [*(key[1:] for key in unformed), *(obj for own in named.values() for obj, _ in own)]
        if objs:
            self.record(verb, selection.places, count=len(objs), objects=[title(obj) for obj in objs[:100]])
        self._decide_unformed(verb, unformed)
        for receiver, own in named.items():
            starts = range(0, len(own), _A_COMMAND)
            paces = [(start / rate, 1 / rate, len(own) / rate) if rate else () for start in starts]
            self.order(receiver, [(verb, own[start : start + _A_COMMAND], *pace) for start, pace in zip(starts, paces)])
        return len(objs)

    def _decide_unformed(self, verb: str, unformed: list[tuple[str, str, Key]]) -> None:
        for start in range(0, len(unformed), 4096):
            keys = unformed[start : start + 4096]
            with self._site.node.read() as txn:
                received = {key: own for key in keys if (own := node.UNFORMED.get(txn, key, {}).get("received"))}
            for key in received if verb == commands.RETRY else ():
                self._decode_again(key, received[key])
            with self._site.node.write() as txn:
                for key in keys:
                    if (note := node.UNFORMED.get(txn, key)) and (verb != commands.RETRY or key not in received):
                        node.UNFORMED.put(txn, key, None)
                        if verb == commands.RETRY:
                            registry.register(txn, registry.Lane(*key[:2], note["only"]), [key[2]], self._site.clock())
        for source in {source for source, _, _ in unformed}:
            for worker in self._site.layout.formation(source).workers:
                self._site.folder.ring(worker)

    def _decode_again(self, key: tuple[str, str, Key], received: dict[str, Any]) -> None:
        """What a listener could not decode may fit today's class. If not, it stays failed."""
        listener = self._site.app.sources[key[0]].listeners.get(received["listener"])
        reader = JsonReader(self._site.codecs[key[1]], ignore_unknown=bool(listener and listener.ignore_unknown))
        try:
            self._publish_instead(key, reader.message(received["body"]), received["id"])
        except InvalidMessage as error:
            with self._site.node.write() as txn:
                if note := node.UNFORMED.get(txn, key):
                    node.UNFORMED.put(txn, key, {**note, "error": str(error), "attempts": note["attempts"] + 1})

    def _publish_instead(self, key: tuple[str, str, Key], message: Any, id_: Any) -> None:
        site, source = self._site, key[0]
        listeners = [each for each in site.app.sources[source].listeners.values() if each.name == key[1]]
        if listeners and listeners[0].id_field:
            id_ = id_of(key[1], getattr(message, listeners[0].id_field))
        drafts, outbox = Drafter(site.codecs, source).drafts([message], [id_]), node.Outbox(site.node, site.app, source)
        with site.node.write() as txn:
            if node.UNFORMED.get(txn, key):
                node.UNFORMED.put(txn, key, None)
                outbox.append(txn, drafts, site.clock())
        site.folder.ring(site.layout.sending.worker_for(key[:2]))

    def edit(self, failure: Failure, message: Any) -> None:
        """Puts another message of the same object in a failed one's place, and retries it."""
        site, receiver = self._site, failure.place
        if failure.body is not None:
            key = (failure.place, failure.name, failure.obj[1])
            with site.node.read() as txn:
                id_ = node.UNFORMED.get(txn, key, {}).get("received", {}).get("id")
            self._publish_instead(key, message, id_)
            self.record(commands.EDIT, [failure.place], count=1, objects=[failure.title], before=failure.body)
            return
        if not failure.mid or failure.is_delete:
            raise UsageError(f"{failure.title} has no stored fields to edit; retry or discard it.")
        frame = site.codecs[failure.name].frame([message])
        if frame.keys[0] != failure.obj[1]:
            raise UsageError(f"An edit cannot change the key of {failure.title}; discard it and publish a new message.")
        with view(site, receiver) as seen:
            try:
                frame.label = frame.label._replace(source=seen.frame_of(failure.mid)[0].label.source)
            except DamagedRecord:
                raise UsageError(f"{failure.title} has been settled meanwhile.") from None
            frame.numbers = [0]
            (refs,) = admission.parents(seen.ledger.plan, frame.parents, frame.label.source, 1)
        self.record(commands.EDIT, [receiver], count=1, objects=[failure.title], before=failure.payload)
        refs = tuple(ref for ref in refs if ref != failure.obj)
        self.order(receiver, [(commands.EDIT, failure.obj, failure.mid, frame.encode(), refs)])

    def order(self, receiver: str, orders: Sequence[Sequence[Any]]) -> None:
        """Returns when the ledger has obeyed. If no cluster is running, this process stands in for its actor."""
        site, pool = self._site, self._site.pool(receiver)
        with pool.write() as txn:
            last = max(local_pool.post_command(txn, order) for order in orders)
        worker, deadline, stand_in = site.layout.deferral(receiver), time.monotonic() + _PATIENCE, None
        site.folder.ring(worker)
        lock = site.folder.try_lock()
        try:
            while True:
                with pool.read() as txn:
                    pending = local_pool.COMMANDS.first(txn, "", 1)
                if not pending or pending[0].number > last or site.is_driven:
                    return
                if lock is not None:
                    stand_in = stand_in or Deferral(site, worker, Slot())
                    stand_in.step(dispatch=False)
                elif time.monotonic() > deadline:
                    raise RestanteError(
                        f"Receiver {receiver!r} has not answered. The order is stored, and it will obey."
                    )
                else:
                    time.sleep(0.005)
                    lock = site.folder.try_lock()
        finally:
            if lock is not None:
                os.close(lock)

    def record(self, verb: str, places: Sequence[str], **details: Any) -> None:
        now = self._site.clock()
        action = {"at": now, "by": self._by, "did": verb, "places": list(places), **details}
        with self._site.node.write() as txn:
            node.ACTIONS.append(txn, "", [Entry(node.next_numbers(txn, 1, now)[0], 1, action)])

    def actions(self, most: int) -> list[dict[str, Any]]:
        """The newest, oldest first."""
        with self._site.node.read() as txn:
            skipped = max(0, node.ACTIONS.totals(txn).get("", 0) - most)
            return [entry.value for entry in islice(node.ACTIONS.entries(txn, ""), skipped, None)]


def _user() -> str:
    try:
        return os.environ.get("SUDO_USER") or pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid {os.getuid()}"
