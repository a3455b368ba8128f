"""Which frames of the local pool may be admitted.

A frame follows what its source had accepted earlier of related classes, and the frames with its keys that reached the
pool before it. Frames from before a source's restore and those from after it know nothing of each other, and their
numbers may be the same. Where they seem to wait for each other, the oldest goes first.
"""

from restante.runtime.ledger.arrivals import Arrival, Arrivals
from restante.runtime.scheduling.plan import Plan
from restante.runtime.scheduling.streams import Stream


def unadmitted(plan: Plan, arrivals: Arrivals, arrival: Arrival) -> list[str]:
    """The other classes whose messages a frame waits for."""
    return [
        name
        for (source, name), number in arrival.after.items()
        if name in plan.classes and arrivals.lacks((source, name), arrival.epoch, number, arrival.frame_id)
    ]


def admissible(plan: Plan, arrivals: Arrivals) -> list[Stream]:
    firsts, leaders = arrivals.firsts, _leaders(plan, arrivals)
    known = [
        (source, name)
        for (source, name), leader in leaders.items()
        if (source, name) == leader and firsts[leader].revision <= plan.classes[name].revision
    ]
    held = [stream for stream in known if unadmitted(plan, arrivals, firsts[stream])]
    followed = {stream: _followed(arrivals, leaders, stream) for stream in held}
    return [stream for stream in known if stream not in followed or _is_oldest_of_a_circle(arrivals, followed, stream)]


def _leaders(plan: Plan, arrivals: Arrivals) -> dict[Stream, Stream]:
    """For each stream, the one whose first frame is the oldest from its node with the same keys."""
    oldest: dict[tuple[str, int | str], Stream] = {}
    leaders = {}
    for stream in sorted(arrivals.firsts, key=lambda stream: arrivals.firsts[stream].frame_id):
        source, name = stream
        if own := plan.classes.get(name):
            leaders[stream] = oldest.setdefault(
                (name, source if own.per_source else arrivals.firsts[stream].epoch), stream
            )
    return leaders


def _followed(arrivals: Arrivals, leaders: dict[Stream, Stream], start: Stream) -> set[Stream]:
    """The leaders whose first frames have to be admitted before that of this one."""
    found: set[Stream] = set()
    todo = [start]
    while todo:
        first = arrivals.firsts[todo.pop()]
        for stream in leaders.keys() & first.after.keys():
            if leaders[stream] not in found and arrivals.holds(
                stream, first.epoch, first.after[stream], first.frame_id
            ):
                found.add(leaders[stream])
                todo.append(leaders[stream])
    return found


def _is_oldest_of_a_circle(arrivals: Arrivals, followed: dict[Stream, set[Stream]], stream: Stream) -> bool:
    firsts = arrivals.firsts
    return stream in followed[stream] and all(
        stream in followed.get(other, ()) and firsts[stream].frame_id <= firsts[other].frame_id
        for other in followed[stream]
    )
