"""What the link between nodes needs of a broker. It may lose, repeat and reorder anything."""

from typing import Protocol


class Bus(Protocol):
    """It connects, and heals its connection, in the background."""

    @property
    def problem(self) -> str:
        """Why nothing can be sent now, or nothing."""

    @property
    def largest(self) -> int:
        """The bytes that one packet may have."""

    def send(self, node: str, packet: bytes, *, is_kept: bool) -> None:
        """A packet that is kept waits in the broker while the node is away."""

    def take(self) -> list[tuple[str, bytes]]:
        """The packets that have come, each with its sender's node."""

    def acknowledge(self) -> None:
        """Lets the broker forget what was taken."""

    def is_empty(self) -> bool:
        """Whether the broker is known to keep nothing for this node."""

    def reset(self) -> None:
        """Starts this node's stream anew, for one that delivers nothing although it should."""

    def watched(self) -> list[int]: ...
    def close(self) -> None: ...
