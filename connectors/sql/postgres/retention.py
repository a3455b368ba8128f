"""Bounds the log that a server keeps for slots, so that a stopped reader cannot fill its disk."""

from contextlib import suppress

from restante.connectors.sql.postgres.reader import Refused
from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import LOG

_SETTING = "max_slot_wal_keep_size"
_OWN_MEGABYTES = 10_243  # nobody else would choose it, so it shows whose setting it is
_STATE = f"""
SELECT setting::int, source <> 'command line' AND has_function_privilege('pg_reload_conf()', 'EXECUTE'),
    (SELECT count(*) FROM pg_replication_slots WHERE slot_name ~ '^{LOG}'), (SELECT count(*) FROM pg_replication_slots)
FROM pg_settings WHERE name = '{_SETTING}'"""


def _alter_system(reader: SqlReader, change: str) -> bool:
    with suppress(Refused):
        reader.peek(f"ALTER SYSTEM {change}")
        reader.peek("SELECT pg_reload_conf()")
        return True
    return False


def bound(reader: SqlReader) -> list[str]:
    """Returns what to tell the user. The setting holds for all slots, so it is left alone if there are others'."""
    ((megabytes, may_reload, ours, slots),) = reader.run(_STATE)
    if megabytes >= 0:
        return []
    if may_reload and ours == slots and _alter_system(reader, f"SET {_SETTING} = '{_OWN_MEGABYTES}MB'"):
        return [f"Set the server's {_SETTING} to 10 GB, so that the slot cannot fill its disk; `uninstall` resets it."]
    return [
        "The server keeps its log for a stopped reader without limit. To protect its disk, have an administrator run: "
        f"ALTER SYSTEM SET {_SETTING} = '10GB'; SELECT pg_reload_conf();"
    ]


def unbound(reader: SqlReader) -> None:
    ((megabytes, may_reload, ours, _),) = reader.run(_STATE)
    if megabytes == _OWN_MEGABYTES and may_reload and not ours:
        _alter_system(reader, f"RESET {_SETTING}")
