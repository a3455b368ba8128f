"""Calendars and scheduled messages in a real cluster, as operators and collectors see them."""

import time
from datetime import timedelta
from pathlib import Path
from statistics import median

from opentelemetry.sdk.trace import TracerProvider

from restante import Cluster, Publisher
from restante.runtime.processes.loading import from_factory
from tests.cluster.test_telemetry import tree
from tests.collector import attributes
from tests.support import Customer, app_file, into_list, restante, shop, status_of, wait_for_count
from tests.unit.test_operating_schedules import routed


def with_calendar(expression):
    into_list(app := shop())

    @app.sources["erp"].cron(expression, tz="Europe/Berlin", missed="all")
    def tick(due):
        with open("lateness", "a") as file:
            print(time.time() - due.timestamp(), file=file)
        yield Customer(int(due.timestamp()))

    return app


def test_a_calendar_is_on_time_and_is_forgotten_by_a_run_without_it(start):
    file, app = app_file(with_calendar, "* * * * * *")
    run = start("run", file)
    wait_for_count(app, 3)
    lateness = list(map(float, Path("lateness").read_text().split()))
    assert min(lateness) >= 0 and median(lateness) < 0.25
    run.kill()
    with Cluster(from_factory(routed)):
        assert status_of(app).calendars[0].last is None


def test_an_operator_wakes_a_running_cluster(start):
    file, app = app_file(with_calendar, "0 0 29 2 *")
    with Publisher(app, "erp") as out:
        out.publish(Customer(1), after=timedelta(days=1))
    start("run", file)
    assert "-02-29 00:00:00+01:00" in restante("status", file, "--check", "--max-age", 0)
    restante("scheduled", file, "now", "Customer", 1)
    restante("scheduled", file, "now", "--calendar", "tick")
    wait_for_count(app, 2, seconds=3)  # sooner than a rescan
    assert status_of(app).calendars[0].last


def test_the_wait_is_a_span_of_its_own_and_metrics_count_it(collector):
    app, tracer = from_factory(with_calendar, "0 0 29 2 *"), TracerProvider().get_tracer("shop")
    with Cluster(app) as cluster, Publisher(app, "erp") as out:
        with tracer.start_as_current_span("later") as later:
            out.publish(Customer(1), after=timedelta(seconds=0.3))
        out.publish(Customer(2), after=timedelta(days=1))
        wait_for_count(app, 1)
        with tracer.start_as_current_span("at once") as at_once:
            out.publish(Customer(1))
        cluster.drain()
    spans = collector.spans()
    for origin, first in ((later, "scheduled Customer"), (at_once, "send Customer")):
        (create,) = tree(spans, origin.get_span_context().span_id.to_bytes(8))
        assert (create[0], create[1][0]) == ("create Customer", first)
    (wait,) = (span for _, span in spans if span.name == "scheduled Customer")
    assert wait.end_time_unix_nano - wait.start_time_unix_nano > 0.25e9 and "restante.due" in attributes(wait)
    assert collector.points("restante.scheduled")[-1][1].as_int == 1
    ended = {labels["restante.outcome"]: point.as_int for labels, point in collector.points("restante.scheduled.ended")}
    assert ended == {"fired": 1, "cancelled": 0, "too_late": 0, "damaged": 0}
    assert collector.points("restante.calendar.overdue")[-1][0]["restante.calendar"] == "tick"
