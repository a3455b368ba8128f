"""The status, as each view of the console shows it."""

from collections import Counter
from typing import Any

from restante.runtime.ledger.summary import ALL_CLASSES
from restante.runtime.ledger.transitions import VISIBLE
from restante.runtime.operations.standstills import standstills
from restante.runtime.operations.status import ReceiverStatus, Status
from restante.runtime.stages.context import NodeContext
from restante.topology.errors import UsageError, brief, choices
from restante.web.console.history import History

Json = dict[str, Any]


def _classes(context: NodeContext, name: str, status: ReceiverStatus) -> list[str]:
    """Those that are routed to a receiver, whether or not one has come, and those that it still counts."""
    routed = (kind for route in context.app.routes if route.receiver.name == name for kind in route.classes)
    return list(dict.fromkeys([*routed, *status.classes]))


def receivers(context: NodeContext, status: Status, history: History) -> list[Json]:
    return [
        receiver_row(context, status, history, name)
        for name in dict.fromkeys([*status.receivers, *context.layout.remote])
    ]


def receiver_row(context: NodeContext, status: Status, history: History, name: str) -> Json:
    own, node = status.receivers.get(name, ReceiverStatus()), context.layout.remote.get(name)
    declared, stills = context.app.receivers.get(name), standstills(name, own)
    paused = [each.classes for each in stills if each.classes]
    return {
        "name": name,
        "node": node,  # if it is another, which alone knows the rest
        "is_here": declared is not None,
        "database": str(declared.database) if declared and declared.database else None,
        "sources": list(
            dict.fromkeys(route.source.name for route in context.app.routes if route.receiver.name == name)
        ),
        "stopped": [each.finding.state for each in stills if each.classes is None],
        "paused_classes": sum(map(len, paused)),
        "classes": len(_classes(context, name, own)),
        "rate": None if node else history.rate(name),
        "oldest": max(own.ages.values(), default=None),
        **{state: sum(counts[state] for counts in own.classes.values()) for state in VISIBLE},
    }


def receiver(context: NodeContext, status: Status, history: History, name: str) -> Json:
    if name not in (known := [*status.receivers, *context.layout.remote]):
        raise UsageError(f"{brief(name)} is no receiver on this node. {choices(name, known)}")
    own = status.receivers.get(name, ReceiverStatus())
    rows = [
        {
            "name": kind,
            "is_paused": own.summary.is_paused(kind),
            "oldest": own.ages.get(kind),
            **{state: own.classes.get(kind, Counter())[state] for state in VISIBLE},
        }
        for kind in _classes(context, name, own)
    ]
    return {
        "receiver": receiver_row(context, status, history, name),
        "is_paused": ALL_CLASSES in own.summary.paused,
        "classes": rows,
        "history": history.points(name),
    }


def sources(context: NodeContext, status: Status) -> Json:
    rows = [
        {
            "name": name,
            "feeds": [
                {"name": feed, "error": state.error if state.failures else ""}
                for feed, state in own.feeds.items()
                if name in context.app.sources and feed in context.app.sources[name].feed_names
            ],
            **{state: sum(counts[state] for counts in own.classes.values()) for state in (*own.STATES, "scheduled")},
        }
        for name, own in status.sources.items()
    ]
    return {
        "sources": rows,
        "scheduled": [each.as_json() for each in status.schedules],
        "calendars": [each.as_json() for each in status.calendars],
    }


def nodes(context: NodeContext, status: Status) -> list[Json]:
    now = context.clock()
    return [
        {"name": name, **vars(peer), "silence": None if peer.heard_at is None else max(0.0, now - peer.heard_at)}
        for name, peer in status.peers.items()
    ]


def copies(context: NodeContext, status: Status, *, with_tables: bool) -> list[Json]:
    """One for each source with tables. `state` is None until its feed has said anything."""
    found = []
    for name, source in context.app.sources.items():
        if source.tables:
            routes = [route for route in context.app.routes if route.source.name == name]
            targets = {route.receiver.name: route.receiver.database for route in routes}
            copy = status.copies.get(name)
            found.append(
                {
                    "source": name,
                    "database": str(source.database),
                    "targets": [str(database or receiver) for receiver, database in targets.items()],
                    "state": copy and copy.as_json(),
                    "tables": _tables(context, status, name, list(targets)) if with_tables else None,
                }
            )
    return found


def _tables(context: NodeContext, status: Status, source: str, targets: list[str]) -> list[Json]:
    copy, rows = status.copies.get(source), []
    ends = [
        status.sources[source].classes,
        *(status.receivers[each].classes for each in targets if each in status.receivers),
    ]
    for name, mapping in context.app.sources[source].tables.items():
        counts = sum((each[name] for each in ends if name in each), Counter[str]())
        progress = copy.tables.get(name) if copy else None
        rows.append(
            {
                "name": name,
                "table": mapping.table,
                "is_copied": bool(copy and (copy.rows_in_all is None or (progress and progress.rows_in_all is None))),
                "rows_done": progress and progress.rows_done,
                "rows_in_all": progress and progress.rows_in_all,
                **{state: counts[state] for state in VISIBLE},
            }
        )
    return rows
