"""What the link between nodes needs of a broker. It may lose, repeat and reorder anything."""

from typing import Protocol


class Bus(Protocol):
    """A node's connection to the broker. It connects, and reconnects, in the background."""

    @property
    def problem(self) -> str:
        """Why nothing can be sent at present. It is empty while the bus works."""

    @property
    def largest(self) -> int:
        """The most bytes that one packet may have."""

    def send(self, node: str, packet: bytes, *, is_kept: bool) -> None:
        """A packet that is kept waits in the broker while the node is away."""

    def take(self) -> list[tuple[str, bytes]]:
        """The packets that have come, each with its sender's node."""

    def acknowledge(self) -> None:
        """Lets the broker forget what was taken."""

    def is_empty(self) -> bool:
        """Whether the broker is known to keep nothing for this node."""

    def reset(self) -> None:
        """Discards this node's stream in the broker and makes a new one. For a stream that has stopped delivering."""

    def watched(self) -> list[int]:
        """Descriptors that become readable when a packet has come."""

    def close(self) -> None: ...
