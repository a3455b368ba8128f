"""Promise 6, seen from the target: urgent users meet a backlog of teams, and one of them needs the last team."""

from restante.runtime.scheduling.pool import DEFERRAL, LINK, PROCESSING, RECEIVING, ROUTING, SENDING
from tests.simulation.interrupts import require
from tests.simulation.model import Change, Obj, Row

_EACH = 32
_FIRST_ID = 100


def urgent_messages_overtake(world):
    ids = range(_FIRST_ID, _FIRST_ID + 2 * _EACH, 2)
    teams = [Change(Obj("Team", id_), Row()) for id_ in ids]
    users = [Change(Obj("User", id_), Row(team=id_ if id_ == ids[-1] else None)) for id_ in ids]
    world.cluster.run_for(1)  # so that sending has stopped gathering
    before = len(world.promises.effects)
    world.application.unpublished.append([*teams, *users])
    world.application.publish(1)
    for _ in range(2):  # sending rests between its turns
        world.cluster.run_only((SENDING, ROUTING, LINK, RECEIVING))
        world.cluster.skip_time(0.1)
    world.cluster.run_only((DEFERRAL, PROCESSING))
    order = [obj.name for obj, _ in world.promises.effects[before:]]
    require(order.count("User") == _EACH, 5, "only {} of {} urgent messages were applied", order.count("User"), _EACH)
    ahead = len(order) - order[::-1].index("User") - _EACH
    require(ahead <= _EACH // 2, 6, "{} of {} slow messages went before the last urgent one", ahead, _EACH)
    # Several workers get through the urgent ones in too few turns for that to show.
    require(ahead > 1 or world.config.workers > 1, 6, "the slow class starved while {} urgent messages ran", _EACH)
