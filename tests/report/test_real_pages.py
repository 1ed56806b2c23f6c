"""The pages of real runs. For a bug of the slow exporter, the quick one exports a twin with that bug."""

import copy
import warnings
from pathlib import Path

import numpy as np
import onnx
import plain
import pytest
import torch
from onnx import numpy_helper, parser
from onnxruntime import quantization
from report import looking
from small_models import ROWS, Lambda, change, change_weight, sandwich
from torch import nn

from graphcheck import pipeline
from graphcheck.dumps import open_dump
from graphcheck.dumps.diff import diff
from graphcheck.loading import models, script
from graphcheck.options import Options
from graphcheck.repair import run as repairing
from graphcheck.repair.request import FixRequest

TESTS = Path(__file__).parents[1]


@pytest.fixture
def export(tmp_path):
    def export(model, *inputs, edit=None):
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model.eval(), inputs, path := tmp_path / "model.onnx", dynamo=False)
        onnx.save((edit or copy.copy)(onnx.load(path)), path)
        return path

    return export


@pytest.fixture
def check(workers):
    def check(model, inputs, path=None, **options):
        options = Options(onnx=path, cache=False, pictures=True, **options)
        subject = models.from_objects(model.eval(), inputs, options)
        return pipeline.compare(subject, options, workers=workers, depth="layers")

    return check


@pytest.fixture
def case(export):
    def case(name, **twins):
        file = script.run_file(TESTS / f"cases/{name}.py")
        twin, inputs = file.get_model(), file.get_inputs()
        for module, function in twins.items():
            setattr(twin, module, Lambda(function))
        return file.get_model(), inputs, export(twin, *(inputs[0] if isinstance(inputs, list) else inputs))

    return case


@pytest.fixture
def blamed(show):
    """Open a report's page, and follow its one finding from another layer."""

    def blamed(report, module, given="sample 0", tone="bad"):
        page, (finding,) = show(report), report.findings
        assert looking.unsaid(page, report) == set()
        buttons = f"#{'previous' if finding.layer else 'next'}", ".finding [data-layer]"
        page.evaluate("buttons => buttons.forEach((each) => document.querySelector(each).click())", buttons)
        row = report.layers[looking.chosen(page, report)]
        assert row.modules[0] == finding.modules[0] == module
        assert (
            looking.colour(page, "#detail-name")
            == looking.colour(page, "#layers [aria-selected=true]")
            == tone
        )
        assert page.inner_text("#detail .toned") == page.inner_text(".finding .toned")
        assert looking.facts(page).get("Input") == given
        assert all(each.inherited is None or each.inherited >= each.error for each in report.layers)
        return page

    return blamed


def naive_logaddexp(x):
    return (x[:, :8].exp() + x[:, 8:].exp()).log()


def test_a_wrong_rank(check, case, blamed):
    page = blamed(check(*case("min_max_rank_dropped", bound=lambda x: x.clamp(-0.5, 0.5))), "bound")
    assert "shape [8], where the reference has [1, 8]" in looking.facts(page)["Finding 1"]


def test_a_small_error_that_a_later_op_magnifies(check, case, blamed):
    model, samples, path = case("sigmoid_tail_log")
    report = check(model, samples, path)
    if not report.findings and plain.fault(model, samples, plain.open_session(path)) is None:
        pytest.skip("this onnxruntime computes the tail of a sigmoid rightly")
    page = blamed(report, "link", "sample 1")
    row, channel = report.findings[0].worst.index
    assert f"Worst at channel {channel}, position {row}." in page.inner_text("#map-note")


def test_an_overflow_has_its_own_colour_and_is_counted(check, case, blamed):
    page = blamed(check(*case("logaddexp_overflow", merge=naive_logaddexp)), "merge", "sample 1")
    page.hover("#map .cell >> nth=0")
    assert page.inner_text("#map-cell") == "channel 0, position 0: not finite"
    assert looking.colour(page, "#map .cell", "fill") == "broken"
    assert page.inner_text("#nonfinite") == "not finite: 6 checked, 0 in the reference"


def test_a_fault_that_only_a_probe_shows(check, case, blamed):
    model, inputs, path = case("logaddexp_overflow", merge=naive_logaddexp)
    report = check(model, inputs[0], path, probe=True)
    assert blamed(report, "merge", f"probe '{report.findings[0].probe}'").is_visible("#key-broken")


