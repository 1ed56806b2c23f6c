"""One fault is one finding, at its own module, with no names to go by."""

import os
import signal

import numpy as np
import onnx
import onnxruntime
import planting
import pytest
import torch
from onnx import TensorProto
from small_models import (
    IMAGE,
    ROWS,
    SEQUENCE,
    Cnn,
    Lambda,
    blamed,
    change,
    change_weight,
    encoder,
    insert_after,
    node,
    sandwich,
    shuffled,
)
from torch import nn

from graphcheck.candidates.onnx import taps
from graphcheck.report import wording
from graphcheck.runtime.client import Session


def negate_row(array):
    array[1] *= -1
    return array


def one_nan(array):
    array.flat[7] = np.nan
    return array


FAULTS = {
    "scaled": (lambda w: w * 1.001, "1.001 times"),
    "shuffled": (shuffled, None),
    "fp16": (lambda w: w.astype(np.float16), "rounded to fp16"),
    "negated": (negate_row, "only channel 1"),
    "nan": (one_nan, "only channel 0"),
}


@pytest.mark.parametrize("trained", [True, False], ids=["trained-norms", "norms-near-identity"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_folded_convolution_is_blamed_once(check, exported, fault, trained):
    model, (edit, hint) = Cnn(trained=trained), FAULTS[fault]
    graph = change_weight(exported(model, IMAGE), "/blocks/blocks.0/conv2", edit)
    (finding,) = check(model, IMAGE, planting.strip(graph)).findings
    assert finding.modules[0] == "blocks.0.conv2"
    assert finding.source.startswith("small_models.py:")
    assert (finding.stage, finding.severity) == ("export", "error")
    assert finding.error > finding.limit
    assert hint in finding.hint if hint else finding.hint is None


@pytest.mark.parametrize("trained", [True, False])
def test_a_correct_network_is_silent_and_covered(check, exported, trained):
    model = Cnn(trained=trained)
    result = check(model, IMAGE, planting.strip(exported(model, IMAGE)), strict=True)
    assert (result.verdict, result.findings) == ("pass", [])
    assert ["blocks.1.conv1", "blocks.1.bn1"] in [layer.modules for layer in result.layers]
    assert result.coverage.total - result.coverage.aligned == 4  # the folded convolutions
    assert wording.coverage(result) == "100% of 18 operations checked: 14 alone, 4 with a neighbour"


@pytest.mark.parametrize(
    "edits",
    [
        pytest.param({"1.query": shuffled, "2.out": shuffled}, id="gross-far-apart"),
        pytest.param({"1.query": lambda w: w * 1.001, "1.key": lambda w: w * 1.001}, id="small-side-by-side"),
        pytest.param({"1.query": shuffled, "1.key": lambda w: w * 1.001}, id="gross-beside-small"),
        pytest.param({"1.query": shuffled, "1.value": shuffled}, id="gross-side-by-side"),
        pytest.param({"1.query": np.transpose, "1.key": np.transpose}, id="both-transposed"),
        pytest.param({"0": shuffled, "1.value": lambda w: w * 1.001}, id="one-after-the-other"),
    ],
)
def test_independent_faults_are_found_apart(check, exported, edits):
    model = encoder()
    graph = exported(model, SEQUENCE)
    for module, edit in edits.items():
        change_weight(graph, f"/{module.replace('.', '/')}/", edit)
    assert blamed(check(model, SEQUENCE, planting.strip(graph))) == list(edits)


def test_gross_faults_in_consecutive_layers_are_found_apart(check, exported):
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(6)))
    graph = change_weight(change_weight(exported(model, ROWS), "/2/", shuffled), "/3/", shuffled)
    assert blamed(check(model, ROWS, planting.strip(graph))) == ["2", "3"]


def test_a_module_called_twice_is_one_finding(check, exported):
    shared = nn.Linear(8, 8)
    model = sandwich(nn.Sequential(shared, nn.Tanh(), shared))
    graph = change_weight(exported(model, ROWS), "/1/", lambda w: w * 1.01)
    assert blamed(check(model, ROWS, planting.strip(graph))) == ["1.0"]


