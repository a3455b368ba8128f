"""What operators see of scheduled messages, and do to them."""

import json
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest
from typer.testing import CliRunner

from restante import Publisher, Topology
from restante.actors.wiring import prepared_context
from restante.cli import apps
from restante.cli.main import cli
from restante.runtime.operations import audit, backlog, scheduled
from restante.runtime.operations.review import Review
from restante.runtime.operations.root_causes import root_causes
from restante.runtime.operations.status import StatusReader
from restante.runtime.operations.watchdog import Watchdog
from restante.runtime.operations.why import Why
from restante.runtime.store import schedule
from restante.testing import Harness
from restante.topology.errors import UsageError
from tests.support import Customer, Invoice, Line, into_list, shared_customers, shop

HOUR = timedelta(hours=1)


def routed(classes=(Customer, Invoice, Line)):
    into_list(app := shop(), classes=classes)
    return app


@pytest.fixture
def command(monkeypatch):
    """Runs the command line in this process, on a topology that is given as an object."""

    def run(app, name, *arguments, code=0):
        monkeypatch.setattr(apps, "load_whole", lambda spec: app)
        result = CliRunner().invoke(cli, [name, "app.py", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.output) if "--json" in arguments else result.output

    return run


def sentences(run, cls, key):
    found = Why(run._context).about(cls.__name__, [key], ["warehouse"])
    return [each.sentence for finding in found for each in (finding, *finding.chain)]


def test_why_tells_scheduled_cancelled_and_too_late_apart():
    with Harness(routed()) as run:
        run.publish(Customer(1), Customer(2), Customer(3), after=HOUR)
        run.publish(Customer(1), after=2 * HOUR)
        assert "Customer 1 is scheduled for 2027-01-1" in sentences(run, Customer, 1)[0]
        assert "with 1 more until" in sentences(run, Customer, 1)[0]
        run.cancel(Customer, 2)
        run.advance(3601)
        run.cancel(Customer, 3)
        assert [run.state(Customer, key) for key in (1, 2, 3)] == ["scheduled", None, "applied"]
        assert "which was cancelled at" in sentences(run, Customer, 2)[-1]
        assert sentences(run, Customer, 3)[-1].endswith("came too late.")
        (own,) = run.drain().schedules
        assert (own.scheduled, own.ended) == (1, schedule.Counts(fired=2, cancelled=1, too_late=1))


def test_a_child_says_that_its_parent_is_scheduled_or_was_cancelled():
    with Harness(routed()) as run:
        run.publish(Customer(-1), after=HOUR)
        run.publish(Invoice(1, -1))
        run.advance(1)
        assert sentences(run, Invoice, 1)[1].startswith("Customer -1 is scheduled for")
        (cause,) = root_causes(run._context, ["warehouse"]).largest
        assert cause.remedy == "wait, or restante scheduled APP now --source erp -- Customer -1"
        run.cancel(Customer, -1)
        assert "has never arrived (it had a message scheduled for" in sentences(run, Invoice, 1)[1]


def test_a_drain_sends_what_is_due_and_waits_for_no_more():
    with Harness(routed()) as run:
        run.publisher().publish_many(map(Customer, range(20_000)), after=HOUR)
        run.publish(Customer(-1), after=2 * HOUR)
        run._exchange.now += 3600
        assert StatusReader(run._context.app, lambda: run.now).read().is_upstream_moving
        status = run.drain()
        assert (status.total("applied"), status.total("scheduled"), status.unsettled) == (20_000, 1, 0)


def test_age_counts_from_the_due_time_and_an_overdue_message_is_a_problem(command):
    Publisher(app := routed(), "erp").publish(Customer(1), after=HOUR)
    assert "erp     Customer          1" in command(app, "status", "--max-age", 0, code=1)
    assert command(app, "status", "--json")["sources"]["erp"]["scheduled"] == 1
    early, late = (StatusReader(app, lambda lag=lag: time.time() + lag).inspect() for lag in (3500, 3700))
    assert (early.problems, early.receivers["warehouse"].ages) == ([], {})
    assert late.receivers["warehouse"].ages["Customer"] == pytest.approx(100, abs=30)
    assert late.problems == ["Scheduled Customer of 'erp' are overdue, since the cluster is not running."]


def test_the_watchdog_names_only_a_due_message_that_does_not_move():
    with Harness(routed()) as run:
        run.publish(Customer(1), after=HOUR)
        watchdog = Watchdog(run._context, run._exchange.heartbeats.__getitem__, lambda: None)
        assert watchdog.look(0) == watchdog.look(1000) == []
        run._exchange.now += 3600
        assert watchdog.look(0) == []
        (stall,) = watchdog.look(61)
        assert stall.endswith("the overdue Customer of 'erp'.")
        run.drain()
        assert watchdog.look(61) == []


def test_listing_cancelling_and_sending_now(command):
    out = Publisher(app := routed(), "erp")
    out.publish_many(map(Customer, range(10_000)), after=2 * HOUR)
    out.delete(Invoice, 5, after=HOUR)
    out.publish(Line(6, 5), after=3 * HOUR)
    found = command(app, "scheduled", "list", "--limit", 2, "--json")
    assert [(each["name"], each["key"]) for each in found["scheduled"]] == [("Invoice", "5"), ("Customer", "0")]
    assert found["more"] and "Invoice (delete)" in command(app, "scheduled", "list", "Invoice", 5)
    assert command(app, "scheduled", "cancel", "Customer", 7) == "Cancelled 1 message.\n"
    assert "Made 1 message due" in command(app, "scheduled", "now", "Line", 6)
    assert "(due for" in command(app, "scheduled").splitlines()[1]
    assert command(app, "scheduled", "now", "Customer", "--all", "--json") == {"now": 9999}
    assert command(app, "scheduled", "cancel", "--all", "--json") == {"cancel": 10_001}
    actions = command(app, "errors", "log", "--json")["actions"]
    assert [sum(each["count"] for each in actions if each["did"] == verb) for verb in ("cancel", "now")] == [
        10_002,
        10_000,
    ]
    assert actions[0]["objects"] == ["Customer 7"]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["cancel"], "or --all"),
        (["now", "Customer"], "or --all"),
        (["cancel", "Customer", 2], "has no scheduled message"),
        (["cancel", "Customer", "x"], "is no key of Customer"),
        (["cancel", "Customer", 1], "names several objects"),
        (["cancel", "Custmer", "--all"], "Did you mean 'Customer'"),
        (["cancel", "", "--all"], "Customer"),
        (["cancel", "--all", "--source", "wb"], "Did you mean 'web'"),
        (["cancel", "--all", "--limit", 1], "takes no --limit"),
        (["cancel", "--calendar", "nightly"], "cannot be cancelled"),
        (["now", "Customer", "--calendar", "nightly"], "takes no CLASS"),
        (["now", "--calendar", "nighty"], "Did you mean 'nightly'"),
        (["reset"], "name one with --calendar"),
    ],
)
def test_what_is_unclear_is_refused_and_changes_nothing(command, arguments, text):
    app, _ = shared_customers()
    app.data_dir = Path("data").absolute()
    app.sources["erp"].cron("0 2 * * *", tz="UTC", name="nightly")(lambda due: None)
    for source in app.sources:
        Publisher(app, source).publish(Customer(1), after=HOUR)
    with pytest.raises(UsageError, match=text):
        command(app, "scheduled", *arguments)
    assert StatusReader(app).read().total("scheduled") == 2
    assert command(app, "errors", "log", "--json") == {"actions": []}


