"""From the APP of a command line to a topology and its stores."""

from pathlib import Path

from restante.actors.wiring import prepared_context
from restante.runtime.processes import loading
from restante.runtime.stages.context import NodeContext
from restante.runtime.store.folder import Folder
from restante.syncing.pair import stored_spec, topology_of
from restante.topology.app import Topology
from restante.topology.errors import UsageError, choices
from restante.topology.validation import validate


def load(spec: str, node_name: str | None = None) -> Topology:
    return load_whole(spec).at(node_name)


def load_whole(spec: str) -> Topology:
    """The topology with all its nodes. `spec` may also be a sync's data folder, which stores all but passwords."""
    if Path(spec).is_dir() and not Path(spec, "__init__.py").exists():
        folder = Folder(Path(spec).absolute())
        if stored := stored_spec(folder):
            return topology_of(stored, folder)
        raise UsageError(f"{spec} is not the data folder of a sync; give that, or the file that declares the topology.")
    app = loading.load(spec)
    validate(app)
    return app


def open_context(spec: str, node_name: str | None) -> NodeContext:
    return prepared_context(load(spec, node_name))


def receivers(app: Topology, at: str | None) -> list[str]:
    if at and at not in app.receivers:
        raise UsageError(f"{at!r} is no receiver of {app.name!r}. {choices(at, app.receivers)}")
    return [at] if at else list(app.receivers)
