"""What an orchestrator and Prometheus ask: /health, /ready and /metrics."""

from collections.abc import Iterator
from functools import partial

from anyio import CapacityLimiter
from anyio.to_thread import run_sync
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from restante.runtime.operations import gauges
from restante.runtime.operations.status import StatusReader
from restante.runtime.stages.context import NodeContext
from restante.runtime.store.outbox import INTAKE_RESERVES
from restante.topology.errors import RestanteError, StoreFull
from restante.web.replies import HEADERS, answer, require
from restante.web.tokens import Tokens

_UNITS = {"s": "seconds", "By": "bytes"}
_ROOM_BYTES = 2**16  # for a usual request


class Monitoring:
    def __init__(self, context: NodeContext, tokens: Tokens) -> None:
        self._context = context
        self._tokens = tokens
        self._metrics = gauges.metrics_of(context.app)
        self._registry = CollectorRegistry()
        self._registry.register(self)
        # With threads of their own, these answer while all others wait for a lock.
        self._probing, self._scraping = (partial(run_sync, limiter=CapacityLimiter(2)) for _ in range(2))
        self.routes = [Route("/health", self._health), Route("/ready", self._ready), Route("/metrics", self._scrape)]

    async def _health(self, request: Request) -> Response:
        return answer({"alive": True})

    async def _ready(self, request: Request) -> Response:
        """A target that is away does not count, since that is just when messages should be stored."""
        reason = await self._probing(self._obstacle)
        return answer({"ready": False, "reason": reason}, 503) if reason else answer({"ready": True})

    def _obstacle(self) -> str:
        """Why a message would not be accepted now. No token is needed to read it, so it names no path or process."""
        store, max_bytes = self._context.node, self._context.app.max_bytes
        try:
            if store.write_lock.blockage():
                return "A process holds the store's write lock."
            with store.read() as txn:
                store.require_room(txn, min(_ROOM_BYTES, max_bytes // 16), max_bytes, INTAKE_RESERVES)
        except StoreFull:
            return "The store or its disk is full."
        except RestanteError:
            return "The store cannot be used."
        return ""

    async def _scrape(self, request: Request) -> Response:
        require(self._tokens, request, None)
        text = await self._scraping(generate_latest, self._registry)
        return Response(text, headers=HEADERS, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def collect(self) -> Iterator[Metric]:
        status = StatusReader(self._context.app).inspect()
        for each in self._metrics:
            name, kind = f"restante_{each.name.replace('.', '_')}", "counter" if each.is_counter else "gauge"
            family = Metric(name, each.description, kind, _UNITS.get(each.unit, ""))
            for value, labels in each.readings(status):
                family.add_sample(family.name + "_total" * each.is_counter, labels, value)
            yield family
