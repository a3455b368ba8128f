"""Decides, with no I/O, whether JetStream has dropped messages of a subject before they were read.

A stream numbers all its messages, and does not say which subject a missing one had. So where it has other subjects
too, a gap is only a suspicion, and it halts the listener unless something clears it.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from restante.connectors.brokers.consumer import Loss


class Position(NamedTuple):
    created: str  # when the stream was
    next: int  # every message of the subject below this number has been read
    last: int = 0  # the number of the last one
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
        self._holes: Collection[int] = state.get("deleted") or ()  # these two only if they were asked for
        self._counts: Mapping[str, int] = state.get("subjects") or {}
        self.is_shared = bool(config.get("sources")) or not all(covers(subject, own) for own in config["subjects"])
        is_compacted = config.get("allow_rollup_hdrs") or (self._per_subject == 1 and has_wildcard(subject))
        drops_old = config.get("discard") != "new"
        limits = {
            "max_msgs": drops_old,
            "max_bytes": drops_old,
            "max_msgs_per_subject": not (is_compacted or config.get("discard_new_per_subject")),
        }
        has_other_takers = self.is_shared and self.retention != "limits"
        # A newer message of the same subject, or another consumer's acknowledgement, removes messages and loses none.
        self._has_harmless_gaps = bool(is_compacted) or has_other_takers
        self._blind_limits = [
            name for name, drops in limits.items() if has_other_takers and drops and config.get(name, 0) > 0
        ]
        self._hides_purges = has_other_takers and not config.get("deny_purge")
        self._is_full = drops_old and (
            0 < config.get("max_msgs", 0) <= state["messages"]
            or 0 < config.get("max_bytes", 0) <= state["bytes"] + 2 * state["bytes"] // max(1, state["messages"])
        )

    def check_limits(self) -> None:
        """Where other consumers remove messages too, what a limit or a purge drops leaves no sign."""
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

    def check_identity(self, position: Position, has_consumer: bool) -> None:
        """A stream that is made anew has no consumers. One that is restored whole may have only a new date."""
        if self.created != position.created and not has_consumer:
            raise Loss(f"The stream {self.name!r} was made anew, so what had not been read of the old one is gone.")
        if self.last + 1 < position.next:
            raise Loss(f"The stream {self.name!r} was read to {position.next - 1:,}, and now ends at {self.last:,}.")

    def check_skip(self, position: Position, reached: int, now: float) -> None:
        """The server had nothing to deliver from the position up to, but not including, `reached`."""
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
        """Whether a skip does not show them, so that `check_holes` is needed."""
        return self.is_shared and self.has_holes and not self._has_harmless_gaps

    def check_holes(self, position: Position) -> None:
        """For a limit on each subject, and a purge of one. Both take a subject's oldest messages first."""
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
