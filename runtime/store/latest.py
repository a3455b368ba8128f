"""Tracks the number of each object's latest message, but only while some message cannot be decoded.

Nobody knows which object an undecodable message is about. When an operator retries it and it decodes, these numbers
tell whether its object has had a newer message since, which the old one must not overwrite. For a class with
`version=` the receivers tell that, and these numbers only keep the order of messages with equal versions.
"""

from collections.abc import Iterable
from typing import NamedTuple

from restante.runtime.messages.frames import Frame, Key, Version
from restante.runtime.messages.scales import is_older
from restante.runtime.scheduling.streams import Stream
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.records import Records

WATCHED = Records("watched")  # by source and class: how many messages are undecodable
LATEST = Records("latest")  # by source, class and key: Latest
_CANCEL = "cancel"  # follows a key in LATEST, for the number of its last cancel
ANY_CLASS = ""  # stands for the class when even that cannot be read


class Latest(NamedTuple):
    number: int = 0
    is_resent: bool = False  # it went to one receiver only
    version: Version | None = None  # under `version=`, this is the last message that had the highest one

    def supersedes(self, number: int, version: Version | None) -> bool:
        """Whether a message that came at `number` has to be left out, which no receiver could tell."""
        if version is None:
            return self.number > number
        if self.version is None or is_older(version, self.version) or is_older(self.version, version):
            return False
        return self.number > number


def watch(txn: Txn, stream: Stream, change: int) -> None:
    """Changes the count of undecodable messages. When none is left, all numbers are forgotten."""
    WATCHED.put(txn, stream, WATCHED.get(txn, stream, 0) + change or None)
    if not WATCHED.count(txn):
        txn.raw.drop(txn.dbs[LATEST.name], delete=False)


def note(txn: Txn, streams: Iterable[Stream], frame: Frame, number: int) -> None:
    """Records the frame's keys as of `number`. `streams` are all those that share its keys."""
    for source, name in streams:
        if _is_watched(txn, (source, name)):
            own = Latest(number, bool(frame.label.only))
            if not frame.versions:
                LATEST.put_all(txn, (((source, name, key), own) for key in frame.keys))
                continue
            for key, version in zip(frame.keys, frame.versions.versions):
                highest = of(txn, (source, name), key).version
                if version is None or highest is None or not is_older(version, highest):
                    LATEST.put(txn, (source, name, key), own._replace(version=version))


def of(txn: Txn, stream: Stream, key: Key) -> Latest:
    return Latest(*LATEST.get(txn, (*stream, key), ()))


def note_cancel(txn: Txn, stream: Stream, key: Key, number: int) -> None:
    """The message that it is meant for may be among the undecodable ones."""
    if _is_watched(txn, stream):
        LATEST.put(txn, (*stream, key, _CANCEL), max(number, last_cancel(txn, stream, key)))


def last_cancel(txn: Txn, stream: Stream, key: Key) -> int:
    return int(LATEST.get(txn, (*stream, key, _CANCEL), 0))


def has(txn: Txn, stream: Stream, key: Key) -> bool:
    return bool(of(txn, stream, key).number or last_cancel(txn, stream, key))


def forget(txn: Txn, stream: Stream, key: Key) -> None:
    LATEST.put_all(txn, [((*stream, key), None), ((*stream, key, _CANCEL), None)])


def _is_watched(txn: Txn, stream: Stream) -> bool:
    return bool(WATCHED.get(txn, stream) or WATCHED.get(txn, (stream[0], ANY_CLASS)))
