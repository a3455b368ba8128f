"""Sets up the SDK in one worker, from the standard variables."""

import logging
import os
import socket
import threading
import time
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, DEFAULT_OFF

from restante.runtime.faults.logs import Throttle
from restante.runtime.scheduling.pool import PROCESSING, Worker
from restante.runtime.telemetry import METRICS, TRACES, exporter_names
from restante.topology.app import Topology
from restante.topology.errors import UsageError

_FLUSH_SECONDS = 2.0
_SPAN_DEFAULTS = {"OTEL_BSP_MAX_QUEUE_SIZE": "16384", "OTEL_BSP_SCHEDULE_DELAY": "1000"}  # a burst of failures fits


@cache
def exporter_classes(signal: str) -> list[Any]:
    variable, classes = os.environ.get, []
    protocol = variable(f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL") or variable("OTEL_EXPORTER_OTLP_PROTOCOL")
    otlp = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    for name in (otlp if name == "otlp" else name for name in exporter_names(signal)):
        if not (found := entry_points(group=f"opentelemetry_{signal.lower()}_exporter", name=name)):
            package = f"opentelemetry-exporter-{name.replace('_', '-')}"
            raise UsageError(f"The OTEL_ variables ask for the exporter {name!r}; install {package}, or change them.")
        classes.append(next(iter(found)).load())
    return classes


class Providers:
    def __init__(self, app: Topology, worker: Worker, ids: IdGenerator) -> None:
        instance = "/".join(filter(None, [socket.gethostname(), app.node, str(worker), str(os.getpid())]))
        own = {"service.name": app.name, "service.instance.id": instance, "restante.worker": str(worker)}
        resource = Resource.create(own).merge(OTELResourceDetector().detect())
        for name, value in _SPAN_DEFAULTS.items():
            os.environ.setdefault(name, value)
        for exporter in exporter_classes(TRACES) + exporter_classes(METRICS):
            logging.getLogger(exporter.__module__).addFilter(Throttle(burst=1, period=600))
        self.sampler = TracerProvider(resource=resource, shutdown_on_exit=False).sampler
        self.spans = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False, id_generator=ids)
        # A handler's own spans are kept only inside a traced message's, or they would not be within the budget.
        is_budgeted = worker.stage == PROCESSING and "OTEL_TRACES_SAMPLER" not in os.environ
        self._users = TracerProvider(DEFAULT_OFF if is_budgeted else None, resource, shutdown_on_exit=False)
        for exporter in exporter_classes(TRACES):
            self.spans.add_span_processor(processor := BatchSpanProcessor(exporter()))
            self._users.add_span_processor(processor)
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            trace.set_tracer_provider(self._users)
        readers = [PeriodicExportingMetricReader(exporter()) for exporter in exporter_classes(METRICS)]
        self._metrics = MeterProvider(readers, resource, shutdown_on_exit=False)
        self.meter = self._metrics.get_meter("restante") if readers else metrics.NoOpMeter("restante")

    def flush(self) -> None:
        """Workers end without `atexit`. A collector that is down must not hold up the stop."""
        flushes = [self.spans.force_flush, self._metrics.force_flush]
        if (theirs := trace.get_tracer_provider()) is not self._users and hasattr(theirs, "force_flush"):
            flushes.append(theirs.force_flush)
        threads = [threading.Thread(target=flush, daemon=True) for flush in flushes]
        deadline = time.monotonic() + _FLUSH_SECONDS
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
