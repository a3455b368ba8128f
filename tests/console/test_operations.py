"""What an operator sees of a cluster that runs in a container, is scraped, and has had an object erased."""

import os
import sys

import pytest
from playwright.sync_api import expect

from restante import Publisher
from tests.browser import HEADERS, WITH_TOKEN
from tests.cluster.test_operating import picky
from tests.support import Customer, app_file, restante, shop_schema, table_shop


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the limit.")
def test_with_little_address_space_and_no_target_it_is_ready_and_scraped(start, open_tab, new_db):
    file, app = app_file(table_shop, (db := new_db("sqlite", shop_schema())).url)
    limited = ("sh", "-c", 'ulimit -v 4000000; exec "$@"', "sh")
    environment = WITH_TOKEN | {"OTEL_METRICS_EXPORTER": "prometheus"}
    tab = open_tab(start("run", file, "--http", 0, env=environment, prefix=limited))
    expect(tab.verdict).to_have_text("shop is running, and all is well.")
    db.close()
    os.rename(db.path, "aside.db")
    Publisher(app, "erp").publish(Customer(1))
    expect(tab.verdict).to_have_text("shop is running, but warehouse cannot reach its target and holds 1 message.")

    def fetched(path, headers):
        script = "([path, headers]) => fetch(path, {headers}).then(async (got) => [got.status, await got.text()])"
        return tab.page.evaluate(script, [path, headers])

    assert fetched("/ready", {})[0] == 200
    assert fetched("/metrics", {})[0] == 401
    assert 'restante_receiver_stopped{reason="away",receiver="warehouse"} 1.0' in fetched("/metrics", HEADERS)[1]


def test_the_log_of_actions_never_has_fields_and_loses_a_key_that_is_forgotten(serve, open_tab):
    file, app = app_file(picky)
    Publisher(app, "erp").publish(Customer(8675309, "old@example.org"))
    tab = open_tab(run := serve("run", file))
    tab.go("failures")
    expect(tab.rows("Failed messages")).to_contain_text("old@example.org")
    restante("errors", file, "edit", "Customer", 8675309, "--set", "email=new@example.org")
    expect(tab.rows("Failed messages")).to_contain_text("new@example.org")
    tab.click("Discard", tab.rows("Failed messages"))
    tab.agree("Discard Customer 8675309", "Discard")
    expect(tab.verdict).to_have_text("shop is running, and all is well.")
    tab.follow("Actions")
    expect(tab.main.locator("tbody tr", has_text="Customer 8675309")).to_have_count(2)
    expect(tab.main).not_to_contain_text("example.org")

    run.kill()
    restante("forget", file, "Customer", 8675309, "--yes")
    (tab := open_tab(serve("run", file))).follow("Actions")
    expect(tab.main.locator("tbody tr", has_text="Customer (forgotten)")).to_have_count(2)
    expect(tab.main).not_to_contain_text("8675309")
