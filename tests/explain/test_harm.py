"""What findings and roundings do to the outputs, and the order and the words in which a report says so."""

import copy
import dataclasses
import shutil
import types

import ablating
import deployments
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from small_models import change, change_weight
from torch import nn

import graphcheck
from graphcheck.check.totals import costs
from graphcheck.report import terminal
from graphcheck.results import Comparison, Finding

_SEEDED = torch.Generator().manual_seed(0)
IMAGE = (torch.randn(1, 8, 12, 12, generator=_SEEDED) * 2,)
ROWS = (torch.randn(16, 64, generator=_SEEDED),)
WRONG_FILE = "the file itself is wrong"
LOSS = "a loss of quantization"


class Head(nn.Module):
    """Boxes up to `size` beside scores up to 1, which `finish` goes on with."""

    def __init__(self, finish, size=640):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.SiLU(), nn.Conv2d(8, 8, 1), nn.SiLU())
        self.box, self.cls = nn.Conv2d(8, 4, 1), nn.Conv2d(8, 6, 1)
        self.norm, self.mix, self.rescore = (
            nn.InstanceNorm2d(10),
            nn.Conv2d(10, 6, 1),
            nn.Conv2d(6, 4, 1, bias=False),
        )
        self.finish, self.size = finish, size

    def forward(self, x):
        features = self.body(x)
        joined = torch.cat([self.box(features).sigmoid() * self.size, self.cls(features).sigmoid()], 1)
        return self.finish(self, joined)


def at_the_end(_, joined):
    return joined.flatten(2)


def split_again(head, joined):
    boxes, scores = joined.split([4, 6], 1)
    return boxes, head.rescore(scores)


def normalized(head, joined):
    return head.mix(head.norm(joined))


def mixed(head, joined):
    return head.mix(joined)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(64, 16), nn.Linear(64, 16)
        self.register_buffer("mask", torch.full((16, 16), -1e4).triu(1))

    def forward(self, x):
        return (self.query(x) @ self.key(x).T + self.mask).softmax(-1) @ x


@pytest.fixture
def lowered(tmp_path):
    """Return the paths of a model's float file, and of that in static int8."""

    def lowered(model, *samples, form="QDQ"):
        source, target = tmp_path / "float.onnx", tmp_path / "int8.onnx"
        torch.onnx.export(model.eval(), samples[0], source, dynamo=False, opset_version=18, input_names=["x"])
        feeds = iter([{"x": x.numpy()} for (x,) in samples])
        reader = types.SimpleNamespace(get_next=lambda: next(feeds, None))
        unsigned = dict.fromkeys(["activation_type", "weight_type"], quantization.QuantType.QUInt8)
        quantization.quantize_static(source, target, reader, quantization.QuantFormat[form], **unsigned)
        return source, target

    return lowered


def plain_error(model, inputs, graph):
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    actual = session.run(None, {session.get_inputs()[0].name: inputs[0].numpy()})[0]
    expected = model(*inputs).detach().numpy()
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("finish", [at_the_end, split_again, normalized])
def test_a_scale_that_boxes_and_scores_share_is_the_one_finding(check, lowered, finish, form):
    model = Head(finish)
    report = check(model, IMAGE, lowered(model, IMAGE, form=form)[1])
    (finding,) = report.findings
    assert (report.verdict, finding.op, finding.stage) == ("mismatch", "aten.cat", "quantization")
    assert "Concat" in finding.nodes[0] and finding.effect > 0.5
    assert "from aten.sigmoid" in finding.hint and "share one scale" in finding.hint
    text = terminal.as_text(report)
    assert LOSS in text and WRONG_FILE not in text


def test_a_shared_scale_is_found_from_the_float_file_too(lowered):
    source, target = lowered(Head(split_again), IMAGE)
    (finding,) = graphcheck.compare(str(source), IMAGE, target).findings
    assert finding.op == "Concat" and "share one scale" in finding.hint


