"""A quick set of seeds, and proof that the simulation notices a rule that is broken."""

import pytest

from restante.runtime.ledger import admission, asking, deletes, lateness, queueing, replies, versions
from restante.runtime.ledger.forgetting import Forget
from restante.runtime.operations import calendar_rules
from restante.runtime.scheduling import mailbox
from restante.runtime.stages import receiving
from restante.runtime.stages.firing import Firing
from restante.runtime.stages.formation.cancel_paths import ThroughFollowUps, ThroughSqlOutbox
from restante.runtime.stages.processing import row_versions
from restante.runtime.stages.processing.receipts import Receipts
from restante.runtime.store import cancelling, commit_order, schedule, schedule_restores
from restante.topology.calendars import Timetable
from tests.simulation.config import APART, FEATURES
from tests.simulation.runs import Failure, simulate


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 160, 40))
def test_every_promise_holds(first):
    for seed in range(first, first + 40):
        simulate(seed)


@pytest.mark.parametrize(
    "seed",
    [443, 1894, 7691, 7882],
    ids=[
        "old frames that name new ones",
        "a restore under a slow clock",
        "a row that moved just too late",
        "fair turns that take no worker",
    ],
)
def test_every_promise_holds_in_a_rare_run(seed):
    simulate(seed, unwanted=APART)


@pytest.mark.parametrize("seed", [293, 1012], ids=["a move under a delete", "shared keys across a restore"])
def test_every_promise_holds_in_a_rare_run_with_rows_from_before(seed):
    simulate(seed, wanted=["old_rows", "deletes"], unwanted=APART)


@pytest.mark.parametrize("seed", [442, 465, 809])
def test_a_fair_turn_leaves_the_other_workers_to_urgent_messages(seed):
    simulate(seed, wanted=["rush", "priorities"], unwanted=APART)


def test_accepting_a_gap_repeats_no_batch_whose_worker_was_killed_after_its_commit():
    simulate(33, wanted=["restore", "link", "clock_steps"], unwanted=APART)


@pytest.mark.parametrize("seed", [149, 921])
def test_deletes_whose_order_is_unknown_are_failed_and_never_guessed(seed, caplog):
    simulate(seed, wanted=["old_rows", "deletes", "tree", "parent_first"], unwanted=APART)
    assert "nothing says which may refer to the other" in caplog.text


@pytest.mark.parametrize("seed", [104, 121, 143, 223, 447, 535, 769, 862, 513])
def test_shared_keys_keep_their_order_when_another_node_is_restored_and_its_clock_is_wrong(seed):
    simulate(seed, wanted=["restore", "link", "clock_steps", "shared_scope", "deletes"], unwanted=APART)


@pytest.mark.parametrize("seed", [540, 616], ids=["a child of a stranded parent", "a delete under newer children"])
def test_shuffled_events_strand_nothing(seed):
    simulate(seed, wanted=["shuffled", "deletes", "loop", "tree"], unwanted=["cleaning"])


def test_a_delete_that_has_failed_applies_when_its_last_child_has_left():
    simulate(4822, unwanted=["fetching", "scheduling", "cleaning"])


@pytest.mark.parametrize("seed", [1013, 1527, 1577])
def test_an_event_that_is_older_than_its_row_holds_up_nothing(seed):
    simulate(seed, wanted=["stale"])


@pytest.mark.parametrize("feature", FEATURES)
def test_every_promise_holds_with_each_feature(feature):
    for seed in range(1000, 1003):
        assert feature in simulate(seed, wanted=[feature]).config


@pytest.mark.parametrize("feature", ["async", "link", "restore", "scheduling", "sql_outbox"])
def test_a_seed_tells_the_same_story_again(feature):
    assert simulate(7, wanted=[feature]).story() == simulate(7, wanted=[feature]).story()


def _forgetful(lock=Receipts.lock):
    return lambda receipts: lock(receipts) and {}


def _hasty(take=schedule.take_due):
    return lambda txn, streams, until: take(txn, streams, until + 0.1)


def _doubled(frames_of=schedule.frames_of):
    return lambda records: frames_of(records) + frames_of(records)


def _from_the_clock(current=calendar_rules.current):
    def follow(calendar, stored, orders, now):
        position = current(calendar, stored, orders, now)
        return position._replace(through=min(position.through, int(now)))

    return follow


