"""Watches a cluster's processes being born, and delays or kills them then. A topology's file calls `Births.attend`."""

import fcntl
import os
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from restante.runtime.stages.base import Stage
from restante.runtime.store.folder import file_name

ROLES = ("root", "admin", "logger", "supervisor", "worker")


class Births:
    """Orders and findings pass through files in the folder."""

    def __init__(self, folder):
        self._folder = Path(folder, "births").absolute()
        self._folder.mkdir(exist_ok=True)
        self._role, self._forks = "root", 0

    def kill_next(self, role):
        self._order(role, "kill")

    def delay_next(self, role, seconds):
        self._order(role, str(seconds))

    def is_pending(self, role):
        return (self._folder / f"{role}.order").exists()

    def kill_times(self):
        return [float(line) for line in self._lines("kills")]

    def born(self):
        """How many processes there have been in each role."""
        return Counter(self._lines("born"))

    def starts(self):
        """How many processes have run each worker's stage."""
        return Counter(self._lines("starts"))

    def doubled(self):
        """The workers whose stage was built while another process was running it."""
        return self._lines("doubled")

    def attend(self):
        if getattr(sys.modules["__main__"].__spec__, "name", None) != "restante.actors.root":
            return
        build = Stage.__init__

        def witnessed(stage, context, worker, heartbeat):
            self._witness(str(worker))
            build(stage, context, worker, heartbeat)

        Stage.__init__ = witnessed
        os.register_at_fork(before=self._count_fork, after_in_child=self._after_fork)
        self._obey()

    def _count_fork(self):
        self._forks += 1

    def _after_fork(self):
        of_admin = "logger" if self._forks == 1 else "supervisor"
        self._role = {"root": "admin", "admin": of_admin, "supervisor": "worker"}.get(self._role, "handler's child")
        self._forks = 0
        self._obey()

    def _obey(self):
        self._note("born", self._role)
        with suppress(FileNotFoundError):  # there is no order, or a sibling took it
            order = (self._folder / f"{self._role}.order").rename(self._folder / f"{os.getpid()}.taken").read_text()
            if order == "kill":
                self._note("kills", time.monotonic())
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(float(order))

    def _witness(self, worker):
        self._note("starts", worker)
        try:
            fcntl.lockf(
                os.open(self._folder / file_name(worker), os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB
            )
        except BlockingIOError:
            self._note("doubled", worker)

    def _order(self, role, order):
        (draft := self._folder / "draft").write_text(order)
        draft.rename(self._folder / f"{role}.order")

    def _note(self, name, line):
        with (self._folder / name).open("a") as file:
            file.write(f"{line}\n")

    def _lines(self, name):
        path = self._folder / name
        return path.read_text().splitlines() if path.exists() else []
