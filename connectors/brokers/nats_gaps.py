"""Decides, with no I/O, whether JetStream has dropped messages of a subject before they were read.

Invariants:

1. Every message of the subject below `StreamPosition.next` has been read. The position passes numbers that were not
   delivered only if they cannot have been unread messages of the subject, or an operator has accepted the loss.
2. A stream numbers all its messages, and does not say which subject a missing one had. So in a shared stream, one with
   other subjects too, a gap may or may not be a loss. It counts as one unless something proves it harmless.
3. A stream whose settings would drop unread messages without a trace is refused before reading starts.

A stream loses messages in two ways. It is cut when its first number rises, as by a limit on age or size. It gets a hole
when a message in the middle is removed, as by a purge of one subject or a limit on each.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from restante.connectors.brokers.consumer import Loss


class StreamPosition(NamedTuple):
    created: str  # when the stream was made, which tells it from a later one of the same name
    next: int  # every message of the subject below this number has been read
    last: int = 0  # the number of the last message that was read
    since: float = 0.0  # no unread message is older than this
    excused: int = 0  # holes up to this number were there before reading began


def has_wildcard(subject: str) -> bool:
    return not {"*", ">"}.isdisjoint(subject.split("."))


def covers(wide: str, narrow: str) -> bool:
    """Whether every subject that matches `narrow` matches `wide`."""
    outer, inner = wide.split("."), narrow.split(".")
    for own, other in zip(outer, inner):
        if own == ">":
            return True
        if own != other and (own != "*" or other == ">"):
            return False
    return len(outer) == len(inner)


class Stream:
    """A stream as the reader of one subject sees it, from the answer to STREAM.INFO."""

    def __init__(self, info: Mapping[str, Any], subject: str) -> None:
        config, state = info["config"], info["state"]
        self.subject = subject
        self.name: str = config["name"]
        self.created: str = info["created"]
        self.retention: str = config["retention"]
        self.first: int = state["first_seq"] or 1
        self.last: int = state["last_seq"]
        self.has_holes = bool(state.get("num_deleted"))
        self.max_age: float = config.get("max_age", 0) / 1e9
        self._per_subject: int = max(0, config.get("max_msgs_per_subject", 0))
        self._holes: Collection[int] = state.get("deleted") or ()  # the server sends these two only on request
        self._counts: Mapping[str, int] = state.get("subjects") or {}
        self.is_shared = bool(config.get("sources")) or not all(covers(subject, own) for own in config["subjects"])
        is_compacted = config.get("allow_rollup_hdrs") or (self._per_subject == 1 and has_wildcard(subject))
        drops_old = config.get("discard") != "new"
        limits = {
            "max_msgs": drops_old,
            "max_bytes": drops_old,
            "max_msgs_per_subject": not (is_compacted or config.get("discard_new_per_subject")),
        }
        has_other_consumers = self.is_shared and self.retention != "limits"
        # A newer message of the same subject, or another consumer's acknowledgement, removes messages and loses none.
        self._has_harmless_gaps = bool(is_compacted) or has_other_consumers
        self._blind_limits = [
            name for name, drops in limits.items() if has_other_consumers and drops and config.get(name, 0) > 0
        ]
        self._hides_purges = has_other_consumers and not config.get("deny_purge")
        self._is_full = drops_old and (
            0 < config.get("max_msgs", 0) <= state["messages"]
            or 0 < config.get("max_bytes", 0) <= state["bytes"] + 2 * state["bytes"] // max(1, state["messages"])
        )

    def check_limits(self) -> None:
        """Refuses a stream in which a loss would look like another consumer's acknowledgement."""
        if self._blind_limits:
            raise LookupError(
                f"the stream {self.name!r} has other subjects too and {self.retention} retention, so nothing shows "
                f"when its {self._blind_limits[0]} drops unread messages; remove that limit, set discard to new (and "
                f"discard_new_per_subject for a limit on each subject), or give {self.subject!r} a stream of its own"
            )
        if self._hides_purges:
            raise LookupError(
                f"the stream {self.name!r} has other subjects too and {self.retention} retention, so nothing shows "
                f"when a purge drops unread messages; set deny_purge, or give {self.subject!r} a stream of its own"
            )

    def check_identity(self, position: StreamPosition, has_consumer: bool) -> None:
        """Raises Loss unless this is the stream that the position is of.

        A new date alone proves nothing: a stream that was restored whole may have one, but it still has its consumers.
        """
        if self.created != position.created and not has_consumer:
            raise Loss(f"The stream {self.name!r} was made anew, so what had not been read of the old one is gone.")
        if self.last + 1 < position.next:
            raise Loss(f"The stream {self.name!r} was read to {position.next - 1:,}, and now ends at {self.last:,}.")

    def check_skip(self, position: StreamPosition, reached: int, now: float) -> None:
        """Raises Loss if the server, in going from the position straight to `reached`, has passed a dropped message."""
        if reached <= position.next:
            return
        is_cut = self.first > position.next
        if self._has_harmless_gaps:
            is_lost = is_cut and (self._is_full or 0 < self.max_age < now - position.since)
        else:
            is_lost = is_cut or (not self.is_shared and self.has_holes and reached - 1 > position.excused)
        if is_lost:
            raise self._loss(position.next, min(reached, self.first) - 1 if is_cut else reached - 1)

    @property
    def may_hide_holes(self) -> bool:
        """Whether `check_skip` could take a hole for another subject's message, so that `check_holes` is needed."""
        return self.is_shared and self.has_holes and not self._has_harmless_gaps

    def check_holes(self, position: StreamPosition) -> None:
        """Raises Loss if a hole after the position may have been a message of the subject.

        A limit on each subject and a purge of one both take the oldest messages first. So nothing is lost if the last
        message that was read is still there, or if the subject is below its limit or was never used.
        """
        unread = [hole for hole in self._holes if hole >= position.next and hole > position.excused]
        has_last = position.last >= self.first and position.last not in self._holes and not has_wildcard(self.subject)
        is_under_limit = 0 < max(self._counts.values(), default=0) < self._per_subject
        is_unused = self._per_subject and not self._counts and not position.last
        if unread and not (has_last or is_under_limit or is_unused):
            raise self._loss(min(unread), max(unread))

    def _loss(self, first: int, last: int) -> Loss:
        dropped = f"The stream {self.name!r} has dropped messages from {first:,} to {last:,}, never read."
        if self.is_shared:
            return Loss(f"{dropped} It has other subjects too, and does not say how many were for {self.subject!r}.")
        return Loss(dropped)
