"""The statements that make a PostgreSQL database's objects again, as that server spells them.

pg_dump is not used: it may be missing or older than the server, it cannot make just what a migration has added, and
behind a pooler it leaves its settings on the application's connections.

Names are relative to the search_path. Each query takes oids, and gives an object's oid, a title, its statement, and a
plainer one or NULL. A title that begins with ! is of something that a table must not be without.
"""

from restante.connectors.sql.postgres.scope import not_of_extension

_GIVEN = "= ANY ($1::oid[])"
_MAIN = "coalesce((current_schemas(false))[1], '')"


def _own(catalogue: str) -> str:
    return f"{catalogue}.oid {_GIVEN} AND {not_of_extension(catalogue, f'{catalogue}.oid')}"


def _relative(schema: str, name: str) -> str:
    prefix = f"(SELECT quote_ident(nspname) || '.' FROM pg_namespace WHERE oid = {schema} AND nspname <> {_MAIN})"
    return f"concat({prefix}, quote_ident({name}))"


def _options(array: str) -> str:
    return f"""(SELECT ' WITH (' || string_agg(format('%s = %L', option_name, option_value), ', ') || ')'
        FROM pg_options_to_table({array}))"""


_COLLATE = "CASE WHEN attcollation <> typcollation THEN 'COLLATE ' || attcollation::regcollation END"
_NUMBERS = """format('INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s%s', seqincrement, seqmin, seqmax, seqstart,
    seqcache, CASE WHEN seqcycle THEN ' CYCLE' END)"""
_ATTRIBUTES = """pg_attribute JOIN pg_type ON pg_type.oid = atttypid AND attnum > 0 AND NOT attisdropped
    LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)"""
_PLAIN_COLUMN = f"concat_ws(' ', quote_ident(attname), format_type(atttypid, atttypmod), {_COLLATE})"


def _column(*, names_sequence: bool) -> str:
    named = "'SEQUENCE NAME ' || seqrelid::regclass || ' '" if names_sequence else "''"
    return f"""concat_ws(' ', {_PLAIN_COLUMN},
        (SELECT format('GENERATED %s AS IDENTITY (%s%s)', CASE attidentity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END,
                {named}, {_NUMBERS})
            FROM pg_depend JOIN pg_sequence ON seqrelid = objid WHERE deptype = 'i' AND classid = 'pg_class'::regclass
            AND (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum)),
        CASE WHEN attgenerated <> '' THEN format('GENERATED ALWAYS AS (%s) %s', pg_get_expr(adbin, adrelid),
            CASE attgenerated WHEN 's' THEN 'STORED' ELSE 'VIRTUAL' END) END,
        CASE WHEN attnotnull THEN 'NOT NULL' END)"""


def _table(*, names_sequences: bool) -> str:
    return f"""concat('CREATE ', CASE relpersistence WHEN 'u' THEN 'UNLOGGED ' END, 'TABLE ', pg_class.oid::regclass,
        CASE WHEN relispartition THEN concat(' PARTITION OF ', parents, ' ', pg_get_expr(relpartbound, pg_class.oid))
        ELSE concat(' (', (SELECT string_agg({_column(names_sequence=names_sequences)}, ', ' ORDER BY attnum)
            FROM {_ATTRIBUTES} WHERE attrelid = pg_class.oid AND attislocal), ')', ' INHERITS (' || parents || ')') END,
        ' PARTITION BY ' || pg_get_partkeydef(pg_class.oid), {_options("reloptions")})"""


_SCHEMAS = f"""
SELECT oid, 'the schema ' || quote_ident(nspname), 'CREATE SCHEMA ' || quote_ident(nspname), NULL FROM pg_namespace
WHERE {_own("pg_namespace")} AND nspname <> {_MAIN}"""

_EXTENSIONS = f"""
SELECT pg_extension.oid, 'the extension ' || extname, concat('CREATE EXTENSION IF NOT EXISTS ', quote_ident(extname),
    CASE WHEN nspname IN ('public', 'pg_catalog') OR nspname <> {_MAIN} THEN ' SCHEMA ' || quote_ident(nspname) END),
    NULL
FROM pg_extension JOIN pg_namespace ON pg_namespace.oid = extnamespace WHERE pg_extension.oid {_GIVEN}"""

