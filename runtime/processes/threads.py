"""How a stage sleeps and runs background threads, so that a test can run a whole exchange in one thread instead."""

import threading
import time
from collections.abc import Callable


class Threads:
    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def watch(self, look: Callable[[], None], every: float, during: threading.Event) -> None:
        """Calls `look` from another thread, at intervals, while the event is set."""

        def keep_looking() -> None:
            while during.wait():
                look()
                time.sleep(every)

        threading.Thread(target=keep_looking, daemon=True).start()

    def started(self, join: Callable[[], None]) -> None:
        """Called when a stage has started work in the background. `join` would wait until that is done."""


class DrivenThreads(Threads):
    """For tests: nothing happens between steps, and no real time is spent. A test may call a stage's `look`."""

    def sleep(self, seconds: float) -> None:
        pass

    def watch(self, look: Callable[[], None], every: float, during: threading.Event) -> None:
        pass

    def started(self, join: Callable[[], None]) -> None:
        join()
