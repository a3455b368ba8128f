"""The reasons for which a receiver applies nothing, or nothing of some classes."""

import shlex
from typing import NamedTuple

from restante.runtime.ledger.summary import ALL_CLASSES
from restante.runtime.operations.findings import Finding
from restante.runtime.operations.status import ReceiverStatus

HALTED, AWAY, PAUSED = "halted", "away", "paused"
_NAMED = 3


class Standstill(NamedTuple):
    finding: Finding  # it holds the queued messages, and those that wait for them
    classes: list[str] | None = None  # None for all

    def stops(self, name: str) -> bool:
        return self.classes is None or name in self.classes


def standstills(receiver: str, status: ReceiverStatus, app: str = "APP") -> list[Standstill]:
    """Each queued message counts for the first that stops it. `app` is as `app_arguments` gives it."""
    summary, found = status.summary, list[Standstill]()
    resume = f"restante resume {app} --at {shlex.quote(receiver)}"

    def add(state: str, text: str, remedy: str, classes: list[str] | None = None) -> None:
        title = "The receiver" if classes is None else listing(classes)
        still = Standstill(Finding(receiver, "", None, title, state, text, remedy), classes)
        own = [name for name in status.classes if still.stops(name) and not any(each.stops(name) for each in found)]
        still.finding.holds = sum(status.classes[name]["queued"] for name in own)
        found.append(still)

    if summary.halt:
        add(HALTED, "is halted", f"restore the matching backup, or {resume} --accept")
    if paused := list(summary.paused):
        classes = None if ALL_CLASSES in paused else paused
        add(PAUSED, "are paused" if len(classes or ()) > 1 else "is paused", resume, classes)
    if summary.outage:
        add(AWAY, "cannot reach its target", "mend the target; the receiver then goes on by itself")
    return found


def listing(names: list[str]) -> str:
    *first, last = names if len(names) <= _NAMED else [*names[: _NAMED - 1], f"{len(names) - _NAMED + 1:,} more"]
    return f"{', '.join(first)} and {last}" if first else last
