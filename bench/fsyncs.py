"""Counts fsyncs, and makes each as slow as a real disk's, through a preloaded library (Linux, with a C compiler)."""

import os
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_VARIABLE = "RESTANTE_BENCH_FSYNCS"


@contextmanager
def counted(added_ms: float = 0) -> Iterator[None]:
    """For the processes that start inside the block. A Go program, such as nats-server, goes unseen."""
    if not (compiler := shutil.which("cc")):
        if added_ms:
            raise RuntimeError("Slowing fsync down needs a C compiler.")
        yield
        return
    with tempfile.TemporaryDirectory() as name:
        library, counter = Path(name, "fsyncs.so"), Path(name, "counter")
        source = Path(__file__).with_suffix(".c")
        subprocess.run([compiler, "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
        counter.write_bytes(struct.pack("ll", 0, int(added_ms * 1000)))
        os.chmod(name, 0o755)  # PostgreSQL runs as another user
        counter.chmod(0o666)
        os.environ.update({"LD_PRELOAD": str(library), _VARIABLE: str(counter)})
        try:
            yield
        finally:
            del os.environ["LD_PRELOAD"], os.environ[_VARIABLE]


def count() -> int | None:
    path = os.environ.get(_VARIABLE)
    return struct.unpack("ll", Path(path).read_bytes())[0] if path else None