_COLLATIONS = f"""
SELECT oid, 'the collation ' || oid::regcollation, format('CREATE COLLATION %s (%s, deterministic = %s%s)',
    oid::regcollation,
    CASE collprovider WHEN 'c' THEN format('lc_collate = %L, lc_ctype = %L', collcollate, collctype)
    ELSE format('provider = %s, locale = %L', CASE collprovider WHEN 'i' THEN 'icu' ELSE 'builtin' END,
        coalesce(described ->> 'colllocale', described ->> 'colliculocale', collcollate)) END,
    collisdeterministic::text, ', rules = ' || quote_literal(described ->> 'collicurules')), NULL
FROM pg_collation, to_jsonb(pg_collation) AS described WHERE {_own("pg_collation")}"""

_TYPES = f"""
SELECT own.oid, CASE typtype WHEN 'd' THEN 'the domain ' ELSE 'the type ' END || own.oid::regtype, CASE typtype
    WHEN 'e' THEN format('CREATE TYPE %s AS ENUM (%s)', own.oid::regtype,
        (SELECT string_agg(quote_literal(enumlabel), ', ' ORDER BY enumsortorder) FROM pg_enum
            WHERE enumtypid = own.oid))
    WHEN 'd' THEN concat_ws(' ', 'CREATE DOMAIN', own.oid::regtype, 'AS', format_type(typbasetype, typtypmod),
        (SELECT 'COLLATE ' || own.typcollation::regcollation FROM pg_type base
            WHERE base.oid = own.typbasetype AND base.typcollation <> own.typcollation),
        'DEFAULT ' || pg_get_expr(typdefaultbin, 0), CASE WHEN typnotnull THEN 'NOT NULL' END)
    WHEN 'c' THEN format('CREATE TYPE %s AS (%s)', own.oid::regtype,
        (SELECT string_agg({_PLAIN_COLUMN}, ', ' ORDER BY attnum) FROM {_ATTRIBUTES} WHERE attrelid = own.typrelid))
    ELSE (SELECT format('CREATE TYPE %s AS RANGE (subtype = %s, multirange_type_name = %s%s%s)', own.oid::regtype,
            rngsubtype::regtype, rngmultitypid::regtype, ', subtype_diff = ' || nullif(rngsubdiff::oid, 0)::regproc,
            ', collation = ' || nullif(nullif(rngcollation, 0), 100)::regcollation)
        FROM pg_range JOIN pg_opclass ON pg_opclass.oid = rngsubopc AND opcdefault
        WHERE rngtypid = own.oid AND rngcanonical::oid = 0)
    END, NULL
FROM pg_type AS own WHERE own.oid {_GIVEN} AND {not_of_extension("pg_type", "own.oid")}
AND (typtype IN ('e', 'd', 'r') OR (SELECT relkind FROM pg_class WHERE oid = typrelid) = 'c')"""

_FUNCTIONS = f"""
SELECT oid, 'the function ' || oid::regprocedure,
    format('CREATE %s %s%s', kind, {_relative("pronamespace", "proname")}, substr(pg_get_functiondef(oid),
        length(format('CREATE OR REPLACE %s %s.%I', kind, pronamespace::regnamespace, proname)) + 1)), NULL
FROM pg_proc, LATERAL (SELECT CASE prokind WHEN 'p' THEN 'PROCEDURE' ELSE 'FUNCTION' END) AS each (kind)
WHERE {_own("pg_proc")} AND prokind <> 'a'
AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_proc'::regclass, oid, 'i'))"""

_AGGREGATES = f"""
SELECT oid, 'the aggregate ' || oid::regprocedure, format('CREATE AGGREGATE %s(%s) (%s)',
    {_relative("pronamespace", "proname")},
    coalesce(nullif(pg_get_function_arguments(oid), ''), '*'), concat_ws(', ', 'sfunc = ' || aggtransfn,
        'stype = ' || aggtranstype::regtype, 'initcond = ' || quote_literal(agginitval),
        'finalfunc = ' || nullif(aggfinalfn::oid, 0)::regproc,
        'combinefunc = ' || nullif(aggcombinefn::oid, 0)::regproc,
        CASE proparallel WHEN 's' THEN 'parallel = safe' WHEN 'r' THEN 'parallel = restricted' END)), NULL
FROM pg_proc JOIN pg_aggregate ON aggfnoid = oid WHERE {_own("pg_proc")} AND aggkind = 'n' AND NOT aggfinalextra
AND aggfinalmodify = 'r' AND (aggserialfn::oid, aggmtransfn::oid, aggsortop, aggtransspace) = (0, 0, 0, 0)"""

_SEQUENCES = f"""
SELECT oid, 'the sequence ' || oid::regclass, format('CREATE %sSEQUENCE %s AS %s %s',
    CASE relpersistence WHEN 'u' THEN 'UNLOGGED ' END, oid::regclass, seqtypid::regtype, {_NUMBERS}), NULL
FROM pg_class JOIN pg_sequence ON seqrelid = oid WHERE {_own("pg_class")}
AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_class'::regclass, oid, 'i'))"""

