from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.browser import WITH_TOKEN, Tab, chromium
from tests.conftest import lacking
from tests.servers import NotInstalled
from tests.support import url_of


def pytest_collection_modifyitems(items):
    """Every test in this folder is slow. The hook gets those of all folders."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module")
def browser():
    """It ends with the module, since Playwright keeps an event loop running that other tests cannot have."""
    with ExitStack() as stack:
        try:
            launched = stack.enter_context(chromium())
        except NotInstalled as missing:
            lacking(str(missing))
        yield launched


@pytest.fixture
def serve(start):
    return lambda *arguments, port=0, **options: start(*arguments, "--http", port, env=WITH_TOKEN, **options)


@pytest.fixture
def open_tab(browser):
    """No page may raise, break its policy, load from elsewhere, or take users' text for markup."""
    context, complaints, tabs = browser.new_context(viewport={"width": 1200, "height": 800}), [], []
    context.on("weberror", lambda error: complaints.append(error.error))
    context.on(
        "console",
        lambda each: each.text.startswith(("Failed to load resource", "[DOM]")) or complaints.append(each.text),
    )

    def opened(run):
        page, url = context.new_page(), run if isinstance(run, str) else url_of(run)
        page.on("request", lambda request: request.url.startswith(url) or complaints.append(request.url))
        tabs.append(Tab(page, url))
        return tabs[-1]

    yield opened
    assert not complaints and not any(tab.main.locator("img, b:text-is('t')").count() for tab in tabs)
    context.close()
