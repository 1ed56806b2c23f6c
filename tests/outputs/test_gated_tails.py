"""An output that ends in a SiLU, as a segmenter's masks do, is far less exact in that function's tail."""

import pytest
import torch
from torch import nn

# Large values, and beside them a few in the tail, which are then judged as a part of their own.
X = torch.cat([torch.linspace(1e3, 2e4, 200), torch.linspace(-16, -15, 9)])[None]


def scaled(factor):
    layer = nn.PReLU(init=factor)  # which changes only the tail
    return nn.Sequential(layer, nn.SiLU())


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (0.8, "mismatch")])
def test_the_tail_may_err_by_its_sigmoids_accuracy_times_its_operand(check, exported, factor, verdict):
    assert check(scaled(1.0), X, exported(scaled(factor), X), probe=False).verdict == verdict
