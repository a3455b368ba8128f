"""Declares the topology that a configuration describes."""

from restante import Defer, Delivery, Retry, Topology
from tests.simulation.handlers import refuse
from tests.simulation.model import CLASSES, Notice

MAIN, AUDIT, DEAD = "main", "audit", "dead"
NEAR, FAR = "near", "far"  # nodes: the sources are near
LONGEST_PAUSE = 2


def declare(world):
    config, random = world.config, world.random
    app = Topology(
        "world",
        data_dir=world.folder,
        sending=random.choice((1, 1, 2)),
        routing=random.choice((1, 1, 2)),
        bus="nats://unused" if "link" in config else None,
    )
    scope = "shared" if "shared_scope" in config else "source" if "source_scope" in config else None
    for name, cls in CLASSES.items():
        parents, latest_wins = config.references(name), name in config.latest_wins
        options = {"priority": config.priority[name], "latest_wins": latest_wins, "scope": scope}
        app.message(key="id", parents=parents, version="version" if "versions" in config else None, **options)(cls)
    main = _main_receiver(app, world)
    dead = _dead_receiver(app) if "dead_receiver" in config else None
    for source in (app.source(name, node=NEAR, workers=random.choice((1, 2))) for name in config.sources):
        names = [name for name in CLASSES if scope or (name in config.from_south) == (source.name == "south")]
        for name in set(names) & set(config.with_formers):
            source.former(CLASSES[name])(world.application.former(name, source.name))
        app.route(source, main, classes=names, where=_is_shown if world.accepted.is_filtering else None)
        if dead:
            app.route(source, dead, classes=names)
    if "follow_ups" in config:
        app.message(key="version")(Notice)
        audit = app.receiver(AUDIT, node=FAR, workers=1, delivery=Delivery.EFFECTIVELY_ONCE)
        audit.handler(Notice)(world.handlers.hear)
        app.route(main, audit)
    return app


def _is_shown(message):
    return message.is_shown


def _main_receiver(app, world):
    config = world.config
    main = app.receiver(
        MAIN,
        node=FAR,
        database=world.target.url,
        workers=config.workers,
        retry=Retry(3, (0.1, LONGEST_PAUSE)),
        defer=Defer(config.looks, (0.5, LONGEST_PAUSE), ask="fetching" in config),
    )
    for name in config.tables:
        main.table(CLASSES[name], name)
    for name in config.handled:
        cls, handle = CLASSES[name], world.handlers.handler(name)
        for on in ("put", "delete"):
            is_last = on == "delete" and name in config.deleted_last
            main.handler(cls, on=on, batch=name in config.batched, children_first=is_last, delivery=config.delivery)(
                handle
            )
        if "old_rows" in config:
            main.exists(cls)(world.handlers.finder(name))
    return main


def _dead_receiver(app):
    dead = app.receiver(DEAD, node=NEAR, workers=1, delivery=Delivery.AT_LEAST_ONCE, defer=Defer(ask=False))
    for cls in CLASSES.values():
        for on in ("put", "delete"):
            dead.handler(cls, on=on)(refuse)
    return dead
