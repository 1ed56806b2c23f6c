"""Says whether a file gives a model's outputs, from a plain run of each. Imports nothing of graphcheck."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from random_models import INPUT_NAMES, Original

# An element's error is relative to its own size plus its column's usual size. Between these, it is undecided.
SAME = 1e-5  # a hundred roundings of float32
CHANGED = 1e-3  # ten thousand of them
_NUDGES = 4  # runs on inputs moved by CHANGED: an integer that flips in one of them is near a tie


def judge(original: Original, path: Path) -> str:
    """Return "same", "changed", "undecided", or "broken" for a file that does not run."""
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        ports = _as_a_user(INPUT_NAMES[: len(original.inputs)], [port.name for port in session.get_inputs()])
        results = session.run(None, {port: x.numpy() for port, x in zip(ports, original.inputs, strict=True)})
    except Exception:  # onnxruntime's errors have no other base class
        return "broken"
    actual = dict(zip((port.name for port in session.get_outputs()), results, strict=True))
    expected = _run(original, original.inputs)
    names = _as_a_user(original.model.names or [None] * len(expected), list(actual))
    noise = torch.Generator().manual_seed(0)
    nudged = [
        _run(original, [x + CHANGED * torch.randn(x.shape, generator=noise) for x in original.inputs])
        for _ in range(_NUDGES)
    ]
    worst = max(
        _error(ours, actual.get(name), head.unit, nearby)
        for ours, name, head, *nearby in zip(expected, names, original.model.heads, *nudged, strict=True)
    )
    return "same" if worst <= SAME else "changed" if worst > CHANGED else "undecided"


def _as_a_user(ours: Sequence[str | None], theirs: Sequence[str]) -> list[str | None]:
    """Return the file's name for each of ours: the same name where there is one, else the next in order."""
    spare = (name for name in theirs if name not in ours)
    return [name if name in theirs else next(spare, None) for name in ours]


def _run(original: Original, inputs: Sequence[torch.Tensor]) -> list[np.ndarray]:
    with torch.no_grad():
        result = original.model(*inputs)
    tensors = (
        result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else [result]
    )
    return [tensor.numpy() for tensor in tensors]


def _error(ours: np.ndarray, theirs: np.ndarray | None, unit: np.ndarray, nearby: list[np.ndarray]) -> float:
    if theirs is None or (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
        return np.inf
    if ours.dtype.kind != "f":
        wrong, firm = ours != theirs, np.all([ours == other for other in nearby], axis=0)
        return np.inf if (wrong & firm).any() else CHANGED if wrong.any() else 0.0
    errors = np.abs(theirs.astype(float) - ours) / (np.abs(ours) + unit)
    return float(np.nan_to_num(errors, nan=np.inf).max())
