"""Converts with `litert_torch.convert`. Importing this takes seconds, and needs torch and jax."""

from __future__ import annotations

import os
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")  # jax only writes graphs here, and need not look for devices

import litert_torch
import torch

from graphcheck import collector
from graphcheck.backends.driver import Captured

VERSIONS = {"litert-torch": litert_torch.__version__}


def convert(model: Captured, path: Path) -> None:
    """Write a model's file at the converter's defaults."""
    axes = []
    for port in model.inputs:
        dynamic = [axis for axis, size in enumerate(port.shape or ()) if not isinstance(size, int)]
        axes.append(dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC) or None)
    dynamic_shapes = tuple(axes) if any(axes) else None

    litert_torch.config.show_progress = False
    with collector.seldom():
        module = model.load().module()
        module.training = False  # it was captured as the user had it, and refuses `eval()`
        litert_torch.convert(module, model.examples(), dynamic_shapes=dynamic_shapes).export(str(path))