@pytest.mark.parametrize("edit", [lambda w: w * 1.001, shuffled], ids=["small", "gross"])
def test_a_fault_that_no_output_shows_is_a_warning(check, exported, edit):
    class Branch(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.gain = nn.Linear(8, 8), nn.Parameter(torch.full((8,), 1e-9))

        def forward(self, x):
            return x + self.gain * self.inner(x).tanh()

    model = sandwich(Branch())
    graph = change_weight(exported(model, ROWS), "/1/inner", edit)
    result = check(model, ROWS, graph)
    assert (result.verdict, blamed(result), result.findings[0].severity) == ("pass", ["1.inner"], "warning")
    assert check(model, ROWS, graph, strict=True).verdict == "mismatch"


def test_a_wrong_view_is_blamed_on_its_own_module(check, exported):
    model = sandwich(lambda x: x.view(4, 4, 8).transpose(0, 1).reshape(16, 8))
    graph = exported(model, ROWS)
    node(graph, "/1/", "Transpose").attribute[0].ints[:] = [2, 1, 0]
    (finding,) = check(model, ROWS, planting.strip(graph)).findings
    assert finding.modules[0] == "1"
    assert "same values" in finding.hint


def test_a_frozen_branch_is_blamed_on_the_module_that_holds_it(check):
    model = sandwich(lambda x: x * 0.1 if x.abs().max() > 5 else x)
    result = check(model, [(ROWS * 20,), (ROWS,)], exporter="legacy")
    (finding,) = result.findings
    assert (finding.modules[0], finding.sample, finding.stage) == ("1", 1, "capture")
    assert "frozen" in finding.hint


def test_a_stray_cast_is_one_finding_though_several_layers_read_it(check, exported):
    model = encoder()
    graph = exported(model, SEQUENCE)
    casts = [("Cast", None, {"to": to}) for to in (TensorProto.FLOAT16, TensorProto.FLOAT)]
    result = check(model, SEQUENCE, planting.strip(insert_after(graph, node(graph, "/1/norm"), *casts)))
    assert (blamed(result), result.precision) == (["1.norm"], "fp32")
    assert result.findings[0].hint == "the result is rounded to fp16"


def test_a_step_that_the_graph_drops_is_blamed(check, exported):
    model = encoder()
    graph = exported(model, SEQUENCE)
    norm = node(graph, "/1/norm")
    for reader in graph.graph.node:
        reader.input[:] = [norm.input[0] if name == norm.output[0] else name for name in reader.input]
    (finding,) = check(model, SEQUENCE, planting.strip(graph)).findings
    assert (finding.modules, finding.detail) == (["1.norm"], "the graph has no node for this step")


def test_a_workaround_that_crashes_does_not_cost_the_finding(check):
    def scale(x):
        if torch.compiler.is_exporting():
            os.kill(os.getpid(), signal.SIGKILL)
        return x / x.max().item()

    (finding,) = check(sandwich(scale), [(ROWS,), (ROWS * 2,)], exporter="legacy").findings
    assert (finding.modules, finding.stage, finding.workaround) == (["1"], "capture", None)


def test_a_fault_after_the_last_layer_is_found(check, exported):
    model = sandwich(nn.ReLU())
    graph = exported(model, ROWS)
    (finding,) = check(model, ROWS, insert_after(graph, node(graph, "/2/"), ("Add", 0.5, {}))).findings
    assert finding.modules[0] == "2"
    assert "offset of 0.5" in finding.hint


def test_padding_that_changes_the_shape_is_found_at_its_layer(check, exported):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    )
    graph = exported(model, IMAGE)
    next(a for a in node(graph, "/1/").attribute if a.name == "pads").ints[:] = [0] * 4
    (finding,) = check(model, IMAGE, planting.strip(graph)).findings
    assert (finding.modules[0], finding.kind) == ("1", "shape")


def test_another_checkpoint_is_one_finding_that_says_so(check, exported):
    for build, x in ((Cnn, IMAGE), (encoder, SEQUENCE)):
        (finding,) = check(build(), x, exported(build(), x)).findings
        assert "another checkpoint" in finding.detail


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_a_recurrent_layer_is_one_span(check, exported, layer):
    model = sandwich(nn.Sequential(layer(8, 8, 2, batch_first=True), Lambda(lambda pair: pair[0])))
    x = torch.randn(2, 30, 6)
    graph = exported(model, x)
    result = check(model, x, graph, strict=True)
    assert (result.findings, result.coverage.total) == ([], result.coverage.aligned)
    assert blamed(check(model, x, change_weight(exported(model, x), "/0/", shuffled))) == ["0"]
    tensor = node(graph, "/1/", layer.__name__).input[2]
    assert blamed(check(model, x, planting.strip(change(graph, tensor, lambda w: w * 1.01)))) == ["1.0"]


def test_a_fault_inside_a_blocked_convolution_is_found(check, exported, save, tmp_path):
    """The file is what onnxruntime's optimizer saves, so its convolutions are fused and in NCHWc."""
    model, optimized = Cnn(), tmp_path / "optimized.onnx"
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath = str(optimized)
    onnxruntime.InferenceSession(save(exported(model, IMAGE)), settings, ["CPUExecutionProvider"])
    graph = onnx.load(optimized)
    blocked = [n for n in graph.graph.node if n.domain == "com.microsoft.nchwc" and n.op_type == "Conv"]
    if not blocked:
        pytest.skip("this CPU has no NCHWc kernels")
    assert not check(model, IMAGE, graph, strict=True).findings
    for edit in (lambda w: w * 1.001, lambda w: -w):
        faulty = change(onnx.load(optimized), blocked[3].input[1], edit)
        assert blamed(check(model, IMAGE, faulty)) == ["blocks.1.conv1"]


def test_a_large_graph_is_tapped_in_windows(check, exported, monkeypatch):
    model = encoder()
    graph = change_weight(exported(model, SEQUENCE), "/2/key", shuffled)
    whole, runs, run = check(model, SEQUENCE, graph, depth="layers"), [], Session.compute
    monkeypatch.setattr(taps, "WINDOW_BYTES", 8000)
    monkeypatch.setattr(Session, "compute", lambda *a, **k: runs.append(1) or run(*a, **k))
    windowed = check(model, SEQUENCE, graph, depth="layers")
    assert len(runs) > 5
    assert (windowed.findings, windowed.layers) == (whole.findings, whole.layers)