def test_integers_that_wrap(check, case, blamed):
    report = check(*case("uint8_shift_signed", pack=lambda codes: (codes.int() * 16).to(torch.int8)))
    facts, (finding,) = looking.facts(blamed(report, "pack")), report.findings
    assert (facts["Worst"], facts["Source"]) == ("[0, 0] is -112, reference 144", finding.source)
    assert facts["Own error"].startswith(f"{finding.error:.1e}, over")


def test_integers_that_no_float_tells_apart(check, export, blamed):
    x = torch.tensor([3, 2**61 + 1, 5])
    path = export(nn.Sequential(Lambda(lambda x: (x * 2).double().long())), x)
    page = blamed(check(nn.Sequential(Lambda(lambda x: x * 2)), x, path), "0")
    assert looking.facts(page)["Worst"] == f"[1] is {2**62}, reference {2**62 + 2}"
    assert looking.cells(page) == ["element 1: up to 2.0e+00"]


def test_the_map_of_a_conv1d_marks_the_channel_that_the_hint_names(check, export, blamed):
    model, x = nn.Sequential(nn.Conv1d(4, 16, 3), nn.Tanh()), torch.randn(1, 4, 200)
    path = export(model, x, edit=lambda graph: change(graph, "0.bias", lambda b: b + (np.arange(16) == 5)))
    page = blamed(report := check(model, x, path), "0")
    assert looking.facts(page)["Hint"] == "only channel 5 differs"
    assert {cell.partition(",")[0] for cell in looking.cells(page)} == {"channel 5"}
    assert page.text_content("#map .worst") == "5" and "the 16 channels" in page.inner_text("#map-note")
    assert [layer.picture.axis for layer in report.layers] == [1, 1]


def test_the_channels_are_followed_through_a_change_of_layout(check, export):
    x, swap = torch.randn(1, 8, 8, 8), Lambda(lambda x: x.permute(0, 2, 3, 1).sin())
    model = nn.Sequential(nn.Conv2d(8, 8, 1), swap, nn.Linear(8, 6), nn.Tanh())
    axes = {row.modules[0]: row.picture.axis for row in check(model, x, export(model, x)).layers}
    assert (axes["0"], axes["1"], axes["3"]) == (1, 3, 3)


def test_a_wrong_operand_is_what_the_pictures_show(check, export, blamed):
    model = nn.Sequential(nn.Linear(6, 8), Lambda(lambda x: x), nn.Linear(8, 3))
    twin = nn.Sequential(model[0], Lambda(lambda x: x * (1 + (torch.arange(8) == 2))), model[2])
    report = check(model, ROWS, export(twin, ROWS))
    page = blamed(report, report.findings[0].modules[0])
    assert {cell.partition(",")[0] for cell in looking.cells(page)} == {"channel 2"}


@pytest.fixture
def quantized(export):
    def quantized(count, weights="QUInt8"):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)) for _ in range(count)))
        path = export(model, x := torch.randn(8, 32))
        quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType[weights])
        return model, x, path

    return quantized


def test_a_lossy_pass_says_why_and_what_loses_most_without_scripts(check, quantized, show):
    page = show(report := check(*quantized(24)), "no script")
    assert report.verdict == "pass" and looking.unsaid(page, report) == set()
    assert all(
        part in page.inner_text("#why") for part in ("int8", f"{report.outputs[0].error:.1e}", "--max-error")
    )
    worst = sorted(report.layers, key=lambda layer: -layer.error)[:3]
    listed = [text.strip() for text in page.locator("#losing .mono").all_text_contents()]
    assert listed == [f"module {layer.modules[0]} adds an error of {layer.error:.1e}" for layer in worst]


def test_a_precision_finding_is_red_although_its_layer_is_within_its_limit(check, quantized, blamed):
    report = check(*quantized(3), max_error=1e-3)
    assert report.findings[0].kind == "precision"
    assert "within its limit" in looking.facts(blamed(report, report.findings[0].modules[0]))["Own error"]


def products_saturate():
    """Without VNNI, two neighbouring products of a uint8 and an int8 are summed in 16 bits."""
    graph = parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> product (uint8[8, 32] x) => (int32[8, 32] y)'
        "{ y = MatMulInteger(x, weight) }"
    )
    graph.graph.initializer.append(numpy_helper.from_array(np.full((32, 32), 127, np.int8), "weight"))
    (y,) = plain.open_session(graph.SerializeToString()).run(None, {"x": np.full((8, 32), 255, np.uint8)})
    return (y != 32 * 255 * 127).any()


