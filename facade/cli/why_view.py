"""`restante why`."""

from collections.abc import Callable
from functools import partial

from restante.cli.output import counted, say, say_json
from restante.runtime.operations.key_text import parse_key
from restante.runtime.operations.status import Status, StatusReader
from restante.runtime.operations.why import Causes, Finding, Why
from restante.runtime.stages.context import NodeContext
from restante.runtime.store.damage import DamagedStore, naming_damage
from restante.topology.errors import UsageError


def _remedy(finding: Finding, indent: str) -> list[str]:
    return [f"{indent}To clear it: {finding.remedy}"] if finding.remedy else []


def causes_text(found: Causes) -> str:
    causes, total, is_sampled = found
    lines = [f"{counted(total, 'root cause')}{' in a sample' * is_sampled}:"]
    for cause in causes:
        lines += [f"  {cause.place}: {cause.sentence}", *_remedy(cause, "    ")]
    return "\n".join(lines + [f"  ... and {total - len(causes):,} more."] * (total > len(causes)))


def readable_causes(
    context: NodeContext, status: Status, find: Callable[[list[str]], Causes], receivers: list[str]
) -> Causes:
    """Those of the receivers whose pools can be read. Damage goes to the status's problems."""
    try:
        with naming_damage(context.node.path):
            return find(receivers)
    except DamagedStore as error:
        status.note_damage(error)
        others = [name for name in receivers if context.pool(name).path != error.path]
        return readable_causes(context, status, find, others) if others != receivers else Causes([], 0, False)


def show_causes(context: NodeContext, app: str, receivers: list[str], *, exact: bool, as_json: bool) -> None:
    status = StatusReader(context.app).inspect()
    causes, total, _ = found = readable_causes(
        context, status, partial(Why(context, app).causes, exact=exact), receivers
    )
    if as_json:
        say_json({"causes": [cause.as_json() for cause in causes], "total": total, "problems": status.problems})
        return
    notes = list(status.problems)
    for name in receivers:
        receiver = status.receivers[name]
        if held := sum(
            counts["queued"] for kind, counts in receiver.classes.items() if receiver.summary.is_paused(kind)
        ):
            notes.append(
                f"{name} is paused and holds {counted(held, 'message')}. To clear it: restante resume {app} --at {name}"
            )
    if not status.is_running and (queued := status.total("queued", "registered")):
        notes.append(f"The cluster is not running, and holds {counted(queued, 'queued message')}.")
    say("\n".join([*notes, *[causes_text(found)] * bool(causes)]) or "Nothing is stuck.")


def show_object(
    context: NodeContext, app: str, receivers: list[str], name: str, key: str | None, *, as_json: bool
) -> None:
    if key is None:
        raise UsageError(f"Give the key of the {name} too, as in `restante why {app} {name} 42`.")
    keys = parse_key(context.codecs[name], key)
    with naming_damage(context.node.path):
        findings = Why(context, app).about(name, keys, receivers)
    if as_json:
        say_json({"findings": [finding.as_json() for finding in findings]})
        return
    nodes = {
        context.layout.remote.get(route.receiver.name) for route in context.app.routes if name in route.classes
    } - {None}
    lines = [
        f"{name} goes to the node {node!r}; ask there too, with --node {node}." for node in sorted(map(str, nodes))
    ]
    if not findings and not lines:
        lines = [f"No route carries {name} to {', '.join(receivers) or 'this node'}."]
    for finding in findings:
        lines.append(f"{finding.place}: {finding.sentence}")
        lines += [f"  {link.sentence}" for link in finding.chain]
        lines += _remedy([finding, *finding.chain][-1], "  ")
    say("\n".join(lines))
