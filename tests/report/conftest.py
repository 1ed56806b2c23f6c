import shutil

import pytest
from report import browsers

from graphcheck import files
from graphcheck.report import html
from graphcheck.results import Comparison

# These halve the browser's work: it keeps one renderer from page to page, and draws no toolbar of its own.
_FRUGAL = [
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--disable-smooth-scrolling",
    "--disable-features=RenderDocument,SpareRendererForSitePerProcess,PaintHolding,"
    "InitialWebUI,WebUIOmniboxPopup,WebUIOmniboxAimPopup",
]


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running, which must not outlive the module."""
    sync_api = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FRUGAL)


@pytest.fixture(scope="module")
def tabs(browser):
    """A new tab costs more than most tests, so there is one for each kind of visitor."""
    problems = []
    kinds = {
        "desktop": {"viewport": {"width": 1000, "height": 700}},
        "phone": {"viewport": {"width": 390, "height": 700}, "has_touch": True},
        "no script": {"java_script_enabled": False},
    }
    opened = {}

    def tab(kind):
        if kind not in opened:
            page = opened[kind] = browser.new_page(offline=True, **kinds[kind])
            page.set_default_timeout(20_000)
            page.on("pageerror", problems.append)
            page.on("console", lambda message: problems.append(message.text))
            page.on(
                "request", lambda request: request.is_navigation_request() or problems.append(request.url)
            )
        return opened[kind]

    return tab, problems


def as_file(what, folder):
    """Return the path of a page, which is first written if `what` is a comparison."""
    if not isinstance(what, Comparison):
        return what
    path = folder / f"report{len([*folder.glob('*.html')])}.html"
    files.write_atomically(path, html.render(what))
    assert files.has_mark(path)
    return path


@pytest.fixture
def show(tabs, tmp_path):
    """Open a comparison's page, or a file, offline; and fail on any error or request that it makes."""
    tab, problems = tabs

    def open_page(what, kind="desktop"):
        tab(kind).goto(as_file(what, tmp_path).as_uri())
        return tab(kind)

    problems.clear()
    yield open_page
    assert problems == []


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    if program is None:
        pytest.skip("neither firefox-esr nor firefox is on the PATH")
    pytest.importorskip("marionette_driver")
    started = browsers.Firefox(program, tmp_path_factory.mktemp("firefox"))
    yield started
    started.close()


@pytest.fixture(params=["chromium", "firefox"])
def read(request, tmp_path):
    """Open a comparison's page, or a file, in each browser in turn."""
    if request.param == "firefox":
        reader = request.getfixturevalue("firefox")
    else:
        reader = browsers.Chromium(request.getfixturevalue("show"))

    def open_page(what, width=browsers.DESKTOP):
        reader.open(as_file(what, tmp_path), width)
        return reader

    return open_page
