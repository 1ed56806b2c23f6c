"""State that a model keeps inside, and that acts only after many calls."""

import copy

import pytest
import torch
from torch import nn


class Counting(nn.Module):
    def __init__(self, warm_up, calls):
        super().__init__()
        self.fc = nn.Linear(8, 8)
        self.warm_up = warm_up
        self.calls = calls

    def forward(self, x):
        self.calls += 1
        self.last = self.fc(x)
        return self.last * 0.5 if self.calls > self.warm_up else self.last


@pytest.fixture
def checked(check, exported):
    def checked(model):
        x = torch.randn(2, 8)
        return check(model.eval(), x, exported(copy.deepcopy(model), x), probe=False)

    return checked


def test_a_model_that_changes_after_a_warm_up_is_a_mismatch(checked):
    model = Counting(warm_up=100, calls=0)
    (finding,) = checked(model).findings
    assert (finding.kind, finding.severity, finding.op) == ("state", "error", "aten.mul")
    assert finding.detail.startswith("call 101 of the model")
    assert model.calls == 0


@pytest.mark.parametrize("calls", [0, torch.tensor(0)], ids=["number", "tensor"])
def test_a_warm_up_too_long_to_run_is_a_gap(checked, calls):
    model = Counting(warm_up=100_000, calls=calls)
    report = checked(model)
    (gap,) = report.gaps
    assert (report.verdict, model.calls) == ("pass", 0)
    assert gap.why.startswith("each call changes calls,")


def test_a_counter_and_a_kept_result_that_change_no_output_are_nothing(checked):
    report = checked(Counting(warm_up=float("inf"), calls=0))
    assert (report.verdict, report.findings, report.gaps) == ("pass", [], [])
