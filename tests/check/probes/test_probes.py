"""Probes reach the values and sizes at which the model's own ops change their behaviour."""

import dataclasses

import hidden_bugs
import pytest
import torch
from small_models import Lambda

from graphcheck import pipeline
from graphcheck.check.probes import runner
from graphcheck.options import Options

BUGS = hidden_bugs.FIRST | hidden_bugs.SECOND
# One for each way to an input: a threshold behind layers, a tie, a Python branch, a row, a width, two sizes.
FOUND = ["gate_moved_deep", "last_of_ties", "branch_on_band", "one_row", "through_double"]
FOUND += ["window_off_by_one", "long_branch"]


@pytest.fixture
def probed(workers, tmp_path):
    def probed(case):
        options = Options(cache=False, probe=True, onnx=case.write(tmp_path / "model.onnx"))
        return pipeline.compare(case.subject(), options, workers=workers, depth="layers")

    return probed


@pytest.mark.parametrize("name", FOUND)
def test_a_derived_probe_finds_what_the_export_input_hides(probed, name):
    (finding,) = probed(BUGS[name]).findings
    assert (finding.modules[0], finding.severity) == ("block", "error")
    assert finding.probe


@pytest.mark.parametrize("name", ["gate", "argmax", "hash", "durations"])
def test_a_correct_look_alike_passes(probed, name):
    assert probed(hidden_bugs.CORRECT[name]).verdict == "pass"


def test_a_loop_that_never_ends_on_a_probe_is_broken_off(probed, monkeypatch):
    monkeypatch.setattr(runner, "_MOST_STEPS", 0)
    result = probed(dataclasses.replace(BUGS["loop_on_peak"], stem=hidden_bugs.nn.Identity))
    assert result.verdict == "mismatch"
    assert any("left out" in notice for notice in result.notices)


IDS = torch.arange(12).view(3, 4)
COMPLEX_ON_THE_WAY = {
    "product": lambda ids: (ids * 1j).abs(),
    "cast": lambda ids: ids.to(torch.complex64).real,
    "transform": lambda ids: torch.fft.rfft(ids).abs(),
    "quotient": lambda ids: (ids / (1 + 2j)).abs() + (1j / (ids + 1)).abs(),
    "complex-divisor": lambda ids: (ids / (ids + 1j)).abs(),
    "cast-of-floats": lambda ids: ids.float().to(torch.complex64).abs(),
    "comparison": lambda ids: (ids == torch.full((4,), 1j)).float() + (ids != ids * 1j),
    "rounded-to-integers": lambda ids: (ids * (1 + 1j)).long() + 1,
    "table": lambda ids: torch.polar(torch.ones(12), torch.arange(12.0))[ids].real,
}


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("name", COMPLEX_ON_THE_WAY)
def test_a_model_that_makes_complex_numbers_of_integers_is_probed(check, name):
    model = Lambda(COMPLEX_ON_THE_WAY[name]).eval()
    assert check(model, (IDS,), runtime="torch", probe=True).verdict == "pass"


def test_a_model_that_takes_complex_numbers_is_probed(check):
    model = Lambda(lambda z: z.abs().sqrt() + (z.real > 0) + (z == 1j) + z.angle().long()).eval()
    z = torch.randn(3, 4, dtype=torch.complex64)
    assert check(model, (z,), runtime="torch", probe=True).verdict == "pass"
