"""The steps of `forget`: refuse, say what it costs, erase, rewrite the files, and search for what is left.

It needs a stopped cluster, and stands in for each ledger's actor. Publishers may go on. Each step can be repeated, so
after a kill it is simply run again.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.operations import cleaning
from restante.runtime.operations.cleaning import Cleaning, Pool
from restante.runtime.operations.forgetting import at_receiver, at_sources, obstacles, remains
from restante.runtime.operations.forgetting.subject import Subject
from restante.runtime.operations.key_text import parse_key
from restante.runtime.operations.review import Review
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.deferral import Deferral, check_scopes
from restante.runtime.store import local_pool
from restante.topology.errors import RestanteError, UsageError, choices

FORGET = "forget"
_MOST_SHOWN = 10


class Forgotten(NamedTuple):
    costs: list[str]  # what the exchange can no longer tell
    remains: list[str]  # what still has the key, or may have
    was_held: bool  # some record had the key
    is_a_number: bool  # so it could be told from other numbers only where its class is named


def objects_meant(context: NodeContext, name: str, key: str, source: str | None) -> list[ObjectId]:
    """From what an operator typed. A key whose field takes both numbers and text has several readings."""
    app, declared = context.app, context.app.message_class(name)
    if source is not None:
        app.whole.source_named(source)
    if any(table.is_keyless for end in app.whole.sources.values() if (table := end.tables.get(declared.name))):
        raise UsageError(
            f"The rows of {declared.name} have no key to name one by. Delete the row at its source, let that apply, "
            "and run `restante compact APP`."
        )
    if declared.scope != "source" and source is not None:
        raise UsageError(f"All sources share the keys of {declared.name}; leave --source out.")
    if declared.scope == "source" and source is None:
        own = sorted({route.source.name for route in app.whole.routes if declared.name in route.classes})
        if len(own) != 1:
            raise UsageError(f"Each source has its own {declared.name} objects; add --source. {choices(None, own)}")
        (source,) = own
    return [ObjectId.of(declared.name, each, source) for each in parse_key(context.codecs[declared.name], key)]


def forget(context: NodeContext, object_ids: Sequence[ObjectId], confirm: Callable[[list[str]], object]) -> Forgotten:
    """`confirm` gets the costs before anything is erased, and may raise."""
    subjects = list(map(Subject, object_ids))
    with cleaning.if_stopped(context) as is_stopped:
        if not is_stopped:
            raise RestanteError("The cluster is running; stop it first. Publishers may go on.")
        for pool in (pools := cleaning.pools(context)):
            _catch_up(context, pool)
        if found := _first_few(_obstacles(context, pools, subjects)):
            raise RestanteError("\n  ".join([f"{subjects[0].title} cannot be forgotten yet:", *found]))
        costs = [text for subject in subjects for text in at_sources.costs(context, subject)]
        costs += [text for subject in subjects for pool in pools for text in at_receiver.costs(context, pool, subject)]
        confirm(costs := list(dict.fromkeys(costs)))
        was_held = bool(costs) or any(remains.is_in_a_record(context, pools, subject) for subject in subjects)
        misspelled = list(at_sources.other_spellings(context, subjects))
        _erase(context, pools, subjects)
        list(Cleaning(context, is_stopped=True).of_all())
        left = _first_few(_obstacles(context, [], subjects))  # which a publisher may have added meanwhile
        left += [text for subject in subjects for text in remains.search(context, pools, subject)]
    return Forgotten(
        costs, list(dict.fromkeys(left + misspelled)), was_held, not all(subject.texts for subject in subjects)
    )


def _catch_up(context: NodeContext, pool: Pool) -> None:
    """Lets the ledger take in its reports, its orders and the present topology, and cleans it."""
    if pool.receiver:
        check_scopes(context, pool.receiver)
        as_worker = replace(context, is_worker=True, files={})
        stand_in, has_orders = Deferral(as_worker, context.layout.deferral(pool.receiver), Heartbeat()), True
        while has_orders:
            stand_in.step(dispatch=False)
            with pool.file.read() as txn:
                has_orders = bool(local_pool.COMMANDS.totals(txn))
    cleaning.clean_stopped_pool(context, pool)


def _obstacles(context: NodeContext, pools: list[Pool], subjects: list[Subject]) -> Generator[str, None, None]:
    for subject in subjects:
        yield from obstacles.at_sources(context, subject)
        for pool in pools:
            yield from obstacles.at_receiver(context, pool, subject)


def _first_few(texts: Generator[str, None, None]) -> list[str]:
    found: dict[str, None] = {}
    with closing(texts):
        for text in texts:
            if text not in found and len(found) == _MOST_SHOWN:
                return [*found, "There are more."]
            found[text] = None
    return list(found)


def _erase(context: NodeContext, pools: list[Pool], subjects: list[Subject]) -> None:
    sent = [at_sources.sent_names(context, subject) for subject in subjects]
    with context.node.write() as txn:
        for subject, names in zip(subjects, sent):
            at_sources.erase(context, txn, subject, names)
        Review(context).record_in(txn, FORGET, context.app.endpoint_names(), count=1, objects=[subjects[0].name])
    for pool in pools:
        for subject in subjects:
            at_receiver.erase(context, pool, subject)
    # What is only shown is not searched, but dropped. Each worker would do that to its problem when it starts.
    for path in context.folder.run.glob("*.slot"):
        Heartbeat(path).set_problem("")
    for path in context.folder.run.glob("thespian.log*"):
        path.unlink()
