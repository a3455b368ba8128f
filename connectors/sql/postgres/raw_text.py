"""Reads a database whose text may have no UTF-8 form. The server would refuse a whole page for one byte; decoded
here, that byte fails its own row."""

from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Dumper, Loader

_CODECS = {"SQL_ASCII": "utf-8", **{f"WIN{page}": f"cp{page}" for page in (874, *range(1250, 1259))}}


def is_raw(encoding: str) -> bool:
    return encoding in _CODECS


def adopt(connection: psycopg.Connection[Any]) -> tuple[str, str]:
    """Returns the client encoding that transactions have to set, and Python's name for it."""
    encoding = connection.info.parameter_status("server_encoding") or ""
    if not (codec := _CODECS.get(encoding, "")):
        return "UTF8", "utf-8"

    class TextLoader(Loader):
        def load(self, data: Buffer) -> str:
            return str(data, codec, "surrogateescape")

    class TextDumper(Dumper):
        def dump(self, obj: str) -> bytes:
            return obj.encode(codec, "surrogateescape")

    for kind in (0, "text", "varchar", "bpchar", "name", '"char"'):
        connection.adapters.register_loader(kind, TextLoader)
    connection.adapters.register_dumper(str, TextDumper)
    return encoding, codec
