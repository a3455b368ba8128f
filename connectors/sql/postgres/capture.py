"""Capture triggers for PostgreSQL. Each partition has its own, so that a write straight to one is seen too.

Nothing depends on them, and they on no column, so they stand in no migration's way. A function's text has the names of
the key and the log, and tries them in a block that writes nothing, and so costs no transaction id.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.capture.base import (
    ADDED,
    ANY_ROW,
    LABEL_LENGTH,
    ROWS_A_PAGE,
    ROWS_A_ROUND,
    Entry,
    LogBatch,
    LogPosition,
    TriggerStep,
    label_of,
)
from restante.connectors.sql.outbox.tables import positions_ddl
from restante.connectors.sql.postgres.connection import SPELLING
from restante.connectors.sql.postgres.keys import key_casts, logged_text
from restante.connectors.sql.postgres.locking import LockingCapture
from restante.connectors.sql.postgres.publications import publications_of, published
from restante.connectors.sql.postgres.quoting import literal
from restante.connectors.sql.reader import Altered, SqlReader, prefix_of
from restante.connectors.sql.schema import LOG, Version, tag
from restante.connectors.sql.spool import Spool
from restante.connectors.sql.table_reader import TableReader
from restante.runtime.publishing.sql_outbox import POSITIONS
from restante.topology.databases import quote

# Not a sequence: that would change what lastval() gives the application. Rows of one instant differ in their nonce.
_NEXT_ID = "date_part('epoch', clock_timestamp()) * 1e6"
_NONCE = "uuid_hash_extended(gen_random_uuid(), 0)"  # random() would repeat after the application's setseed()
_MOST_ROWS_TO_INDEX = 100_000  # while every captured write waits
_EVENTS = {"rows": "AFTER INSERT OR UPDATE OR DELETE ON {} FOR EACH ROW", "all": "BEFORE TRUNCATE ON {}"}
_SEQUENCED_KEY = """SELECT conname FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid
    WHERE conrelid = to_regclass($1) AND contype = 'p' AND attidentity <> ''"""


class _Function(NamedTuple):
    sql: str
    body: str
    version: str


class _Trigger(NamedTuple):
    relation: int
    name: str
    table: str
    function: str
    argument: str
    enabled: str
    version: str


class TriggerCapture(LockingCapture):
    subject = "triggers on"

    def __init__(self, reader: SqlReader, name: str) -> None:
        super().__init__(reader, name)
        self._taken = Spool[list[tuple[int, int]]]()  # by `take_all`

    @staticmethod
    def names(reader: SqlReader) -> list[str]:
        named = "SELECT relname FROM pg_class UNION SELECT proname FROM pg_proc"
        query = f"SELECT DISTINCT substring(relname FROM '^{LOG}') FROM ({named}) AS each WHERE relname ~ '^{LOG}'"
        return sorted(name for (name,) in reader.run(query))

    def is_installed(self) -> bool:
        return self.find_log() or bool(self._functions())

    def provide_log(self) -> None:
        if not (self.find_log() and self.schema in self.reader.homes_of(POSITIONS)):
            tables = [
                positions_ddl(prefix_of(self.schema)),
                f"CREATE TABLE IF NOT EXISTS {self.log.table} (id bigint DEFAULT {_NEXT_ID}, nonce bigint "
                f"DEFAULT {_NONCE}, label text NOT NULL, key text[] NOT NULL, PRIMARY KEY (id, nonce))",
            ]
            with self.reader.writing():
                self.reader.run("; ".join([*tables, self.voiding("%")]))
                for (publication,) in self.reader.run(publications_of(self.name)):
                    raise published(self.reader.database, publication, tables)
        self._give_up_sequence()

    def _give_up_sequence(self) -> None:
        """Upgrades a log of release 0.1. A long one is left for a later start, and a published one stays as it is."""
        for (key,) in self.reader.run(_SEQUENCED_KEY, [self.log.table]):
            is_long = self.reader.run(f"SELECT FROM {self.log.table} OFFSET {_MOST_ROWS_TO_INDEX} LIMIT 1")
            if not (is_long or self.reader.run(publications_of(self.name))):
                changes = [
                    f"DROP CONSTRAINT {quote(key)}, ADD PRIMARY KEY (id, nonce), ALTER id DROP IDENTITY",
                    f"ALTER id SET DEFAULT {_NEXT_ID}, ALTER nonce SET DEFAULT {_NONCE}",
                ]
                self.apply([TriggerStep(self.name, [f"ALTER TABLE {self.log.table} {each}" for each in changes])])

    def _log_state(self) -> tuple[int, str]:
        """The log's oid, and a version that changes with its name and with the rights to it."""
        rows = self.reader.run(
            "SELECT c.oid, c.xmin || ' ' || n.xmin FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace "
            "WHERE (nspname, relname) = ($1::text, $2::text)",
            [self.schema, self.name],
        )
        if not rows:
            raise Altered(f"The table {self.name} of {self.reader.database} has been moved or dropped.")
        ((oid, version),) = rows
        return oid, version

    def _body(self, bound: BoundTable, log_oid: int, log_version: str) -> str:
        def key(row: str) -> str:
            texts = (logged_text(f"{row}.{quote(name)}", bound.table.columns[name]) for name in bound.key)
            return f"ARRAY[{', '.join(texts)}]"

        insert, label = f"INSERT INTO {self.log.table} (label, key) VALUES", label_of(bound)
        return f"""
            -- {log_version}
            DECLARE old_key text[]; new_key text[]; has_log bool := false; has_keys bool := false;
            BEGIN
                BEGIN
                    LOCK {self.log.table} IN ROW EXCLUSIVE MODE;
                    has_log := to_regclass({literal(self.log.table)}) = {log_oid}
                        AND has_table_privilege({log_oid}, 'INSERT') AND NOT row_security_active({log_oid});
                    IF TG_OP IN ('UPDATE', 'DELETE') THEN old_key := {key("OLD")}; END IF;
                    IF TG_OP IN ('UPDATE', 'INSERT') THEN new_key := {key("NEW")}; END IF;
                    has_keys := TG_OP <> 'TRUNCATE';
                EXCEPTION WHEN syntax_error_or_access_rule_violation OR invalid_schema_name OR data_exception THEN NULL;
                END;
                IF NOT has_log THEN RETURN NULL; END IF;
                IF NOT has_keys THEN {insert} ('{label}{ANY_ROW}', '{{}}'); RETURN NULL; END IF;
                IF old_key IS NOT NULL THEN {insert} ('{label}', old_key); END IF;
                IF new_key IS NOT NULL AND new_key IS DISTINCT FROM old_key THEN
                    {insert} ('{label}{ADDED}', new_key);
                END IF;
                RETURN NULL;
            END"""

    def _functions(self) -> dict[int, _Function]:
        query = """
            SELECT p.oid, nspname, proname, prosrc, p.xmin::text
            FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
            WHERE starts_with(proname, $1) AND ($2 OR nspname = $3::text) ORDER BY p.oid"""
        rows = self.reader.run(query, [self.name, self.reader.database.all_schemas, self.schema])
        return {oid: _Function(prefix_of(schema) + name, *rest) for oid, schema, name, *rest in rows}

    def _triggers(self, functions: dict[int, _Function]) -> dict[tuple[int, str], _Trigger]:
        query = """
            SELECT tgrelid, tgname, tgrelid::regclass::text, tgfoid, encode(tgargs, 'escape'), tgenabled,
                oid || ' ' || xmin
            FROM pg_trigger WHERE tgfoid = ANY ($1::oid[]) ORDER BY 1, 2"""
        return {
            (relation, name): _Trigger(relation, name, table, functions[oid].sql, argument[:LABEL_LENGTH], *rest)
            for relation, name, table, oid, argument, *rest in self.reader.run(query, [list(functions)])
        }

    def steps(self, bounds: Sequence[BoundTable]) -> list[TriggerStep]:
        functions = self._functions()
        bodies, triggers, steps = {each.sql: each.body for each in functions.values()}, self._triggers(functions), []
        firing = defaultdict(list)
        for trigger in triggers.values():
            if trigger.enabled in "OA":
                firing[trigger.name[len(self.name) + 1 :][:LABEL_LENGTH]].append(trigger.relation)
        log_state = self._log_state() if bounds else (0, "")
        for bound in bounds:
            name, body = f"{self.name}_{label_of(bound)}", self._body(bound, *log_state)
            function, own = prefix_of(self.schema) + name, []
            if bodies.pop(function, None) != body:
                own.append(_creating(function, body))
            # A transaction may still be running an older text. Replacing the trigger waits for it to end, and the
            # argument says that this was done.
            wanted = (function, tag(body), "A")  # always: also for a session that replicates
            for store, oid in bound.table.stores.items():
                found = [triggers.pop((oid, f"{name}_{kind}"), None) for kind in _EVENTS]
                if not all(each and (each.function, each.argument, each.enabled) == wanted for each in found):
                    own.append([statement for kind in _EVENTS for statement in _attaching(name, kind, store, wanted)])
            if own and sorted(firing[label_of(bound)]) != sorted([*bound.table.stores.values()] * len(_EVENTS)):
                own[0].append(self.voiding(label_of(bound)))
            steps += [TriggerStep(bound.table.name, statements) for statements in own]
        drops = [
            (each.table, f"DROP TRIGGER IF EXISTS {quote(each.name)} ON {each.table}") for each in triggers.values()
        ]
        drops += [(self.name, f"DROP FUNCTION IF EXISTS {function}()") for function in bodies]
        return steps + [TriggerStep(table, [statement], is_needed=False) for table, statement in drops]

    def versions(self, bounds: Sequence[BoundTable]) -> dict[str, Version]:
        functions, parts = self._functions(), defaultdict(list)
        versions = {each.sql: each.version for each in functions.values()}
        for trigger in self._triggers(functions).values():
            parts[trigger.name.rpartition("_")[0]].append((trigger.version, versions[trigger.function]))
        return {
            bound.table.name: replace(
                bound.table.version, shape=tag(bound.table.version.shape, parts[f"{self.name}_{label_of(bound)}"])
            )
            for bound in bounds
        }

    def start(self, position: LogPosition) -> None:
        if position.serial is None:
            position.serial, position.taken = self.log.position(), []
        self.confirm(position)

    def has_news(self, position: LogPosition) -> bool:
        return bool(self.reader.peek(f"SELECT FROM {self.log.table} ORDER BY id LIMIT 1"))

    def take(self, position: LogPosition, skipping: Collection[str]) -> LogBatch:
        self.log.check(position.serial or 0)
        entries = self._entries(f"left(label, {LABEL_LENGTH}) <> ALL ($1::text[])", [list(skipping)], ROWS_A_ROUND)
        return LogBatch(entries, has_more=len(entries) == ROWS_A_ROUND)

    def _entries(self, condition: str, parameters: Sequence[object], most: int) -> list[Entry]:
        query = f"SELECT id, nonce, label FROM {self.log.table} WHERE {condition} ORDER BY id, nonce LIMIT {most}"
        return [Entry(*row) for row in self.reader.run(query, parameters)]

    def take_all(self, position: LogPosition) -> Iterator[LogBatch]:
        self.log.check(position.serial or 0)
        self._taken.clear()
        condition = "true"
        while entries := self._entries(condition, (), ROWS_A_PAGE):
            self._taken.add([(entry.id, entry.nonce) for entry in entries])
            yield LogBatch(entries)
            if len(entries) < ROWS_A_PAGE:
                return
            condition = f"(id, nonce) > ({entries[-1].id}, {entries[-1].nonce})"

    def pass_all(self, position: LogPosition) -> Iterator[None]:
        for taken in self._taken.pages():
            position.serial, position.taken = (position.serial or 0) + 1, taken
            yield
        self._taken.clear()

    def key_source(self, table: TableReader, entries: Sequence[Entry], marks: Collection[str]) -> tuple[list[str], str]:
        first, last = entries[0], entries[-1]
        labels = ", ".join(f"'{label_of(table.bound)}{mark}'" for mark in marks)
        return [f"key[{at}]::{cast}" for at, cast in enumerate(key_casts(table.bound), 1)], (
            f"FROM {self.log.table} WHERE (id, nonce) >= ({first.id}, {first.nonce}) "
            f"AND (id, nonce) <= ({last.id}, {last.nonce}) AND label IN ({labels}) ORDER BY id"
        )

    def advance(self, position: LogPosition, entries: Sequence[Entry]) -> None:
        position.serial, position.taken = (position.serial or 0) + 1, [(entry.id, entry.nonce) for entry in entries]

    def confirm(self, position: LogPosition) -> None:
        self.log.confirm(position.serial or 0, position.taken)

    def is_read_up_to(self, position: LogPosition, id_: int) -> bool:
        return self.reader.is_empty(f"{self.log.table} WHERE id <= {id_}")

    def note(self, label: str) -> None:
        with self.reader.writing():
            self.reader.run(f"INSERT INTO {self.log.table} (label, key) VALUES ($1, '{{}}')", [label])


def _creating(function: str, body: str) -> list[str]:
    """It runs as its owner, so other roles need no right to the log. Their settings do not change a key's spelling."""
    settings = "".join(f" SET {name} = {literal(value)}" for name, value in SPELLING.items())
    return [
        f"CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER "
        f"SET search_path = pg_catalog, pg_temp{settings} AS {literal(body)}",
        f"REVOKE ALL ON FUNCTION {function}() FROM PUBLIC",
    ]


def _attaching(name: str, kind: str, store: str, wanted: tuple[str, str, str]) -> list[str]:
    function, argument, _ = wanted
    return [
        f"CREATE OR REPLACE TRIGGER {name}_{kind} {_EVENTS[kind].format(store)} EXECUTE FUNCTION "
        f"{function}('{argument}')",
        f"ALTER TABLE {store} ENABLE ALWAYS TRIGGER {name}_{kind}",
    ]
