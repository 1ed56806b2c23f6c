"""The kind of candidate in the docstring of `candidates` works as it says, with no change to the core."""

import re
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

import graphcheck
from graphcheck import candidates, options
from graphcheck.candidates import registry

PORT = """
import numpy as np

weights = np.load({weights!r})

def steps(x):
    hidden = x @ weights["0.weight"].T + weights["0.bias"]
    yield "up", hidden
    hidden = {activation}
    yield "act", hidden
    yield "down", hidden @ weights["2.weight"].T + weights["2.bias"]
"""


@pytest.fixture
def against_numpy(monkeypatch, tmp_path):
    kind = types.ModuleType("numpy_kind")
    monkeypatch.setitem(sys.modules, kind.__name__, kind)
    for code in re.findall(r"^```python\n(.*?)^```", candidates.__doc__, re.M | re.S):
        exec(code, vars(kind))
    monkeypatch.setattr(options, "RUNTIMES", (*options.RUNTIMES, "numpy"))
    monkeypatch.setitem(registry._KINDS, "numpy", "numpy_kind:NumpyKind")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.LeakyReLU(0.1), nn.Linear(16, 4)).eval()
    weights, port = tmp_path / "weights.npz", tmp_path / "port.py"
    np.savez(weights, **model.state_dict())

    def against_numpy(activation, sample=None, **more):
        port.write_text(PORT.format(weights=str(weights), activation=activation), encoding="utf-8")
        sample = torch.randn(5, 6) if sample is None else sample
        return graphcheck.compare(model, (sample,), against=str(port), runtime="numpy", **more)

    return against_numpy


def test_a_right_port_passes_with_every_layer_aligned(against_numpy):
    report = against_numpy("np.maximum(hidden, hidden / 10)", metric=["cosine"])
    assert report.verdict == "pass"
    assert not report.findings
    assert (report.coverage.aligned, report.coverage.total) == (3, 3)
    assert report.runtime.name == "numpy"


def test_a_wrong_step_is_one_finding_at_the_models_module(against_numpy):
    report = against_numpy("np.maximum(hidden, hidden / 5)")
    assert report.verdict == "mismatch"
    (finding,) = report.findings
    assert (finding.modules, finding.nodes) == (["1"], ["act"])

    expected, actual = report.tensors("1")
    np.testing.assert_allclose(actual[expected < 0], 2 * expected[expected < 0], rtol=1e-4)


def test_probes_find_what_the_sample_hides(against_numpy):
    report = against_numpy("np.minimum(np.maximum(hidden, hidden / 10), 5)", probe=True)
    (finding,) = report.findings
    assert finding.probe
    assert finding.modules == ["1"]


def test_a_meant_deviation_can_be_accepted(against_numpy):
    report = against_numpy("np.maximum(hidden, hidden / 9.99)", accept=["1"])
    assert report.verdict == "pass"
    assert [finding.severity for finding in report.findings] == ["warning"]
