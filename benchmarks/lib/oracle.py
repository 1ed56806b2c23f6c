"""Says whether a file gives a model's outputs, from plain runs of each. Imports nothing of graphcheck.

It tries what a user of the file may: the sample, other values like it, and other sizes on each axis that
the file declares dynamic. It feeds and reads by name where the model's names are there, and else in order.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import plain
import torch
from random_models import INPUT_NAMES, Original

# An element's error is relative to its own size plus its column's usual size. Between these, it is undecided.
SAME = 1e-5  # a hundred roundings of float32
CHANGED = 1e-3  # ten thousand of them
_NUDGES = 4  # runs on inputs moved by CHANGED: an integer that flips in one of them is near a tie
_DRAWS = 8  # of other values; a branch at even odds stays hidden once in 256 files
_OWN_SEED = 2**31 - 1  # no model's, so that a draw does not repeat its weights

Inputs = Sequence[torch.Tensor]


@dataclass(frozen=True)
class Truth:
    """What a user of the file gets.

    word:
        "same", "changed" or "undecided";
        "left out", where the only change is that named outputs are missing;
        "broken", where onnxruntime does not open the file.
    """

    word: str
    shown_by: str = ""  # the first input that shows a change
    left_out: tuple[str, ...] = ()


def judge(original: Original, path: Path) -> Truth:
    """Return the truth about a file, over all the inputs that it declares and the model takes."""
    try:
        session = plain.open_session(path)
    except Exception:  # onnxruntime's errors have no other base class
        return Truth("broken")
    names = original.model.names or [None] * len(original.model.heads)
    partners = _partners(original, session, names)
    missing = tuple(name for name, partner in zip(names, partners, strict=True) if partner is None)
    if None in missing:
        return Truth("changed", "the sample")

    worst = 0.0
    for label, inputs in _inputs_to_try(original, session):
        worst = max(worst, _worst_error(original, session, partners, inputs))
        if worst > CHANGED:
            return Truth("changed", label)
    if missing:
        return Truth("left out", left_out=missing)
    return Truth("same" if worst <= SAME else "undecided")


def _partners(
    original: Original, session: onnxruntime.InferenceSession, names: Sequence[str | None]
) -> list[str | None]:
    """Return the file's output for each of the model's.

    A file may leave out any named output, and keep the others in order under names of its own.
    """
    ports = [port.name for port in session.get_outputs()]
    readings = [plain.as_a_user(names, ports)]
    if None not in names and len(ports) < len(names) and not set(ports) & set(names):
        for kept in itertools.combinations(names, len(ports)):
            port_of = dict(zip(kept, ports, strict=True))
            readings.append([port_of.get(name) for name in names])
    return min(readings, key=lambda partners: _worst_error(original, session, partners, original.inputs))


def _inputs_to_try(original: Original, session: onnxruntime.InferenceSession) -> Iterator[tuple[str, Inputs]]:
    """Yield each set of inputs with its label. All inputs of a random model have one shape."""
    generator = torch.Generator().manual_seed(_OWN_SEED)

    def draw(shape: Sequence[int]) -> Inputs:
        return [torch.randn(shape, generator=generator) for _ in original.inputs]

    shape = original.model.shape
    yield "the sample", original.inputs
    for _ in range(_DRAWS):
        yield "other values", draw(shape)
    for axis, given in enumerate(shape):
        if any(isinstance(port.shape[axis], int) for port in session.get_inputs()):
            continue
        for size in sorted({1, 2, given - 1, given + 1, 2 * given + 3} - {0, given}):
            inputs = draw((*shape[:axis], size, *shape[axis + 1 :]))
            if _model_takes(original, inputs):
                yield f"size {size} on axis {axis}", inputs


def _model_takes(original: Original, inputs: Inputs) -> bool:
    try:
        _run(original, inputs)
    except (RuntimeError, ValueError):
        return False
    return True


def _worst_error(
    original: Original, session: onnxruntime.InferenceSession, partners: list[str | None], inputs: Inputs
) -> float:
    """Return the largest error among the outputs that the file has; infinity where it raises."""
    ports = plain.as_a_user(INPUT_NAMES[: len(inputs)], [port.name for port in session.get_inputs()])
    try:
        results = session.run(None, {port: x.numpy() for port, x in zip(ports, inputs, strict=True) if port})
    except Exception:
        return np.inf
    actual = dict(zip((port.name for port in session.get_outputs()), results, strict=True))
    worst = 0.0
    for position, ours in enumerate(_run(original, inputs)):
        if partners[position] is None:
            continue
        theirs = actual[partners[position]]
        if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
            return np.inf
        if ours.dtype.kind == "f":
            unit = original.model.heads[position].unit
            errors = np.abs(theirs.astype(float) - ours) / (np.abs(ours) + unit)
            worst = max(worst, float(np.nan_to_num(errors, nan=np.inf).max()))
        elif (wrong := ours != theirs).any():
            if (wrong & _firm(original, inputs, position)).any():
                return np.inf
            worst = max(worst, CHANGED)
    return worst


def _firm(original: Original, inputs: Inputs, position: int) -> np.ndarray:
    """Return where an output of integers stays as it is when the inputs move a little."""
    generator = torch.Generator().manual_seed(0)
    ours = _run(original, inputs)[position]
    firm = np.ones(ours.shape, bool)
    for _ in range(_NUDGES):
        nudged = [x + CHANGED * torch.randn(x.shape, generator=generator) for x in inputs]
        firm &= _run(original, nudged)[position] == ours
    return firm


def _run(original: Original, inputs: Inputs) -> list[np.ndarray]:
    with torch.no_grad():
        result = original.model(*inputs)
    if isinstance(result, torch.Tensor):
        return [result.numpy()]
    tensors = result.values() if isinstance(result, dict) else result
    return [tensor.numpy() for tensor in tensors]
