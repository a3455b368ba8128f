"""Finds a topology from its name on the command line, and again in the cluster's fresh interpreter."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from restante.runtime.faults.text import error_line
from restante.topology.app import Topology
from restante.topology.errors import RestanteError, TopologyError, UsageError, choices

_RECIPE = "__restante_recipe__"  # the one name in the `home` of a topology that a factory made
_importing = False


class Recipe(NamedTuple):
    """How to get a topology: import the module or file, take the name, and call it if there are arguments."""

    module: str
    file: str | None
    name: str
    arguments: Sequence[Any] | None = None


def refuse_while_importing(what: str) -> None:
    """The cluster imports the topology's file again, which would publish again or start another cluster."""
    if _importing:
        raise UsageError(f'{what}() runs when its file is imported; move it under `if __name__ == "__main__":`.')


def load(spec: str) -> Topology:
    """`path/to/file.py` or `package.module`, with `:name` if it holds more than one topology."""
    location, _, name = (
        spec.rpartition(":") if spec.rpartition(":")[2].isidentifier() and ":" in spec else (spec, "", "")
    )
    if location.endswith(".py") or "/" in location:
        if not (path := Path(location).absolute()).is_file():
            raise UsageError(f"There is no file {location}; give the path of the file that declares the topology.")
        sys.path.insert(0, str(path.parent))
        module = _import(path.stem, str(path))
    else:
        sys.path.insert(0, str(Path.cwd()))
        module = _import(location, None)
    found = {key: value for key, value in vars(module).items() if isinstance(value, Topology)}
    if name and name not in found:
        raise UsageError(f"{location} has no topology called {name!r}. {choices(name, found)}")
    if not name and len(set(found.values())) != 1:
        way_out = f"say which, as in {location}:{next(iter(found))}" if found else "add `app = Topology(NAME)`"
        raise UsageError(f"{location} holds {len(found)} topologies; {way_out}.")
    app = found[name or next(iter(found))]
    app.home = vars(module)
    return app


def recipe_of(app: Topology) -> Recipe:
    """How another process can get this topology. Raises UsageError if none can."""
    if isinstance(recipe := app.home.get(_RECIPE), Recipe):
        return recipe
    # A factory may have made the topology in one module for a variable in another.
    modules = [app.home, *(getattr(module, "__dict__", {}) for module in list(sys.modules.values()))]
    for namespace in modules:
        name = next((key for key, value in list(namespace.items()) if value is app), None)
        if name and namespace.get("__file__"):
            spec = namespace.get("__spec__")
            return Recipe(spec.name if spec else Path(namespace["__file__"]).stem, namespace["__file__"], name)
    raise UsageError(
        f"The cluster's processes import the topology {app.name!r}, so it must be a variable at the top level of a "
        "file; move it there. To run one inside a test, use restante.testing.Harness."
    )


def from_factory(factory: Callable[..., Topology], *arguments: Any) -> Topology:
    """A topology that the cluster's processes get by the same call. The arguments must be plain data."""
    app, module = factory(*arguments), sys.modules[factory.__module__]
    name = module.__spec__.name if module.__spec__ else factory.__module__
    app.home = {_RECIPE: Recipe(name, module.__file__, factory.__name__, arguments)}
    return app


def follow(recipe: Recipe) -> Topology:
    """The topology that the recipe leads to."""
    found = getattr(_import(recipe.module, recipe.file), recipe.name, None)
    app = found if recipe.arguments is None or found is None else found(*recipe.arguments)
    if not isinstance(app, Topology):
        raise UsageError(
            f"Importing {recipe.file} does not define {recipe.name!r}; declare the topology outside "
            '`if __name__ == "__main__":`.'
        )
    return app


def _import(name: str, file: str | None) -> ModuleType:
    global _importing
    _importing = True
    try:
        return importlib.import_module(name) if file is None or _resolves_to(name, file) else _execute(file)
    except (Exception, SystemExit) as error:
        raise _explained(error, file or name) from None
    finally:
        _importing = False


def _resolves_to(name: str, file: str) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    return bool(spec and spec.origin and Path(spec.origin).resolve() == Path(file).resolve())


def _execute(file: str) -> ModuleType:
    """Imports a file under another name, because its own is taken or cannot be imported."""
    from importlib.machinery import SourceFileLoader

    loader = SourceFileLoader("__restante_app__", file)
    if (spec := importlib.util.spec_from_loader(loader.name, loader)) is None:
        raise ImportError(file)
    module = importlib.util.module_from_spec(spec)
    module.__file__ = file
    sys.modules[loader.name] = module
    loader.exec_module(module)
    return module


def _explained(error: BaseException, location: str) -> UsageError:
    """A short error that names the last line of users' own code that led to it, to show without a traceback."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    if isinstance(error, SyntaxError):
        where = f"{error.filename}, line {error.lineno}"
    else:
        where = f"{own[-1].filename}, line {own[-1].lineno}" if own else location
    return TopologyError(f"{where}: {error if isinstance(error, RestanteError) else error_line(error)}")