def test_a_mask_that_shares_the_scores_scale_is_named(check, lowered):
    model = Masked()
    (finding,) = check(model, ROWS, lowered(model, ROWS)[1]).findings
    assert finding.op == "aten.add" and "a mask's fill" in finding.hint


class Attending(Masked):
    def forward(self, x):
        lowest = self.mask.where(self.mask == 0, torch.finfo(x.dtype).min)
        return nn.functional.scaled_dot_product_attention(
            *(each[None, None] for each in (self.query(x) * 4, self.key(x), x[:, :16])), lowest
        )


def test_a_mask_inside_an_attention_is_named_too(check, lowered):
    model = Attending()
    (finding,) = check(model, ROWS, lowered(model, ROWS)[1]).findings
    assert finding.stage == "quantization" and "a mask's fill" in finding.hint


@pytest.mark.parametrize(("finish", "size"), [(mixed, 640), (at_the_end, 8)])
def test_sizes_that_differ_harmlessly_are_no_finding(check, lowered, finish, size):
    model = Head(finish, size)
    report = check(model, IMAGE, lowered(model, IMAGE)[1])
    assert (report.verdict, report.findings) == ("pass", [])


def test_a_quiet_sample_is_no_fault_of_scales_that_fit_a_loud_one(check, lowered):
    model, loud, quiet = Head(mixed), (IMAGE[0] * 4,), (IMAGE[0] / 3,)
    _, target = lowered(model, loud, quiet)
    assert check(model, [loud, quiet], target).findings == []
    assert check(model, [quiet, *[loud, quiet] * 10], target).findings == []  # so many are streamed

    alone = check(model, quiet, target)  # nothing shows that these scales fit any input
    assert {finding.stage for finding in alone.findings} == {"calibration"}


def test_a_wrong_weight_is_no_loss_of_quantization(check, lowered):
    model = Head(mixed)
    faulty = change(onnx.load(lowered(model, IMAGE)[1]), "body.2.weight_scale", lambda scale: scale * 2)
    (finding,) = check(model, IMAGE, faulty).findings
    assert (finding.modules[0], finding.stage) == ("body.2", "export")


def test_a_harmless_fault_does_not_hide_a_shared_scale(check, lowered):
    model = Head(at_the_end)
    graph = onnx.load(lowered(model, IMAGE)[1])
    faulty = change(graph, "/body/body.0/Conv_output_0_scale", lambda scale: scale * 16)
    report = check(model, IMAGE, faulty)
    first, *others = report.findings
    assert first.op == "aten.cat" and "share one scale" in first.hint
    assert [finding.modules[0] for finding in others] == ["body.0"]
    assert "1 more with little effect on the outputs" in terminal.as_text(report)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.faint, self.main = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.faint(x).tanh() / 100 + self.main(x)


def test_an_effect_is_the_error_of_a_file_with_only_that_fault(check, exported):
    model = Branches().eval()
    graph = exported(model, *ROWS)
    faint = change_weight(copy.deepcopy(graph), "/faint/", lambda weight: weight * 2)
    main = change_weight(copy.deepcopy(graph), "/main/", lambda weight: weight * 1.2)
    both = change_weight(copy.deepcopy(faint), "/main/", lambda weight: weight * 1.2)
    report = check(model, ROWS, both)
    assert [finding.modules[0] for finding in report.findings] == ["faint", "main"]  # as they run
    expected = [plain_error(model, ROWS, single) for single in (faint, main)]
    assert [finding.effect for finding in report.findings] == pytest.approx(expected, rel=1e-3)
    assert "little effect" not in terminal.as_text(report)


def test_at_low_precision_the_larger_effect_comes_first(check, exported, save):
    model = Branches().eval()
    graph = change_weight(exported(model, *ROWS), "/faint/", lambda weight: weight * 2)
    path = save(change_weight(graph, "/main/", lambda weight: weight * 1.5))
    quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType.QUInt8)
    report = check(model, ROWS, path)
    assert [finding.modules[0] for finding in report.findings] == ["main", "faint"]
    assert [report.layers[finding.layer].modules[0] for finding in report.findings] == ["main", "faint"]


