"""Runs each worker of a topology in a process of its own, and keeps those processes alive.

    launcher                a thread of the user's program, or of `restante run`        launcher.py
    └─ root process         a fresh interpreter that imports the topology               root.py
       ├─ cleanup process   ends what handlers have started, when the cluster ends      root.py
       └─ Thespian's admin
          ├─ Thespian's logger
          └─ supervisor     an actor that starts and restarts the workers               supervisor.py
             └─ workers     an actor each, which runs the steps of one stage            worker.py

The supervisor restarts a worker that dies. If any other process dies, the launcher restarts them all.

Thespian forks the supervisor and the workers, and runs the event loop of each: its timers, and its wait on file
descriptors. It carries three control messages, Start, Started and Stop, over loopback TCP.

Thespian never carries a user's message. Those pass from stage to stage through LMDB, and one worker wakes the next by
writing to a named pipe, its bell. Nor does Thespian decide that a process has died or hangs, restart one, store
anything, or connect machines. `hardening.py` has every change that Restante makes to it.
"""
