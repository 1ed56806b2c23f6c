"""Feeds a candidate whose inputs are not the model's: by `to_onnx_inputs`, or as its shapes show."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from graphcheck.errors import InputError, first_line
from graphcheck.interface import assignments
from graphcheck.interface.assignments import Inputs
from graphcheck.interface.feeding import Call, Feeding
from graphcheck.interface.ports import Interface
from graphcheck.loading import trees
from graphcheck.loading.subject import Sample, Subject
from graphcheck.tensors.convert import to_numpy
from graphcheck.tensors.trace import Op, Trace, Traced

_HOOK = "to_onnx_inputs"
_MOST_CHANNELS = 4  # RGBA
_IMAGE_AXES = 4  # with fewer, shapes that fit once the channels are moved may do so by chance
_SEQUENCE_AXES = 3  # enough in a format that keeps channels last by custom


def by_hook(interface: Interface, subject: Subject, first: Call) -> Feeding:
    """Return the feeding through the model file's `to_onnx_inputs`."""
    results = _call_hook(subject, first.sample)
    result_for = assignments.required(interface, results, giver=f"{_HOOK} gives")[0]
    moved_by = {path: _results_moved_by(path, subject, first.sample, results) for path in first.inputs}

    paths, hooked = {}, {}
    for port, key in result_for.items():
        hooked[port] = [path for path in first.inputs if key in moved_by[path]]
        same_size = [path for path in hooked[port] if first.inputs[path].size == results[key].size]
        paths[port] = (same_size or hooked[port] or [_HOOK])[0]

    def convert(call: Call) -> Inputs:
        arrays = _call_hook(subject, call.sample)
        return {port: arrays[key] for port, key in result_for.items() if key in arrays}

    return Feeding(paths, convert, hooked=hooked)


def _call_hook(subject: Subject, sample: Sample) -> dict[str, np.ndarray]:
    assert subject.to_onnx_inputs
    advice = "return an array or tensor, a tuple of them, or a dict by name."
    sample = trees.copy_sample(sample)
    try:
        result = subject.to_onnx_inputs(*sample.args, **sample.kwargs)
    except Exception as error:  # the user's code
        cause = f"{_HOOK} raised {first_line(error)}"
        raise InputError(cause, f"take the arguments of forward, and {advice}") from error
    arrays = {}
    for path, leaf in trees.leaves(result):
        if not isinstance(leaf, torch.Tensor | np.ndarray | np.generic | bool | int | float):
            raise InputError(f"{_HOOK} returned a {type(leaf).__name__}.", advice)
        arrays[path or "0"] = to_numpy(leaf) if isinstance(leaf, torch.Tensor) else np.asarray(leaf)
    return arrays


def _results_moved_by(path: str, subject: Subject, sample: Sample, results: Inputs) -> set[str]:
    """Return the hook's results that depend on one of the model's inputs."""

    def changed(leaf_path: str, leaf: Any) -> Any:
        if leaf_path != path:
            return leaf
        if not isinstance(leaf, torch.Tensor | np.ndarray):
            return type(leaf)(not leaf)
        library = torch if isinstance(leaf, torch.Tensor) else np
        return library.zeros_like(leaf) if leaf.any() else library.ones_like(leaf)

    try:
        again = _call_hook(subject, trees.map_inputs(changed, subject, sample))
    except InputError:  # it refuses that value, so it reads the input
        return set(results)
    return {key for key in results if key not in again or not np.array_equal(results[key], again[key])}


@dataclass(frozen=True)
class _ImageChange:
    """A way to give an image to a candidate that wants it in another form."""

    channels_to: str | None = None  # "last" or "first"
    as_uint8: bool = False  # only if that loses nothing
    fewest_axes: int = _IMAGE_AXES  # of an array whose channels are moved

    def applied(self, array: np.ndarray) -> np.ndarray:
        if array.ndim >= self.fewest_axes and self.channels_to == "last":
            array = np.moveaxis(array, 1, -1)
        elif array.ndim >= self.fewest_axes and self.channels_to == "first":
            array = np.moveaxis(array, -1, 1)
        with np.errstate(invalid="ignore"):
            if self.as_uint8 and (array.astype(np.uint8) == array).all():
                return array.astype(np.uint8)
        return array

    def __str__(self) -> str:
        phrases = []
        if self.channels_to:
            phrases.append(f"with its channels {self.channels_to}")
        if self.as_uint8:
            phrases.append("as uint8")
        return ", ".join(phrases)


