"""A dump whose last tensor has another size: a fault of the last layer, or only a gap."""

import numpy as np
import pytest
import torch
from torch import nn


def blamed(result):
    """Return the first module of each error of a mismatch."""
    assert result.verdict == "mismatch"
    return [finding.modules[0] for finding in result.findings if finding.severity == "error"]


LAST_LAYERS = {
    "narrower": lambda y: y[:, :3],
    "wider": lambda y: np.tile(y, 2),
    "as-wide-as-its-operand": lambda y: np.tile(y, 3),
    "fewer-rows": lambda y: y[:5],
    "both-axes": lambda y: y[:5, :3],
    "flat": lambda y: y[:, :3].ravel(),
    "reduced": lambda y: y.mean(1),
}


def dumped(model, x, folder, last):
    np.save(folder / "input.npy", x.numpy())
    for number, layer in enumerate(model):
        x = layer(x).detach()
        np.save(folder / f"{number}.npy", last(x.numpy()) if layer is model[-1] else x.numpy())
    return folder


@pytest.mark.parametrize("last", LAST_LAYERS)
def test_a_dump_whose_last_layer_has_another_size_has_a_finding(check, tmp_path, last):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 12), nn.Tanh(), nn.Linear(12, 4)).eval()
    x = torch.randn(8, 8)
    assert blamed(check(model, (x,), dump=dumped(model, x, tmp_path, LAST_LAYERS[last]))) == ["4"]


def test_a_dump_whose_last_pool_has_another_window_has_a_finding(check, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3), nn.MaxPool2d(2)).eval()
    x = torch.randn(1, 3, 16, 16)
    assert blamed(check(model, (x,), dump=dumped(model, x, tmp_path, lambda y: y[..., 1:, 1:]))) == ["3"]


CUT_SHORT = {
    "rounded": lambda operand: (operand * 100).round() / 100,
    "padded": lambda operand: np.pad(operand, 2),
    "quantized": lambda operand: (operand * 127).astype(np.int8),
    "scale": lambda operand: np.abs(operand).max().reshape(1),
}


@pytest.mark.parametrize("last", CUT_SHORT)
def test_a_dump_that_ends_on_the_way_into_its_last_layer_has_only_a_gap(check, tmp_path, last):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 12), nn.Tanh(), nn.Linear(12, 4)).eval()
    x = torch.randn(8, 8)
    operand = model[:-1](x).detach().numpy()
    result = check(model, (x,), dump=dumped(model, x, tmp_path, lambda _: CUT_SHORT[last](operand)))
    assert (result.verdict, result.findings, len(result.gaps)) == ("pass", [], 1)
