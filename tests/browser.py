"""The console in Chromium, for tests and for the benchmark."""

import shutil
from contextlib import contextmanager
from urllib.parse import quote

from playwright.sync_api import expect, sync_playwright

from tests.servers import NotInstalled

TOKEN = "a token+with/signs=%41&#"
WITH_TOKEN = {"RESTANTE_CONSOLE_TOKEN": TOKEN}
HEADERS = {"Authorization": f"Bearer {TOKEN}"}
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=30_000)


@contextmanager
def chromium():
    if not (path := shutil.which("chromium")):
        raise NotInstalled("chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        yield browser
        browser.close()


class Tab:
    def __init__(self, page, url):
        self.page, self.url = page, url
        self.verdict, self.notice = page.locator("#verdict h1"), page.locator("#notice")
        self.main, self.dialog = page.locator("main"), page.locator("dialog")
        page.goto(f"{url}/#token={quote(TOKEN, safe='')}")

    def go(self, view):
        self.page.goto(f"{self.url}/#/{view}")

    def rows(self, table, text=None):
        return self.page.get_by_role("table", name=table, exact=True).locator("tbody tr", has_text=text)

    def click(self, name, within=None, role="button"):
        (within or self.page).get_by_role(role, name=name, exact=True).click()

    def follow(self, name, within=None):
        self.click(name, within, "link")

    def agree(self, question, label):
        expect(self.dialog).to_contain_text(question)
        self.click(label, self.dialog)

    def find(self, name, key):
        self.follow("Find")
        self.page.get_by_label("Class").select_option(name)
        self.page.get_by_label("Key").fill(key)
        self.click("Find")
        return self.page.locator("#findings")
