"""The cluster's first process: a fresh interpreter that imports the topology and starts the actor system.

Actors are forked, so they must not descend from a program that has threads, connections or open stores.
"""

import gc
import os
import select
import signal
import sys
import traceback
from pathlib import Path

from restante.actors import inheritance
from restante.runtime import loading, telemetry
from restante.runtime.logs import log_to_terminal
from restante.runtime.packing import unpack_values
from restante.topology.errors import RestanteError


def main() -> None:
    lifeline, answers, lock = map(int, sys.argv[1:])
    for descriptor in (lifeline, answers, lock):
        os.set_inheritable(descriptor, False)  # by programs that users' code starts
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])  # until there is a supervisor to stop
    recipe, node, data_dir, sys.path[:], sys.argv[:] = unpack_values(sys.stdin.buffer.read())
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        app = loading.follow(loading.Recipe(*recipe)).at(node or None)
        telemetry.preload()
    except RestanteError as error:
        os.write(answers, " ".join(str(error).split()).encode()[:2000] + b"\n")
        inheritance.end_cluster()
    app.data_dir = Path(data_dir)
    inheritance.current = inheritance.Inheritance(app, lifeline, answers)
    log_to_terminal()
    _keep(app.data_dir / "run" / "thespian.log", lifeline)


def _keep(log_file: Path, lifeline: int) -> None:
    from restante.actors import hardening
    from restante.actors.notes import Start, Stop
    from restante.actors.supervisor import Supervisor

    hardening.harden(log_file)
    gc.freeze()  # so that the collector does not touch, and thereby copy, the pages that the actors share
    system = hardening.start_system()
    supervisor = system.createActor(Supervisor)
    system.tell(supervisor, Start())

    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGCHLD, signal.SIGUSR2):
        signal.signal(number, lambda number, frame: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])
    while not os.waitpid(-1, os.WNOHANG)[0]:  # the only child is Thespian's admin
        if lifeline in select.select([lifeline, signals], [], [])[0]:
            return
        if signal.SIGUSR2 in os.read(signals, 64):
            system.tell(supervisor, Stop())


if __name__ == "__main__":
    try:
        main()
    except BaseException:
        traceback.print_exc()
    inheritance.end_cluster()
