"""Pools of workers."""

from typing import Any, NamedTuple
from zlib import crc32

from restante.runtime.messages.packing import pack

FORMATION, SENDING, ROUTING, RECEIVING = "formation", "sending", "routing", "receiving"
DEFERRAL, PROCESSING, LINK = "deferral", "processing", "link"

SHARDS = 16  # of registered keys. It is fixed, so that a key has one lane, and one worker, even after a pool is resized


class Worker(NamedTuple):
    stage: str
    owner: str  # the source or receiver that the pool belongs to, if any
    number: int

    def __str__(self) -> str:
        return "/".join(filter(None, [self.stage, self.owner, str(self.number)]))


SUPERVISOR = Worker("supervisor", "", 0)


class Pool(NamedTuple):
    stage: str
    owner: str
    size: int

    @property
    def workers(self) -> list[Worker]:
        return [Worker(self.stage, self.owner, number) for number in range(self.size)]

    def worker_for(self, lane: Any) -> Worker:
        """Each lane has one worker, which keeps it in order. Lanes that are numbers are dealt in turn."""
        spread = 0 if self.size == 1 else lane if isinstance(lane, int) else crc32(pack(lane))
        return Worker(self.stage, self.owner, spread % self.size)


class KeyLane(NamedTuple):
    """A queue of registered keys that wait for their former. One worker serves it."""

    source: str
    name: str
    only: str = ""  # the one receiver that a resend is for, or that has asked for the keys
    failures: int = 0
    shard: int = 0  # a second range of them holds the keys that were asked for

    @property
    def is_requested(self) -> bool:
        return self.shard >= SHARDS

    def at_shard(self, shard: int) -> "KeyLane":
        return self._replace(shard=shard + SHARDS * self.is_requested)


def requested_lane(source: str, name: str, receiver: str) -> KeyLane:
    return KeyLane(source, name, receiver, shard=SHARDS)
