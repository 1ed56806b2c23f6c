"""Runs a `.param` file and its `.bin` in ncnn."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ncnn
import numpy as np

NO_BATCH = 233  # ncnn's word for no axis
SHORTCUTS = (
    "use_packing_layout",
    "use_winograd_convolution",
    "use_sgemm_convolution",
    "use_fp16_packed",
    "use_fp16_storage",
    "use_fp16_arithmetic",
    "use_bf16_packed",
    "use_bf16_storage",
)


def loaded(path: Path, device: str | None, plain: bool) -> Any:
    """Return a net at ncnn's defaults or, if `plain`, on the CPU and without its shortcuts."""
    net = ncnn.Net()
    if plain:
        for option in SHORTCUTS:
            setattr(net.opt, option, False)
    elif device is not None and device.lower() != "cpu":
        net.opt.use_vulkan_compute = True
        net.set_vulkan_device(int(device.partition(":")[2] or ncnn.get_default_gpu_index()))
    if net.load_param(str(path)) or net.load_model(str(path.with_suffix(".bin"))):
        raise RuntimeError("one of its layers refuses its parameters or weights")
    return net


def feed(extractor: Any, blob: str, array: np.ndarray, dtype: str, rank: int, axes: list[int]) -> None:
    """Give a blob its values. If they have more axes than its `rank`, one of the `axes` is the batch."""
    if array.size == 0:
        raise ValueError(f"its input {blob} is empty, and ncnn has no empty tensors")
    array = np.ascontiguousarray(array, dtype)
    batch_axis = NO_BATCH
    if array.ndim > rank:
        batch_axis = next((axis for axis in axes if array.shape[axis] == 1), axes[0])
    extractor.input(blob, ncnn.Mat(array, batch_index=batch_axis).clone())


def extracted(extractor: Any, blob: str, dtype: str, batch_axis: int, step: float | None) -> np.ndarray:
    """Return a blob's values. One that holds scaled integers has a `step`."""
    status, mat = extractor.extract(blob)
    if status:
        raise RuntimeError(f"a layer on the way to the blob {blob} returned the error {status}")
    if mat.empty():
        return np.zeros(0, dtype)
    if mat.n > 1 and batch_axis == NO_BATCH:
        batch_axis = 0
    if batch_axis != NO_BATCH:
        batch_axis = min(batch_axis, mat.dims)
    array = mat.numpy(batch_index=batch_axis).view(dtype)
    return array if step is None else array * np.float32(step)


def run(
    path: str, tensor: str, feeds: Mapping[str, np.ndarray], device: str | None, plain: bool
) -> np.ndarray:
    """Return the blob that is named `tensor`. The feeds are in the order of the file's inputs.

    A `.param` file declares no types and no batch axes, so a `.json` file beside it does.
    """
    forms = json.loads(Path(path).with_suffix(".json").read_text(encoding="utf-8"))
    with loaded(Path(path), device, plain).create_extractor() as extractor:
        for (blob, form), array in zip(forms["inputs"].items(), feeds.values(), strict=True):
            feed(extractor, blob, array, *form)
        return extracted(extractor, tensor, *forms["result"])
