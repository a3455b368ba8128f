"""Runs the world of one seed, with the product wired to its clock, its bells and its kills."""

import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random
from unittest import mock

from restante.connectors.sql.sqlite.target import SqliteTarget
from restante.runtime.ledger import asking, capacity, dispatch, timers
from restante.runtime.scheduling import layout
from restante.runtime.store.folder import Folder
from restante.runtime.store.journal import Journal
from restante.runtime.store.lmdb_file import LmdbFile
from tests.simulation import fetching, scheduling, topology
from tests.simulation.config import Config
from tests.simulation.interrupts import Violation
from tests.simulation.world import World

_WORLDS = {"fetching": fetching.FetchingWorld, "scheduling": scheduling.SchedulingWorld}


@contextmanager
def _patched(patches):
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


def _wired(world):
    cluster, random = world.cluster, world.random
    write, commit = LmdbFile.write, SqliteTarget.commit

    def interrupted_commit(target):
        cluster.instant()
        commit(target)
        cluster.instant()

    patches = [
        mock.patch.object(LmdbFile, "write", lambda file, **options: cluster.interrupted(write(file, **options))),
        mock.patch.object(SqliteTarget, "commit", interrupted_commit),
        mock.patch.object(Folder, "ring", lambda folder, worker: cluster.ring(folder.path.name, worker)),
        mock.patch("time.perf_counter", lambda: cluster.seconds),
        mock.patch("secrets.randbits", Random(random.random()).getrandbits),
        # Small limits, so that short runs reach checkpoints, tables on disk and full batches.
        mock.patch.object(Journal, "MAX_RECORDS", random.choice((2, 7, 5000, 5000))),
        mock.patch.object(Journal, "SLICE", random.choice((2, 8000, 8000))),
        mock.patch.object(Journal, "RESIDENT", random.choice((0, 20_000))),
        mock.patch.object(timers, "POLL_SECONDS", topology.LONGEST_PAUSE),
        mock.patch.object(layout, "_are_read_from_tables", lambda *_: "states" in world.config),
        mock.patch.object(asking, "_PAUSES", (0.5, topology.LONGEST_PAUSE)),
        mock.patch.object(layout, "KEY_LOG_BYTES", 10_000 if world.config.first_batch % 2 else 2**25),
        mock.patch.object(capacity, "_FIRST_BATCH", world.config.first_batch),
        mock.patch.object(
            dispatch, "_EARLY_FRAME", 2 if world.config.looks == 3 and "rush" not in world.config else 1024
        ),
        mock.patch.object(dispatch, "WORK_A_STEP", random.choice((600, 8192))),
    ]
    return _patched(patches)


class Failure(AssertionError):
    def __init__(self, seed, world, cause):
        super().__init__(f"seed {seed}: {cause if isinstance(cause, Violation) else repr(cause)}\n{world.config}")
        self.story = world.story()


def simulate(seed, wanted=(), unwanted=()):
    """Returns the world as it ended. Raises `Failure` if a promise is broken. Features can be forced on or off."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as folder:
        config = Config(seed, wanted, unwanted)
        world = next((own for name, own in _WORLDS.items() if name in config), World)(seed, config, Path(folder))
        try:
            with _patched(world.taps()), _wired(world):
                world.run()
        except (Violation, Exception) as error:
            raise Failure(seed, world, error) from error
        finally:
            world.cluster.stop()
            world.target.close()
    return world
