"""Runs an IR file in OpenVINO."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

# Importing openvino reports to its makers, unless this package is missing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino as ov  # noqa: E402

FLOAT32 = {
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    "LP_TRANSFORMS_MODE": "NO",  # no integer kernels, whose sums saturate on a CPU without VNNI
}


def compiled(core: Any, model: Any, device: str | None, plain: bool) -> Any:
    """Return a model at the device's defaults or, if `plain`, in float32 on the CPU."""
    if plain:
        return core.compile_model(model, "CPU", FLOAT32)
    return core.compile_model(model, (device or "CPU").upper())


def run(
    path: str, tensor: str, feeds: Mapping[str, np.ndarray], device: str | None, plain: bool
) -> np.ndarray:
    """Return the output that is named `tensor`. The feeds are in the order of the file's inputs."""
    core = ov.Core()
    return compiled(core, core.read_model(path), device, plain)(list(feeds.values()))[tensor]
