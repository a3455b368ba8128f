"""`restante check`."""

import os

from restante.actors.wiring import prepared_context
from restante.cli import apps
from restante.cli.output import FAILURE, complain, say
from restante.connectors.opening import check_brokers, check_databases
from restante.runtime.faults.text import counted
from restante.runtime.operations import audit, backlog, prune
from restante.runtime.stages.deferral import check_scopes
from restante.runtime.store.folder import Folder
from restante.topology.app import Topology
from restante.topology.errors import StoreError, TopologyError


def run(spec: str, node: str | None) -> int:
    app = whole = apps.load_whole(spec)
    if is_one_node := bool(node or os.environ.get("RESTANTE_NODE") or not whole.bus or len(whole.nodes) == 1):
        app = whole.at(node)
    check_brokers(app)
    if is_one_node and (outages := check_databases(app)):
        complain(f"The topology is valid, but a database could not be checked. {' '.join(outages)}")
        return FAILURE
    notes = _try_backlog(app) if is_one_node else ["Add --node to check a node's databases and backlog too."]
    sizes = {"source": len(whole.sources), "receiver": len(whole.receivers), "route": len(whole.routes)}
    classes = f"{len(whole.classes):,} message class{'es' * (len(whole.classes) != 1)}"
    say(f"{whole.name} is valid: {classes}, {', '.join(counted(size, noun) for noun, size in sizes.items())}.")
    for note in notes:
        say(note)
    return 0


def _try_backlog(app: Topology) -> list[str]:
    if not Folder(app.data_dir).node.exists():
        return []
    context = prepared_context(app)
    if damage := audit.damage(context):
        raise StoreError("\n".join(damage))
    for receiver in app.receivers:
        check_scopes(context, receiver)
    tried, errors = backlog.unreadable(context)
    if errors:
        lines = [f"{counted(count, 'message')}: {text}" for text, count in errors.most_common()]
        raise TopologyError("\n".join(["This code cannot read all of the stored backlog.", *lines]))
    kept = [
        f"{count:,} {name} at {endpoint} have no route; they are kept."
        for endpoint, name, count in prune.stranded(context)
    ]
    return [f"It reads the stored backlog of {counted(tried, 'message')}."] * bool(tried) + kept
