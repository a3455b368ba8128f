"""The cluster's first process: a fresh interpreter that imports the topology and starts the actor system.

Actors are forked, so they must not descend from a program that has threads, connections or open stores.
"""

import gc
import io
import os
import signal
import sys
import traceback
from pathlib import Path

from restante.actors import descendants, fork_state, signals
from restante.actors.control_messages import Launch, Start, Stop
from restante.runtime import telemetry
from restante.runtime.faults.logs import log_to_terminal
from restante.runtime.messages.packing import unpack_values
from restante.runtime.processes import loading
from restante.runtime.store.folder import Folder
from restante.topology.app import Topology
from restante.topology.errors import RestanteError, UsageError


def main(lifeline: int, status_pipe: int, lock: int) -> None:
    for descriptor in (lifeline, status_pipe, lock):
        os.set_inheritable(descriptor, False)  # programs that users' code starts must not get them
    signals.leave_stops_to_launcher()
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGUSR2])  # a request to stop waits for the supervisor
    launch = Launch(*unpack_values(sys.stdin.buffer.read()))
    sys.path[:], sys.argv[:] = launch.path, launch.argv
    _start_cleanup_process(Folder(Path(launch.data_dir)), lifeline)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    try:
        app = loading.follow(loading.Recipe(*launch.recipe)).at(launch.node or None)
        _prepare_frameworks(app, launch)
        telemetry.preload()
    except RestanteError as error:
        os.write(status_pipe, " ".join(str(error).split()).encode()[:2000] + b"\n")
        fork_state.end_cluster()
    signals.leave_stops_to_launcher()  # the topology's file may have set handlers for its own program
    app.data_dir = Path(launch.data_dir)
    fork_state.current = fork_state.ForkState(app, lifeline, status_pipe)
    log_to_terminal()
    _run_actor_system(app.data_dir / "run" / "thespian.log", lifeline)


def _prepare_frameworks(app: Topology, launch: Launch) -> None:
    for database, wanted in zip(app.framework_databases(), launch.databases):
        assert database.framework
        if str(database) != wanted:
            raise UsageError(
                f"{database.framework} is {wanted} in this program, as under a test runner, and a cluster would use "
                f"{database}. In a test, use restante.testing.Harness."
            )
        database.framework.disconnect()  # the import may have run a query, and the workers are forks


def _start_cleanup_process(folder: Folder, lifeline: int) -> None:
    """Forks the one process that outlives the group. It ends what users' code has started outside the group.

    It shares the folder's lock, so it cannot meet the workers of another cluster.
    """
    if not os.fork():
        try:
            os.setpgid(0, 0)
            fork_state.wait_readable(lifeline)
            descendants.end(folder.worker_locks())
        finally:
            os._exit(0)


def _run_actor_system(log_file: Path, lifeline: int) -> None:
    """Starts the supervisor, and passes on the launcher's SIGUSR2 as Stop. Returns when the lifeline ends."""
    from restante.actors import hardening
    from restante.actors.supervisor import Supervisor

    hardening.harden(log_file)
    gc.freeze()  # so that the collector does not touch, and thereby copy, the pages that the actors share
    fork_state.end_cluster_when_a_child_dies(fork_state.current.status_pipe)
    system = hardening.start_system()
    supervisor = system.createActor(Supervisor)
    system.tell(supervisor, Start())

    signal_pipe = fork_state.open_signal_pipe()
    signal.signal(signal.SIGUSR2, signals.disregard)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])
    while lifeline not in fork_state.wait_readable(lifeline, signal_pipe):
        if signal.SIGUSR2 in os.read(signal_pipe, 64):
            system.tell(supervisor, Stop())


if __name__ == "__main__":
    _lifeline, _status_pipe, _lock = map(int, sys.argv[1:])
    try:
        main(_lifeline, _status_pipe, _lock)
    except BaseException:
        traceback.print_exc()
        fork_state.end_cluster_after_death(_status_pipe, 1)
    fork_state.end_cluster()
