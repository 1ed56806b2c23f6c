"""The runtime that the docstring of `backends` writes, installed as another package would be."""

import re
import sys

import numpy as np
import pytest
import torch
from torch import nn

from graphcheck import backend_registry, backends


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs that runtime, with more lines at the end of its module."""
    (code,) = re.findall(r"^```python\n(.*?)^```", backends.__doc__, re.M | re.S)
    group, entry = re.search(r'entry-points\."(.+)"\]\n(.+)', backends.__doc__).groups()

    def install(more=""):
        info = tmp_path / "site" / "mlp-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mlp\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n{entry.replace(chr(34), '')}\n")
        (info.parent / "mlp_runtime.py").write_text(f"import dataclasses, os\n{code}\n{more}")
        monkeypatch.syspath_prepend(info.parent)
        backend_registry._declarations.cache_clear()

    yield install
    sys.modules.pop("mlp_runtime", None)
    backend_registry._declarations.cache_clear()


@pytest.fixture
def model():
    torch.manual_seed(0)
    layers = [layer for _ in range(3) for layer in (nn.Linear(16, 16, bias=False), nn.ReLU())]
    return nn.Sequential(*layers).eval()


@pytest.fixture
def mlp_file(tmp_path, model):
    """Writes the model's file, with its second matrix times a gain."""

    def mlp_file(gain=1.0, name="model.mlp"):
        matrices = [layer.weight.detach().numpy() for layer in model[::2]]
        matrices[1] = matrices[1] * np.float32(gain)
        with open(tmp_path / name, "wb") as file:
            np.savez(file, *matrices)
        return tmp_path / name

    return mlp_file
