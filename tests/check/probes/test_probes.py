"""Probes reach the values and sizes at which the model's own ops change their behaviour."""

import dataclasses

import hidden_bugs
import pytest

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
