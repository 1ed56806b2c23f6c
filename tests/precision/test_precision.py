"""Low precision passes when it is healthy, and excuses no fault."""

import copy

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from small_models import (
    IMAGE,
    ROWS,
    SEQUENCE,
    Cnn,
    blamed,
    change,
    change_weight,
    encoder,
    insert_after,
    node,
    sandwich,
)
from torch import nn

MODELS = {"cnn": (Cnn, IMAGE, "blocks.0.conv1"), "encoder": (encoder, SEQUENCE, "1.out")}


def kinds(result):
    return [finding.kind for finding in result.findings]


def scope(module):
    return {"blocks.0.conv1": "/blocks/blocks.0/conv1/", "1.out": "/1/out/"}[module]


@pytest.fixture(params=MODELS)
def case(request, exported):
    build, x, module = MODELS[request.param]
    model = build()
    return model, x, exported(model, x, input_names=["x"]), module


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_fp16_passes_and_a_small_fault_in_it_is_one_finding(check, case, keep_io_types):
    model, x, graph, module = case
    half = convert_float_to_float16(graph, keep_io_types=keep_io_types)
    result = check(model, x, half, strict=True)
    assert (result.verdict, result.precision, result.outputs[0].limit) == ("pass", "fp16", result.budget)
    assert blamed(check(model, x, change_weight(half, scope(module), lambda w: w * 1.02))) == [module]


def test_a_half_model_is_held_to_its_own_noise(check):
    result = check(encoder().half(), SEQUENCE.half(), exporter="legacy", strict=True)
    assert (result.verdict, result.precision) == ("pass", "fp16")


def test_an_fp16_overflow_is_one_finding(check, exported):
    model = sandwich(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)))
    model[0].weight.data *= 400
    model[1][0].weight.data *= 400
    graph = convert_float_to_float16(exported(model, ROWS), keep_io_types=True)
    result = check(model, ROWS, graph)
    (finding,) = result.findings
    assert (finding.modules[0], finding.kind) == ("1.0", "nonfinite")
    # Where the CPU provider keeps the sum in float32, the outputs are unharmed.
    assert finding.severity == ("warning" if result.outputs[0].passed else "error")
    assert "fp16 ends at 65504" in finding.hint


def test_an_overflow_of_most_elements_is_not_blamed_on_the_layer_before(check, exported):
    nn, x = torch.nn, torch.randn(2, 8, 32)
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32))
    model[0].weight.data *= 20
    model[1].weight.data *= 9000
    result = check(model, x, convert_float_to_float16(exported(model, x), keep_io_types=True))
    assert [(finding.modules[0], finding.kind) for finding in result.findings] == [("1", "nonfinite")]


def test_an_unexpected_loss_everywhere_is_one_finding(check, case):
    model, x, graph, _ = case
    half = convert_float_to_float16(graph, keep_io_types=True)
    assert kinds(check(model, x, half, precision="fp32")) == ["precision"]


def test_bf16_weights_pass_once_accepted(check, case):
    model, x, graph, _ = case
    for tensor in graph.graph.initializer:
        change(graph, tensor.name, lambda w: torch.from_numpy(w).bfloat16().float().numpy())
    assert kinds(check(model, x, graph)) == ["precision"]
    assert check(model, x, graph, precision="bf16", strict=True).verdict == "pass"


def test_max_error_is_a_budget_for_the_outputs(check, case):
    model, x, graph, _ = case
    half = convert_float_to_float16(graph, keep_io_types=True)
    assert check(model, x, half, max_error=0.01).verdict == "pass"
    assert kinds(check(model, x, half, max_error=1e-6)) == ["precision"]


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.batches = iter([{"x": torch.randn_like(x).numpy()} for _ in range(16)] + [{"x": x.numpy()}])

    def get_next(self):
        return next(self.batches, None)


def quantized(source, x, form):
    target = source.with_name(f"{form}.onnx")
    unsigned = {"weight_type": quantization.QuantType.QUInt8}  # u8 by s8 saturates on a CPU without VNNI
    if form == "dynamic":
        quantization.quantize_dynamic(source, target, **unsigned)
    else:
        layout, kind = getattr(quantization.QuantFormat, form), quantization.QuantType.QUInt8
        quantization.quantize_static(source, target, Calibration(x), layout, activation_type=kind, **unsigned)
    return onnx.load(target)