def test_int8_products_that_saturate(check, quantized, blamed):
    if not products_saturate():
        pytest.skip("this CPU's products do not saturate")
    report = check(*quantized(6, "QInt8"))
    assert "no VNNI" in looking.facts(blamed(report, "0.0"))["Finding 1"]


def test_an_unmet_metric_leads_to_its_worst_sample(check, quantized, blamed):
    model, _, path = quantized(3)
    report = check(model, [(torch.randn(8, 32),) for _ in range(4)], path, metric=["snr>=80"])
    (metric,) = report.metrics
    page = blamed(report, metric.layers[0].modules[0], metric.worst[0].name)
    assert page.locator("#tree [aria-selected=true]").count() == 1
    assert f"{metric.worst[0].name} ({metric.worst[0].value:.4g})" in page.inner_text("#metrics")


class Thresholded(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.extra = nn.Linear(6, 8), True

    def forward(self, rows):
        signs = self.body(rows).sign()
        return {"signs": signs, "total": rows.sum()} if self.extra else signs


def test_a_warning_a_gap_and_the_bindings(check, export, blamed):
    twin = copy.deepcopy(model := Thresholded())
    twin.extra = False
    for parameter in twin.parameters():
        parameter.data *= 1.01
    page = blamed(report := check(model, ROWS, export(twin, ROWS)), "body", tone="warn")
    assert report.verdict == "pass" and page.inner_text("#why").startswith("1 warning, 1 gap.")
    assert "total: the graph has no such output" in page.inner_text("#gaps")
    assert page.locator("#bindings .mono").all_text_contents()[::2] == ["rows", "signs"]


def test_a_dump(check, blamed, tmp_path):
    model, x = sandwich(nn.Tanh()), ROWS
    np.save(tmp_path / "input.npy", x.numpy())
    for number, layer in enumerate(model):
        x = layer(x).detach() * (1.05 if number == 1 else 1)
        np.save(tmp_path / f"{number}.npy", x.numpy())
    assert "1.05 times" in looking.facts(blamed(check(model, ROWS, dump=tmp_path), "1"))["Hint"]


def test_between_two_dumps_only_the_culprit_is_red(blamed):
    dumps = (open_dump(TESTS / "dumps/samples/cann" / name) for name in ("dump", "faulty"))
    page = blamed(diff(*dumps, Options(pictures=True)), "block.0", None)
    assert [page.locator(f"#layers .{tone}").count() for tone in ("blamed", "over")] == [1, 8]
    assert (
        looking.colour(page, "#layers .over") == "ink" and "own error" not in page.inner_text("main").lower()
    )


def test_a_repair_shows_its_finding_before_and_its_layer_after(workers, export, show, tmp_path):
    model = sandwich(nn.Tanh())
    path = export(model, ROWS, edit=lambda graph: change_weight(graph, "/0/", lambda weight: weight * 1.1))
    options = Options(onnx=path, cache=False, pictures=True)
    report = repairing.fix(
        models.from_objects(model, ROWS, options), options, FixRequest(tmp_path / "fixed.onnx", 60), workers
    )
    page, (before,) = show(report), report.repair.first_findings
    assert looking.unsaid(page, report) == set()
    cells = page.locator("#before-after [data-label]").all_text_contents()
    assert cells[:2] == [f"{before.error:.1e}, limit {before.limit:.1e}", "no finding"]
    assert cells[3].startswith(f"error {report.outputs[0].error:.1e}")
    page.click("#repair >> text=Show layer")
    assert report.layers[looking.chosen(page, report)].modules == ["0"]


def test_a_hint_calls_only_the_true_axis_channels(check, export):
    def hint(shape, wrong):
        conv, x = getattr(nn, f"Conv{len(shape) - 2}d")(8, 8, 1), torch.randn(shape)
        twin = nn.Sequential(conv, Lambda(lambda x: x * (2 + wrong)))
        (finding,) = check(nn.Sequential(conv, Lambda(lambda x: x * 2)), x, export(twin, x)).findings
        return finding.hint.partition(",")[0]

    third = torch.arange(8) == 3
    assert hint((2, 8, 8), third[:, None]) == "only channel 3 differs"
    assert hint((2, 8, 8, 8), third) == "only index 3 of axis 3 differs"
