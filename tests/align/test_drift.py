"""Values that earlier rounding has moved out of a sound grid are no fault, and a wrong grid still is."""

import numpy as np
import onnx
import pytest
import stock_files
import torch
from onnx import numpy_helper
from torch import nn


class Cancelling(nn.Module):
    """Takes the difference of two results that are nearly equal, so that rounding is most of it."""

    def __init__(self):
        super().__init__()
        self.twins, self.hidden, self.head = nn.Linear(32, 128), nn.Linear(64, 64), nn.Linear(64, 16)
        self.twins.weight.data[64:] = self.twins.weight.data[:64] + 0.001 * torch.randn(64, 32)
        self.twins.bias.data[64:] = self.twins.bias.data[:64]

    def forward(self, x):
        left, right = self.twins(x).chunk(2, -1)
        return self.head(self.hidden(100 * (left - right)).relu())


def at_layers(report):
    return [finding for finding in report.findings if finding.kind not in ("budget", "precision")]


# With three axes, a product and its bias are two nodes, and a grid lies between them.
@pytest.mark.parametrize(("kind", "shape"), [("qdq", (16, 32)), ("qdq", (2, 8, 32)), ("qoperator", (16, 32))])
def test_drift_is_a_loss_and_no_fault(check, tmp_path, kind, shape):
    model, x = Cancelling(), torch.randn(shape)
    report = check(model, x, stock_files.quantized(model, x, kind, tmp_path), depth="layers")
    assert report.verdict == "mismatch"
    assert at_layers(report) == []


@pytest.mark.parametrize("shape", [(16, 32), (2, 8, 32)])
def test_a_grid_that_also_clips_the_models_own_values_is_a_fault(check, tmp_path, shape):
    model, x = Cancelling(), torch.randn(shape)
    graph = onnx.load(stock_files.quantized(model, x, "qdq", tmp_path))
    (product,) = (node for node in graph.graph.node if node.name in ("/hidden/Gemm", "/hidden/MatMul"))
    (quantize,) = (node for node in graph.graph.node if product.output[0] in node.input)
    (scale,) = (weight for weight in graph.graph.initializer if weight.name == quantize.input[1])
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) / np.float32(8), scale.name))

    (finding,) = at_layers(check(model, x, graph, depth="layers"))
    assert "hidden" in finding.modules
