"""Capture triggers for PostgreSQL. Each partition has its own, so that a write straight to one is seen too."""

import time
from collections.abc import Sequence
from itertools import cycle

from restante.connectors.capture import Capture, Step
from restante.connectors.postgres.connection import SPELLING, Locked, literal
from restante.connectors.postgres.reader import PostgresReader, whole_row
from restante.connectors.postgres.reflection import IN_SCHEMA
from restante.connectors.schema import BoundTable, listed
from restante.runtime.logs import log
from restante.runtime.sql_outbox import CHANNEL
from restante.topology.databases import quote
from restante.topology.errors import RestanteError

# The table's writers queue behind a request for its lock. The long wait outlasts transactions that always overlap.
_LOCK_MILLISECONDS = (200, 200, 200, 1000)
_PAUSE_SECONDS = 0.5  # in which they catch up
_QUIET_ATTEMPTS = 3
_PATIENCE_SECONDS = 60


class PostgresCapture(Capture):
    reader: PostgresReader

    def create_log(self, bounds: Sequence[BoundTable]) -> None:
        self.reader.run(
            f"CREATE TABLE IF NOT EXISTS {self.log} (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, "
            "nonce bigint NOT NULL DEFAULT random() * 4e18, label text NOT NULL, key text[] NOT NULL)"
        )

    def logged(self, bound: BoundTable) -> list[str]:
        columns = [bound.table.columns[name] for name in bound.key]
        # A char(n) loses its padding on the way to text, and would not be the key of its row without it.
        casts = [
            f"char({each.modifier - 4})" if each.base == "bpchar" and each.modifier > 0 else each.cast
            for each in columns
        ]
        return [f"key[{at + 1}]::{cast}" for at, cast in enumerate(casts)]

    def _function(self, bound: BoundTable) -> str:
        def insert(row: str) -> str:
            key = ", ".join(f"{row}.{quote(name)}::text" for name in bound.key)
            into = f"INSERT INTO {quote(self.reader.schema)}.{self.log} (label, key)"
            return f"{into} SELECT '{self.label(bound)}', ARRAY[{key}]"

        moved = f"{whole_row(listed(bound.key, 'OLD.'))} <> {whole_row(listed(bound.key, 'NEW.'))}"
        body = f"""BEGIN
            IF TG_OP = 'TRUNCATE' THEN
                EXECUTE {literal(insert("t") + " FROM ONLY ")} || TG_RELID::regclass || ' AS t';
            ELSIF TG_OP = 'DELETE' OR TG_OP = 'UPDATE' AND {moved} THEN {insert("OLD")};
            END IF;
            IF TG_OP IN ('INSERT', 'UPDATE') THEN {insert("NEW")}; END IF;
            NOTIFY {CHANNEL};
            RETURN NULL;
        END"""
        # It runs as its owner, so other roles need no right to the log. Their settings do not change a key's spelling.
        settings = "".join(f" SET {name} = {literal(value)}" for name, value in SPELLING.items())
        return (
            f"CREATE OR REPLACE FUNCTION {self.prefix(bound)}() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER "
            f"SET search_path = pg_catalog, pg_temp{settings} AS {literal(body)}; "
            f"REVOKE ALL ON FUNCTION {self.prefix(bound)}() FROM PUBLIC"
        )

    def triggers(self, bound: BoundTable) -> dict[str, list[str]]:
        events = {"rows": "AFTER INSERT OR UPDATE OR DELETE ON {} FOR EACH ROW", "all": "BEFORE TRUNCATE ON {}"}
        made: dict[str, list[str]] = {}
        for at, relation in enumerate(bound.table.partitions):
            for kind, event in events.items():
                name = f"{self.prefix(bound)}_{kind}{at}"
                made[name] = [
                    *[self._function(bound)] * (not made),
                    f"CREATE TRIGGER {name} {event.format(relation)} EXECUTE FUNCTION {self.prefix(bound)}()",
                    f"ALTER TABLE {relation} ENABLE ALWAYS TRIGGER {name}",  # also for a session that replicates
                ]
        return made

    def _functions(self) -> str:
        return f"pg_proc WHERE pronamespace = {IN_SCHEMA} AND starts_with(proname, '{self.log}')"

    def installed(self) -> set[str]:
        own = f"SELECT oid FROM {self._functions()}"
        query = f"SELECT tgname FROM pg_trigger WHERE tgenabled IN ('O', 'A') AND tgfoid IN ({own})"
        return {name for (name,) in self.reader.run(query, [self.reader.schema])}

    def removals(self) -> dict[str, Step]:
        run, schema = self.reader.run, [self.reader.schema]
        own = f"SELECT oid FROM {self._functions()}"
        query = f"SELECT tgname, tgrelid::regclass::text FROM pg_trigger WHERE tgfoid IN ({own}) ORDER BY tgrelid"
        steps = {name: Step(table, [f"DROP TRIGGER {quote(name)} ON {table}"]) for name, table in run(query, schema)}
        for (name,) in run(f"SELECT proname FROM {self._functions()}", schema):
            steps[name] = Step(self.log, [f"DROP FUNCTION {quote(name)}() CASCADE"])
        return steps

    def apply(self, steps: Sequence[Step]) -> None:
        """A transaction for each. One that locked several tables would hold up their writers while it waited for the
        last, and could deadlock with them."""
        for step in steps:
            self._take_when_free(step)

    def _take_when_free(self, step: Step) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for attempt, milliseconds in enumerate(cycle(_LOCK_MILLISECONDS), 1):
            try:
                with self.reader.writing():
                    self.reader.run(f"SET LOCAL lock_timeout = {milliseconds}")
                    return self._take(step)
            except Locked:
                if time.monotonic() > deadline:
                    raise RestanteError(
                        f"The triggers on {step.table!r} could not be changed in {_PATIENCE_SECONDS} s without holding "
                        "up its users: it always had a long transaction open. End that, or choose a quieter time, "
                        "and run this command again."
                    ) from None
                if attempt == _QUIET_ATTEMPTS:
                    log.warning("Waiting for the open transactions on %r to end, to change its triggers.", step.table)
                time.sleep(_PAUSE_SECONDS)
