"""Tells an operator what an action will do, or has done."""

from collections import Counter
from collections.abc import Iterable, Sequence

from restante.runtime.faults.text import counted
from restante.runtime.ledger import commands
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.operations.at_source import DONE, FAILED, SUPERSEDED
from restante.runtime.operations.failures import Failure
from restante.runtime.operations.root_causes import stranded_by
from restante.runtime.stages.context import NodeContext


def stranding(context: NodeContext, failures: Sequence[tuple[str, ObjectId]]) -> str:
    """What it does to other messages to discard those of these objects, at these receivers or sources."""
    count, is_all = stranded_by(context, failures)
    if not count:
        return ""
    waiting = f"{'' if is_all else 'At least '}{counted(count, 'other message')} {'waits' if count == 1 else 'wait'}"
    return (
        f"{waiting} for {'it' if len(failures) == 1 else 'them'}, and will be stuck until a new version is published."
    )


def of_decision(context: NodeContext, verb: str, outcomes: Counter[str]) -> str:
    is_retry = verb == commands.RETRY
    done = f"{'Retrying' if is_retry else 'Discarded'} {counted(outcomes[DONE], 'message')}."
    if is_retry and outcomes[DONE] and not context.folder.is_running():
        done += " They run when the cluster does."
    if outcomes[SUPERSEDED]:
        done += f" Superseded by a later message of the same object: {outcomes[SUPERSEDED]:,}."
    if outcomes[FAILED]:
        done += f" Still failed: {outcomes[FAILED]:,}."
    return done


def of_edit(failure: Failure, outcomes: Counter[str]) -> str:
    then = "but a later message of its object supersedes it" if outcomes[SUPERSEDED] else "and retrying it"
    return f"Edited {failure.title}, {then}."


def of_pause(did: str, name: str | None, places: Iterable[str]) -> str:
    return f"{did} {name or 'all classes'} at {', '.join(places)}."
