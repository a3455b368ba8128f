"""A topology that watches the folder `drop`, and a sender's ways of writing there."""

import os
import time
from pathlib import Path

from restante.runtime.operations.status import StatusReader
from tests.support import Customer, into_list, shop


def watching(pattern="*", **options):
    app = shop()
    seen = into_list(app, classes=[Customer])
    app.sources["erp"].files(Path("drop").absolute() / pattern, Customer, **{"settle": 0.1, **options})
    return app, seen


def drop(name, *ids, text=None):
    Path("drop", name).write_text("id,email\n" + "".join(f"{id},a{id}\n" for id in ids) if text is None else text)


def append(name, text):
    with Path("drop", name).open("a") as file:
        file.write(text)


def touch(name, seconds=1):
    later = time.time() + seconds
    os.utime(Path("drop", name), (later, later))


def ids(seen):
    return [message.id for message in seen]


def problems(run):
    return " ".join(StatusReader(run._context.app).read().problems)
