import dataclasses
import math
import shutil

import pytest
from report import reports

from graphcheck import files
from graphcheck.report import html
from graphcheck.results import Attempt, Change, Comparison, Figures, Layer, Repair

sync_api = pytest.importorskip("playwright.sync_api")


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def show(browser, tmp_path):
    """Open a comparison's page offline, and fail on any error or request that it makes."""
    problems = []
    path = tmp_path / "report.html"

    def open_page(comparison, **options):
        files.write_atomically(path, html.render(comparison))
        assert files.has_mark(path)
        page = browser.new_page(offline=True, **options)
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert problems == []


def column(page, number):
    return page.locator(f"#layers .layer td:nth-child({number})").all_text_contents()


def test_verdict_and_findings_need_no_script(show):
    page = show(reports.comparison(), java_script_enabled=False)
    assert page.text_content("#verdict") == "mismatch"
    text = page.inner_text(".finding")
    for part in ("blocks.3.mlp.fc", "net.py:93", "x = self.fc(x)", "2.0e-2", "translation", "only channel 5"):
        assert part in text


def test_the_page_opens_on_the_faulty_layer_and_maps_its_channel(show):
    page = show(reports.comparison())
    assert page.text_content("#detail-name") == "blocks.3.mlp.fc"
    assert page.locator("#histogram .expected").count() == 24
    lit = page.locator("#map .cell:not([fill-opacity='0']) title").all_text_contents()
    assert len(lit) == 24 and all(text.startswith("channel 4 to 5,") for text in lit)
    assert page.locator("#tree .over .name").all_text_contents() == ["(model)", "blocks", "3", "mlp", "fc"]
    fault, limit = (page.locator(f"#plot .{name}").bounding_box() for name in ("over", "limit"))
    assert fault["y"] + fault["height"] < limit["y"]


def test_sorting_filtering_and_choosing(show):
    page = show(reports.comparison())
    page.click("#layers th >> text=Own error")
    errors = [float(text) for text in column(page, 6)]
    assert errors == sorted(errors, reverse=True) and column(page, 1)[0] == "14"
    page.click("#layers th >> text=#")
    page.fill("#filter", "QKV blocks.1.")
    assert column(page, 2) == ["blocks.1.attn.qkv"]
    page.click("#layers .layer")
    assert page.text_content("#detail-name") == "blocks.1.attn.qkv"
    page.fill("#filter", "")
    page.press("#scroller", "ArrowDown")
    assert page.text_content("#detail-name") == "blocks.1.mlp.fc"
    page.click("#tree .name[title='blocks.2']")
    assert column(page, 1) == ["8", "9", "10", "11"]
    page.click("#scope")
    page.check("#only-over")
    assert column(page, 1) == ["14"]
    page.click("text=Show layer")
    assert page.text_content("#detail-name") == "blocks.3.mlp.fc"


def test_hostile_names_stay_text(show):
    page = show(reports.hostile())
    for row in page.locator("#layers .layer").all():
        row.click()
    page.hover("#plot")
    assert (
        column(page, 2)[:6] == page.locator(".finding h2.mono").all_text_contents()[:6] == reports.HOSTILE[:6]
    )
    assert "\\u202e" in column(page, 2)[6]
    assert page.evaluate("[window.hacked, document.images.length, document.scripts.length]") == [None, 0, 2]
    assert page.locator("[onmouseover]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_5000_layers_are_small_and_only_a_screenful_is_built(show, tmp_path):
    page = show(reports.comparison(5000, faulty=4002))
    assert (tmp_path / "report.html").stat().st_size < 10**7 / 2
    assert page.locator("#layers .layer").count() < 100 and "4002" in column(page, 1)
    page.evaluate("document.getElementById('scroller').scrollTop = 1e9")
    page.click("#layers td >> text=/^4999$/")
    assert page.text_content("#detail-name") == "blocks.1249.mlp.act"
    page.locator("#plot").scroll_into_view_if_needed()
    dot = page.locator("#plot .over").bounding_box()
    page.mouse.click(dot["x"] + dot["width"] / 2 + 2, dot["y"] + 20)
    assert page.text_content("#detail-name") == "blocks.1000.mlp.fc"


def test_non_finite_and_bare_layers_are_drawn(show):
    errors = [0.0, math.inf, math.nan, 1e-300]
    layers = [Layer([], f"v{index}", error, 0.0) for index, error in enumerate(errors)]
    page = show(
        dataclasses.replace(reports.comparison(), layers=layers), viewport={"width": 400, "height": 700}
    )
    assert column(page, 4) == ["0", "inf", "NaN", "1.0e-300"]
    assert page.is_visible("#no-picture") and "NaN" not in page.inner_html("#plot")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_run_that_failed_says_why(show):
    assert "no such provider" in show(Comparison("error", error="no such provider")).inner_text("main")


def test_a_repair_shows_its_changes_and_its_figures_as_text(show):
    figures = Figures(0.5, 0.6, 1.0, 10**7, 0.01), Figures(0.02, 0.03, 0.9, 11 * 10**6, 0.012)
    change = Change(["<b>stem</b>"], ["n"], "left 1 product in float", "it costs most", "f(['</pre><i>'])")
    repair = Repair("fixed.onnx", [Attempt("lowered anew", "over the budget", 0.2)], [], *figures, ["n"], 8)
    page = show(Comparison("pass", changes=[change], repair=repair), java_script_enabled=False)
    text = page.text_content("#repair")
    assert all(
        said in text for said in ("Wrote fixed.onnx", "<b>stem</b>", "</pre><i>", "0.6 -> 0.03", "90.0%")
    )
