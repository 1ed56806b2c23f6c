"""A constant that a converter worked out in bf16 is no fault of an int4 file. A wrong one still is."""

import math

import numpy as np
import pytest
import torch
from onnx import numpy_helper
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import graphcheck

WIDTH = 128
SCALE = math.sqrt(WIDTH)


class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter((0.3 * torch.randn(WIDTH)).bfloat16().float())

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * (1.0 + self.weight)


class Scale(torch.nn.Module):
    def forward(self, x):
        return x * SCALE


def in_bf16(array):
    return torch.tensor(array).bfloat16().float().numpy()


@pytest.fixture
def checked(exported, save):
    def checked(*, gains=in_bf16, scale=11.31, int4=True):
        layers = torch.nn.Sequential(Scale(), Norm(), torch.nn.Linear(WIDTH, WIDTH, bias=False))
        x = torch.randn(2, 5, WIDTH)
        model = exported(layers, x)
        constants = [node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"]
        changed = 0
        for tensor in (*model.graph.initializer, *constants):
            array = numpy_helper.to_array(tensor)
            if array.shape == (WIDTH,) or (array.shape == () and np.isclose(array, SCALE)):
                new = gains(array) if array.shape else np.float32(scale)
                tensor.CopyFrom(numpy_helper.from_array(np.asarray(new), tensor.name))
                changed += 1
        assert changed == 2
        if int4:
            quantizer = MatMulNBitsQuantizer(model, block_size=32)
            quantizer.process()
            model = quantizer.model.model
        return graphcheck.compare(layers, x, onnx=save(model), probe=False)

    return checked


def modules_of(report):
    return [finding.modules[0] for finding in report.findings]


def test_an_int4_file_with_constants_in_bf16_passes(checked):
    report = checked()
    assert (report.verdict, report.findings) == ("pass", [])


def test_gains_that_are_as_near_but_not_rounded_are_a_finding(checked):
    assert modules_of(checked(gains=lambda gains: gains * np.float32(1.002))) == ["1"]


def test_a_scale_that_no_rounding_makes_is_a_finding(checked):
    assert modules_of(checked(scale=11.4)) == ["0"]


def test_in_a_float32_file_the_rounding_is_a_finding_that_says_so(checked):
    report = checked(scale=SCALE, int4=False)
    assert modules_of(report) == ["1"]
    assert "rounded to bf16" in str(report)
