"""What a handler is given beside its message."""

from datetime import datetime, timedelta
from typing import Any

from typing_extensions import Protocol, TypeVar  # the standard TypeVar has no default before Python 3.13

Db = TypeVar("Db", covariant=True, default=Any)
Resource = TypeVar("Resource", covariant=True, default=Any)


class Context(Protocol[Db, Resource]):
    """`Context[Db, Resource]` gives `db` and `resource` their types. One that is left out is Any."""

    @property
    def db(self) -> Db:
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

    @property
    def session(self) -> Any:
        """A SQLAlchemy session on the transaction of `db`. It is flushed when the handler returns."""

    @property
    def resource(self) -> Resource:
        """What the receiver's `lifespan` yielded in this worker."""

    def remember(self, value: Any, message: Any = None) -> None:
        """Keeps a value, such as the target's own id, for the object. It is stored if and only if the call succeeds.

        A batch handler says for which `message`. The value lasts until the object's delete has been applied.
        """

    def lookup(self, cls: type | str, key: Any) -> Any:
        """What was remembered for an object at this receiver, or None."""

    def publish(self, message: Any, *, at: datetime | None = None, after: timedelta | None = None) -> None:
        """Sends a follow-up along the routes from this receiver: once, and only if the call succeeds.

        With `at` or `after` it is scheduled, as by `Publisher.publish`. For a message to itself, a receiver needs
        `app.route(receiver, receiver, classes=[...])`.
        """

    def cancel(self, cls: type | str, key: Any) -> None:
        """Cancels the messages that this receiver has scheduled for an object: once, and only if the call succeeds.

        It keeps its order with `publish`, so a cancel and then a `publish(after=...)` starts a timer anew. It wins if
        the call's batch commits before the due time. Another source's messages are not touched.
        """
