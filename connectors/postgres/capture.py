"""Capture triggers for PostgreSQL. Each partition has its own, so that a write straight to one is seen too."""

from collections.abc import Sequence

from restante.connectors.capture import Capture
from restante.connectors.postgres.connection import SPELLING, literal
from restante.connectors.postgres.reader import PostgresReader, whole_row
from restante.connectors.postgres.reflection import IN_SCHEMA
from restante.connectors.schema import BoundTable, listed
from restante.runtime.sql_outbox import CHANNEL
from restante.topology.databases import quote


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
        def log(row: str) -> str:
            key = ", ".join(f"{row}.{quote(name)}::text" for name in bound.key)
            into = f"INSERT INTO {quote(self.reader.schema)}.{self.log} (label, key)"
            return f"{into} SELECT '{self.label(bound)}', ARRAY[{key}]"

        moved = f"{whole_row(listed(bound.key, 'OLD.'))} <> {whole_row(listed(bound.key, 'NEW.'))}"
        body = f"""BEGIN
            IF TG_OP = 'TRUNCATE' THEN
                EXECUTE {literal(log("t") + " FROM ONLY ")} || TG_RELID::regclass || ' AS t';
            ELSIF TG_OP = 'DELETE' OR TG_OP = 'UPDATE' AND {moved} THEN {log("OLD")};
            END IF;
            IF TG_OP IN ('INSERT', 'UPDATE') THEN {log("NEW")}; END IF;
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

    def drop(self, keep: Sequence[str]) -> None:
        for (name,) in self.reader.run(f"SELECT proname FROM {self._functions()}", [self.reader.schema]):
            if name not in keep:
                self.reader.run(f"DROP FUNCTION {quote(name)}() CASCADE")
