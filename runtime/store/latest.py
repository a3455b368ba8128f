"""Tracks the number of each object's latest message, but only while some message cannot be decoded.

Nobody knows which object an undecodable message is about. When an operator retries it and it decodes, these numbers
tell whether its object has had a newer message since, which the old one must not overwrite.
"""

from collections.abc import Iterable
from typing import NamedTuple

from restante.runtime.messages.frames import Frame, Key
from restante.runtime.scheduling.streams import Stream
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.records import Records

WATCHED = Records("watched")  # by source and class: how many messages are undecodable
LATEST = Records("latest")  # by source, class and key: Version
ANY_CLASS = ""  # stands for the class when even that cannot be read


class Version(NamedTuple):
    number: int = 0
    is_resent: bool = False  # it went to one receiver only


def watch(txn: Txn, stream: Stream, change: int) -> None:
    """Changes the count of undecodable messages. When none is left, all versions are forgotten."""
    WATCHED.put(txn, stream, WATCHED.get(txn, stream, 0) + change or None)
    if not WATCHED.count(txn):
        txn.raw.drop(txn.dbs[LATEST.name], delete=False)


def note(txn: Txn, streams: Iterable[Stream], frame: Frame, number: int) -> None:
    """Records the frame's keys as of `number`. `streams` are all those that share its keys."""
    for source, name in streams:
        if WATCHED.get(txn, (source, name)) or WATCHED.get(txn, (source, ANY_CLASS)):
            version = Version(number, bool(frame.label.only))
            LATEST.put_all(txn, (((source, name, key), version) for key in frame.keys))


def version_of(txn: Txn, stream: Stream, key: Key) -> Version:
    return Version(*LATEST.get(txn, (*stream, key), ()))
