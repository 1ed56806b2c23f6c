"""A check leaves the user's model as it was."""

import pytest
import torch
from torch import nn

from graphcheck.loading import guard


class Clipping(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.fc = nn.Linear(8, 8)
        self.in_place = in_place

    def forward(self, x):
        if self.in_place:
            self.fc.weight.data.clamp_(-0.1, 0.1)
        else:
            self.fc.weight.data = self.fc.weight.data.clamp(-0.1, 0.1)
        return self.fc(x)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_large_model_that_writes_to_its_parameters_gets_them_back(check, monkeypatch, in_place):
    monkeypatch.setattr(guard, "_COPIED_PARAMETER_BYTES", 0)
    model = Clipping(in_place).eval()
    before = model.fc.weight.detach().clone()
    check(model, torch.randn(2, 8), exporter="legacy", depth="layers")
    assert torch.equal(model.fc.weight, before)
