"""Group commit: one thread commits calls in the order in which they came, and takes all that wait in one go.

Invariants:

1. The queue belongs to no event loop, and the thread never waits for one. So a loop may end at any time.
2. An entry is either in the queue, where it can be withdrawn, or taken, and then it is finished whatever its caller
   does. So the queue holds only what somebody is waiting for.
3. Calls that are refused together are tried again in halves, so a call fails only for its own fault or for the store's.
"""

import copy
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from restante.runtime.faults.halving import isolating
from restante.runtime.messages.drafts import Accepted, weight_of
from restante.runtime.messages.frames import FULL_BYTES, MAX_MESSAGES
from restante.runtime.messages.packing import pack_plain
from restante.runtime.publishing.calls import Call, merged, share_of_each
from restante.topology.errors import InvalidMessage, RestanteError, StoreFull


class _Entry(NamedTuple):
    call: Call
    items: int  # messages and keys
    size: int
    result: Future[Accepted]


class _Task(NamedTuple):
    function: Callable[[], int]
    result: Future[int]


class CommitQueue:
    def __init__(self, commit: Callable[[Call], Accepted]) -> None:
        self._commit = commit
        self._lock = threading.Lock()
        self._waiting: OrderedDict[Future[Any], _Entry | _Task] = OrderedDict()
        self._is_working = False
        self._thread = ThreadPoolExecutor(1, "restante publisher")  # it ends when the queue is collected

    def add(self, call: Call) -> Future[Accepted]:
        keys = [each.keys for each in call.registrations]
        size = sum(weight_of(draft.frame) for draft in call.drafts) + sum(map(len, map(pack_plain, keys)))
        return self._put(_Entry(call, call.messages + sum(map(len, keys)), size, Future()))

    def add_task(self, function: Callable[[], int]) -> Future[int]:
        """The function runs on its own, after the earlier calls and before the later ones."""
        return self._put(_Task(function, Future()))

    def withdraw(self, result: Future[Any]) -> None:
        with self._lock:
            self._waiting.pop(result, None)

    def _put(self, entry: _Entry | _Task) -> Future[Any]:
        with self._lock:
            if not self._is_working:
                self._thread.submit(self._work)
                self._is_working = True
            self._waiting[entry.result] = entry
        return entry.result

    def _take(self) -> list[_Entry] | _Task:
        """A task, or as many calls as fit one frame, and one at least. If nothing waits, the thread's work is over."""
        taken: list[_Entry] = []
        items = size = 0
        with self._lock:
            while self._waiting:
                entry = next(iter(self._waiting.values()))
                if isinstance(entry, _Task):
                    if not taken:
                        del self._waiting[entry.result]
                    return taken or entry
                items, size = items + entry.items, size + entry.size
                if taken and (items > MAX_MESSAGES or size > FULL_BYTES):
                    break
                taken.append(entry)
                del self._waiting[entry.result]
            self._is_working = bool(taken)
        return taken

    def _work(self) -> None:
        while taken := self._take():
            try:
                if isinstance(taken, _Task):
                    taken.result.set_result(taken.function())
                else:
                    list(isolating(taken, self._attempt, (InvalidMessage, StoreFull), _fail))
            except BaseException as error:  # this thread has no caller of its own
                for entry in [taken] if isinstance(taken, _Task) else taken:
                    if not entry.result.done():
                        _fail(entry, error)

    def _attempt(self, entries: Sequence[_Entry]) -> None:
        calls = [entry.call for entry in entries]
        for entry, share in zip(entries, share_of_each(calls, self._commit(merged(calls)))):
            entry.result.set_result(share)


def _fail(entry: _Entry | _Task, error: BaseException) -> None:
    """Each caller gets its own copy of an error, since it may add to the text."""
    entry.result.set_exception(copy.copy(error) if isinstance(error, RestanteError) else error)
