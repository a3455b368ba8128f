"""The receivers' own code. It writes to the target, tells the oracle what it is given, and misbehaves."""

import anyio

from restante import Delivery, Reject, Unavailable
from tests.simulation.model import CLASSES, Notice, Row, is_poison, parents_of
from tests.simulation.target import PASSING_FAULT, POISON, read_row, read_rows, write


class Handlers:
    def __init__(self, world):
        self._world = world
        self._config = world.config
        self._has_database = "database" in world.config
        self._done = set()  # the idempotency keys that a target with no database has taken
        self._heard = set()
        self.notices = []

    def handler(self, name):
        """For both the messages and the deletes of a class."""
        cluster, is_batched = self._world.cluster, name in self._config.batched

        def handle(given, ctx):
            cluster.instant()
            cluster.dawdle()
            self._call(name, given if is_batched else [given], ctx)
            cluster.instant()

        async def handle_async(given, ctx):
            for _ in range(self._world.random.randrange(3)):
                await anyio.lowlevel.checkpoint()
            handle(given, ctx)

        return handle_async if name in self._config.asynchronous else handle

    def _call(self, name, items, ctx):
        changes = [self._read(name, item, ctx.source) for item in items]
        if not self._has_database:
            self._misbehave(changes)
        for item, (obj, row), key in zip(items, changes, ctx.idempotency_keys):
            self._world.promises.key_given(key, obj, row)
            if self._has_database:
                self._apply(ctx.db, obj, row)
            else:
                self._apply_at_once(obj, row, key, ctx)
            if row:
                self._tell(item, obj, row, ctx)
        if self._has_database:
            self._misbehave(changes)  # after its writes, which must then be undone

    def _read(self, name, item, source):
        config = self._config
        if isinstance(item, int):
            return config.obj_of(name, item, source), None
        row = Row(item.version, config.id_of(item.team, source), config.id_of(item.user, source), item.is_shown)
        if "scribbling" in config:
            item.version += 1000
        return config.obj_of(name, item.id, source), row

    def _apply(self, db, obj, row):
        promises = self._world.promises
        if row:
            promises.put_called(obj, row, [parent for parent in parents_of(obj, row) if not read_row(db, parent)])
        else:
            promises.delete_began(obj, read_rows(db))
        write(db, obj, row)

    def _apply_at_once(self, obj, row, key, ctx):
        if key in self._done:
            self._world.promises.came_again(obj, ctx.redelivered)
            if self._config.delivery is Delivery.EFFECTIVELY_ONCE:
                return
        self._done.add(key)
        self._apply(self._world.target.db, obj, row)
        self._world.promises.look()

    def _tell(self, item, obj, row, ctx):
        for parent in parents_of(obj, row):
            if parent.name in self._config.handled:
                found = ctx.lookup(CLASSES[parent.name], self._config.key_of(parent.id))
                self._world.promises.parent_looked_up(obj, parent, found)
        ctx.remember(repr(obj), item)
        if "follow_ups" in self._config:
            ctx.publish(Notice(row.version))

    def _misbehave(self, changes):
        world, config = self._world, self._config
        odds = 0.7 if changes[0][0].name in config.troublesome else config.error_odds
        if world.is_poisoned and any(row and is_poison(obj, row) for obj, row in changes):
            raise Reject(POISON)
        if world.cluster.is_rough and not config.delivery.may_lose and (luck := world.random.random()) < odds:
            world.note("the call for {} raises", [obj for obj, _ in changes])
            raise Unavailable if luck < config.error_odds / 5 else OSError(PASSING_FAULT)

    def finder(self, name):
        def exists(key, ctx):
            obj = self._config.obj_of(name, key, ctx.source if "source_scope" in self._config else None)
            ctx.remember(repr(obj))
            return bool(read_row(ctx.db if self._has_database else self._world.target.db, obj))

        return exists

    def hear(self, notice, ctx):
        self._world.promises.key_given(ctx.idempotency_key, Notice, notice.version)
        if ctx.idempotency_key not in self._heard:
            self._heard.add(ctx.idempotency_key)
            self.notices.append(notice.version)


def refuse(message, ctx):
    raise Unavailable(retry_after=5)
