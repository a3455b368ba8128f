"""A busy machine."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_LOOP = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(100_000))"


@contextmanager
def busy_loops(count: int) -> Iterator[None]:
    """They run on this process's cores, and end with it."""
    with ExitStack() as stack:
        for _ in range(count):
            # Linux may share the cores among sessions first, and loops in one would then starve only each other.
            command = [sys.executable, "-S", "-c", _LOOP, str(os.getpid())]
            loop = stack.enter_context(subprocess.Popen(command, start_new_session=True))
            stack.callback(loop.kill)
        yield
