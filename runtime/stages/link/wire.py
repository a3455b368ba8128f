"""Turns packets into the bytes that travel on the bus, and back.

A packet gets a checksum and is cut into parts that the broker can carry. Each part travels behind a format number.
"""

import secrets
from collections import defaultdict
from collections.abc import Mapping

from restante.runtime.messages.frames import NodeStream
from restante.runtime.messages.packing import pack, seal, unpack, unseal
from restante.runtime.ports.bus import Bus
from restante.runtime.stages.link.format_1 import frames_of_format_1
from restante.runtime.stages.link.packets import (
    KINDS,
    Alive,
    Confirmation,
    Finished,
    Frames,
    Packet,
    SentFrame,
    Unconfirmed,
)
from restante.runtime.stages.link.protocol import Assembler, Part, split
from restante.topology.errors import StoreError

FORMAT = 2
# A packet is marked with the oldest format that can read it, so that a node which is not upgraded can go on sending.
_OLDEST_FORMATS: Mapping[type[Packet], int] = {Confirmation: 1, Alive: 1}
_PERIODIC = (Alive, Finished)  # a newer one follows soon, so the broker need not keep these for a node that is away
_CODES = {kind: code for code, kind in KINDS.items()}
_ENVELOPE_BYTES = 64  # room for what surrounds a part's data


class Wire:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._serial = secrets.randbits(62)  # random, so that parts from before a restart are not joined to new ones
        self._assemblers: dict[str, Assembler] = defaultdict(Assembler)  # by sender

    def send(self, to: str, packet: Packet) -> int:
        """Returns the packet's size in bytes."""
        kind = type(packet)
        data, version = seal(pack((_CODES[kind], *packet))), _OLDEST_FORMATS.get(kind, FORMAT)
        self._serial += 1
        for part in split(self._serial, data, self._bus.largest - _ENVELOPE_BYTES):
            self._bus.send(to, pack((version, *part)), is_kept=kind not in _PERIODIC)
        return len(data)

    def receive(self, sender: str, data: bytes) -> Packet | None:
        """Takes one part, and returns the packet that it completes, if any.

        Raises StoreError for a later format or a wrong checksum, and ValueError, TypeError or LookupError for bytes
        that are no packet.
        """
        version, *part = unpack(data)
        if version not in range(1, FORMAT + 1):
            raise StoreError(f"It speaks format {version}, and this release {FORMAT}; upgrade Restante.")
        whole = self._assemblers[sender].add(Part(*part))
        return _decode(whole, version) if whole else None


def _decode(data: bytes, version: int) -> Packet:
    code, *fields = unpack(unseal(data, "a packet"))
    if (kind := KINDS[code]) is Frames and version == 1:
        return frames_of_format_1(*fields)
    # msgpack gives plain tuples for the records inside a packet.
    match packet := kind(*fields):
        case Frames():
            frames = [SentFrame(*frame) for frame in packet.frames]
            return packet._replace(frames=frames, unconfirmed=[Unconfirmed(*each) for each in packet.unconfirmed])
        case Confirmation():
            return packet._replace(stream=NodeStream(*packet.stream))
    return packet
