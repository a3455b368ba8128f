"""`restante errors`."""

import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from restante.cli import files
from restante.cli.output import columns, counted, say, say_json
from restante.runtime.json_messages import JsonReader
from restante.runtime.operations.review import Failure, Review, selection_of
from restante.runtime.site import Site
from restante.topology.errors import InvalidMessage, UsageError, choices


def _when(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds).astimezone().isoformat(" ", "seconds")


class Errors:
    def __init__(
        self, site: Site, name: str | None, key: str | None, at: str | None, error: str | None, *, as_json: bool
    ) -> None:
        self._site = site
        self._review = Review(site)
        self._as_json = as_json
        self._selection = selection_of(site, at, name, key, error)

    def _some(self, limit: int, *, payloads: bool) -> list[Failure]:
        return list(islice(self._review.failures(self._selection, payloads=payloads), limit))

    def list_(self, limit: int) -> None:
        found = self._some(limit + 1, payloads=False)
        if self._as_json:
            say_json({"errors": [failure.as_json() for failure in found[:limit]], "more": len(found) > limit})
        elif found:
            rows = [(each.place, each.name, each.key, each.attempts, each.error[:200]) for each in found[:limit]]
            say(
                columns(["at", "class", "key", "attempts", "error"], rows)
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
            say(f"{subject} at {failure.place}: {failure.state}. {failure.error}")
            if failure.body is not None:
                say(f"Received:\n{failure.body}")
            if failure.payload is not None:
                say(f"Fields:\n{failure.payload_text()}")
            say(
                "\n".join(
                    ["History:", *(f"  {_when(at)}  {event}" for at, event in failure.history), failure.traceback]
                )
            )

    def decide(self, verb: str, *, every: bool, rate: float | None) -> None:
        if self._selection.is_everything and not every:
            raise UsageError(f"Say what to {verb}: CLASS KEY, CLASS, --error TEXT, or --all.")
        count = self._review.retry(self._selection, rate) if verb == "retry" else self._review.discard(self._selection)
        if not count and self._selection.keys is not None:
            raise UsageError("That object has no failed message; `restante why APP CLASS KEY` says where it is.")
        later = "" if verb != "retry" or self._site.folder.is_running() else " They run when the cluster does."
        done = f"{'Retrying' if verb == 'retry' else 'Discarded'} {counted(count, 'message')}.{later * bool(count)}"
        say_json({verb: count}) if self._as_json else say(done)

    def edit(self, changes: list[str], file: Path | None) -> None:
        if self._selection.keys is None or bool(changes) == bool(file):
            raise UsageError("Give CLASS KEY, and either --set FIELD=VALUE or --file MESSAGE.json.")
        if len(found := self._some(2, payloads=True)) != 1:
            raise UsageError(
                "It has failed at several receivers; choose with --at."
                if found
                else "That object has no failed message."
            )
        (failure,) = found
        reader = JsonReader(self._site.codecs[failure.name])
        text = files.read_text(file) if file else msgspec.json.encode(self._changed(failure, changes))
        self._review.edit(failure, reader.message(text))
        say_json({"edit": 1}) if self._as_json else say(f"Edited {failure.title}, and retrying it.")

    def _changed(self, failure: Failure, changes: list[str]) -> dict[str, Any]:
        codec = self._site.codecs[failure.name]
        fields = {field.field.name: field for field in codec.fields.values()}
        values = {name: value for name, value in (failure.payload or {}).items() if name in fields}
        for name, equals, text in (change.partition("=") for change in changes):
            if name not in fields or not equals:
                raise UsageError(
                    f"--set {name} must be FIELD=VALUE, for a field of {codec.name}. {choices(name, fields)}"
                )
            values[name] = text
            if text == "null" or text.startswith('"') or fields[name].field.kinds != (str,):
                try:  # JSON if it is JSON, so that a number is one; otherwise text
                    msgspec.json.decode(text)
                    values[name] = msgspec.Raw(text)
                except msgspec.DecodeError:
                    continue
        if failure.payload is None and values.keys() != fields.keys():
            raise InvalidMessage(f"{failure.title} has no fields that can be read; give all of them, with --file.")
        return values

    def log(self, limit: int) -> None:
        actions = self._review.actions(limit)
        if self._as_json:
            say_json({"actions": actions})
            return
        rows = [
            (_when(each["at"]), each["by"], each["did"], each.get("count", "-"), ", ".join(each.get("objects", ())[:3]))
            for each in actions
        ]
        say(columns(["when", "who", "did", "count", "to"], rows) if rows else "No operator has done anything yet.")
