"""Runs a `.pte` file in ExecuTorch.

How a file is called is told by a dict with these keys:

    method      its name
    weights     the `.ptd` file, or None
    libraries   the modules that register further kernels
    inputs      for each, either its `fixed` value, or its `name`, `dtype`, `order` in memory and `scale`

A scale is None, or the step and the zero point of integers that stand for real numbers.
"""

from __future__ import annotations

import importlib
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from executorch.runtime import Runtime


class LoadedMethod:
    """A method in its first state."""

    def __init__(self, file: Path | bytes, calling: Mapping[str, Any]) -> None:
        for library in calling["libraries"]:
            importlib.import_module(library)
        self._inputs = calling["inputs"]
        weights = {"data_path": calling["weights"]} if calling["weights"] else {}
        self._program = Runtime.get().load_program(file, **weights)  # it owns the method's memory
        self._method = self._program.load_method(calling["method"])

    def __call__(self, feeds: Mapping[str, np.ndarray]) -> Sequence[Any]:
        """Return the runtime's own outputs."""
        inputs = []
        for port in self._inputs:
            inputs.append(port["fixed"] if "fixed" in port else as_input(feeds[port["name"]], port))
        return self._method.execute(inputs)


def as_input(array: np.ndarray, port: Mapping[str, Any]) -> Any:
    """Return a copy as the file expects it. The runtime takes the bytes, in whatever order they lie."""
    if port["scale"]:
        step, zero_point = port["scale"]
        limits = np.iinfo(port["dtype"])
        rounded = np.rint(array / np.float32(step)) + zero_point
        array = rounded.clip(limits.min, limits.max).astype(port["dtype"])
    order = port["order"] or list(range(array.ndim))
    array = array.transpose(order).copy(order="C").transpose(np.argsort(order).astype(int))
    torch = sys.modules.get("torch")  # from 1.6 on, the runtime can do without
    if torch is None:
        return array
    tensor = torch.from_numpy(array)
    if not array.size:  # numpy gives it strides of 0, on which the runtime aborts
        tensor = tensor.new_empty(array.shape)
    return tensor.bfloat16() if port["dtype"] == "bfloat16" else tensor


def as_array(output: Any, scale: Sequence[float] | None = None) -> np.ndarray:
    """Return one of the runtime's tensors, in float32 if it has a scale or is in bfloat16."""
    array = np.asarray(output.float() if str(output.dtype) == "torch.bfloat16" else output)
    if scale and array.dtype.kind in "iu":
        step, zero_point = scale
        return (array.astype(np.float32) - np.float32(zero_point)) * np.float32(step)
    return array


def run(
    path: str, tensor: str, feeds: Mapping[str, np.ndarray], device: str | None, plain: bool
) -> np.ndarray:
    """Return an output. The `.json` file beside the file says how that is called, and which is `tensor`."""
    calling = json.loads(Path(path).with_suffix(".json").read_text(encoding="utf-8"))
    if calling["weights"]:
        calling["weights"] = str(Path(path).with_name(calling["weights"]))
    position, scale = calling["outputs"][tensor]
    outputs = LoadedMethod(Path(path), calling)(feeds)
    return as_array(outputs[position], scale)
