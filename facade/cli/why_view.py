"""`restante why`."""

from restante.cli.output import counted, say, say_json
from restante.runtime.operations.reading import parse_key
from restante.runtime.operations.status import StatusReader
from restante.runtime.operations.why import Causes, Finding, Why
from restante.runtime.site import Site
from restante.topology.errors import UsageError


def _remedy(finding: Finding, indent: str) -> list[str]:
    return [f"{indent}To clear it: {finding.remedy}"] if finding.remedy else []


def causes_text(found: Causes) -> str:
    causes, total, is_sampled = found
    lines = [f"{counted(total, 'root cause')}{' in a sample' * is_sampled}:"]
    for cause in causes:
        lines += [f"  {cause.place}: {cause.sentence}", *_remedy(cause, "    ")]
    return "\n".join(lines + [f"  ... and {total - len(causes):,} more."] * (total > len(causes)))


def show_causes(site: Site, app: str, receivers: list[str], *, exact: bool, as_json: bool) -> None:
    status = StatusReader(site.app).inspect()
    causes, total, _ = found = Why(site, app).causes(receivers, exact=exact)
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
        notes.append(f"The cluster is not running, and {counted(queued, 'message')} wait for it.")
    say("\n".join([*notes, *[causes_text(found)] * bool(causes)]) or "Nothing is stuck.")


def show_object(site: Site, app: str, receivers: list[str], name: str, key: str | None, *, as_json: bool) -> None:
    if key is None:
        raise UsageError(f"Give the key of the {name} too, as in `restante why {app} {name} 42`.")
    findings = Why(site, app).about(name, parse_key(site.codecs[name], key), receivers)
    if as_json:
        say_json({"findings": [finding.as_json() for finding in findings]})
        return
    lines = [] if findings else [f"No route carries {name} to {', '.join(receivers)}."]
    for finding in findings:
        lines.append(f"{finding.place}: {finding.sentence}")
        lines += [f"  {link.sentence}" for link in finding.chain]
        lines += _remedy([finding, *finding.chain][-1], "  ")
    say("\n".join(lines))