def _report(*effects, severities=()):
    findings = [
        Finding([f"layer{number}"], "op", None, [], "value", 0.5, 0.1, effect=effect)
        for number, effect in enumerate(effects)
    ]
    for number, severity in enumerate(severities):
        findings[number] = dataclasses.replace(findings[number], severity=severity)
    return Comparison("mismatch", "int8", findings, budget=0.3)


@pytest.mark.parametrize(
    ("report", "listed"),
    [
        pytest.param(_report(1.0, 0.2, 0.01), [0, 1], id="little-beside-the-largest"),
        pytest.param(_report(1e-4, 5e-5), [0, 1], id="all-are-small"),
        pytest.param(_report(90.0, 0.4, 0.2), [0, 1], id="over-the-budget"),
        pytest.param(_report(None, 1.0, 0.01), [0, 1], id="not-measured"),
        pytest.param(_report(*[None] * 7, 1.0), [0, 1, 2, 3, 4, 5, 7], id="the-largest-comes-late"),
        pytest.param(_report(0.01, 1.0, severities=["error", "warning"]), [0, 1], id="the-only-error"),
    ],
)
def test_the_terminal_folds_only_what_is_harmless(report, listed):
    titles = [line for line in terminal.as_text(report).splitlines() if line[:1].isdigit()]
    assert [int(title.partition(".")[0]) - 1 for title in titles] == listed


class Stack(nn.Module):
    """Residual layers. That at `loud` adds the most, so its rounding costs most, with no larger own error."""

    def __init__(self, depth, loud):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(depth)))
        self.gains = [1.5 if number == loud else 0.2 for number in range(depth)]

    def forward(self, x):
        for gain, layer in zip(self.gains, self.layers, strict=True):
            x = x + layer(x).tanh() * gain
        return x


@pytest.mark.parametrize("kind", ["int4", "dynamic"])
@pytest.mark.parametrize("most_work", [costs._MOST_WORK, 0], ids=["each-alone", "in-groups"])
def test_the_layer_that_costs_most_is_found_with_its_weights(check, tmp_path, monkeypatch, kind, most_work):
    monkeypatch.setattr(costs, "_MOST_WORK", most_work)
    model, source, target = Stack(24, loud=13).eval(), tmp_path / "float.onnx", tmp_path / "low.onnx"
    torch.onnx.export(model, ROWS, source, dynamo=False, input_names=["x"])
    ablating.lower(kind, source, target, {})
    modules = {f"layers.{number}" for number in range(24)}
    error, left = ablating.errors_without(kind, source, target, {"x": ROWS[0].numpy()}, modules)
    assert min(left, key=left.get) == "layers.13"

    report = check(model, ROWS, target, max_error=error / 2)
    assert report.findings[0].modules == report.costs[0].modules == ["layers.13"]
    assert report.costs[0].without == pytest.approx(left["layers.13"], rel=0.15)
    assert (report.findings[0].stage, report.findings[0].hint) == ("quantization", None)

    passing = check(model, ROWS, target, max_error=error * 2)
    assert passing.verdict == "pass" and "cost most  layers.13" in terminal.as_text(passing)


def test_an_encoder_is_charged_with_what_it_does_to_the_logits(tmp_path):
    source = deployments.whisper(tmp_path / "whisper")
    exact = deployments.by_optimum(source, tmp_path / "float")
    folder = shutil.copytree(exact, tmp_path / "low")
    ablating.lower("int4", exact / "encoder_model.onnx", folder / "encoder_model.onnx", {})
    for name in ("decoder_model.onnx", "decoder_with_past_model.onnx"):
        ablating.lower("dynamic", exact / name, folder / name, {})
    report = graphcheck.compare(f"hf:{source}", onnx=folder, steps=2, probe=False, metric=["cosine:logits"])
    first = report.metrics[0].layers[0]
    assert first.modules[0].startswith("model.encoder.") and first.file == "encoder_model.onnx"
