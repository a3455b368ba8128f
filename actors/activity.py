"""Tells a process that hangs from one that only waits for a CPU core, by what Linux says that it is doing."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from restante.runtime.processes.heartbeat import PATIENCE

_ASLEEP_CHECKS = 3  # in a row, after which an overdue process counts as hung


class Activity(NamedTuple):
    is_runnable: bool = False  # its first thread has a core, or waits for one
    is_alive: bool = False
    cpu_seconds: float = 0.0


def activity_of(pid: int) -> Activity:
    """Gives the defaults for a process that is gone, and on systems without /proc."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return Activity()
    state, user_ticks, system_ticks, threads = fields[0], int(fields[11]), int(fields[12]), int(fields[17])
    return Activity(
        is_runnable=state == b"R",
        is_alive=state != b"Z" or threads > 1,  # it shows as a zombie as soon as its first thread has ended
        cpu_seconds=(user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK"),
    )


@dataclass
class HangDetector:
    """Follows one overdue process. On a busy machine a short step takes long, and a kill would only add work."""

    cpu_seconds: float  # what it had used when it became overdue
    asleep_checks: int = 0

    def is_hang(self, now: Activity) -> bool:
        """Takes one sample. The process hangs if it stays asleep, or has used PATIENCE seconds of CPU since."""
        self.asleep_checks = 0 if now.is_runnable else self.asleep_checks + 1
        return self.asleep_checks >= _ASLEEP_CHECKS or now.cpu_seconds - self.cpu_seconds > PATIENCE
