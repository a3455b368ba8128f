"""Promises 1, 5, 6 and 9, and liveness: what must hold when the exchange has come to rest."""

from collections import Counter

from tests.simulation.interrupts import require
from tests.simulation.model import CLASSES, is_poison, parents_of
from tests.simulation.target import read_rows
from tests.simulation.topology import MAIN


def nothing_is_lost(world, *, is_at_rest):
    """`status` shows each accepted message in one state. One that is being handed on may show on both sides."""
    if world.promises.is_restored:
        return
    sent, statuses = world.accepted.sent, world.operator.statuses()
    for name in CLASSES:
        counts = Counter()
        for status in (status for status in statuses if MAIN in status.receivers):
            counts.update(status.receivers[MAIN].classes[name])
        held, twice = counts.total() - counts["duplicate"], 0 if is_at_rest else counts["queued"]
        require(
            sent[name] <= held <= sent[name] + twice, 1, "{} {} were sent, and status has {}", sent[name], name, counts
        )
        require(min(counts.values(), default=0) >= 0, 1, "status has {} for {}", counts, name)
        require(not counts["lost"] or world.config.may_lose(name), 1, "a {} was lost", name)


def all_is_settled_or_failed(world):
    """Returns the findings on the objects that are stuck."""
    left = world.operator.unsettled()
    objs = list(world.accepted.of_object) if left else []
    stuck = {obj: finding for obj in objs if (finding := world.operator.why(obj))}
    sentences = [finding.sentence for finding in stuck.values()]
    require(left.keys() <= {"waiting", "failed"}, "of liveness", "{} never settle: {}", dict(left), sentences)
    require(bool(left) == bool(stuck), "of liveness", "status has {}, and why has {}", dict(left), sentences)
    for obj, finding in stuck.items():
        is_named = any(link.state == "failed" for link in (finding, *finding.chain))
        require(is_named, "of liveness", "{} waits for ever, and nothing has failed: {}", obj, sentences)
    return stuck


def the_target_is_right(world, stuck):
    config, promises, rows = world.config, world.promises, read_rows(world.target.db)
    for obj, entries in world.accepted.of_object.items():
        if entries and obj.family not in promises.spoiled and not config.may_lose(obj.name):
            if obj in stuck:
                _is_not_stuck_in_vain(world, entries[-1], stuck[obj])
            else:
                _holds_its_last_message(world, entries, rows.get(obj))
    if promises.is_restored or config.delivery.may_lose:
        return
    healthy = [family for family in ((0,) if world.is_poisoned else (0, 1)) if world.accepted.can_be_applied(family)]
    if "shuffled" in config:
        # A parent's delete may come before its children's, and cascade. Or the update that opens a cycle is late.
        knotted = {obj.family for obj in stuck if _is_in_a_cycle(rows, obj) and not world.application.rows.get(obj)}
        healthy = [family for family in healthy if family not in promises.spoiled | knotted]
    if any("nothing says which may refer" in finding.sentence for finding in stuck.values()):
        is_open = "old_rows" in config and ("tree" in config or "loop" in config) and not config.deleted_last
        require(is_open, 5, "deletes whose order is known were refused: {}", stuck)
        return
    # A delete waits for every object that may be a child from before, in whatever family.
    if not ("old_rows" in config and "deletes" in config and any(obj.family not in healthy for obj in stuck)):
        for family in healthy:
            held = [finding.sentence for obj, finding in stuck.items() if obj.family == family]
            require(not held, 5, "a valid history is held up: {}", held)
            own, wanted = (
                {obj: row for obj, row in rows.items() if obj.family == family},
                world.accepted.final_rows(family),
            )
            require(own == wanted, 9, "the target has {}, and the source {}", own, wanted)


def _is_in_a_cycle(rows, obj):
    above = set(parents_of(obj, rows.get(obj)))
    for _ in rows:
        above |= {parent for each in above for parent in parents_of(each, rows.get(each))}
    return obj in above


def _is_not_stuck_in_vain(world, last, finding):
    obj, row = last.obj, last.row
    if world.config.may_skip(obj.name) and last.position >= world.promises.first_new:
        can_run = row and not parents_of(obj, row) and not (world.is_poisoned and is_poison(obj, row))
        require(not can_run, 5, "{} could run, but {}", last, finding.sentence)


def _holds_its_last_message(world, entries, row):
    last = next((entry for entry in reversed(entries) if entry.has_effect), None)
    if last is None or last.position < world.promises.first_new:
        return
    if not (last.is_leaving and world.promises.is_restored):  # the route may have forgotten that it brought the row
        require(row == last.row, 1, "nothing is left of {}, and the target has {}", last, row)


def every_change_was_formed(world):
    if not world.promises.is_restored:
        for obj, row in world.application.rows.items():
            if (entries := world.accepted.of_object[obj]) and (entries[-1].row or entries[-1].is_delete):
                last = entries[-1].row
                require((last and last._replace(version=0)) == row, 1, "{} is {}, after {}", obj, row, entries[-1])
            require(entries or row == world.old_rows.get(obj), 1, "{} was never formed", obj)


def follow_ups_came_once(world):
    config, promises, entries = world.config, world.promises, world.accepted.of_version
    applied = {row.version for obj, row in promises.effects if row and obj.name in config.handled}
    notices = Counter(world.handlers.notices)
    require(notices.keys() <= applied, 4, "the follow-ups of {} came with no effect", notices.keys() - applied)
    # With no receipt, a version that had its effect before a crash may be superseded before it runs again.
    for entry in (entries[version] for version in sorted(applied) if version in entries):
        if entry.position >= promises.first_new and entry.obj.family not in promises.spoiled:
            count = notices[entry.row.version]
            is_excused = config.delivery.may_lose or (config.may_skip(entry.obj.name) and not config.has_receipts)
            require(count == 1 or (is_excused and not count), 4, "the follow-up of {} came {} times", entry, count)
