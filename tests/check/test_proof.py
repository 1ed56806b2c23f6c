"""What a pass proves beyond the layers, and where the blame falls when the graph does more or less."""

import copy
import json

import pytest
import torch
from onnxruntime import quantization
from small_models import IMAGE, ROWS, SEQUENCE, Lambda, blamed, change_weight, sandwich
from torch import nn

import graphcheck
from graphcheck.report import junit


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.kept, self.calls = step, None, 0

    def forward(self, x):
        self.calls += 1
        return self.step(self, x)


def running_maximum(module, x):
    module.kept = x.abs().max() if module.kept is None else torch.maximum(module.kept, x.abs().max())
    return x / module.kept


def cached_table(module, x):
    module.kept = torch.arange(8.0).sin() if module.kept is None else module.kept
    return x + module.kept


@pytest.mark.parametrize("step", [running_maximum, lambda module, x: x * module.calls])
def test_state_that_changes_a_later_call_is_a_finding(check, step):
    (finding,) = check(sandwich(Stateful(step)), ROWS, exporter="legacy").findings
    assert (finding.kind, finding.modules[0], finding.stage) == ("state", "1", "capture")


def test_state_that_changes_nothing_is_silent(check):
    assert check(sandwich(Stateful(cached_table)), ROWS, exporter="legacy", strict=True).verdict == "pass"


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.Dropout(1e-4), nn.BatchNorm1d(8)], ids=str)
def test_a_node_in_training_mode_is_an_error_even_where_the_runtime_drops_it(check, exported, layer):
    model = sandwich(layer)
    graph = exported(
        copy.deepcopy(model), ROWS, training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False
    )
    result = check(model, ROWS, graph, precision="fp16")
    assert (result.verdict, blamed(result)) == ("mismatch", ["1"])
    assert "training mode" in result.findings[0].detail


def test_one_draw_shared_between_two_outputs_fails(check, exported):
    model = nn.Sequential(
        nn.Linear(6, 4), Lambda(lambda y: (y + torch.randn_like(y), y * torch.randn_like(y)))
    )
    shared = nn.Sequential(model[0], Lambda(lambda y: (y + (noise := torch.randn_like(y)), y * noise)))
    assert check(model, ROWS, exported(model, ROWS), strict=True).verdict == "pass"
    assert not all(output.passed for output in check(model, ROWS, exported(shared, ROWS)).outputs)


class Residual(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x):
        return x + 0.1 * self.step(x)


class Beside(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, y):
        return torch.cat([y * 640, self.activation(y - 2)], 1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(6, 6), nn.LayerNorm(6)

    def forward(self, x):
        return self.norm(x + 0.1 * self.linear(x).tanh())


class Settling(Block):
    """A stack of these reaches a fixed point, after which every block gives the same result."""

    def forward(self, x):
        return self.linear(x).tanh()


@pytest.mark.parametrize("kind", [Block, Settling])
@pytest.mark.parametrize("factor", [-1, 1.03])
def test_a_fault_among_a_hundred_identical_blocks_is_found_in_its_own(check, exported, kind, factor):
    block = kind()
    model = nn.Sequential(*(copy.deepcopy(block) for _ in range(100)))
    faulty = copy.deepcopy(model)
    faulty[57].linear.weight.data *= factor
    assert blamed(check(model, ROWS, exported(faulty, ROWS), depth="layers")) == ["57.linear"]


@pytest.mark.parametrize("before", [lambda x: x.flip(1), nn.Upsample(scale_factor=2)], ids=["bgr", "resize"])
def test_preprocessing_inside_the_file_is_the_models_own_fault(check, exported, before):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    assert blamed(check(model, IMAGE, exported(nn.Sequential(Lambda(before), model), IMAGE))) == [""]


@pytest.mark.parametrize("choose", [lambda y: y.topk(3).indices, lambda y: y[y[:, 0] > y[:, 0].mean()]])
def test_near_ties_that_int8_flips_are_silent(check, exported, save, choose):
    model, x = nn.Sequential(sandwich(nn.ReLU()), Lambda(choose)), torch.randn(600, 6)
    path = save(exported(model, x))
    quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType.QUInt8)
    result = check(model, x, path, strict=True)
    assert (result.verdict, result.outputs[0].error > 0) == ("pass", True)


def test_an_int8_loop_whose_calls_look_alike_is_silent(check, exported, save):
    step = sandwich(nn.Tanh())
    step.append(nn.Linear(step[2].out_features, 6))
    model = nn.Sequential(*[Residual(step)] * 8)
    path = save(exported(model, ROWS * 100))
    quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType.QUInt8)
    assert check(model, ROWS * 100, path, strict=True, depth="layers").verdict == "pass"


