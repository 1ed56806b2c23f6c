"""How the page behaves, on made-up and stored reports."""

import dataclasses
import html as escaping
import math
from pathlib import Path

import pytest
from report import looking, reports
from report.looking import chosen, column

from graphcheck.ops import report as ops_report
from graphcheck.ops.model import Group, Result, Target
from graphcheck.ops.rows import OpRow, OpsRun
from graphcheck.report import html
from graphcheck.results import (
    Attempt,
    Binding,
    Change,
    Comparison,
    Cost,
    Figures,
    Gap,
    Layer,
    Metric,
    Output,
    Repair,
    Scored,
)

RELEASED = Path(__file__).parents[1] / "compatibility/0.1.0-b92ed7d/reports"
CPU = "CPUExecutionProvider"


def densely_named(count):
    report = reports.comparison(count)
    parents = (f"features.denseblock{i // 12}.denselayer{i % 12}" for i in range(count))
    layers = [
        dataclasses.replace(layer, modules=[f"{parent}.conv1", f"{parent}.norm2"])
        for layer, parent in zip(report.layers, parents, strict=True)
    ]
    return dataclasses.replace(report, layers=layers, findings=[reports.finding(modules=layers[14].modules)])


def test_without_scripts_the_page_says_what_the_terminal_does_and_has_no_dead_control(show):
    page = show(report := reports.comparison(), "no script")
    assert looking.unsaid(page, report) == set()
    assert "translation: the exporter translated it to ONNX wrongly" in page.inner_text(".finding")
    assert page.locator("button:visible, input:visible").count() == 0
    assert "need scripts" in page.inner_text("main")


def test_the_page_opens_on_the_faulty_layer(show):
    page = show(report := reports.comparison())
    assert chosen(page, report) == 14 and "need scripts" not in page.inner_text("main")
    assert {cell.partition(",")[0] for cell in looking.cells(page)} == {"channel 5"}
    assert page.locator("#tree .blamed .name").all_text_contents()[1:] == ["blocks", "3", "mlp", "fc"]
    fault, limit = (page.locator(f"#plot .{name}").bounding_box() for name in ("dots.blamed", "limit"))
    assert fault["y"] + fault["height"] < limit["y"]


def test_the_chart_the_tree_the_table_and_the_detail_share_one_choice(show):
    page = show(report := densely_named(37))
    page.mouse.click(*looking.dots(page)[30])
    assert chosen(page, report) == 30

    branch = page.locator("#tree [title='features.denseblock0']")
    branch.locator(".name").click()
    assert chosen(page, report) == max(range(12), key=lambda at: report.layers[at].error)
    assert looking.facts(page)["Own error"].startswith(branch.locator(".number").inner_text())

    page.fill("#filter", "BLOCK2 layer11.")
    assert column(page, "name") == ["features.denseblock2.denselayer11.conv1, .norm2"]
    page.press("#filter", "Enter")
    assert chosen(page, report) == 35

    page.click("text=Show layer")  # which the filter hides
    assert (chosen(page, report), page.input_value("#filter")) == (14, "")
    page.click("#next")
    page.press("#scroller", "ArrowDown")
    assert chosen(page, report) == 16

    page.click("#layers th >> text=Own error")
    errors = [float(text) for text in column(page, "error")]
    assert errors == sorted(errors, reverse=True)
    page.check("#only-over")
    assert column(page, "index") == ["14"]