_TABLES = f"""
SELECT oid, '!the table ' || oid::regclass, {_table(names_sequences=True)}, {_table(names_sequences=False)}
FROM pg_class, LATERAL (SELECT string_agg(inhparent::regclass::text, ', ' ORDER BY inhseqno) FROM pg_inherits
    WHERE inhrelid = pg_class.oid) AS each (parents)
WHERE oid {_GIVEN} AND relkind IN ('r', 'p')"""

# For a table's oid, a column's name, and how the statement begins.
NEW_COLUMN = f"""
SELECT attnum, start || {_column(names_sequence=False)}
    || coalesce(CASE attgenerated WHEN '' THEN ' DEFAULT ' || pg_get_expr(adbin, adrelid) END, ''),
    start || {_PLAIN_COLUMN}
FROM {_ATTRIBUTES}, concat($3::text, ' ') AS start WHERE attrelid = $1::oid AND attname = $2::text"""

_COLUMN_DETAILS = f"""
SELECT coalesce(oid, attrelid), format('the %s of %s.%I', what, attrelid::regclass, attname),
    format('ALTER TABLE ONLY %s ALTER %I SET %s', attrelid::regclass, attname, setting), NULL
FROM (SELECT pg_attribute.*, pg_attrdef.oid AS default_oid, adbin, typstorage FROM {_ATTRIBUTES}) AS each,
    LATERAL (VALUES
    (default_oid, 'default', CASE attgenerated WHEN '' THEN 'DEFAULT ' || pg_get_expr(adbin, attrelid) END),
    (NULL, 'NOT NULL', CASE WHEN attnotnull AND NOT attislocal THEN 'NOT NULL' END),
    (NULL, 'storage', 'STORAGE ' || CASE nullif(attstorage, typstorage)
        WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN' WHEN 'x' THEN 'EXTENDED' END),
    (NULL, 'compression', 'COMPRESSION ' || CASE attcompression WHEN 'p' THEN 'pglz' WHEN 'l' THEN 'lz4' END),
    (NULL, 'statistics target', 'STATISTICS ' || nullif(attstattarget, -1)),
    (NULL, 'estimates', (SELECT '(' || string_agg(option, ', ') || ')' FROM unnest(attoptions) AS option
        WHERE starts_with(option, 'n_distinct')))
) AS details (oid, what, setting)
WHERE attrelid {_GIVEN} AND setting IS NOT NULL
AND (SELECT relkind FROM pg_class WHERE pg_class.oid = attrelid) IN ('r', 'p', 'v')"""


def _constraints(condition: str) -> str:
    return f"""
    SELECT oid, format('%sthe constraint %I of %s', CASE WHEN contype IN ('p', 'u', 'f') THEN '!' END, conname, owner),
        format('ALTER %s ADD CONSTRAINT %I %s', owner, conname, definition),
        format('ALTER %s ADD %s', owner, definition)
    FROM pg_constraint, pg_get_constraintdef(oid) AS definition, LATERAL (SELECT CASE conrelid
        WHEN 0 THEN 'domain ' || contypid::regtype ELSE 'table ' || conrelid::regclass END) AS each (owner)
    WHERE oid {_GIVEN} AND {condition} AND conparentid = 0 AND conislocal
    AND {not_of_extension("pg_type", "contypid")}"""


_INDEXES = f"""
SELECT oid, 'the index ' || oid::regclass, definition,
    replace(definition, ' INDEX ' || quote_ident(relname) || ' ON ', ' INDEX ON ')
FROM pg_index JOIN pg_class ON oid = indexrelid,
    replace(pg_get_indexdef(oid, 0, true), ' ON ONLY ', ' ON ') AS definition
WHERE oid {_GIVEN} AND NOT relispartition AND (indisvalid OR relkind = 'I')
AND NOT EXISTS (SELECT FROM pg_constraint WHERE conindid = indexrelid AND contype IN ('p', 'u', 'x'))"""

_VIEWS = f"""
SELECT oid, 'the view ' || oid::regclass, concat('CREATE ', CASE relkind WHEN 'm' THEN 'MATERIALIZED ' END, 'VIEW ',
    oid::regclass, {_options("reloptions")}, ' AS ', rtrim(pg_get_viewdef(oid), ';'),
    CASE relkind WHEN 'm' THEN ' WITH NO DATA' END), NULL
FROM pg_class WHERE {_own("pg_class")} AND relkind IN ('v', 'm')"""