@pytest.mark.parametrize("reference", ["torch", "onnx"])
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_int8_passes_and_a_wrong_scale_is_one_finding(check, case, save, form, reference):
    model, x, graph, module = case
    source = save(graph)
    small = quantized(source, x, form)
    model, inputs = (model, x) if reference == "torch" else (source, {"x": x})
    result = check(model, inputs, small, strict=True)
    assert (result.verdict, result.precision, result.findings) == ("pass", "int8", [])

    product = next(n for n in graph.graph.node if n.name.startswith(scope(module)) and len(n.input) > 1)
    faults = [(f"{product.input[1]}_scale", 2)]
    if form == "QDQ":  # in the other form, the next layer's bias shares the scale and goes wrong too
        scales = [t.name for t in small.graph.initializer if t.name.startswith(scope(module))]
        # A convolution's result is quantized after the ReLU that was folded into its range.
        activation = [n for n in scales if n.endswith("_scale")] or [
            "/blocks/blocks.0/relu/Relu_output_0_scale"
        ]
        faults += [(activation[-1], factor) for factor in (1 / 8, 8, 40)]
    for name, factor in faults:
        faulty = change(copy.deepcopy(small), name, lambda scale, factor=factor: scale * factor)
        findings = check(model, inputs, faulty).findings
        assert [module in finding.modules for finding in findings] == [True], (name, factor, findings)


def test_a_cpu_that_saturates_signed_weights_is_one_finding_and_no_layers_fault(check, exported, save):
    model = encoder()
    source = save(exported(model, SEQUENCE))
    quantization.quantize_dynamic(source, source, per_channel=True, weight_type=quantization.QuantType.QInt8)
    result = check(model, SEQUENCE, source, strict=True)
    assert max(layer.error for layer in result.layers) < 0.02
    expected = [("precision", "kernel")] if result.outputs[0].error > 0.15 else []
    assert [(finding.kind, finding.stage) for finding in result.findings] == expected


def test_an_overflow_that_the_cpu_avoids_is_a_warning(check, exported):
    model = sandwich(lambda x: x * 900 * ((x * 900).pow(2).mean(1, keepdim=True) + 1e-6).rsqrt())
    result = check(model, ROWS, convert_float_to_float16(exported(model, ROWS), keep_io_types=True))
    assert [(f.modules[0], f.op, f.kind) for f in result.findings] == [("1", "aten.pow", "nonfinite")]
    assert result.findings[0].severity == ("warning" if result.outputs[0].passed else "error")


def test_quantization_that_the_model_performs_gets_fp32_limits(check, exported):
    model = sandwich(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.02, 0, -128, 127))
    graph = exported(model, ROWS)
    assert check(model, ROWS, graph, strict=True).precision == "fp32"
    faulty = insert_after(graph, node(graph, "/1/", "DequantizeLinear"), ("Mul", np.float32(1.002), {}))
    assert blamed(check(model, ROWS, faulty)) == ["1"]


class Bucketed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.table = nn.Linear(6, 8), nn.Embedding(8, 8)

    def forward(self, x):
        return self.first(x) + self.table((torch.arange(x.shape[0]) * (1 / 3)).long())


def test_a_choice_that_fp16_gets_wrong_on_every_input_is_no_near_tie(check, exported):
    model = Bucketed().eval()
    graph = exported(model, ROWS, input_names=["x"], dynamic_axes={"x": [0]})
    assert check(model, ROWS, convert_float_to_float16(graph, keep_io_types=True)).verdict == "mismatch"


class Router(nn.Module):
    """As DeepSeek's. The first choice looks like the second, whose order torch leaves open."""

    def __init__(self):
        super().__init__()
        self.scores, self.experts = nn.Linear(6, 4), nn.Parameter(torch.randn(4, 8))
        self.scores.weight.data /= 8  # so that some scores tie in fp16
        self.scores.bias.data.zero_()

    def forward(self, x):
        scores = self.scores(x).sigmoid()
        best = scores.view(-1, 1, 4).topk(2, -1)[0].sum(-1).topk(1)[0]
        chosen = scores.masked_fill(best < 0, -torch.inf).topk(2, -1, sorted=False)[1]
        weights = scores.gather(1, chosen)
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return (self.experts[chosen] * weights[..., None]).sum(1)


def test_an_unsorted_choice_that_fp16_makes_in_float32_may_have_another_order(check):
    torch.manual_seed(0)
    model, x = Router(), torch.randn(24, 6)
    graph = torch.onnx.export(model.eval(), (x,), verbose=False).model_proto
    half = OnnxModel(convert_float_to_float16(graph, keep_io_types=True))
    half.topological_sort()
    assert check(model, x, half.model, strict=True).verdict == "pass"
    model.scores.weight.data *= -1  # other experts are no other order
    assert check(model, x, half.model).verdict == "mismatch"


def test_a_submodule_called_rounded_keeps_its_nodes_when_fp16_is_rounded(check, exported):
    def checked(name):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8))
        model.add_module(name, nn.Sequential(nn.ReLU(), nn.Linear(8, 8)))
        x = torch.randn(4, 8)
        half = convert_float_to_float16(exported(model.eval(), x))
        assert any(f"/{name}/" in step.name for step in half.graph.node)
        return check(model, x, half, depth="layers", strict=True)

    result, control = checked("rounded"), checked("other")
    assert result.verdict == "pass"
    assert any("Each fp16 result was rounded" in notice for notice in result.notices)
    assert (result.providers, result.coverage) == (control.providers, control.coverage)
