"""Converts with `litert_torch.convert`. Importing this takes seconds, and needs torch and jax."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

os.environ.setdefault("JAX_PLATFORMS", "cpu")  # jax only writes graphs here, and need not look for devices

import litert_torch
import torch

from graphcheck import collector
from graphcheck.backends.driver import Captured

VERSIONS = {"litert-torch": litert_torch.__version__}


def convert(model: Captured, path: Path) -> list[str]:
    """Write a model's file at the converter's defaults, and return what a report should say of that.

    Most of its lowerings refuse a dynamic axis. Where no sample needs one, the sizes are then fixed.
    """
    dynamic_shapes = []
    for port in model.inputs:
        axes = [axis for axis, size in enumerate(port.shape or ()) if not isinstance(size, int)]
        dynamic_shapes.append(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) or None)
    if not any(dynamic_shapes):
        _write(model, path, None)
        return []

    try:
        _write(model, path, tuple(dynamic_shapes))
    except Exception as error:  # of any type, from torch, jax or MLIR
        if len(model.shapes) > 1:
            raise RuntimeError(
                f"its samples differ in shape, and litert-torch takes few ops with dynamic axes: {error}"
            ) from error
        _write(model, path, None)
        return ["litert-torch refused the model's dynamic axes, so the file has the sample's sizes."]
    return []


def _write(model: Captured, path: Path, dynamic_shapes: Any) -> None:
    litert_torch.config.show_progress = False
    with collector.seldom():
        module = model.load().module()
        module.training = False  # it was captured as the user had it, and refuses `eval()`
        litert_torch.convert(module, model.examples(), dynamic_shapes=dynamic_shapes).export(str(path))
