"""What a handler is given beside its message."""

from typing import Any, Protocol


class Context(Protocol):
    @property
    def db(self) -> Any:
        """The driver's connection, inside the transaction that records the message as applied.

        It refuses to end that transaction. Only a receiver with `database=` has one.
        """

    @property
    def idempotency_key(self) -> str:
        """Names this message at this receiver, and stays the same through restarts and retries."""

    @property
    def idempotency_keys(self) -> list[str]:
        """For a batch handler: the key of each message, in order."""

    @property
    def redelivered(self) -> bool:
        """Whether an earlier call for this message may have had its effect."""

    @property
    def source(self) -> str:
        """The name of the source that accepted the message."""
