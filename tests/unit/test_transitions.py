"""The table of state changes binds the ledger, and the architecture page is drawn from it."""

import pytest

from restante import Reject
from restante.runtime.ledger.settling import settle
from restante.runtime.ledger.transitions import APPLIED, TRANSITIONS, UNSETTLED, ForbiddenTransition
from restante.runtime.operations.ledger_view import view
from tests.support import ROOT, Customer, into_list, shop


def _name(state):
    return "NEW" if state is None else state.name


def diagram():
    edges = [f"    {_name(was)} --> {state.name}" for state, way in TRANSITIONS.items() for was in way.usually_from]
    return "\n".join(["```mermaid", "stateDiagram-v2", "    direction LR", *edges, "```"])


def table():
    rows = [
        f"| `{state.name}` | {state.word} | {way.when} | {', '.join(map(_name, (*way.usually_from, *way.also_from)))} |"
        for state, way in TRANSITIONS.items()
    ]
    return "\n".join(["| A message becomes | Users see | When | From |", "| --- | --- | --- | --- |", *rows])


@pytest.mark.parametrize("draw", [diagram, table])
def test_the_architecture_page_shows_the_table(draw):
    assert draw() in (ROOT / "docs/architecture.md").read_text(), f"Put this in docs/architecture.md:\n{draw()}"


def test_a_settled_message_never_changes_again():
    assert {was for way in TRANSITIONS.values() for was in (*way.usually_from, *way.also_from)} == {None, *UNSETTLED}


def test_a_change_that_is_not_in_the_table_is_refused(harness):
    def refuse(message):
        raise Reject("no")

    into_list(app := shop(), before=refuse)
    exchange = harness(app)
    exchange.publish(Customer(1))
    exchange.drain()
    with view(exchange._context, "warehouse") as seen, pytest.raises(ForbiddenTransition, match="FAILED to APPLIED"):
        settle(seen.ledger, [object_id for object_id, _ in seen.ledger.heads.items()], APPLIED)
