"""The receiver's database. Its triggers log every effect, so that those of a cascade show too."""

import sqlite3

from tests.simulation.model import CLASSES, Change, Obj, Row

PASSING_FAULT, POISON = "a passing fault", "poison"
_TABLE = """
CREATE TABLE {name} (id INTEGER PRIMARY KEY, version INT, team INT {team}, user INT {user}, is_shown BOOLEAN);
"""
_LOG = """
CREATE TRIGGER {name}_inserted AFTER INSERT ON {name} BEGIN {put}; END;
CREATE TRIGGER {name}_updated AFTER UPDATE ON {name} BEGIN {put}; END;
CREATE TRIGGER {name}_deleted BEFORE DELETE ON {name}
    BEGIN INSERT INTO effects (name, id) VALUES ('{name}', OLD.id); END;
"""
_PUT = "INSERT INTO effects VALUES ('{name}', NEW.id, NEW.version, NEW.team, NEW.user, NEW.is_shown)"
_REFUSAL = f"""
CREATE TRIGGER {{name}}_refuses BEFORE INSERT ON {{name}} BEGIN
    SELECT RAISE(ABORT, '{POISON}') FROM faults WHERE is_poisoned AND NEW.id % 2 AND NEW.version % 5 = 0;
    SELECT RAISE(ABORT, '{PASSING_FAULT}') FROM faults WHERE NEW.version % 3 = unlucky;
END;
"""


def _row(version, team, user, is_shown):
    return None if version is None else Row(version, team, user, bool(is_shown))


def read_row(db, obj):
    found = db.execute(f"SELECT version, team, user, is_shown FROM {obj.name} WHERE id = ?", (obj.id,)).fetchone()
    return found and _row(*found)


def read_rows(db):
    return {Obj(name, id_): _row(*rest) for name in CLASSES for id_, *rest in db.execute(f"SELECT * FROM {name}")}


def write(db, obj, row):
    if row:
        columns = "version = ?2, team = ?3, user = ?4, is_shown = ?5"
        statement = f"INSERT INTO {obj.name} VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE SET {columns}"
        db.execute(statement, (obj.id, *row))
    elif not db.execute(f"DELETE FROM {obj.name} WHERE id = ?", (obj.id,)).rowcount:
        db.execute("INSERT INTO effects (name, id) VALUES (?, ?)", obj)


class Target:
    """For a receiver with no database it is in memory, has no foreign keys, and only handlers know of it."""

    def __init__(self, config, folder, old_rows):
        path = folder / "target.db"
        self.url = f"sqlite:///{path}" if "database" in config else None
        self.db = sqlite3.connect(path if self.url else ":memory:", isolation_level=None, check_same_thread=False)
        self.db.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL; BEGIN;" + _tables(config))
        for obj, row in old_rows.items():
            write(self.db, obj, row)
        self.db.executescript("BEGIN;" + _triggers(config) + "COMMIT")
        self._seen = 0
        self._backup = None

    def new_effects(self):
        found = self.db.execute("SELECT * FROM effects WHERE rowid > ? ORDER BY rowid", (self._seen,)).fetchall()
        self._seen += len(found)
        return [Change(Obj(name, id_), _row(*rest)) for name, id_, *rest in found]

    def set_faults(self, is_poisoned, unlucky):
        """Those of the classes that go to table(). Versions that leave `unlucky` when divided by 3 are refused."""
        self.db.execute("UPDATE faults SET is_poisoned = ?, unlucky = ?", (is_poisoned, unlucky))

    def back_up(self):
        self._backup = sqlite3.connect(":memory:"), self._seen
        self.db.backup(self._backup[0])

    def restore(self):
        copy, self._seen = self._backup
        copy.backup(self.db)

    def close(self):
        self.db.close()
        if self._backup:
            self._backup[0].close()


def _tables(config):
    script = "CREATE TABLE effects (name, id, version, team, user, is_shown);"
    script += "CREATE TABLE faults (is_poisoned, unlucky); INSERT INTO faults VALUES (0, NULL);"
    for name in CLASSES:
        keys = {
            field: f"REFERENCES {parent} ON DELETE {config.on_delete[name, field]}"
            for field, parent in config.references(name).items()
        }
        script += _TABLE.format(name=name, **{"team": "", "user": "", **keys})
    return script


def _triggers(config):
    logs = [_LOG.format(name=name, put=_PUT.format(name=name)) for name in CLASSES]
    return "".join([*logs, *(_REFUSAL.format(name=name) for name in config.tables)])
