"""Spans and metrics. OpenTelemetry is not even imported unless the environment asks for one of them."""

import os
from typing import TYPE_CHECKING

from restante.runtime.scheduling.pool import Worker
from restante.topology.app import Topology

if TYPE_CHECKING:
    from restante.runtime.telemetry.recorder import Recorder

TRACES, METRICS = "TRACES", "METRICS"
_PROMETHEUS = "prometheus"  # its exporter would have every worker listen on one port; /metrics serves it instead


def exporter_names(signal: str) -> list[str]:
    """As OTEL_TRACES_EXPORTER or OTEL_METRICS_EXPORTER has them. An OTLP endpoint alone is enough."""
    variable = os.environ.get
    if variable("OTEL_SDK_DISABLED", "").lower() == "true":
        return []
    endpoint = variable("OTEL_EXPORTER_OTLP_ENDPOINT") or variable(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
    names = variable(f"OTEL_{signal}_EXPORTER") or ("otlp" if endpoint else "none")
    return [name.strip() for name in names.split(",") if name.strip() not in ("none", _PROMETHEUS)]


def wants_prometheus() -> bool:
    return _PROMETHEUS in os.environ.get("OTEL_METRICS_EXPORTER", "")


def preload() -> None:
    """Before the fork, so that the workers share the modules. Refuses an exporter that is not installed."""
    if exporter_names(TRACES) or exporter_names(METRICS):
        from restante.runtime.telemetry import providers, recorder  # noqa: F401

        providers.exporter_classes(TRACES)
        providers.exporter_classes(METRICS)


def recorder_for(app: Topology, worker: Worker) -> "Recorder | None":
    if not (exporter_names(TRACES) or exporter_names(METRICS)):
        return None
    from restante.runtime.telemetry.recorder import Recorder

    return Recorder(app, worker)