def _from_the_past(current=calendar_rules.current):
    return lambda calendar, stored, orders, now: current(calendar, stored, orders, now if stored else now - 10)


def _in_scheduling(text, *features):
    return ["scheduling", *features], f"promise of scheduling: .*{text}"


BROKEN = {
    "children first": (admission, "parents", lambda *given: [()] * given[-1], ["children_first"], "promise 2"),
    "early deletes": (deletes, "must_wait", lambda *_: False, ["deletes"], "promise 2"),
    "any version is skipped to": (
        versions,
        "_obstacles",
        lambda *_: [],
        ["latest_wins", "loop", "errors"],
        "promise 5",
    ),
    "nothing is late": (lateness, "is_late", lambda *_: False, ["shuffled"], "promise 3"),
    "rows are never newer": (row_versions, "outdated", lambda *_: {}, ["stale", "shuffled"], "promise [139]"),
    "no tombstones": (lateness, "record", lambda *_: None, ["shuffled", "deletes"], "promise [134]"),
    "stranded children": (lateness, "must_give_way", lambda *_: False, ["shuffled", "deletes"], "promise 5"),
    "repeats kept": (receiving, "repeated", lambda *_: 0, ["link"], "promise of liveness: .*never settle"),
    "receipts ignored": (Receipts, "lock", _forgetful(), ["database", "kills"], "promise of liveness: .*halted"),
    "no inheritance": (queueing, "inherit_priority", lambda *_: None, ["rush"], "promise 6"),
    "nothing is asked for": (asking, "for_parents", lambda *_: None, ["fetching"], "promise 5"),
    "every reply applies": (replies, "superfluous", lambda *_: set(), ["fetching"], "promise [349]"),
    "no priority": (mailbox, "FAIR_TURN", 1, ["rush"], "promise 6"),
    "early firing": (schedule, "take_due", _hasty(), *_in_scheduling("early")),
    "no firing": (Firing, "due", lambda *_: {}, *_in_scheduling("is never sent")),
    "due ones are overtaken": (schedule, "overdue", lambda *_: {}, *_in_scheduling("which was due")),
    "double firing": (schedule, "frames_of", _doubled(), *_in_scheduling("sent twice")),
    "follow-ups are overtaken": (ThroughFollowUps, "_is_over", lambda *_: True, *_in_scheduling("cancelled in time")),
    "commits are overtaken": (cancelling, "note", lambda *_: None, *_in_scheduling("cancelled in time", "database")),
    "reports in any order": (commit_order, "note", lambda *_: None, *_in_scheduling("sent", "database", "kills")),
    "rows are overtaken": (
        ThroughSqlOutbox,
        "catch_up",
        lambda _, due: due,
        *_in_scheduling("cancelled in time", "sql_outbox"),
    ),
    "cancels leave no trace": (schedule.CANCELS, "put", lambda *_: None, *_in_scheduling("why says")),
    "restores go unnoticed": (schedule_restores, "notice", lambda *_: None, *_in_scheduling("unannounced", "restore")),
    "occurrences stay owed": (calendar_rules, "done", lambda position: position, *_in_scheduling("came after")),
    "calendars go back": (calendar_rules, "current", _from_the_clock(), *_in_scheduling("came after", "clock_steps")),
    "a first start fires": (calendar_rules, "current", _from_the_past(), *_in_scheduling("before the first start")),
    "no collapsing": (Timetable, "latest", lambda _, first, now: first, *_in_scheduling("not the latest")),
}


@pytest.mark.parametrize(("owner", "name", "broken", "features", "promise"), BROKEN.values(), ids=BROKEN)
def test_a_broken_rule_is_caught(monkeypatch, owner, name, broken, features, promise):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(Failure, match=rf"seed \d+: {promise}"):
        for seed in range(200):
            simulate(seed, wanted=features, unwanted=() if {*APART} & {*features} else APART)


def test_a_forgotten_child_whose_class_is_not_marked_is_caught(monkeypatch):
    def unmarked(command, ledger, obey=Forget.obey):
        before, losses = dict(ledger.summary.unrecorded), obey(command, ledger)
        ledger.summary.unrecorded = before
        return losses

    features = {"wanted": ["forgetting", "deletes", "parent_first", "errors"], "unwanted": ["tables"]}
    simulate(4, **features)
    monkeypatch.setattr(Forget, "obey", unmarked)
    with pytest.raises(Failure, match="promise 2"):
        simulate(4, **features)
