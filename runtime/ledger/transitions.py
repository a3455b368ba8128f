"""The states of a message at a receiver, and the one table of the changes between them.

`Ledger` holds every change against this table, and only `Ledger` can write a state. The diagram in
docs/architecture.md is drawn from it.
"""

import enum
from typing import Final, NamedTuple


class State(enum.IntEnum):
    """The numbers are stored."""

    READY = 0  # may run, or is running
    GROUPED = 1  # a row of a cycle, which runs together with the others
    WAITING = 2  # for another object
    BEHIND = 3  # an earlier message of its own object
    RETRYING = 4  # for its timer, after an error
    FAILED = 5  # until an operator acts; lateness.py has the exceptions
    ORPHANED = 6  # failed until an operator acts or the object that it waited for comes
    APPLIED = 7
    DUPLICATE = 8  # receiving drops these, so they never reach a ledger
    SUPERSEDED = 9
    DISCARDED = 10
    LOST = 11
    FILTERED_OUT = 12

    @property
    def word(self) -> str:
        """What users see. Several states share one."""
        return _WORDS.get(self) or self.name.lower()


# Looking a member up on its enum is slow, and the rules do it for each message.
READY: Final = State.READY
GROUPED: Final = State.GROUPED
WAITING: Final = State.WAITING
BEHIND: Final = State.BEHIND
RETRYING: Final = State.RETRYING
FAILED: Final = State.FAILED
ORPHANED: Final = State.ORPHANED
APPLIED: Final = State.APPLIED
SUPERSEDED: Final = State.SUPERSEDED
DISCARDED: Final = State.DISCARDED
LOST: Final = State.LOST
FILTERED_OUT: Final = State.FILTERED_OUT
NEW: Final = None  # in the local pool, and not yet in the ledger

_WORDS = {READY: "queued", GROUPED: "queued", BEHIND: "waiting", ORPHANED: "failed", FILTERED_OUT: "filtered"}
VISIBLE = tuple(dict.fromkeys(state.word for state in State))
UNSETTLED = (READY, GROUPED, WAITING, BEHIND, RETRYING, FAILED, ORPHANED)
RUNNABLE = (READY, GROUPED)
PARKED = (WAITING, ORPHANED)  # a change of another object may wake it
NEEDS_OPERATOR = (FAILED, ORPHANED)


class Transition(NamedTuple):
    when: str
    usually_from: tuple[State | None, ...]
    also_from: tuple[State | None, ...] = ()


# A message that is chained into a batch runs while it is still WAITING or BEHIND, so any result can follow those too.
TRANSITIONS = {
    READY: Transition("nothing is in its way", (NEW, WAITING, BEHIND, RETRYING, FAILED, ORPHANED), (GROUPED,)),
    BEHIND: Transition("its object has an earlier message", (NEW,), (READY, WAITING, ORPHANED)),
    WAITING: Transition("another object must go first", (READY, BEHIND), (GROUPED, RETRYING, ORPHANED)),
    GROUPED: Transition("it is a row in a cycle", (WAITING,), (ORPHANED,)),
    RETRYING: Transition("its call raised, or met a lock", (READY,), (GROUPED, WAITING, BEHIND, FAILED, ORPHANED)),
    FAILED: Transition("it has no attempts left", (READY,), (GROUPED, WAITING, BEHIND)),
    ORPHANED: Transition("it waited too long, or in a cycle", (WAITING,), (READY, GROUPED, BEHIND)),
    APPLIED: Transition("its batch committed", (READY, GROUPED), (WAITING, BEHIND)),
    SUPERSEDED: Transition(
        "a later version wins", (READY, WAITING), (NEW, GROUPED, BEHIND, RETRYING, FAILED, ORPHANED)
    ),
    DISCARDED: Transition(
        "an operator gave it up", (FAILED, ORPHANED), (NEW, READY, GROUPED, WAITING, BEHIND, RETRYING)
    ),
    LOST: Transition("a crash, under a promise that allows loss", (READY,), (GROUPED, WAITING, BEHIND)),
    FILTERED_OUT: Transition(
        "the route's filter leaves it out", (READY,), (GROUPED, WAITING, BEHIND, RETRYING, ORPHANED)
    ),
}
_ALLOWED = {(was, state) for state, way in TRANSITIONS.items() for was in (*way.usually_from, *way.also_from)}


class ForbiddenTransition(Exception):
    """A rule is wrong. The step that raises this is never committed."""


def check(was: State | None, state: State) -> None:
    if was is not state and (was, state) not in _ALLOWED:
        raise ForbiddenTransition(f"A message cannot go from {'NEW' if was is None else was.name} to {state.name}.")
