"""`restante why`."""

from restante.cli.output import say, say_json
from restante.runtime.faults.text import counted
from restante.runtime.operations.diagnosis import diagnose
from restante.runtime.operations.findings import Finding
from restante.runtime.operations.key_text import parse_key
from restante.runtime.operations.root_causes import Causes
from restante.runtime.operations.rows import RowFinder
from restante.runtime.operations.why import Why
from restante.runtime.stages.context import NodeContext
from restante.runtime.store.damage import naming_damage
from restante.topology.errors import UsageError

_CAUSES = 20


def _remedy(finding: Finding, indent: str) -> list[str]:
    return [f"{indent}To clear it: {finding.remedy}"] if finding.remedy else []


def causes_text(found: Causes) -> str:
    lines = [f"{counted(found.total, 'root cause')}{' in a sample' * found.is_sampled}:"]
    for cause in found.largest:
        lines += [f"  {cause.place}: {cause.sentence}", *_remedy(cause, "    ")]
    more = found.total - len(found.largest)
    return "\n".join(lines + [f"  ... and {more:,} more."] * bool(more))


def show_causes(context: NodeContext, app: str, receivers: list[str], *, exact: bool, as_json: bool) -> None:
    status, causes, verdict = found = diagnose(context, app, _CAUSES, only=receivers, exact=exact)
    if as_json:
        say_json({**found.as_json(), "total": causes.total})
    else:
        say("\n".join([verdict.sentence, *status.problems, *[causes_text(causes)] * bool(causes.largest)]))


def show_object(
    context: NodeContext, app: str, receivers: list[str], name: str, key: str | None, *, as_json: bool
) -> None:
    if key is None:
        raise UsageError(f"Give the key of the {name} too, as in `restante why {app} {name} 42`.")
    keys = parse_key(context.codecs[name], key, is_search=True)
    with naming_damage(context.node.path):
        findings = Why(context, app, RowFinder(context)).about(name, keys, receivers)
    if as_json:
        say_json({"findings": [finding.as_json() for finding in findings]})
        return
    nodes = context.layout.nodes_of(name)
    lines = [f"{name} goes to the node {node!r}; ask there too, with --node {node}." for node in nodes]
    if not findings and not lines:
        lines = [f"No route carries {name} to {', '.join(receivers) or 'this node'}."]
    for finding in findings:
        lines.append(f"{finding.place}: {finding.sentence}")
        lines += [f"  {link.sentence}" for link in finding.chain]
        lines += _remedy([finding, *finding.chain][-1], "  ")
    say("\n".join(lines))
