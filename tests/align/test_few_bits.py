"""Weights in 4 or 8 bits are held to their grid, and fp8 to its own limits."""

import copy
from collections import OrderedDict

import numpy as np
import onnxruntime
import pytest
import quantizing
import torch
from onnxruntime.quantization import QuantFormat
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from small_models import ROWS, SEQUENCE, blamed, change, encoder, sandwich
from torch import nn

FORMS = {
    "symmetric": {"block_size": 32, "is_symmetric": True},
    "zero points": {"block_size": 16},
    "int8 products": {"block_size": 32, "accuracy_level": 4},
    "8 bits": {"block_size": 32, "bits": 8},
    "QDQ": {"block_size": 32, "quant_format": QuantFormat.QDQ},
}


@pytest.mark.parametrize("form", FORMS)
def test_scales_that_are_a_tenth_off_are_one_finding(check, exported, form):
    model = encoder(64)
    graph = exported(model, SEQUENCE, opset_version=20)
    weight = next(node.input[1] for node in graph.graph.node if node.name == "/1/value/MatMul")
    quantizer = MatMulNBitsQuantizer(graph, **FORMS[form])
    quantizer.process()
    graph = quantizer.model.model
    assert check(model, SEQUENCE, graph, strict=True).verdict == "pass"
    scales = next(t.name for t in graph.graph.initializer if t.name.startswith(weight) and "scales" in t.name)
    assert blamed(check(model, SEQUENCE, change(graph, scales, lambda scale: scale * 1.1))) == ["1.value"]


@pytest.mark.parametrize("factor", [1, 1.1])
def test_fp8_is_recognized_and_a_wrong_scale_is_one_finding(check, exported, save, factor):
    model = encoder(64)
    graph = exported(model, SEQUENCE, input_names=["x"])
    weight = next(node.input[1] for node in graph.graph.node if node.name == "/2/key/MatMul")
    graph = quantizing.in_fp8(save(graph), {"x": SEQUENCE.numpy()})
    report = check(
        model, SEQUENCE, change(graph, f"{weight}_scale", lambda s: s * np.float32(factor)), strict=True
    )
    assert (report.precision, report.gaps, blamed(report)) == ("fp8", [], ["2.key"] * (factor != 1))


def test_a_relu_that_onnxruntime_drops_before_fp8_is_put_down_to_its_optimizer(check, exported, save):
    model = sandwich(nn.ReLU(), 32)
    graph = quantizing.in_fp8(save(exported(model, ROWS, input_names=["x"])), {"x": ROWS.numpy()})
    (deployed,) = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"x": ROWS.numpy()})
    if np.allclose(deployed, model(ROWS).detach(), atol=0.1):
        pytest.skip("onnxruntime keeps a Relu before an fp8 QuantizeLinear now")
    assert check(model, ROWS, graph, opt_level="basic").verdict == "pass"
    (finding,) = check(model, ROWS, graph).findings
    assert (finding.stage, "1" in finding.modules) == ("runtime-optimizer", True)


@pytest.mark.parametrize("scaled", ["up", "norm"])
@pytest.mark.parametrize("is_undone", [True, False])
def test_channels_may_be_scaled_if_the_next_weight_undoes_it(check, exported, scaled, is_undone):
    layers = {"first": nn.Linear(64, 64), "norm": nn.LayerNorm(64), "up": nn.Linear(64, 128)}
    model = nn.Sequential(OrderedDict(**layers, act=nn.ReLU(), down=nn.Linear(128, 64))).requires_grad_(False)
    x = torch.randn(2, 8, 64)
    changed = copy.deepcopy(model)
    maker, reader = (changed.up, changed.down) if scaled == "up" else (changed.norm, changed.up)
    factors = torch.empty(len(maker.weight)).uniform_(0.7, 1.5)
    reader.weight /= factors
    if is_undone:
        maker.weight *= factors.view(-1, *[1] * (maker.weight.dim() - 1))
        maker.bias *= factors
    quantizer = MatMulNBitsQuantizer(exported(changed, x, opset_version=20), block_size=32, bits=8)
    quantizer.process()

    report = check(model, x, quantizer.model.model, depth="layers")
    assert blamed(report) == ([] if is_undone else ["down" if scaled == "up" else "up"])
