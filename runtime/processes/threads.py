"""How a stage waits, and what it runs beside its steps. An exchange in one thread takes these over."""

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
        """Hears of work that goes on beside the steps. `join` would wait for its end."""


class DrivenThreads(Threads):
    """Nothing happens between steps, and no real time is spent. Whoever drives may call a stage's `look` itself."""

    def sleep(self, seconds: float) -> None:
        pass

    def watch(self, look: Callable[[], None], every: float, during: threading.Event) -> None:
        pass

    def started(self, join: Callable[[], None]) -> None:
        join()
