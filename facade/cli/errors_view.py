"""`restante errors`."""

import sys
from collections import Counter
from itertools import islice
from pathlib import Path

from restante.cli import files
from restante.cli.output import UNSETTLED, columns, say, say_json
from restante.runtime.operations import editing, outcome_text
from restante.runtime.operations.at_source import DONE, FAILED
from restante.runtime.operations.failures import Failure, Selection, listed
from restante.runtime.operations.review import Review
from restante.runtime.operations.time_text import time_text
from restante.runtime.stages.context import NodeContext
from restante.topology.errors import UsageError, brief


def _key(failure: Failure) -> str:
    return failure.key if failure.source in (None, failure.place) else f"{failure.key} of {failure.source}"


def _new_body(file: Path | None) -> bytes:
    if not file:
        raise UsageError("What a decoder has rejected has no fields to set; give the whole new body, with --file.")
    try:
        return sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}.") from None


class Errors:
    def __init__(self, context: NodeContext, selection: Selection, *, as_json: bool) -> None:
        self._context = context
        self._review = Review(context)
        self._as_json = as_json
        self._selection = selection

    def _some(self, limit: int, *, payloads: bool) -> list[Failure]:
        return list(islice(self._review.failures(self._selection, payloads=payloads), limit))

    def list_(self, limit: int) -> None:
        found = self._some(limit + 1, payloads=False)
        if self._as_json:
            say_json({"errors": [failure.as_json() for failure in found[:limit]], "more": len(found) > limit})
        elif found:
            rows = [
                (
                    each.id,
                    each.place,
                    each.name + " (delete)" * each.is_delete,
                    _key(each),
                    each.attempts,
                    each.error[:200],
                )
                for each in found[:limit]
            ]
            say(
                columns(["id", "at", "class", "key", "attempts", "error"], rows)
                + "\n... and more; raise --limit." * (len(found) > limit)
            )
        else:
            say("No message has failed." if self._selection.is_everything else "No failed message matches.")

    def show(self, limit: int) -> None:
        if not (found := self._some(limit, payloads=True)):
            raise UsageError("No failed message matches; `restante errors APP list` shows those that have.")
        if self._as_json:
            say_json({"errors": [failure.as_json() for failure in found]})
            return
        for failure in found:
            subject = "The delete of " * failure.is_delete + failure.title
            say(f"{subject} at {failure.place}: {failure.state}. {failure.error}\nId: {failure.id}")
            if failure.headers:
                say("\n".join(["Headers:", *(f"  {name}: {value}" for name, value in failure.headers.items())]))
            if failure.body is not None:
                say(f"Received:\n{failure.body}")
            if failure.payload is not None:
                say(f"Fields:\n{failure.payload_text()}")
            say(
                "\n".join(
                    ["History:", *(f"  {time_text(at)}  {event}" for at, event in failure.history), failure.traceback]
                )
            )

    def _chosen(self, *, payloads: bool = False) -> list[Failure]:
        found = self._review.chosen(self._selection, payloads=payloads)
        if gone := sorted(set(self._selection.ids or ()) - {each.id for each in found}):
            raise UsageError(
                f"No failed message that matches has the id {brief(gone[0])}, so nothing was changed; "
                "`restante errors APP list` shows those that are failed now."
            )
        if not found and self._selection.keys is not None:
            raise UsageError("That object has no failed message; `restante why APP CLASS KEY` says where it is.")
        return found

    def decide(self, verb: str, *, every: bool, rate: float | None, force: bool) -> int:
        """Returns the exit code."""
        if self._selection.is_everything and not every:
            raise UsageError(f"Say what to {verb}: --id ID, CLASS KEY, CLASS, --error TEXT, or --all.")
        chosen = self._chosen()
        stranded = (
            outcome_text.stranding(self._context, [(each.place, each.object_id) for each in chosen])
            if verb == "discard"
            else ""
        )
        outcomes = self._review.decide(verb, chosen, rate=rate, force=force)
        done = f"{outcome_text.of_decision(self._context, verb, outcomes)} {stranded}".rstrip()
        if outcomes[FAILED]:
            done += " `restante errors APP list` says why."
        self._report(verb, outcomes, done)
        return UNSETTLED if outcomes[FAILED] else 0

    def _report(self, verb: str, outcomes: Counter[str], text: str) -> None:
        others = {outcome: count for outcome, count in outcomes.items() if outcome != DONE}
        say_json({verb: outcomes[DONE], **others}) if self._as_json else say(text)

    def edit(self, changes: list[str], file: Path | None, *, force: bool) -> None:
        if (self._selection.keys is None and self._selection.ids is None) or bool(changes) == bool(file):
            raise UsageError("Give --id ID or CLASS KEY, and either --set FIELD=VALUE or --file MESSAGE.json.")
        if len(found := self._chosen(payloads=True)) > 1:
            raise UsageError(f"That names several messages; choose with --at or --id: {listed(found)}.")
        (failure,) = found
        if refusal := editing.refusal(self._context, failure):
            raise UsageError(refusal)
        if not all("=" in change for change in changes):
            raise UsageError("--set must be FIELD=VALUE.")
        values = {name: text for name, _, text in (change.partition("=") for change in changes)}
        if failure.headers is not None:
            edited = _new_body(file)
        elif file:
            edited = editing.from_whole(self._context, failure, files.read_text(file))
        else:
            edited = editing.from_changes(self._context, failure, values)
        outcomes = self._review.edit(failure, edited, values, force=force)
        self._report("edit", outcomes, outcome_text.of_edit(failure, outcomes))

    def log(self, limit: int) -> None:
        actions = self._review.actions(limit)
        if self._as_json:
            say_json({"actions": actions})
            return
        rows = [
            (
                time_text(each["at"]),
                each["by"],
                each["did"],
                each.get("count", "-"),
                ", ".join(each.get("objects", ())[:3]),
            )
            for each in actions
        ]
        say(columns(["when", "who", "did", "count", "to"], rows) if rows else "No operator has done anything yet.")
