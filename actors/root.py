"""The cluster's first process: a fresh interpreter that imports the topology and starts the actor system.

Actors are forked, so they must not descend from a program that has threads, connections or open stores.
"""

import gc
import os
import signal
import sys
import traceback
from pathlib import Path

from restante.actors import descendants, fork_state, signals
from restante.runtime import telemetry
from restante.runtime.faults.logs import log_to_terminal
from restante.runtime.messages.packing import unpack_values
from restante.runtime.processes import loading
from restante.runtime.store.folder import Folder
from restante.topology.errors import RestanteError


def main() -> None:
    lifeline, answers, lock = map(int, sys.argv[1:])
    for descriptor in (lifeline, answers, lock):
        os.set_inheritable(descriptor, False)  # by programs that users' code starts
    signals.leave_stops_to_launcher()
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGUSR2])  # until there is a supervisor to stop
    recipe, node, data_dir, sys.path[:], sys.argv[:] = unpack_values(sys.stdin.buffer.read())
    _start_sweeper(Folder(Path(data_dir)), lifeline)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        app = loading.follow(loading.Recipe(*recipe)).at(node or None)
        telemetry.preload()
    except RestanteError as error:
        os.write(answers, " ".join(str(error).split()).encode()[:2000] + b"\n")
        fork_state.end_cluster()
    signals.leave_stops_to_launcher()  # the topology's file may have set handlers for its own program
    app.data_dir = Path(data_dir)
    fork_state.current = fork_state.ForkState(app, lifeline, answers)
    log_to_terminal()
    _keep(app.data_dir / "run" / "thespian.log", lifeline)


def _start_sweeper(folder: Folder, lifeline: int) -> None:
    """The one process that outlives the group. It ends those of users' processes that had left the group.

    It shares the folder's lock, so it cannot meet the workers of another cluster.
    """
    if not os.fork():
        try:
            os.setpgid(0, 0)
            fork_state.wait_readable(lifeline)
            descendants.end(folder.worker_locks())
        finally:
            os._exit(0)


def _keep(log_file: Path, lifeline: int) -> None:
    from restante.actors import hardening
    from restante.actors.notes import Start, Stop
    from restante.actors.supervisor import Supervisor

    hardening.harden(log_file)
    gc.freeze()  # so that the collector does not touch, and thereby copy, the pages that the actors share
    fork_state.end_cluster_when_a_child_dies()
    system = hardening.start_system()
    supervisor = system.createActor(Supervisor)
    system.tell(supervisor, Start())

    caught = fork_state.open_signal_pipe()
    signal.signal(signal.SIGUSR2, signals.disregard)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])
    while lifeline not in fork_state.wait_readable(lifeline, caught):
        if signal.SIGUSR2 in os.read(caught, 64):
            system.tell(supervisor, Stop())


if __name__ == "__main__":
    try:
        main()
    except BaseException:
        traceback.print_exc()
    fork_state.end_cluster()
