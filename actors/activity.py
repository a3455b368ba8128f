"""What Linux says that a process is doing, and from that whether a silent one hangs or only lacks a core."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from restante.runtime.processes.heartbeat import PATIENCE

_ASLEEP_LOOKS = 3


class Activity(NamedTuple):
    is_runnable: bool = False  # its first thread has a core, or waits for one
    is_alive: bool = False
    cpu_seconds: float = 0.0


def activity_of(pid: int) -> Activity:
    """Of a process that is gone, and on other systems, nothing is known."""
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
class Lateness:
    """Of a process that is overdue. On a busy machine a short step takes long, and killing it would only add work."""

    cpu_seconds: float  # when it became overdue
    asleep_looks: int = 0

    def is_hang(self, now: Activity) -> bool:
        """One look. It hangs if it sleeps, or if it has had the processor for as long as anyone may be silent."""
        self.asleep_looks = 0 if now.is_runnable else self.asleep_looks + 1
        return self.asleep_looks >= _ASLEEP_LOOKS or now.cpu_seconds - self.cpu_seconds > PATIENCE
