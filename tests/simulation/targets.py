"""The receivers of a run. They share no code with the product, and record what it did to them."""

import sqlite3
from collections import Counter

from restante import Delivery, Reject, Unavailable
from tests.simulation.history import CLASSES, PARENT, Notice, family


class Violation(BaseException):
    """Not an Exception, or the product would take it for a handler's failure."""


def require(holds, promise, text):
    if not holds:
        raise Violation(f"promise {promise}: {text}")


class Target:
    def __init__(self, world, url):
        self.world = world
        self.is_rows = world.kind == "tables"
        self.is_transactional = url is not None
        self.seen_keys = set()
        self.raised = set()
        self.calls = Counter()
        path = url.removeprefix("sqlite:///") if url else ":memory:"
        self.db = db = sqlite3.connect(path, isolation_level=None)
        db.execute("PRAGMA synchronous = OFF")
        db.execute("PRAGMA journal_mode = WAL")
        action = world.random.choice(("CASCADE", "RESTRICT", "NO ACTION"))
        for cls, parent in PARENT.items():
            references = f'REFERENCES "{parent.__name__}" ON DELETE {action}' if self.is_rows else ""
            db.execute(f'CREATE TABLE "{cls.__name__}" (id INTEGER PRIMARY KEY, version INT, parent INT {references})')
        db.execute("CREATE TABLE effects (name TEXT, id INT, version INT)")  # a delete has version 0
        for name in CLASSES if self.is_rows else ():
            for event, row in (
                ("INSERT", "NEW.id, NEW.version"),
                ("UPDATE", "NEW.id, NEW.version"),
                ("DELETE", "OLD.id, 0"),
            ):
                db.execute(
                    f'CREATE TRIGGER "{name}{event}" AFTER {event} ON "{name}" '
                    f"BEGIN INSERT INTO effects VALUES ('{name}', {row}); END"
                )

    def attach(self, receiver, batch):
        for cls in PARENT:
            if self.is_rows:
                receiver.table(cls, cls.__name__)
                continue
            receiver.handler(cls, batch=batch)(self._handler(self._put, cls, batch))
            receiver.handler(cls, on="delete", batch=batch)(self._handler(self._delete, cls, batch))

    def _handler(self, apply, cls, batch):
        def handle(given, ctx):
            world, db = self.world, ctx.db if self.is_transactional else self.db
            items = given if batch else [given]
            self.calls.update(getattr(item, "version", 0) for item in items)
            world.instant()
            if not self.is_transactional:
                self._misbehave(items)
            for item, key in zip(items, ctx.idempotency_keys):
                if not self.is_transactional:
                    require(key not in self.seen_keys or ctx.redelivered, 4, f"{item} came again unannounced")
                    is_repeat = key in self.seen_keys
                    self.seen_keys.add(key)
                    if is_repeat and world.delivery is Delivery.EFFECTIVELY_ONCE:
                        self._tell(cls, item, ctx)
                        continue
                apply(db, cls, item)
                self._tell(cls, item, ctx)
            if self.is_transactional:
                self._misbehave(items)  # after its writes, which must then be undone
            world.instant()

        return handle

    def _tell(self, cls, item, ctx):
        if not isinstance(item, int):
            if item.parent not in (None, item.id) and not self.world.delivery.may_lose:
                remote = ctx.lookup(PARENT[cls], item.parent)
                require(remote == f"{PARENT[cls].__name__}{item.parent}", 2, f"{item} found its parent as {remote}")
            ctx.remember(f"{cls.__name__}{item.id}", item)
            ctx.publish(Notice(item.version))

    def _misbehave(self, items):
        world = self.world
        if any(getattr(item, "version", None) in world.poison for item in items):
            raise Reject("poison")
        if world.is_rough and not world.delivery.may_lose and (luck := world.random.random()) < 0.08:
            self.raised.update(getattr(item, "version", 0) for item in items)
            raise Unavailable if luck < 0.02 else OSError("a passing fault")

    def _put(self, db, cls, message):
        if message.parent is not None and (cls, message.id) != (PARENT[cls], message.parent):
            found = db.execute(f'SELECT 1 FROM "{PARENT[cls].__name__}" WHERE id = ?', (message.parent,)).fetchone()
            require(found or self.world.may_have_lost_deletes, 2, f"{message} came before its parent")
        row = (message.id, message.version, message.parent)
        db.execute(f'INSERT OR REPLACE INTO "{cls.__name__}" VALUES (?, ?, ?)', row)
        db.execute("INSERT INTO effects VALUES (?, ?, ?)", (cls.__name__, message.id, message.version))

    def _delete(self, db, cls, key):
        for child in (child for child, parent in PARENT.items() if parent is cls):
            query = f'SELECT id FROM "{child.__name__}" WHERE parent = ? AND NOT (? AND id = parent)'
            found = db.execute(query, (key, child is cls)).fetchone()
            require(
                not found or self.world.may_have_lost_deletes, 2, f"{cls.__name__} {key} was deleted before {found}"
            )
        db.execute(f'DELETE FROM "{cls.__name__}" WHERE id = ?', (key,))
        db.execute("INSERT INTO effects VALUES (?, ?, 0)", (cls.__name__, key))

    def effects(self, after=0):
        rows = self.db.execute("SELECT name, id, version FROM effects WHERE rowid > ? ORDER BY rowid", (after,))
        return [((CLASSES[name], key), version) for name, key, version in rows]

    def rows(self, only=None):
        return {
            (cls, row[0]): cls(*row)
            for cls in PARENT
            for row in self.db.execute(f'SELECT * FROM "{cls.__name__}"')
            if only in (None, family(row[0]))
        }
