"""What the console's page asks for. It goes through the same operations as the command line."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import msgspec
from anyio.to_thread import run_sync
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from restante.runtime.ledger import commands
from restante.runtime.messages.documents import parse_json
from restante.runtime.operations import control
from restante.runtime.operations.at_source import DONE, FAILED, SUPERSEDED
from restante.runtime.operations.outline import outline_of
from restante.runtime.operations.review import Review, Selection, selection_of
from restante.runtime.operations.status import StatusReader
from restante.runtime.operations.why import Why
from restante.runtime.stages.context import NodeContext
from restante.topology.errors import InvalidMessage
from restante.web.replies import Refusal, answer, body_of, require
from restante.web.tokens import Tokens

_SHOWN = 50


class Asked(msgspec.Struct, forbid_unknown_fields=True):
    place: str | None = None
    name: str | None = None
    key: str | None = None
    error: str | None = None
    ids: list[str] | None = None


class Console:
    def __init__(self, context: NodeContext, tokens: Tokens, app_name: str) -> None:
        self._context = context
        self._tokens = tokens
        self._why = Why(context, app_name)
        self._review = Review(context, "the console", is_in_cluster=True)
        looks = (self.overview, self.causes, self.why, self.errors, self.failed)
        actions = (self.retry, self.discard, self.pause, self.resume)
        self.routes = [self._route(each, "GET") for each in looks] + [self._route(each, "POST") for each in actions]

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
            return answer(await run_sync(operation, asked))

        return Route(f"/api/{operation.__name__}", handle, methods=[method])

    def _selection(self, asked: Asked) -> Selection:
        return selection_of(self._context, asked.place, asked.name, asked.key, asked.error, ids=asked.ids)

    def _receivers(self, asked: Asked) -> list[str]:
        return [name for name in self._context.app.endpoint_names(asked.place) if name in self._context.app.receivers]

    def overview(self, asked: Asked) -> Any:
        status = StatusReader(self._context.app).inspect()
        depths: dict[str, int] = {}
        for (stage, _), count in status.depths.items():
            depths[stage] = depths.get(stage, 0) + count
        return {
            "outline": outline_of(self._context.app),
            "node": self._context.app.node,
            "depths": depths,
            **status.as_json(),
        }

    def causes(self, asked: Asked) -> Any:
        causes, total, _ = self._why.causes(self._receivers(asked))
        return {"causes": [cause.as_json() for cause in causes], "total": total}

    def why(self, asked: Asked) -> Any:
        if not (selection := self._selection(asked)).name or selection.keys is None:
            raise Refusal(400, "Give a class and a key.")
        findings = self._why.about(selection.name, list(selection.keys), self._receivers(asked))
        return {"findings": [finding.as_json() for finding in findings]}

    def errors(self, asked: Asked) -> Any:
        found = list(islice(self._review.failures(self._selection(asked), payloads=True), _SHOWN + 1))
        # As text, because JavaScript would round the numbers.
        listed = [each.as_json() | {"payload": each.payload_text()[:4000]} for each in found[:_SHOWN]]
        return {"errors": listed, "more": len(found) > _SHOWN}

    def failed(self, asked: Asked) -> Any:
        return {"ids": [each.id for each in self._review.failures(self._selection(asked))]}

    def _decide(self, verb: str, asked: Asked) -> Any:
        if asked.ids is None:
            raise Refusal(400, "Say which messages, by their ids.")
        outcomes = self._review.decide(verb, self._review.chosen(self._selection(asked)))
        return {"count": outcomes[DONE], "superseded": outcomes[SUPERSEDED], "failed": outcomes[FAILED]}

    def retry(self, asked: Asked) -> Any:
        return self._decide(commands.RETRY, asked)

    def discard(self, asked: Asked) -> Any:
        return self._decide(commands.DISCARD, asked)

    def pause(self, asked: Asked) -> Any:
        control.pause(self._context, self._review, self._receivers(asked), self._selection(asked).name)
        return {}

    def resume(self, asked: Asked) -> Any:
        control.resume(self._context, self._review, self._receivers(asked), self._selection(asked).name)
        return {}
