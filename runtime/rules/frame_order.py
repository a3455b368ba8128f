"""Which frames of the local pool may be admitted. Each follows what its source had accepted earlier of related streams.

Frames from before a source's restore and those from after it know nothing of each other, and their numbers may be the
same. The older go first where they share keys, and wherever the two would wait for each other.
"""

from restante.runtime.rules.arrivals import Arrival, Arrivals
from restante.runtime.rules.plan import Plan
from restante.runtime.rules.streams import Stream


def unadmitted(plan: Plan, arrivals: Arrivals, arrival: Arrival) -> list[str]:
    """The classes of the messages that a frame waits for."""
    return [
        stream[1]
        for stream, number in arrival.after.items()
        if stream[1] in plan.classes and arrivals.lacks(stream, arrival.epoch, number, arrival.place)
    ]


def admissible(plan: Plan, arrivals: Arrivals) -> list[Stream]:
    known = [
        stream
        for stream, first in arrivals.firsts.items()
        if stream[1] in plan.classes and first.revision <= plan.classes[stream[1]].revision
    ]
    free = [stream for stream in known if not unadmitted(plan, arrivals, arrivals.firsts[stream])]
    if not arrivals.has_frames_from_before_a_restore():
        return [stream for stream in free if not _has_earlier_sibling(plan, arrivals, stream)]
    older = arrivals.behind_a_restore()
    followed = {stream: _followed(arrivals, stream) for stream in arrivals.firsts}

    def place(stream: Stream) -> int:
        return arrivals.firsts[stream].place

    oldest_of_circles = [
        stream
        for stream in known
        if stream in followed[stream]
        and all(stream in followed[other] and place(stream) <= place(other) for other in followed[stream])
    ]
    return oldest_of_circles + [each for each in free if all(each in followed[old] for old in older.get(each, ()))]


def _has_earlier_sibling(plan: Plan, arrivals: Arrivals, stream: Stream) -> bool:
    """A frame names those too, unless its source was restored and has forgotten them."""
    own = arrivals.firsts[stream]
    siblings = (first for other, first in arrivals.firsts.items() if other[1] == stream[1] and first.epoch == own.epoch)
    return not plan.classes[stream[1]].per_source and any(first.first < own.first for first in siblings)


def _followed(arrivals: Arrivals, start: Stream) -> set[Stream]:
    """The streams whose first frames have to be admitted before that of this one."""
    found: set[Stream] = set()
    todo = [start]
    while todo:
        first = arrivals.firsts[todo.pop()]
        for stream in arrivals.firsts.keys() & first.after.keys() - found:
            if arrivals.holds(stream, first.epoch, first.after[stream], first.place):
                found.add(stream)
                todo.append(stream)
    return found
