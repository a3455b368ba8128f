"""Decides which way a sync's next changes take to the target."""

import enum

from restante.runtime.ports.source import Backlog


class Way(enum.Enum):
    CUT = enum.auto()  # whole, in one transaction
    MESSAGES = enum.auto()  # row by row, so that one which is stuck holds up only its dependants
    NONE = enum.auto()  # they stay in the source's log for now


def way_beside(backlog: Backlog) -> Way:
    """A cut could overtake a message, so it needs an empty exchange. Messages that will settle soon are waited for."""
    if backlog.is_stopped:
        return Way.NONE
    if backlog.needs_time:
        return Way.MESSAGES
    if backlog.queued:
        return Way.NONE
    return Way.MESSAGES if backlog.waiting else Way.CUT
