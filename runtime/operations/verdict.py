"""The one sentence with which `status`, `why` and the console open: all is well, or what is wrong."""

from collections.abc import Iterator
from typing import NamedTuple

from restante.runtime.faults.text import amount, counted
from restante.runtime.operations.root_causes import FAILED, MISSING, OTHER, RETRIED, Causes
from restante.runtime.operations.standstills import AWAY, HALTED, PAUSED, Standstill, listing
from restante.runtime.operations.status import Status, receiver_problems
from restante.runtime.operations.time_text import duration
from restante.topology.app import Topology

WELL, WAITING, TROUBLE = "well", "waiting", "trouble"
_LONGEST_PROBLEM = 160
_USUAL_LAG_SECONDS = 30
_STANDING = {  # for one receiver, and for several
    HALTED: ("is halted", "are halted"),
    AWAY: ("cannot reach its target", "cannot reach their targets"),
    PAUSED: ("is paused", "are paused"),
}


class Verdict(NamedTuple):
    level: str  # TROUBLE needs an operator, and WAITING may end without one
    sentence: str


def verdict(app: Topology, status: Status, causes: Causes) -> Verdict:
    clauses = [*_standstills(causes), *_problems(status), *_messages(status, causes), *_copies(status)]
    texts, moving = [text for _, text in clauses], status.total("queued", "registered")
    opening = f"{app.name} is {'running' if status.is_running else 'not running'}{f' on {app.node}' * bool(app.node)}"
    if not status.is_running:
        held = [f"it holds {counted(moving, 'queued message')}"] * bool(moving)
        return Verdict(TROUBLE, f"{opening}, and {'; '.join(held + texts) or 'nothing is stuck'}.")
    if texts:
        level = TROUBLE if any(level == TROUBLE for level, _ in clauses) else WAITING
        return Verdict(level, f"{opening}, but {'; '.join(texts)}.")
    # What another node's receivers have taken over is known only there.
    well = f"{opening}, and all is well{' here' * bool(status.peers)}"
    if discarded := sum(copy.discarded for copy in status.copies.values()):
        well += f", but for {counted(discarded, 'discarded row')} that may differ"
    if any(copy.rows_in_all is not None for copy in status.copies.values()):
        return Verdict(WELL, f"{well}: its first copy is under way.")
    return Verdict(WELL, f"{well}, with {counted(moving, 'message')} on the way." if moving else f"{well}.")


def _verb(count: int, one: str, several: str) -> str:
    return one if count == 1 else several


def _standstills(causes: Causes) -> Iterator[tuple[str, str]]:
    for state, verbs in _STANDING.items():
        own = [each for each in causes.standstills if each.finding.state == state]
        if whole := [each for each in own if each.classes is None]:
            subject = listing([each.finding.place for each in whole])
            yield TROUBLE, f"{subject} {_verb(len(whole), *verbs)}{_holding(whole, len(whole))}"
        if partly := [each for each in own if each.classes is not None]:
            names = list(dict.fromkeys(name for each in partly for name in each.classes or ()))
            places = listing([each.finding.place for each in partly])
            yield TROUBLE, f"{listing(names)} {_verb(len(names), *verbs)} at {places}{_holding(partly, len(names))}"


def _holding(stills: list[Standstill], subjects: int) -> str:
    held, is_exact = sum(each.finding.holds for each in stills), all(each.finding.is_exact for each in stills)
    return f" and {_verb(subjects, 'holds', 'hold')} {counted(held, 'message', is_exact=is_exact)}" * bool(held)


def _problems(status: Status) -> Iterator[tuple[str, str]]:
    told = {text for name, each in status.receivers.items() for text in receiver_problems(name, each.summary)}
    if others := [text for text in status.problems if text not in told]:
        first = others[0].partition("\n")[0].partition(". ")[0].rstrip(".")
        first = first if len(first) <= _LONGEST_PROBLEM else f"{first[:_LONGEST_PROBLEM]}..."
        some = "there is a problem" if len(others) == 1 else f"there are {len(others):,} problems"
        yield TROUBLE, f"{some} ({first}{', and more' * (len(others) > 1)})"


def _messages(status: Status, causes: Causes) -> Iterator[tuple[str, str]]:
    held, is_exact = causes.held, not causes.is_sampled
    for level, state, verbs in (
        (TROUBLE, FAILED, ("has failed", "have failed")),
        (WAITING, RETRIED, ("is retrying", "are retrying")),
    ):
        if count := status.total(state):
            more = held.get(state, 0)
            holding = f" and {_verb(count, 'holds', 'hold')} {amount(more, is_exact=is_exact)} more" * bool(more)
            yield level, f"{counted(count, 'message')} {_verb(count, *verbs)}{holding}"
    for kind, awaited in (
        (MISSING, ("a missing parent", "missing parents")),
        (OTHER, ("another object", "other objects")),
    ):
        if count := held.get(kind, 0):
            waits = _verb(count, f"waits for {awaited[0]}", f"wait for {awaited[1]}")
            yield WAITING, f"{counted(count, 'message', is_exact=is_exact)} {waits}"
    if not causes.is_traced and (count := status.total("waiting")):
        yield WAITING, f"{counted(count, 'message')} {_verb(count, 'is', 'are')} waiting"


def _copies(status: Status) -> Iterator[tuple[str, str]]:
    if any(copy.consistent is False and copy.rows_in_all is None for copy in status.copies.values()):
        yield WAITING, "the copy is not consistent"
    if (lag := max((copy.lag_seconds or 0 for copy in status.copies.values()), default=0)) > _USUAL_LAG_SECONDS:
        yield WAITING, f"the copy is {duration(lag)} behind"
