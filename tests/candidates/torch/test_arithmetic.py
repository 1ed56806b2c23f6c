"""The model in 16 bits, under autocast, quantized by torchao, and compiled."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from small_models import Cnn, Lambda, sandwich
from torch import nn

import graphcheck
from graphcheck.candidates.torch import inductor_taps

TORCHAO = next(Path(__file__).parents[3].glob(".venv-torchao/lib/*/site-packages"), None)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Autocast(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = copy.deepcopy(inner)

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.inner(x)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_healthy_model_passes_in_16_bits_and_keeps_its_own_dtype(precision):
    model = Cnn()
    report = graphcheck.compare(model, torch.randn(2, 3, 8, 8), runtime="torch", precision=precision)
    assert (report.verdict, report.precision, report.findings) == ("pass", precision, [])
    assert report.outputs[0].error > 1e-5
    assert model.stem.weight.dtype == torch.float32


def test_an_overflow_in_fp16_is_blamed_on_the_precision():
    model = sandwich(lambda x: (x * 3000).square().mean(-1, keepdim=True).rsqrt() * x * 3000)
    report = graphcheck.compare(model, torch.randn(4, 6), runtime="torch", precision="fp16")
    assert report.verdict == "mismatch"
    assert (report.findings[0].modules[0], report.findings[0].stage) == ("1", "precision")


def test_a_small_fault_of_a_port_is_not_lost_in_bf16():
    model = Cnn()
    port = copy.deepcopy(model)
    port.blocks[1].conv1.weight.data *= 1.002
    report = graphcheck.compare(model, torch.randn(2, 3, 8, 8), against=port, precision="bf16")
    assert [(f.modules[0], f.stage) for f in report.findings] == [("blocks.1.conv1", "port")]


@pytest.mark.parametrize("lowered", [Autocast, lambda model: copy.deepcopy(model).bfloat16()])
def test_a_ports_own_low_precision_is_read_from_its_run(lowered):
    model, x = Cnn(), torch.randn(2, 3, 8, 8)
    report = graphcheck.compare(model, x, against=lowered(model))
    assert (report.verdict, report.precision, report.findings) == ("pass", "bf16", [])

    wrong = copy.deepcopy(model)
    wrong.blocks[0].conv2.weight.data *= 1.2
    assert [f.modules[0] for f in graphcheck.compare(model, x, against=lowered(wrong)).findings] == [
        "blocks.0.conv2"
    ]


def test_one_stray_cast_is_a_fault_and_no_precision():
    model = sandwich(torch.tanh)
    port = copy.deepcopy(model)
    port[1] = Lambda(lambda x: x.tanh().bfloat16().float())
    report = graphcheck.compare(model, torch.randn(4, 6), against=port)
    assert (report.verdict, report.precision) == ("mismatch", "fp32")


QUANTIZED = """
import copy, json, sys, torch, graphcheck
from torch import nn
sys.path.append(sys.argv[1])
from torchao import quantization
torch.manual_seed(0)
layers = nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 32)
model = nn.Sequential(*layers).eval()
for config in (quantization.Int8WeightOnlyConfig, quantization.Int8DynamicActivationInt8WeightConfig):
    for gain in (1, 1.5):
        port = copy.deepcopy(model)
        port[2].weight.data *= gain
        quantization.quantize_(port, config())
        report = graphcheck.compare(model, torch.randn(32, 64), against=port)
        print(json.dumps([report.precision, [finding.modules[0] for finding in report.findings]]))
"""


@pytest.mark.skipif(TORCHAO is None, reason="scripts/test installs torchao")
def test_torchao_passes_when_healthy_and_a_wrong_weight_is_found():
    done = subprocess.run([sys.executable, "-c", QUANTIZED, str(TORCHAO)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [json.loads(line) for line in done.stdout.splitlines()] == [["int8", []], ["int8", ["2"]]] * 2


def test_inductor_passes_with_its_layers_and_a_fault_of_compiling_is_placed():
    x = torch.randn(4, 6)
    report = graphcheck.compare(sandwich(torch.tanh), x, runtime="inductor", probe=False, strict=True)
    assert (report.verdict, report.runtime.name) == ("pass", "inductor")
    assert report.coverage.aligned == report.coverage.total

    model = sandwich(lambda x: x.sigmoid() if torch.compiler.is_compiling() else x.tanh())
    (finding,) = graphcheck.compare(model, x, runtime="inductor").findings
    assert (finding.modules[0], finding.stage) == ("1", "compiler")
    # A module that its user has compiled is checked as compiled.
    (finding,) = graphcheck.compare(model, x, against=torch.compile(model)).findings
    assert (finding.modules[0], finding.stage) == ("1", "compiler")


def test_generated_code_that_cannot_be_read_leaves_the_outputs_checked(monkeypatch):
    monkeypatch.setattr(inductor_taps.InductorTapper, "_on_call", lambda *_: None)
    x = torch.randn(4, 6)
    report = graphcheck.compare(sandwich(torch.tanh), x, runtime="inductor", probe=False)
    assert (report.verdict, [gap.what for gap in report.gaps]) == ("pass", ["the layers"])
    model = sandwich(lambda x: x.sigmoid() if torch.compiler.is_compiling() else x.tanh())
    assert graphcheck.compare(model, x, runtime="inductor").verdict == "mismatch"
