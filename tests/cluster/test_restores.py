"""What happens after `restante restore`, when the targets have moved on."""

import shutil
from pathlib import Path

from tests.servers import wait_until
from tests.support import restante, shop_schema


def test_backups_that_are_taken_among_kills_lose_nothing():
    from bench import chaos, chaos_backups

    result = chaos_backups.run(Path.cwd(), chaos.Size(payments=10_000, kills=2, delays=0), seed=1, restores=1)
    assert result.rewrites and len(result.replayed) == 2 and all(result.replayed)


def test_a_syncs_folder_that_is_gone_is_restored_and_the_copy_becomes_equal(new_db, start):
    source, target = new_db("sqlite", shop_schema()), new_db("sqlite", shop_schema())
    sync = ("sync", source.url, target.url, "--follow", "--data", "pair")

    def is_equal():
        return sorted(source("SELECT * FROM customers")) == sorted(target("SELECT * FROM customers"))

    source("INSERT INTO customers VALUES (1, 'old'), (2, 'deleted')")
    following = start(*sync)
    wait_until(is_equal)
    restante("backup", "pair", "copy")
    for change in ("UPDATE customers SET email = 'new' WHERE id = 1", "INSERT INTO customers VALUES (3, 'brief')"):
        source(change)
        wait_until(is_equal)
    following.kill()
    shutil.rmtree("pair")
    source("DELETE FROM customers WHERE id > 1")
    assert "restante resume pair --accept" in restante("restore", "pair", "copy")
    start(*sync, until=["the folder was restored"])
    restante("resume", "pair", "--accept")
    wait_until(is_equal)