def test_an_action_leaves_what_is_scheduled_while_it_runs(monkeypatch):
    monkeypatch.setattr(scheduled, "_A_PAGE", 2)
    with Harness(routed()) as run:
        context, review = run._context, Review(run._context)
        run.publish(*map(Customer, range(4)), after=HOUR)
        choice = scheduled.choice_of(context, None, None, None)
        pages = scheduled._pages(context, review, "now", choice, lambda *given: schedule.bring_forward(*given, run.now))
        assert next(pages) == 2
        run.publish(Customer(9), after=2 * HOUR)
        assert sum(pages) == 2
        assert run.drain().total("scheduled") == 1


@dataclass
class Note:
    text: str


def notes(cls=Note):
    app = Topology("notes", data_dir=Path("data").absolute())
    app.message(key="text", name="Note")(cls)
    app.source("erp")
    into_list(app, classes=[cls])
    return app


def test_a_key_stays_text_in_a_terminal(command):
    Publisher(app := notes(), "erp").publish(Note(key := "\x1b[31m[bold]\nx"), after=HOUR)
    for printed in (command(app, "scheduled"), command(app, "why", "Note", key)):
        assert "\x1b" not in printed and "[bold]" in printed


def test_check_tries_scheduled_messages_against_todays_classes_and_finds_damage():
    @dataclass
    class Changed:
        text: str
        required: int

    Publisher(app := notes(), "erp").publish_many(map(Note, "abc"), after=HOUR)
    context = prepared_context(app)
    assert (audit.damage(context), backlog.unreadable(context)) == ([], (3, {}))
    assert backlog.unreadable(prepared_context(notes(Changed)))[1].total() == 3
    with context.node.write() as txn:
        key, record = next(schedule.DUE.under(txn, b""))
        schedule.DUE.put_all(txn, [(key, record[:-1] + b"!")])
    assert audit.damage(context)[0].startswith("1 scheduled Note of 'erp' are damaged.")


def test_check_finds_scheduled_messages_whose_key_would_change():
    def keyed(key):
        app = Topology("shop", data_dir=Path("data").absolute())
        app.message(key=key)(Invoice)
        app.source("erp")
        into_list(app, classes=[Invoice])
        return app

    Publisher(keyed("id"), "erp").publish_many([Invoice(1, 7), Invoice(2, 2)], after=HOUR)
    ((text, count),) = backlog.unreadable(prepared_context(keyed("customer_id")))[1].items()
    assert text.startswith("The key of a stored Invoice would change") and count == 1


def test_messages_with_no_route_are_a_problem_until_they_are_pruned(command):
    out = Publisher(routed(), "erp")
    out.publish_many([Customer(1), Line(1, 1), Line(2, 1)], after=HOUR)
    app = routed([Customer])
    assert "2 scheduled Line of 'erp' are kept, with no route" in command(app, "status", "--check", code=3)
    with pytest.raises(UsageError, match="No route carries Line"):
        command(app, "scheduled", "now", "--all")
    assert "Discarded 2 messages" in command(app, "prune", "--yes")
    status = StatusReader(app).read()
    assert (status.problems, status.total("scheduled")) == ([], 1)
