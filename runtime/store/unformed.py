"""Failures at a source: keys whose former failed, and what was received and could not be decoded."""

import hashlib
from typing import Any

from restante.runtime.messages.frames import Key
from restante.runtime.store import latest
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import SETTLED, UNFORMED, next_numbers

OUTBOX_ROW = "restante_outbox"  # stands for the class of a row in that table whose own class cannot be read
Address = tuple[str, str, Key]  # a source, a class and a key
Note = dict[str, Any]


def put(txn: Txn, address: Address, note: Note, now: float) -> None:
    """Gives the failure a number, which is its place among its node's messages."""
    if "received" in note:
        body = note["received"]["body"]
        if (earlier := UNFORMED.get(txn, address)) and earlier.get("received", {}).get("body") != body:
            address = (*address[:2], f"{address[2]}/{hashlib.blake2b(body, digest_size=8).hexdigest()}")
        if UNFORMED.get(txn, address):
            return  # a redelivery, which keeps its place
        _watch(txn, address, 1)
    UNFORMED.put(txn, address, {**note, "number": next_numbers(txn, 1, now)[0]})


def remove(txn: Txn, address: Address, note: Note) -> None:
    UNFORMED.put(txn, address, None)
    if "received" in note and has_place(note):
        _watch(txn, address, -1)


def has_place(note: Note) -> bool:
    """Restante 0.1 gave no number, and did not note what came later."""
    return "number" in note


def number_of(note: Note) -> int:
    return int(note["number"] if has_place(note) else note["history"][0][0] * 1e9)


def count(txn: Txn, source: str, name: str, state: str, messages: int) -> None:
    """For those that end at the source."""
    if messages:
        SETTLED.put(txn, (source, name, state), SETTLED.get(txn, (source, name, state), 0) + messages)


def _watch(txn: Txn, address: Address, change: int) -> None:
    source, name, _ = address
    latest.watch(txn, (source, latest.ANY_CLASS if name == OUTBOX_ROW else name), change)
