"""Commands that copy, follow and compare whole databases."""

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from restante.cli.options import App, AsJson, Http, Node, Yes, refuse_options
from restante.cli.output import say
from restante.topology.databases import URL_FORMS, parse_database
from restante.topology.tables import CaptureKind

if TYPE_CHECKING:
    from restante.syncing.pair import Pair

SourceUrl = Annotated[str, typer.Argument(metavar="SOURCE_URL", help=URL_FORMS)]
TargetUrl = Annotated[str, typer.Argument(metavar="TARGET_URL")]
Tables = Annotated[
    list[str] | None, typer.Option("--table", "-t", metavar="NAME", help="Only this table; may be repeated.")
]
Excluded = Annotated[
    list[str] | None, typer.Option("--exclude", metavar="NAME", help="Not this table; may be repeated.")
]
Schema = Annotated[str | None, typer.Option(metavar="NAME", help="Only this PostgreSQL schema of the source.")]
ToSchema = Annotated[str | None, typer.Option(metavar="NAME", help="The target's schema; by default that of --schema.")]
Data = Annotated[Path | None, typer.Option(metavar="FOLDER", help="The data folder; by default under ./.restante.")]

KeepExtra = Annotated[
    bool, typer.Option("--keep-extra", help="Rows that only the target has are to stay, and do not count.")
]


class Triggers(enum.StrEnum):
    SKIP = "skip"
    FIRE = "fire"


TargetTriggers = Annotated[Triggers | None, typer.Option(help="What the target's own triggers do with copied rows.")]


def _pair(
    source: str,
    target: str,
    tables: list[str] | None,
    exclude: list[str] | None,
    schema: str | None,
    to_schema: str | None,
    data: Path | None,
    triggers: Triggers | None = None,
    *,
    delete: bool = False,
    keep_extra: bool = False,
    capture: CaptureKind | None = None,
) -> "Pair":
    from restante.syncing.pair import Pair
    from restante.topology.tables import Extra

    if delete:
        refuse_options("A sync with --delete", {"--keep-extra": keep_extra})
    origin, copy = parse_database(source), parse_database(target)
    if copy.has_schemas:
        to_schema = to_schema or copy.schema or schema
    if origin.has_schemas or not copy.has_schemas:  # else it is only the default of --to-schema
        origin = parse_database(source, schema)
    copy = parse_database(target, to_schema)
    return Pair(
        origin,
        copy,
        tables or (),
        exclude or (),
        data,
        Extra.DELETE if delete else Extra.KEEP if keep_extra else None,
        str(triggers or ""),
        str(capture or ""),
    )


def sync(
    source: SourceUrl,
    target: TargetUrl,
    create: Annotated[
        bool, typer.Option("--create", help="Make what the target lacks, also after a migration. Never drops.")
    ] = False,
    follow: Annotated[bool, typer.Option("--follow", help="Copy, then follow the source's changes.")] = False,
    capture: Annotated[
        CaptureKind | None, typer.Option(help="How --follow notices changes; by default from the log where it can.")
    ] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Delete the rows that only the target has.")] = False,
    keep_extra: KeepExtra = False,
    target_triggers: TargetTriggers = None,
    tables: Tables = None,
    exclude: Excluded = None,
    schema: Schema = None,
    to_schema: ToSchema = None,
    workers: Annotated[
        int | None, typer.Option(min=1, max=64, help="Writers; by default 1 for SQLite and 4 for PostgreSQL.")
    ] = None,
    data: Data = None,
    http: Http = None,
) -> None:
    """Copy a database into another, parents first, with the target's foreign keys on."""
    from restante.cli.follow_run import FollowRun
    from restante.cli.sync_run import SyncRun

    if not follow:
        refuse_options("A sync without --follow", {"--capture": capture})
    pair = _pair(
        source,
        target,
        tables,
        exclude,
        schema,
        to_schema,
        data,
        target_triggers,
        delete=delete,
        keep_extra=keep_extra,
        capture=capture,
    )
    raise typer.Exit((FollowRun if follow else SyncRun)(pair, workers, http).run(create=create))


def verify(
    source: SourceUrl,
    target: TargetUrl,
    repair: Annotated[bool, typer.Option("--repair", help="Make the target equal, and compare again.")] = False,
    yes: Yes = False,
    keep_extra: KeepExtra = False,
    target_triggers: TargetTriggers = None,
    tables: Tables = None,
    exclude: Excluded = None,
    schema: Schema = None,
    to_schema: ToSchema = None,
    data: Data = None,
    as_json: AsJson = False,
) -> None:
    """Compare two databases row by row. Exits 3 if they differ."""
    from restante.cli import verify_run

    pair = _pair(source, target, tables, exclude, schema, to_schema, data, target_triggers, keep_extra=keep_extra)
    raise typer.Exit(verify_run.run(pair, repair=repair, yes=yes, as_json=as_json))


def uninstall(
    source: Annotated[str, typer.Argument(metavar="SOURCE_URL|APP")],
    target: Annotated[str | None, typer.Argument(metavar="[TARGET_URL]")] = None,
    schema: Schema = None,
    to_schema: ToSchema = None,
    data: Data = None,
    node: Node = None,
    log: Annotated[
        str | None, typer.Option(metavar="NAME", help="Remove the capture of this name, whoever made it.")
    ] = None,
) -> None:
    """Remove the triggers or replication slot of a sync or a topology; for a sync also its receipts and data folder."""
    from restante.cli import uninstall_run

    if log:
        refuse_options("--log", {"TARGET_URL": target, "--to-schema": to_schema, "--data": data, "--node": node})
        removed = uninstall_run.of_log(parse_database(source, schema), log)
    elif target:
        refuse_options("A sync", {"--node": node})
        removed = uninstall_run.of_pair(_pair(source, target, None, None, schema, to_schema, data))
    else:
        refuse_options("A topology", {"--schema": schema, "--to-schema": to_schema, "--data": data})
        removed = uninstall_run.of_app(source, node)
    say(f"Removed {' and '.join(removed)}." if removed else "Nothing was installed.")


def ddl(app: App) -> None:
    """Print the SQL that creates each source's outbox, for your own migrations."""
    from restante.cli import apps
    from restante.connectors.sql.dialect import dialect_of
    from restante.topology.errors import UsageError

    databases = {source.database for source in apps.load_whole(app).sources.values() if source.database}
    if not databases:
        raise UsageError("No source has a database; write app.source(NAME, database=URL).")
    for database in sorted(databases, key=str):
        statements = dialect_of(database).outbox_ddl(database)
        say("".join([f"-- {database}\n", *(f"{statement};\n" for statement in statements)]))


COMMANDS = [sync, verify, uninstall, ddl]
