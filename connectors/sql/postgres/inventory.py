"""Names what a PostgreSQL database has beside the rows of its tables."""

from restante.connectors.sql.postgres.scope import USERS_SCHEMAS, Run, Scope, not_of_extension
from restante.connectors.sql.schema import LOG, OWN_TABLE


def uncopied(run: Run, scope: Scope) -> list[str]:
    query = f"""
    SELECT format('the schema %I (%s table%s)', nspname, count(*), CASE WHEN count(*) > 1 THEN 's' END)
    FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
    WHERE n.oid IN ({USERS_SCHEMAS} EXCEPT {scope.schemas}) AND relkind IN ('r', 'p') AND NOT relispartition
    AND relname !~ '^({OWN_TABLE.pattern})$' GROUP BY nspname
    UNION ALL SELECT format(CASE relkind WHEN 'm' THEN 'the rows of the materialized view %s, which REFRESH computes'
        WHEN 'f' THEN 'the foreign table %s' ELSE 'the table %s of an extension' END, oid::regclass)
    FROM pg_class WHERE relnamespace IN ({scope.schemas}) AND NOT relispartition
    AND (relkind IN ('m', 'f') OR relkind IN ('r', 'p') AND NOT {not_of_extension("pg_class", "oid")})
    UNION ALL SELECT format('%s large object%s', count(*), CASE WHEN count(*) > 1 THEN 's' END)
    FROM pg_largeobject_metadata HAVING count(*) > 0"""
    return [text for (text,) in run(query, [])]


def objects(scope: Scope) -> str:
    """SQL for the catalogue and oid of all that the schemas hold, and of what the database holds outside any."""
    unplaced = ("pg_event_trigger", "pg_publication", "pg_foreign_server", "pg_cast", "pg_default_acl", "pg_language")
    others = " ".join(f"UNION ALL SELECT tableoid, oid FROM {name} WHERE {scope.is_all}" for name in unplaced)
    return f"""
    SELECT classid, objid FROM (
        SELECT classid, objid FROM pg_depend
        WHERE refclassid = 'pg_namespace'::regclass AND refobjid IN ({scope.schemas}) AND deptype = 'n' {others}
    ) AS each (classid, objid)
    WHERE objid >= 16384 AND NOT EXISTS (
        SELECT FROM pg_depend d WHERE (d.classid, d.objid) = (each.classid, each.objid) AND d.objsubid = 0
        AND deptype IN ('e', 'i'))"""


def beside_tables(run: Run, scope: Scope) -> list[str]:
    tables = f"SELECT oid FROM pg_class WHERE relnamespace IN ({scope.schemas}) AND relkind IN ('r', 'p')"
    query = f"""
    SELECT pg_describe_object(classid, objid, 0) FROM ({objects(scope)}
        UNION ALL SELECT tableoid, oid FROM pg_trigger WHERE tgrelid IN ({tables}) AND NOT tgisinternal
        UNION ALL SELECT tableoid, oid FROM pg_policy WHERE polrelid IN ({tables})
        UNION ALL SELECT tableoid, oid FROM pg_rewrite WHERE ev_class IN ({tables})
        UNION ALL SELECT tableoid, oid FROM pg_constraint WHERE conrelid IN ({tables})
            AND pg_get_constraintdef(oid) ~ '^FOREIGN.*, PERIOD |NOT ENFORCED$|^CHECK.*NOT VALID$'
    ) AS each WHERE objid NOT IN ({tables})
    UNION ALL SELECT 'the row security of ' || oid::regclass FROM pg_class WHERE oid IN ({tables}) AND relrowsecurity
    UNION ALL SELECT DISTINCT 'the comments in ' || objoid::regclass FROM pg_description
    WHERE classoid = 'pg_class'::regclass AND objoid IN ({tables})"""
    return [
        text for (text,) in run(f"SELECT * FROM ({query}) AS each (text) WHERE text !~ '{LOG}|restante_outbox'", [])
    ]
