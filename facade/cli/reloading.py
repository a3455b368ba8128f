"""`restante run --reload`: starts the command anew when a Python file of the topology's folder changes."""

import os
import sys
import threading
import time
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path
from typing import NoReturn

import watchfiles

from restante.cli import apps, foreground
from restante.cli.output import complain, say
from restante.topology.errors import RestanteError, Unavailable, UsageError

_POLL_SECONDS = 0.1


class _Watcher:
    def __init__(self, folder: Path) -> None:
        self.changed: list[str] = []
        self._stop = threading.Event()
        self._changes = watchfiles.watch(
            folder,
            watch_filter=watchfiles.PythonFilter(),
            stop_event=self._stop,
            rust_timeout=int(1000 * _POLL_SECONDS),
            yield_on_timeout=True,
            ignore_permission_denied=True,
            debounce=400,
        )
        try:
            next(self._changes)  # it watches from here on, which has to be before the code is read
        except OSError as error:
            raise UsageError(f"{folder} cannot be watched: {error}. Leave out --reload.") from None
        self._thread = threading.Thread(target=self._watch, name="restante reload", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        for changes in self._changes:
            for _, path in changes:
                # Python would take its bytecode for current after an edit of the same size in the same second.
                with suppress(OSError):
                    os.unlink(cache_from_source(path))
                self.changed.append(path)

    def close(self) -> None:
        self._stop.set()
        self._thread.join()


def _folder_of(spec: str) -> Path:
    """That of a file, and for a module the current one, from which it is imported."""
    location = Path(spec.partition(".py:")[0])
    return location.absolute().parent if "/" in spec or ".py:" in spec or spec.endswith(".py") else Path.cwd()


def run(spec: str, node: str | None, http: str | None) -> NoReturn:
    """Ends only by Interrupted. The same process goes on with the new code, so signals still reach it."""
    watcher = _Watcher(folder := _folder_of(spec))
    try:
        with foreground.running(app := apps.load(spec, node), http, spec) as cluster:
            say(f"{app.name} is running, with its data in {app.data_dir}. A change under {folder} restarts it.")
            while not watcher.changed:
                cluster.wait(_POLL_SECONDS)
    except (RestanteError, Unavailable) as error:
        complain(f"{error}\nWaiting for a change under {folder}.")
        with foreground.interruptible():
            while not watcher.changed:
                time.sleep(_POLL_SECONDS)
    finally:
        watcher.close()
    say(f"Restarting, since {os.path.relpath(watcher.changed[0])} has changed.")
    os.execv(sys.executable, sys.orig_argv)
