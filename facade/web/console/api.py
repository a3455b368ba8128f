"""The console's endpoints under /api/. They are its own, and change with its page."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from anyio import CapacityLimiter
from anyio.to_thread import run_sync
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from restante.runtime.messages.documents import parse_json
from restante.runtime.operations import action_log, control, outcome_text
from restante.runtime.operations.diagnosis import Diagnosis, diagnose, first_look
from restante.runtime.operations.failure_index import FailureIndex, Filter
from restante.runtime.operations.failures import Selection, selection_of
from restante.runtime.operations.outline import outline_of
from restante.runtime.operations.review import Review
from restante.runtime.operations.rows import RowFinder
from restante.runtime.operations.status import StatusReader
from restante.runtime.operations.why import Why
from restante.runtime.stages.context import NodeContext
from restante.runtime.store.damage import naming_damage
from restante.topology.errors import InvalidMessage, RestanteError, UsageError
from restante.web.console import figures, history, messages
from restante.web.console.decisions import Chosen, Decisions
from restante.web.console.latest import Latest
from restante.web.replies import Refusal, answer, body_of, require
from restante.web.tokens import Tokens

Json = dict[str, Any]
_PAGE = 50
_SHORT_PAGE = 10  # of causes and of groups
_CAUSES = 200
_THREADS = 8  # its own, so that it answers while publishers wait for a lock


class Asked(msgspec.Struct, forbid_unknown_fields=True):
    place: str | None = None
    name: str | None = None
    key: str | None = None
    error: str | None = None
    group: str | None = None
    ids: list[str] | None = None
    page: Annotated[int, msgspec.Meta(ge=1)] = 1
    group_page: Annotated[int, msgspec.Meta(ge=1)] = 1
    verb: Literal["retry", "discard"] = "retry"
    proposal: str = ""
    fields: dict[str, str] | None = None
    whole: str | None = None

    @property
    def filter(self) -> Filter:
        return Filter(self.place, self.name, self.error, self.group)


def _paged(items: list[Any], page: int, size: int, shown: Callable[[Any], Any]) -> Json:
    """A page past the end gives the last, since the list may have shrunk."""
    page = max(1, min(page, -(-len(items) // size)))
    return {
        "items": list(map(shown, items[(page - 1) * size : page * size])),
        "page": page,
        "size": size,
        "total": len(items),
    }


class Console:
    def __init__(self, context: NodeContext, tokens: Tokens, app_name: str) -> None:
        self._context = context
        self._tokens = tokens
        self._app_name = app_name
        self._review = Review(context, "the console", is_in_cluster=True)
        self._decisions = Decisions(context, self._review)
        self._rows = RowFinder(context)
        self._history = history.History()
        self._diagnosis = Latest(self._diagnose)
        self._failures = Latest(lambda: FailureIndex().fill(context))
        self._limiter = CapacityLimiter(_THREADS)
        looks = (self.outline, self.verdict, self.overview, self.receivers, self.receiver, self.sources, self.copies)
        looks_further = (self.failures, self.find, self.actions)
        actions = (self.propose, self.decide, self.edit, self.pause, self.resume)
        self.routes = [self._route(each, "GET") for each in (*looks, *looks_further)]
        self.routes += [self._route(each, "POST") for each in actions]

    def _route(self, operation: Callable[[Asked], Any], method: str) -> Route:
        async def handle(request: Request) -> Response:
            require(self._tokens, request, None)
            try:
                given = (
                    parse_json(await body_of(request), "The request")
                    if method == "POST"
                    else dict(request.query_params)
                )
                asked = msgspec.convert(given, Asked, strict=False)
            except (InvalidMessage, msgspec.ValidationError) as error:
                raise Refusal(400, f"{str(error).rstrip('.')}.") from None
            return await run_sync(lambda: answer(operation(asked)), limiter=self._limiter)

        return Route(f"/api/{operation.__name__}", handle, methods=[method])

    def keep_history(self, stop: threading.Event) -> None:
        """For a thread of its own. It samples less often if that would take over a tenth of a core."""
        reader, pause = StatusReader(self._context.app), 0.0
        while not stop.wait(pause):
            began = time.thread_time()
            with suppress(RestanteError):  # the views say what is wrong
                self._history.add(reader.read())
            self._diagnosis.expire()
            self._failures.expire()
            pause = max(history.PERIOD, 10 * (time.thread_time() - began))

    def _diagnose(self) -> Iterator[Diagnosis]:
        status = StatusReader(self._context.app).inspect()
        yield first_look(self._context, self._app_name, status)
        yield diagnose(self._context, self._app_name, _CAUSES, status=status)

    def _with_verdict(self, view: Callable[[Diagnosis], Json]) -> Json:
        """So that the sentence on top of a page is of the same moment as the figures below it."""
        found = self._diagnosis.get()
        failed = found.value.status.total("failed")
        return {**view(found.value), "verdict": found.value.verdict._asdict(), "failed": failed, "age": found.age}

    # Views.

    def outline(self, asked: Asked) -> Json:
        app = self._context.app
        has_copies = any(source.tables for source in app.sources.values())
        return outline_of(app) | {"node": app.node, "places": app.endpoint_names(), "has_copies": has_copies}

    def verdict(self, asked: Asked) -> Json:
        return self._with_verdict(lambda found: {})

    def overview(self, asked: Asked) -> Json:
        def view(found: Diagnosis) -> Json:
            status, causes, _ = found
            depths: dict[str, int] = {}
            for (stage, _), count in status.depths.items():
                depths[stage] = depths.get(stage, 0) + count
            return {
                "problems": status.problems,
                "causes": _paged(causes.largest, asked.page, _SHORT_PAGE, lambda each: each.as_json())
                | {"seen": causes.total, "is_sampled": causes.is_sampled, "is_traced": causes.is_traced},
                "history": self._history.points(),
                "depths": depths,
                "receivers": figures.receivers(self._context, status, self._history),
                "nodes": figures.nodes(self._context, status),
                "copies": figures.copies(self._context, status, with_tables=False),
            }

        return self._with_verdict(view)

    def receivers(self, asked: Asked) -> Json:
        return self._with_verdict(
            lambda found: {"receivers": figures.receivers(self._context, found.status, self._history)}
        )

    def receiver(self, asked: Asked) -> Json:
        return self._with_verdict(
            lambda found: figures.receiver(self._context, found.status, self._history, asked.place or "")
        )

    def sources(self, asked: Asked) -> Json:
        return self._with_verdict(lambda found: figures.sources(self._context, found.status))

    def copies(self, asked: Asked) -> Json:
        return self._with_verdict(
            lambda found: {"copies": figures.copies(self._context, found.status, with_tables=True)}
        )

    def failures(self, asked: Asked) -> Json:
        index = (found := self._failures.get()).value
        is_whole = index.is_whole
        matching = index.matching(asked.filter)
        return {
            "groups": _paged(index.groups(matching), asked.group_page, _SHORT_PAGE, messages.group),
            "failures": _paged(matching, asked.page, _PAGE, messages.row),
            "is_whole": is_whole,
            "age": found.age,
        }

    def find(self, asked: Asked) -> Json:
        context, review = self._context, self._review
        selection = selection_of(context, asked.place, asked.name, asked.key, None, is_search=True)
        if not (name := selection.name) or selection.keys is None:
            raise UsageError("Give a class and a key.")
        with naming_damage(context.node.path):
            failures = list(review.at_sources(selection))
            findings = Why(context, self._app_name, self._rows).about(
                name,
                list(selection.keys),
                self._receivers(asked),
                lambda seen: failures.extend(review.at_receiver(seen, selection, payloads=True)),
            )
        return {
            "findings": [finding.as_json() for finding in findings],
            "failures": [messages.details(context, each) for each in failures if each.state == "failed"],
            "nodes": context.layout.nodes_of(name),
        }

    def actions(self, asked: Asked) -> Json:
        actions, total = action_log.newest(self._context, _PAGE, (asked.page - 1) * _PAGE)
        return {"items": actions[::-1], "page": asked.page, "size": _PAGE, "total": total}

    # Actions.

    def _selection(self, asked: Asked) -> Selection:
        return selection_of(self._context, asked.place, asked.name, asked.key, asked.error, ids=asked.ids)

    def _receivers(self, asked: Asked) -> list[str]:
        return [name for name in self._context.app.endpoint_names(asked.place) if name in self._context.app.receivers]

    def _done(self, text: str) -> Json:
        self._diagnosis.renew()
        self._failures.renew()
        return {"text": text}

    def propose(self, asked: Asked) -> Json:
        if asked.key is not None and asked.ids is not None:
            found = self._review.failures(self._selection(asked))
            chosen = [Chosen(each.place, each.object_id, each.number, each.is_delete) for each in found]
        else:
            while not (index := self._failures.get().value).is_whole:
                self._failures.wait()
            matching, ids = index.matching(asked.filter), set(asked.ids or ())
            own = matching if asked.ids is None else (each for each in matching if each.id in ids)
            chosen = [Chosen(each.symptom.place, each.object_id, each.number, each.symptom.is_delete) for each in own]
        return self._decisions.propose(asked.verb, chosen)

    def decide(self, asked: Asked) -> Json:
        return self._done(self._decisions.decide(asked.proposal))

    def edit(self, asked: Asked) -> Json:
        if asked.key is None or len(asked.ids or ()) != 1:
            raise UsageError("Give the class, the key and the id of one message.")
        if not (failure := next(self._review.failures(self._selection(asked), payloads=True), None)):
            raise UsageError("That message is not failed any more, so nothing was changed.")
        message = messages.replacement(self._context, failure, asked.fields, asked.whole)
        return self._done(outcome_text.of_edit(failure, self._review.edit(failure, message, asked.fields or ())))

    def pause(self, asked: Asked) -> Json:
        receivers, name = self._receivers(asked), self._selection(asked).name
        control.pause(self._context, self._review, receivers, name)
        return self._done(outcome_text.of_pause("Paused", name, receivers))

    def resume(self, asked: Asked) -> Json:
        receivers, name = self._receivers(asked), self._selection(asked).name
        control.resume(self._context, self._review, receivers, name)
        return self._done(outcome_text.of_pause("Resumed", name, receivers))
