"""All that `status`, `why` and the console say of a node as a whole. They agree because each shows this."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from restante.runtime.operations.findings import app_arguments
from restante.runtime.operations.root_causes import Causes, root_causes
from restante.runtime.operations.standstills import standstills
from restante.runtime.operations.status import Status, StatusReader
from restante.runtime.operations.verdict import Verdict, verdict
from restante.runtime.stages.context import NodeContext


class Diagnosis(NamedTuple):
    status: Status
    causes: Causes
    verdict: Verdict

    def as_json(self) -> dict[str, Any]:
        return {
            "summary": self.verdict.sentence,
            "problems": self.status.problems,
            "causes": [cause.as_json() for cause in self.causes.largest],
        }


def diagnose(
    context: NodeContext,
    app_name: str,
    most: int,
    *,
    status: Status | None = None,
    only: Sequence[str] | None = None,
    exact: bool = False,
) -> Diagnosis:
    """`only` narrows the causes to some receivers. The verdict is always on the whole node."""
    status, everyone = status or StatusReader(context.app).inspect(), list(context.app.receivers)
    causes = whole = root_causes(context, everyone, most, status=status, app_name=app_name, exact=exact)
    if only is not None and list(only) != everyone:
        causes = root_causes(context, only, most, status=status, app_name=app_name, exact=exact)
    return Diagnosis(status, causes, verdict(context.app, status, whole))


def first_look(context: NodeContext, app_name: str, status: Status) -> Diagnosis:
    """What the counts alone say, while a large backlog is traced."""
    app = app_arguments(context.app, app_name)
    stills = [each for name in context.app.receivers for each in standstills(name, status.receivers[name], app)]
    causes = Causes([each.finding for each in stills], len(stills), is_traced=False, standstills=stills)
    return Diagnosis(status, causes, verdict(context.app, status, causes))
