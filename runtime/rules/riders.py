"""Messages that wait only for others in a batch, and so may follow them in it. Without them a hot key or a deep chain
would crawl, a commit at a time."""

from collections.abc import Iterator, Sequence

from restante.runtime.frames import DELETE, PUT
from restante.runtime.rules import deletes, strangers
from restante.runtime.rules.ledger import Ledger
from restante.runtime.rules.lifecycle import CHAIN, MID, NOTE, OP, STATE, WAITING, Head, Obj
from restante.runtime.rules.parents import is_met

Rider = tuple[Obj, int, bool]  # an object, its message's id, and whether that is redelivered
_MOST_DELETES = 64  # each is checked against those before it


def of_puts(ledger: Ledger, name: str, objs: list[Obj], heads: Sequence[Head]) -> Iterator[Rider]:
    """`objs` has to grow as riders join."""
    plan = ledger.plan.classes[name]
    if plan.riders:
        for obj, head in list(zip(objs, heads)):
            for mid, (op, refs, note, _) in ledger.behind(head):
                if op != PUT or (note and "cap" in note) or not all(is_met(ledger, ref, mid) for ref in refs):
                    break
                yield obj, mid, bool(note and note.get("redelivered"))
    elif plan.is_table and plan.cyclic and name in ledger.summary.awaited:
        aboard = set(objs)
        for obj, (mid, op, refs, _, note, _) in _waiting_for(ledger, objs, aboard):
            if op == PUT and not note:
                if all(is_met(ledger, ref, mid) or (ref in aboard and not ledger.doomed.get(ref)) for ref in refs):
                    aboard.add(obj)
                    yield obj, mid, False


def of_deletes(ledger: Ledger, objs: list[Obj], heads: Sequence[Head]) -> Iterator[Rider]:
    """Deletes that keep the order in which their source named them. `objs` has to grow as riders join."""
    aboard = {obj for obj, head in zip(objs, heads) if not head[CHAIN]}
    for obj, head in _waiting_for(ledger, objs, aboard):
        if len(objs) >= _MOST_DELETES:
            return
        if head[OP] == DELETE and not head[CHAIN] and (head[NOTE] or {}).keys() <= {"stranger", "horizon"}:
            if not (deletes.must_wait(ledger, obj, head) or strangers.awaited_at_its_turn(ledger, obj, head, aboard)):
                aboard.add(obj)
                yield obj, head[MID], False


def _waiting_for(ledger: Ledger, objs: list[Obj], aboard: set[Obj]) -> Iterator[tuple[Obj, Head]]:
    for awaited in objs:
        for obj in (ledger.waiters.get(awaited) or ())[2:]:
            head = ledger.heads.get(obj)
            if obj[0] == awaited[0] and obj not in aboard and obj not in ledger.running:
                if head and head[STATE] == WAITING:
                    yield obj, head