def test_a_wrong_activation_beside_large_boxes_is_found_within_the_budget(check, exported):
    def detector(activation):
        return nn.Sequential(layer, Beside(activation))

    layer = nn.Linear(6, 8)
    result = check(
        detector(nn.Sigmoid()), ROWS * 3, exported(detector(nn.Hardsigmoid()), ROWS * 3), precision="bf16"
    )
    assert blamed(result) == ["1.activation"]


def test_swapped_input_names_show_on_the_sample_that_tells_them_apart(check, exported):
    class Difference(nn.Module):
        def forward(self, a, b):
            return (a - 2 * b).tanh()

    graph = exported(Difference(), ROWS, ROWS.sin(), input_names=["b", "a"])
    (finding,) = check(Difference(), [(ROWS, ROWS), (ROWS, ROWS.sin())], graph).findings
    assert (finding.kind, finding.sample) == ("interface", 1)


def test_a_weight_on_its_quantizers_tie_is_silent(check):
    class Rounded(nn.Linear):
        def forward(self, x):
            zeros = torch.zeros(self.out_features, dtype=torch.int32)
            return x @ torch.fake_quantize_per_channel_affine(self.weight, self.scales, zeros, 0, -128, 127).T

    model = Rounded(6, 256)
    model.scales = model.weight.detach().abs().amax(1) / 127.5
    result = check(model, ROWS, exporter="legacy", strict=True, depth="layers")
    assert (result.verdict, result.outputs[0].error > 1e-5) == ("pass", True)


def test_a_finding_points_at_its_row_on_the_probe_that_failed(check):
    model = sandwich(lambda x: x * 0.1 if x.abs().max() > 50 else x)
    result = check(model, ROWS, exporter="legacy", probe=True, depth="layers")
    finding = result.findings[0]
    row = result.layers[finding.layer]
    assert finding.probe
    assert (row.modules[0], row.error, row.probe) == (finding.modules[0], finding.error, finding.probe)


def test_gaps_bindings_and_the_budget_are_reported(exported, save):
    model = nn.Sequential(sandwich(nn.ReLU()), Lambda(lambda y: {"scores": y, "total": y.sum()}))
    path = save(exported(model[0], ROWS, input_names=["rows"], output_names=["scores"]))
    report = graphcheck.compare(model, ROWS, path, precision="fp16")
    data = json.loads(report.to_json())
    assert (data["verdict"], data["budget"]) == ("pass", 0.05)
    assert data["gaps"] == [{"what": "total", "why": "the graph has no such output"}]
    assert [list(each.values()) for each in data["bindings"]] == [
        ["input", "input", "rows", None],
        ["output", "scores", "scores", None],
    ]
    assert "not checked  total: the graph has no such output" in str(report)
    assert [case.status for case in junit.cases_of(report)] == ["skipped", "pass"]
    assert graphcheck.compare(model, ROWS, path, strict=True, skip_output="total").verdict == "pass"


def test_outputs_that_are_no_tensors_are_compared_or_named(check, exported):
    inner = sandwich(nn.ReLU())
    model = nn.Sequential(inner, Lambda(lambda y: (y, y.numpy() * 2, torch.distributions.Normal(y, 1))))
    result = check(
        model, ROWS, exported(nn.Sequential(inner, Lambda(lambda y: (y, y * 3))), ROWS), depth="layers"
    )
    assert [output.passed for output in result.outputs] == [True, False]
    assert [gap.what for gap in result.gaps] == ["output 2"]


def test_a_fault_behind_an_output_that_says_nothing_is_no_pass(check, exported):
    model = sandwich(lambda x: x.tanh() * torch.nan)
    graph = change_weight(exported(model, ROWS), "/0/", lambda w: -w)
    assert check(model, ROWS, graph).verdict == "mismatch"


def test_a_test_for_infinity_that_meets_the_lowest_float_is_no_near_tie(check, exported):
    def emptied(fill):
        def function(x):
            masked = x.masked_fill(x < 0, -torch.inf)
            masked = (
                nn.functional.max_pool1d(masked, 2)
                if fill is None
                else nn.functional.max_pool1d(masked.clamp(min=fill), 2)
            )
            return torch.where(masked.isinf(), 0.0, masked).tanh()

        return function

    model = nn.Sequential(nn.Linear(6, 8), Lambda(emptied(None)), nn.Linear(4, 3))
    other = nn.Sequential(model[0], Lambda(emptied(torch.finfo(torch.float32).min)), model[2])
    result = check(model, SEQUENCE, exported(other, SEQUENCE))
    assert (result.verdict, blamed(result)) == ("mismatch", ["1"])
