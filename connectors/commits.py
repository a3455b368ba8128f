"""Groups what a feed has decoded into commits, when some of its inputs have failed."""

from collections.abc import Iterator
from typing import NamedTuple

from restante.runtime.messages.drafts import Draft
from restante.runtime.ports.source import States


class Part(NamedTuple):
    """Consecutive deliveries or rows: first some that decode, and then some that do not."""

    size: int  # how many deliveries or rows
    drafts: list[Draft]
    failed: States


def joined(parts: Iterator[Part]) -> Iterator[Part]:
    """Joins parts into as few commits as keep their order.

    Within a commit, failures are numbered after messages. So a message that follows a failure starts a new commit.
    """
    run = Part(0, [], {})
    for part in parts:
        if run.failed and (part.drafts or not run.failed.keys().isdisjoint(part.failed)):
            yield run
            run = Part(0, [], {})
        run.drafts.extend(part.drafts)
        run.failed.update(part.failed)
        run = run._replace(size=run.size + part.size)
    yield run
