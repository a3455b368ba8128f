"""How long each view of the console takes in Chromium, beside a large backlog and many failures."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import expect

from restante import Publisher, Reject, Topology
from tests.browser import WITH_TOKEN, Tab, chromium
from tests.support import Customer, Invoice, Run, app_file, into_list, shop, url_of, wait_for_count

VIEWS = {  # each with a text that it shows only when it has its figures
    "Overview": ("", "Traffic"),
    "Failures": ("failures", "By error"),
    "Failures, filtered and on a late page": ("failures?error=region&place=warehouse&page=1500", "By error"),
    "A waiting message": ("find?name=Invoice&key=77", "waits for"),
    "A failed message": ("find?name=Customer&key=77", "Traceback"),
    "Receivers": ("receivers", "has failures"),
    "One receiver": ("receiver?place=warehouse", "Classes"),
    "Sources": ("sources", "erp"),
    "Actions": ("actions", "No operator"),
}
_AGAIN = 5


def refusing(folder: str) -> Topology:
    def check(message: object) -> None:
        if isinstance(message, Customer):
            raise Reject(f"no such region for customer {message.id}")

    into_list(app := shop(data_dir=Path(folder, "data")), before=check)
    return app


def _seconds(tab: Tab, view: str, text: str) -> float:
    tab.page.goto("about:blank")
    began = time.perf_counter()
    tab.go(view)
    tab.page.wait_for_function("(text) => document.querySelector('main')?.innerText.includes(text)", arg=text)
    return time.perf_counter() - began


def views(folder: Path, failed: int, waiting: int) -> Iterator[tuple[str, str, str]]:
    """Each is timed first as the only one that a new process has been asked for."""
    file, app = app_file(refusing, str(folder), name=str(folder / "refusing_app.py"))
    with Run("run", file, "--http", 0, env=WITH_TOKEN) as run, chromium() as browser:
        with Publisher(app, "erp") as out:
            out.publish_many(map(Customer, range(failed)))
            out.publish_many(Invoice(number, number % failed) for number in range(waiting))
        wait_for_count(app, failed, "failed", seconds=600)
        wait_for_count(app, waiting, "waiting", seconds=600)
        os.sync()
        for name, (view, text) in VIEWS.items():
            run.restart()
            page = browser.new_page()
            page.route("**/api/**", lambda route: route.abort())  # so that taking the token warms nothing up
            tab = Tab(page, url_of(run))
            page.goto("about:blank")
            page.unroute_all()
            first, *later = (_seconds(tab, view, text) for _ in range(1 + _AGAIN))
            expect(tab.verdict).to_contain_text(f"{failed:,} messages have failed")
            page.close()
            yield name, f"{first:.2f} s", f"{max(later):.2f} s"