IDENTITY = "the replica identity of"
_TABLE_DETAILS = f"""
SELECT oid, format(title, oid::regclass), format('ALTER TABLE %s %s', oid::regclass, setting), NULL FROM pg_class,
    LATERAL (VALUES
    ('!the row security of %s', CASE WHEN relrowsecurity THEN 'ENABLE ROW LEVEL SECURITY' END),
    ('!the forced row security of %s', CASE WHEN relforcerowsecurity THEN 'FORCE ROW LEVEL SECURITY' END),
    ('{IDENTITY} %s', 'REPLICA IDENTITY ' || CASE relreplident WHEN 'f' THEN 'FULL' WHEN 'n' THEN 'NOTHING'
        WHEN 'i' THEN (SELECT 'USING INDEX ' || quote_ident(relname) FROM pg_index
            JOIN pg_class own ON own.oid = indexrelid
            WHERE indrelid = pg_class.oid AND indisreplident) END),
    ('the clustering of %s', (SELECT 'CLUSTER ON ' || quote_ident(relname) FROM pg_index
        JOIN pg_class own ON own.oid = indexrelid
        WHERE indrelid = pg_class.oid AND indisclustered)),
    ('the tablespace of %s', (SELECT 'SET TABLESPACE ' || quote_ident(spcname) FROM pg_tablespace
        WHERE oid = reltablespace)),
    ('the type of %s', 'OF ' || nullif(reloftype, 0)::regtype)
) AS details (title, setting) WHERE oid {_GIVEN} AND relkind IN ('r', 'p') AND setting IS NOT NULL"""

_OWNED_SEQUENCES = f"""
SELECT objid, 'the owning column of ' || objid::regclass,
    format('ALTER SEQUENCE %s OWNED BY %s.%I', objid::regclass, refobjid::regclass, attname), NULL
FROM pg_depend JOIN pg_sequence ON seqrelid = objid JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
WHERE objid {_GIVEN} AND (classid, refclassid, deptype) = ('pg_class'::regclass, 'pg_class'::regclass, 'a')"""

_POLICIES = f"""
SELECT oid, format('%sthe policy %I on %s', CASE WHEN NOT polpermissive THEN '!' END, polname, polrelid::regclass),
    concat('CREATE POLICY ', quote_ident(polname), ' ON ', polrelid::regclass,
        CASE WHEN NOT polpermissive THEN ' AS RESTRICTIVE' END,
        ' FOR ', CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE'
            WHEN 'd' THEN 'DELETE' ELSE 'ALL' END,
        ' TO ', (SELECT string_agg(coalesce(nullif(role, 0)::regrole::text, 'PUBLIC'), ', ')
            FROM unnest(polroles) AS role),
        ' USING (' || pg_get_expr(polqual, polrelid) || ')',
        ' WITH CHECK (' || pg_get_expr(polwithcheck, polrelid) || ')'), NULL
FROM pg_policy WHERE oid {_GIVEN}"""

_STATISTICS = f"""
SELECT oid, 'the statistics ' || name, 'CREATE STATISTICS ' || name || substr(pg_get_statisticsobjdef(oid),
    length(format('CREATE STATISTICS %s.%I', stxnamespace::regnamespace, stxname)) + 1), NULL
FROM pg_statistic_ext, LATERAL (SELECT {_relative("stxnamespace", "stxname")}) AS each (name) WHERE oid {_GIVEN}"""

_REACTIONS = f"""
SELECT oid, format('the %s %I on %s', kind, name, relation::regclass), concat(rtrim(definition, ';'),
    '; ALTER TABLE ' || relation::regclass || CASE mode WHEN 'D' THEN ' DISABLE ' WHEN 'R' THEN ' ENABLE REPLICA '
    WHEN 'A' THEN ' ENABLE ALWAYS ' END || kind || ' ' || quote_ident(name)), NULL
FROM (SELECT oid, 'trigger', tgname, tgrelid, pg_get_triggerdef(oid, true), tgenabled FROM pg_trigger
        WHERE oid {_GIVEN} AND NOT tgisinternal AND tgparentid = 0
    UNION ALL SELECT oid, 'rule', rulename, ev_class, pg_get_ruledef(oid, true), ev_enabled FROM pg_rewrite
        WHERE oid {_GIVEN} AND rulename <> '_RETURN'
) AS each (oid, kind, name, relation, definition, mode)"""