_UNCHANGED = _ImageChange()


def by_shapes(interface: Interface, first: Call) -> Feeding | None:
    """Return the feeding in which images have their channels at the other end, or are uint8; if one fits."""
    changes = {path: _least_change(array, interface) for path, array in first.inputs.items()}

    def changed(inputs: Inputs) -> Inputs:
        return {path: changes.get(path, _UNCHANGED).applied(array) for path, array in inputs.items()}

    possible = assignments.possible(interface, changed(first.inputs))
    if not possible:
        return None
    paths = possible[0]

    def convert(call: Call) -> Inputs:
        arrays = changed(call.inputs)
        return {port: arrays[path] for port, path in paths.items() if path in arrays}

    notices = []
    for port, path in paths.items():
        if str(changes[path]):
            notices.append(f"The file's input {port} got the model's {path} {changes[path]}.")
    moves_channels = any(changes[path].channels_to == "last" for path in paths.values())
    return Feeding(paths, convert, notices, moves_channels=moves_channels)


def _least_change(array: np.ndarray, interface: Interface) -> _ImageChange:
    """Return the first change after which an array fits some port."""
    fewest_axes = _SEQUENCE_AXES if interface.channels_last else _IMAGE_AXES
    for as_uint8 in (False, True):
        for channels_to in (None, "last", "first"):
            change = _ImageChange(channels_to, as_uint8, fewest_axes)
            changed = change.applied(array)
            if any(assignments.fits(port, changed) for port in interface.inputs):
                return change
    return _UNCHANGED


def rounded(feeding: Feeding, call: Call) -> dict[str, np.ndarray]:
    """Return the model's float inputs that reach the candidate as whole numbers, with those numbers."""
    if feeding.convert is None:
        return {}
    whole = {}
    for port, array in feeding.convert(call).items():
        path = feeding.paths[port]
        is_float_input = path in call.inputs and call.inputs[path].dtype.kind == "f"
        if is_float_input and array.size and (array % 1 == 0).all() and np.abs(array).max() > 1:
            whole[path] = array
    return whole


def channels(array: np.ndarray) -> np.ndarray:
    """Return a view of an image by channels, for each of which a preprocessing may differ."""
    if array.ndim > 2:
        for axis in (-3, -1):
            if array.shape[axis] <= _MOST_CHANNELS:
                return np.moveaxis(array, axis, 0)
    return array[None]


def start_from_the_model(trace: Trace, feeding: Feeding, inputs: Inputs) -> None:
    """Put the model's inputs before the converted ones in a trace, so that each conversion lies in a span."""
    origins: dict[str, Traced] = {}
    read_by_hook = set[str]().union(*feeding.hooked.values())  # all that these become has one origin
    for position, tensor in enumerate(trace.tensors):
        if tensor.role != "input" or tensor.name not in feeding.paths:
            continue
        sources: Sequence[str] = feeding.hooked.get(tensor.name) or [feeding.paths[tensor.name]]
        paths = [path for path in sources if path in inputs]
        is_unchanged = len(paths) == 1 and np.array_equal(inputs[paths[0]], tensor.read())
        if is_unchanged and paths[0] not in read_by_hook:
            continue

        if is_unchanged:
            kind = Op.REARRANGES
        elif tensor.name in feeding.hooked:
            kind = Op.SUPPLIED
        else:
            kind = Op.OTHER
        for path in paths:
            origins[path] = _origin(path, inputs[path])
        parents = tuple(origins[path].name for path in paths)
        trace.tensors[position] = dataclasses.replace(tensor, role="result", parents=parents, kind=kind)
    trace.tensors[:0] = origins.values()


def _origin(path: str, array: np.ndarray) -> Traced:
    read = functools.partial(np.asarray, array)
    return Traced(f"the model's {path}", array.shape, array.dtype, read, role="input", parents=())
