"""Traces and metrics, as a collector gets them from a real cluster."""

from collections import Counter

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from restante import Cluster, Defer, Publisher, Reject
from restante.runtime.processes.loading import from_factory
from tests.collector import attributes
from tests.servers import free_port, wait_until
from tests.support import (
    Customer,
    Invoice,
    Line,
    app_file,
    into_list,
    kill,
    restante,
    shop,
    wait_for_count,
    worker_pids,
)

PRODUCER, CONSUMER, ERROR = 4, 5, 2


def instrumented():
    tries = Counter()

    def work(message):
        with trace.get_tracer("warehouse").start_as_current_span("own work"):
            tries[repr(message)] += 1
        if getattr(message, "email", None) == "secret@example.com":
            raise Reject(f"{message.email} is wrong")
        if message == Invoice(1, 1) and tries[repr(message)] == 1:
            raise OSError("once")

    into_list(app := shop(), before=work, defer=Defer(2, (2,), ask=False))
    app.sources["erp"].former(Customer)(lambda key: Customer(key))
    return app


def tree(spans, parent):
    children = sorted(
        (span for _, span in spans if span.parent_span_id == parent), key=lambda span: span.start_time_unix_nano
    )
    return [(span.name, *tree(spans, span.span_id)) for span in children]


def test_a_child_that_waited_is_one_trace_with_a_link_to_its_parent(collector):
    app, tracer = from_factory(instrumented), TracerProvider().get_tracer("shop")
    with Cluster(app) as cluster, Publisher(app, "erp") as out:
        caller = trace.SpanContext(1, 1, True, trace.TraceFlags(1), trace.TraceState([("rojo", "1")]))
        with tracer.start_as_current_span(
            "checkout", trace.set_span_in_context(trace.NonRecordingSpan(caller))
        ) as checkout:
            out.publish(Invoice(1, 1))
        wait_for_count(app, 1, "waiting")
        with tracer.start_as_current_span("sign up") as sign_up:
            out.register(Customer, 1)
        cluster.drain()
    spans = collector.spans()
    own = [(worker, span) for worker, span in spans if span.trace_id == checkout.context.trace_id.to_bytes(16)]
    attempt = ("process Invoice", ("handle <lambda>", ("own work",)))
    assert tree(own, checkout.context.span_id.to_bytes(8)) == [
        (
            "create Invoice",
            ("send Invoice",),
            ("route Invoice",),
            ("receive Invoice", ("wait Invoice",), attempt, attempt),
        )
    ]
    assert len({worker for worker, _ in own}) == 5 and {span.trace_state for _, span in own} == {"rojo=1"}
    named = {span.name: span for _, span in reversed(spans)}
    (link,) = named["wait Invoice"].links
    assert (link.trace_id, link.span_id) == (sign_up.context.trace_id.to_bytes(16), named["create Customer"].span_id)
    assert attributes(named["wait Invoice"])["restante.awaited"] == "Customer 1"
    first = named["process Invoice"]
    assert (named["create Invoice"].kind, first.kind, first.status.code) == (PRODUCER, CONSUMER, ERROR)
    wanted = {"messaging.system": "restante", "messaging.destination.name": "Invoice", "error.type": "OSError"}
    assert wanted.items() <= attributes(first).items()


def test_twenty_messages_have_twenty_whole_traces(collector):
    app = from_factory(instrumented)
    with Cluster(app) as cluster, Publisher(app, "erp") as out:
        for key in range(20):
            out.publish(Customer(key))
        with TracerProvider(ALWAYS_OFF).get_tracer("shop").start_as_current_span("not sampled"):
            out.publish(Customer(20))
        cluster.drain()
    receive = ("receive Customer", ("process Customer", ("handle <lambda>", ("own work",))))
    assert tree(collector.spans(), b"") == [("create Customer", ("send Customer",), ("route Customer",), receive)] * 20


def test_a_flood_keeps_to_the_budget_yet_every_failure_is_traced_without_its_payload(collector):
    app = from_factory(instrumented)
    with Publisher(app, "erp") as out:
        out.publish_many(
            [*(Customer(n, "secret@example.com" if n % 100 == 99 else None) for n in range(5000)), Line(1, 404)]
        )
    with Cluster(app):
        wait_for_count(app, 51, "failed")
    spans = [span for _, span in collector.spans()]
    assert (
        40
        <= sum(span.name == "create Customer" for span in spans)
        < 80
        > sum(span.name == "own work" for span in spans)
    )
    failed = Counter(
        attributes(span)["error.type"] for span in spans if span.status.code == ERROR and "process" in span.name
    )
    assert failed == {"Reject": 50, "MissingParent": 1}
    assert b"secret" not in b"".join(collector.bodies["/v1/traces"])


def test_metrics_count_stages_states_ages_delays_and_restarts(collector):
    app = from_factory(instrumented)
    with Cluster(app) as cluster, Publisher(app, "erp") as out:
        kill(before := worker_pids(app)["routing/0"])
        wait_until(lambda: worker_pids(app)["routing/0"] not in (0, before))
        out.publish_many([*map(Customer, range(7)), Line(1, 404)])
        cluster.drain()

    def value(name, **labels):
        wanted = {f"restante.{label.strip('_')}": text for label, text in labels.items()}.items()
        return [point for own, point in collector.points(f"restante.{name}") if wanted <= own.items()][-1]

    for stage in ("sending", "routing", "receiving", "processing"):
        assert value("stage.passed", stage=stage, class_="Customer").as_int == 7
    assert value("settled", class_="Customer", state="applied").as_int == 7
    assert (
        value("unsettled", class_="Line", state="waiting").as_int
        == value("stage.depth", stage="deferral", class_="Line").as_int
        == 1
    )
    assert value("oldest.age", class_="Line").as_double > 0 < value("delay", class_="Customer").sum
    assert (value("restarts", worker="routing/0").as_int, value("restarts", worker="sending/0").as_int) == (1, 0)


def test_a_collector_that_is_down_stops_nothing():
    file, app = app_file(instrumented)
    with Publisher(app, "erp") as out:
        out.publish_many(map(Customer, range(1000)))
    output = restante("run", file, "--drain", env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"})
    assert "Applied 1,000 messages" in output and "Traceback" not in output


def test_an_exporter_that_is_not_installed_is_named():
    output = restante("run", app_file(instrumented)[0], code=1, env={"OTEL_TRACES_EXPORTER": "zipkin"})
    assert "install opentelemetry-exporter-zipkin" in output