def test_each_of_400_layers_has_a_whole_name_and_is_reached_by_pointer_and_by_keys(show):
    page = show(report := densely_named(400))
    assert len(set(column(page, "name"))) == 400 and looking.cut_texts(page) == []
    for at in (15, 200, 201, 399):
        page.mouse.click(*looking.dots(page)[at])
        assert chosen(page, report) == at
    for key, at in (("Home", 0), ("PageDown", 10), ("ArrowRight", 11)):
        page.press("#plot-box", key)
        assert chosen(page, report) == at

    page.focus("#next")
    page.keyboard.press("Tab")
    for key in ("Home", "ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert chosen(page, report) == 1
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.id") == "filter"


def test_a_page_of_5000_layers_is_small():
    assert len(html.render(reports.comparison(5000)).encode()) < 5e6


def test_layers_past_one_page_of_the_table_and_closer_than_a_pixel_can_be_chosen(show):
    page = show(report := reports.comparison(1220, faulty=1202))
    assert page.locator("#layers .layer").count() == 20 and chosen(page, report) == 1202
    page.check("#spread")
    page.mouse.click(*looking.dots(page)[1203])
    assert chosen(page, report) == 1203
    page.click("#earlier")
    assert column(page, "index")[0] == "800"


def test_on_a_phone_nothing_is_cut_and_a_tapped_row_shows_its_detail(show):
    name = "photos/validation/n01440764/ILSVRC2012_val_00000293.JPEG"
    metric = Metric(
        "top1", "logits", 0.9, 0.99, False, [Scored(3, name, 0.0)], layers=[Cost([name], [], 0.1, 0.1)]
    )
    more = {
        "metrics": [metric],
        "gaps": [Gap(name, "it is empty")],
        "bindings": [Binding("input", name, name)],
    }
    page = show(report := dataclasses.replace(densely_named(37), **more), "phone")
    assert looking.cut_texts(page) == []
    page.locator("#layers .layer").nth(16).tap()
    assert chosen(page, report) == 16 and 0 <= page.locator("#detail-name").bounding_box()["y"] < 350
    page.tap("#to-table")
    assert 0 <= page.locator("#layers [aria-selected=true]").bounding_box()["y"] < 700


def test_after_back_a_filter_that_shows_its_text_filters(show, tmp_path):
    show(reports.comparison()).fill("#filter", "blocks.1.attn")
    page = show(Comparison("pass"))
    page.go_back()
    page.wait_for_function("() => document.getElementById('count').textContent === '1 of 40'")
    assert page.input_value("#filter") == "blocks.1.attn"


def test_the_page_works_in_a_sandboxed_frame_that_starts_hidden(show, tmp_path):
    source = escaping.escape(html.render(report := reports.comparison()))
    frame = f'<iframe hidden sandbox="allow-scripts" width="1000" height="800" srcdoc="{source}"></iframe>'
    (path := tmp_path / "notebook.html").write_text(f'<meta charset="utf-8">{frame}', encoding="utf-8")
    page = show(path)
    page.eval_on_selector("iframe", "frame => frame.hidden = false")
    inner = page.frames[1]
    inner.wait_for_selector("#plot .ring")
    inner.click("#next")
    assert chosen(inner, report) == 15


def test_hostile_names_stay_text(show):
    page = show(reports.hostile())
    page.eval_on_selector_all("#layers .layer", "rows => rows.forEach((row) => row.click())")
    page.hover("#plot")
    names = column(page, "name")
    assert names[:6] == page.locator(".finding h2.mono").all_text_contents()[:6] == reports.HOSTILE[:6]
    assert "\\u202e" in names[6]
    assert page.evaluate("[window.hacked, document.images.length, document.scripts.length]") == [None, 0, 2]
    assert page.locator("[onmouseover]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_non_finite_and_bare_layers_are_drawn_and_every_finding_has_a_row(show):
    layers = [
        Layer([], f"v{index}", error, 0.0) for index, error in enumerate([0.0, math.inf, math.nan, 1e-300])
    ]
    page = show(dataclasses.replace(reports.comparison(), layers=layers))
    assert column(page, "error") == ["0", "inf", "nan", "1.0e-300", "2.0e-02"]
    assert page.text_content("#detail-name") == "blocks.3.mlp.fc"
    assert page.is_visible("#no-picture") and "NaN" not in page.inner_html("#plot")


@pytest.mark.parametrize("name", ["compare-mismatch", "diff", "compare-cannot-run"])
def test_a_report_of_the_first_release_is_drawn(show, name):
    page = show(report := reports.stored(RELEASED / f"{name}.json"))
    assert page.text_content("#verdict") == report.verdict
    assert len(column(page, "index")) == len(report.layers)
    assert report.error is None or report.error in page.text_content("main")
    for finding in report.findings:
        assert report.layers[chosen(page, report)].error == finding.error


def test_a_stored_report_of_a_gpu_shows_who_ran_each_layer(show):
    page = show(report := reports.stored(Path(__file__).with_name("data") / "cuda.json"))
    assert looking.unsaid(page, report) == set()
    assert column(page, "provider") == ["CUDA", "CUDA", "CPU", "CUDA"]
    assert (chosen(page, report), looking.facts(page)["Ran on"]) == (1, "CUDA")


def test_the_error_by_step_needs_no_script(show):
    errors = [1e-7, 0.0, 1e-3, math.inf]
    outputs = [Output("logits", 0, error, 1e-5, error < 1e-5, step=step) for step, error in enumerate(errors)]
    outputs.append(Output("cache", 0, 1e-8, 1e-5, step=2))
    page = show(Comparison("mismatch", outputs=outputs), "no script")
    assert (
        page.locator("#steps circle.blamed").all_text_contents()[0]
        == "logits on step 2: error 1.0e-03, limit 1.0e-05"
    )
    heights = [dot.bounding_box()["y"] for dot in page.locator("#steps circle").all()]
    assert (
        heights[3]
        < heights[2]
        < page.locator("#steps line.limit").first.bounding_box()["y"]
        < heights[0]
        < heights[1]
    )


def test_a_low_precision_repair_shows_its_figures_before_and_after(show):
    figures = Figures(0.5, 0.6, 1.0, 10**7, 0.01), Figures(0.02, 0.03, 0.9, 11 * 10**6, 0.012)
    change = Change(["<b>stem</b>"], ["n"], "left 1 product in float", "it costs most", "f(['</pre><i>'])")
    repair = Repair("fixed.onnx", [Attempt("lowered anew", "over the budget", 0.2)], [], *figures, ["n"], 8)
    page = show(Comparison("pass", changes=[change], repair=repair), "phone")
    assert all(
        said in page.inner_text("#repair") for said in ("Wrote fixed.onnx", "<b>stem</b>", "</pre><i>")
    )
    assert page.locator("#before-after [data-label]").all_text_contents()[2:6] == [
        "0.6",
        "0.03",
        "100.0%",
        "90.0%",
    ]
    assert looking.cut_texts(page) == []


def test_the_matrix_fits_a_phone_and_its_filter_survives_back(show, tmp_path):
    def row(name, dtype, *verdicts):
        target = Target(CPU)
        results = [Result(0, target, verdict, reason="a long reason " * 9) for verdict in verdicts]
        return OpRow(Group(name, dtype), target, results)

    rows = [
        row("nn.functional.scaled_dot_product_attention", d, "pass") for d in ("float32", "float16", "int64")
    ]
    run = OpsRun([*rows, row("logit", "int64", "mismatch", *["pass"] * 4)])
    (path := tmp_path / "matrix.html").write_text(ops_report.to_html(run), encoding="utf-8")
    assert show(path, "no script").locator("input:visible, select:visible").count() == 0
    page = show(path, "phone")
    page.tap("td.mismatch summary")
    assert looking.cut_texts(page) == []
    assert page.inner_text("tr:has(td.mismatch) .column") == "CPU · int64"
    page.fill("#name", "logit")
    show(Comparison("pass"), "phone").go_back()
    page.locator("#matrix tbody tr").first.wait_for(state="hidden")


def passing(error):
    return Comparison("pass", layers=[Layer(["encoder.layers.11.attention.output"], "v", error, 1.0)])


def test_a_page_of_a_zoo_says_how_its_job_was_judged_and_leads_back(show, tmp_path):
    results = {"worse": (passing(1e-7), passing(1e-3)), "known": (passing(1e-7), reports.comparison())}
    reports.write_zoo(index := tmp_path / "my zoo#1.html", results, "a bug of the exporter")
    page = show(index, "phone")
    assert looking.cut_texts(page) == [] and "grew to 1.0e-03" in page.inner_text("main")
    page.tap("text=worse on cpu")
    page.wait_for_selector("#verdict")
    assert page.title().startswith("regressed: worse on cpu") and looking.cut_texts(page) == []
    assert "attention.output grew to 1.0e-03" in page.inner_text("#job")
    assert (looking.colour(page, "#job .badge"), looking.colour(page, "#verdict")) == ("bad", "muted")
    page.tap("#job a")
    page.tap("text=known on cpu")
    assert "waived: a bug of the exporter" in page.inner_text("#job")


def test_a_zoo_removes_the_page_of_a_model_that_is_gone_and_no_other_file(tmp_path):
    same = passing(1e-7), passing(1e-7)
    reports.write_zoo(tmp_path / "index.html", {"kept": same, "gone": same})
    folder = tmp_path / "index_models"
    (folder / "notes-0123abcd.html").write_text("mine")
    (folder / "saved.html").write_text(html.render(same[0]), encoding="utf-8")
    reports.write_zoo(tmp_path / "index.html", {"kept": same})
    assert sorted(path.stem.partition("-")[0] for path in folder.iterdir()) == ["kept", "notes", "saved"]