_NAMED = f"""(
    SELECT tableoid, oid, 0, CASE relkind WHEN 'v' THEN 'view' WHEN 'm' THEN 'materialized view'
        WHEN 'S' THEN 'sequence' WHEN 'i' THEN 'index' WHEN 'I' THEN 'index' ELSE 'table' END || ' ' || oid::regclass,
        CASE relkind WHEN 'S' THEN 'sequence ' ELSE 'table ' END || oid::regclass, relacl, relowner, NULL
        FROM pg_class WHERE {_own("pg_class")}
    UNION ALL SELECT pg_class.tableoid, oid, attnum, format('column %s.%I', oid::regclass, attname),
        'table ' || oid::regclass, attacl, relowner, format(' (%I)', attname)
        FROM pg_class JOIN pg_attribute ON attrelid = oid AND attnum > 0 AND NOT attisdropped WHERE {_own("pg_class")}
    UNION ALL SELECT tableoid, oid, 0, name, name, proacl, proowner, NULL
        FROM pg_proc, concat('routine ', oid::regprocedure) AS name WHERE {_own("pg_proc")}
    UNION ALL SELECT tableoid, oid, 0, name, name, typacl, typowner, NULL
        FROM pg_type, concat('type ', oid::regtype) AS name WHERE {_own("pg_type")}
    UNION ALL SELECT tableoid, oid, 0, name, name, nspacl, nspowner, NULL
        FROM pg_namespace, concat('schema ', quote_ident(nspname)) AS name WHERE {_own("pg_namespace")}
            AND nspname <> {_MAIN}
    UNION ALL SELECT tableoid, oid, 0, name, NULL, NULL, NULL, NULL FROM (
        SELECT tableoid, oid, format('constraint %I on %s', conname,
            CASE conrelid WHEN 0 THEN 'domain ' || contypid::regtype ELSE conrelid::regclass::text END)
                FROM pg_constraint
        UNION ALL SELECT tableoid, oid, format('trigger %I on %s', tgname, tgrelid::regclass) FROM pg_trigger
        UNION ALL SELECT tableoid, oid, format('policy %I on %s', polname, polrelid::regclass) FROM pg_policy
        UNION ALL SELECT tableoid, oid, format('rule %I on %s', rulename, ev_class::regclass) FROM pg_rewrite
        UNION ALL SELECT tableoid, oid, 'collation ' || oid::regcollation FROM pg_collation
        UNION ALL SELECT tableoid, oid, 'statistics ' || {_relative("stxnamespace", "stxname")} FROM pg_statistic_ext
    ) AS others (tableoid, oid, name) WHERE oid {_GIVEN}
) AS named (catalogue, oid, part, name, granted_on, acl, owner, granted_column)"""

_COMMENTS = f"""
SELECT oid, 'the comment on ' || name, format('COMMENT ON %s IS %L', name, description), NULL
FROM {_NAMED} JOIN pg_description ON (classoid, objoid, objsubid) = (catalogue, oid, part)"""

GRANTS = f"""
SELECT oid, format('the rights of %s to %s', role, name), string_agg(format('GRANT %s%s ON %s TO %s%s', privilege_type,
    granted_column, granted_on, role, CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END), '; '
        ORDER BY privilege_type), NULL
FROM {_NAMED}, aclexplode(acl), coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC') AS role
WHERE grantee <> owner GROUP BY oid, role, name"""

_REVOCATIONS = f"""
SELECT oid, 'the limits on who may use ' || name, format('REVOKE ALL ON %s FROM PUBLIC', granted_on), NULL FROM {_NAMED}
WHERE catalogue IN ('pg_proc'::regclass, 'pg_type'::regclass) AND acl IS NOT NULL
AND NOT EXISTS (SELECT FROM aclexplode(acl) WHERE grantee = 0)"""

# The roles that own any of them.
OWNERS = f"SELECT DISTINCT pg_get_userbyid(owner) FROM {_NAMED} WHERE owner IS NOT NULL ORDER BY 1"

_DOMAIN_CHECKS = _constraints("contype = 'c' AND conrelid = 0")  # refused once a table has an array of the domain
_OWN_CONSTRAINTS = _constraints("contype IN ('p', 'u', 'c', 'x') AND conrelid <> 0")

BEFORE_COLUMNS = (
    _SCHEMAS,
    _EXTENSIONS,
    _COLLATIONS,
    _TYPES,
    _FUNCTIONS,
    _AGGREGATES,
    _SEQUENCES,
    _DOMAIN_CHECKS,
    _TABLES,
)
AFTER_COLUMNS = (
    *(_COLUMN_DETAILS, _OWN_CONSTRAINTS, _VIEWS, _INDEXES, _constraints("contype = 'f'"), _TABLE_DETAILS),
    *(_OWNED_SEQUENCES, _POLICIES, _STATISTICS, _REACTIONS, _COMMENTS, _REVOCATIONS, GRANTS),
)
