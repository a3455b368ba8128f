"""Times one contender: from the first publish, in a process of its own, to the last commit."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil

from bench import fsyncs

spawn = multiprocessing.get_context("spawn")
Go = Callable[[], None]  # a publisher calls it when it is ready, and starts when it returns


@dataclass
class Result:
    messages: int
    seconds: float
    cpu_seconds: float  # of all processes, servers included
    peak_bytes: int  # the most anonymous memory of any process but the publisher
    written_bytes: int
    fsyncs: int | None

    @property
    def rate(self) -> float:
        return self.messages / self.seconds


def _publishing(pipe: Any, publish: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    def go() -> None:
        pipe.send("ready")
        pipe.recv()

    publish(go, *arguments)
    pipe.recv()  # stays until its costs have been read


@contextmanager
def in_background(function: Callable[..., None], *arguments: Any) -> Iterator[Any]:
    process = spawn.Process(target=function, args=arguments)
    process.start()
    try:
        yield process
    finally:
        for child in [*psutil.Process(process.pid).children(recursive=True), process] if process.is_alive() else ():
            with suppress(psutil.NoSuchProcess):
                child.kill()
        process.join()


def _costs() -> tuple[float, int]:
    cpu, written = 0.0, 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            cpu += sum(process.cpu_times()[:4])
            written += process.io_counters().write_bytes
    return cpu, written


def anonymous_bytes(processes: list[psutil.Process]) -> int:
    """The largest among these."""
    sizes = [0]
    for process in processes:
        with suppress(psutil.Error):
            memory = process.memory_info()
            sizes.append(memory.rss - memory.shared)
    return max(sizes)


def measure(messages: int, landed: Callable[[], int], publish: Callable[..., None], *arguments: Any) -> Result:
    ours, theirs = spawn.Pipe()
    with in_background(_publishing, theirs, publish, arguments) as publisher:
        while not ours.poll(0.1):
            if not publisher.is_alive():
                raise RuntimeError("The publisher ended before it began.")
        os.sync()
        others = [process for process in psutil.Process().children(recursive=True) if process.pid != publisher.pid]
        before, synced, peak = _costs(), fsyncs.count(), 0
        ours.send("go")
        began = moved_at = sampled_at = time.perf_counter()
        done = 0
        while done < messages:
            asked_at = time.perf_counter()
            done, was = landed(), done
            now = time.perf_counter()
            moved_at = now if done != was else moved_at
            if now - moved_at > 300 or not publisher.is_alive():
                raise RuntimeError(f"Only {done:,} of {messages:,} landed.")
            if done < messages:
                if now - sampled_at > 0.2:
                    peak, sampled_at = max(peak, anonymous_bytes(others)), now
                time.sleep(max(0.002, (now - began) / 200, 10 * (now - asked_at)))
        after = _costs()
        return Result(
            messages,
            now - began,
            after[0] - before[0],
            max(peak, anonymous_bytes(others)),
            after[1] - before[1],
            None if synced is None else (fsyncs.count() or 0) - synced,
        )
