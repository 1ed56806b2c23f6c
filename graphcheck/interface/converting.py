"""Feeds a file whose inputs are not the model's: by `to_onnx_inputs`, or as its shapes show."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from graphcheck.candidates import Given
from graphcheck.errors import InputError, first_line
from graphcheck.graph.file import Graph
from graphcheck.interface import matching
from graphcheck.interface.matching import Inputs
from graphcheck.loading import trees
from graphcheck.loading.subject import Sample, Subject
from graphcheck.tensors.convert import to_numpy
from graphcheck.tensors.trace import Op, Trace, Traced

_HOOK = "to_onnx_inputs"
_MOST_CHANNELS = 4  # RGBA


class Converted(dict[str, str]):
    """A way on which the model's inputs are converted. `convert` gives them by the graph's names."""

    def __init__(
        self,
        way: matching.Way,
        convert: Callable[[Given], Inputs],
        notices: list[str],
        hooked: Mapping[str, list[str]] | None = None,
    ) -> None:
        """`hooked` has, for each input that the hook supplies, the model's inputs that it depends on."""
        super().__init__(way)
        self.convert, self.notices, self.hooked = convert, notices, hooked or {}
        self.read = {*way.values(), *(path for paths in self.hooked.values() for path in paths)}


def by_hook(graph: Graph, subject: Subject, first: Given) -> Converted:
    """Return the way through the model file's `to_onnx_inputs`."""
    given = _call(subject, first.sample)
    keys = matching.ways(graph, given, matching.by_name(graph, given), giver=f"{_HOOK} gives")[0]
    moved = {path: set(_moved_by(subject, first.sample, path, given)) for path in first.inputs}

    def origin(key: str) -> str:
        paths = [path for path in moved if key in moved[path]]
        return min(paths, key=lambda path: first.inputs[path].size != given[key].size, default=_HOOK)

    def convert(asked: Given) -> Inputs:
        arrays = _call(subject, asked.sample)
        return {name: arrays[key] for name, key in keys.items() if key in arrays}

    hooked = {name: [path for path in moved if key in moved[path]] for name, key in keys.items()}
    return Converted({name: origin(key) for name, key in keys.items()}, convert, [], hooked)


def by_shapes(graph: Graph, first: Given) -> Converted | None:
    """Return the way on which some images have their channels at the other end, or are cast to uint8."""
    changes: dict[str, tuple[bool | None, bool]] = {}
    for path, array in first.inputs.items():
        tried = ((last, cast) for cast in (False, True) for last in (None, True, False))
        fitting = (c for c in tried if any(matching.fits(port, _as(array, *c)) for port in graph.inputs))
        changes[path] = next(fitting, (None, False))

    def changed(inputs: Inputs) -> Inputs:
        return {path: _as(array, *changes.get(path, (None, False))) for path, array in inputs.items()}

    inputs = changed(first.inputs)
    way = next(iter(matching.possible_ways(graph, inputs, matching.by_name(graph, inputs))), None)
    if way is None:
        return None

    def convert(asked: Given) -> Inputs:
        arrays = changed(asked.inputs)
        return {name: arrays[path] for name, path in way.items() if path in arrays}

    notices = []
    for name, path in way.items():
        last, cast = changes[path]
        said = [f"with its channels {'last' if last else 'first'}"] * (last is not None) + ["as uint8"] * cast
        notices += [f"The file's input {name} got the model's {path} {', '.join(said)}."] * bool(said)
    return Converted(way, convert, notices)


def _as(array: np.ndarray, last: bool | None, cast: bool) -> np.ndarray:
    """Move the channels to the `last` axis or from it, and `cast` if that loses nothing."""
    if last is not None and array.ndim > 3:  # with fewer axes, shapes that fit may be chance
        array = np.moveaxis(array, *((1, -1) if last else (-1, 1)))
    with np.errstate(invalid="ignore"):
        return array.astype(np.uint8) if cast and (array.astype(np.uint8) == array).all() else array


def _call(subject: Subject, sample: Sample) -> dict[str, np.ndarray]:
    assert subject.to_onnx_inputs
    sample, step = trees.copy_sample(sample), "return an array or tensor, a tuple of them, or a dict by name."
    try:
        result = subject.to_onnx_inputs(*sample.args, **sample.kwargs)
    except Exception as error:  # the user's code
        raise InputError(
            f"{_HOOK} raised {first_line(error)}", f"take the arguments of forward, and {step}"
        ) from error
    arrays = {}
    for path, leaf in trees.leaves(result):
        if not isinstance(leaf, torch.Tensor | np.ndarray | np.generic | bool | int | float):
            raise InputError(f"{_HOOK} returned a {type(leaf).__name__}.", step)
        arrays[path or "0"] = to_numpy(leaf) if isinstance(leaf, torch.Tensor) else np.asarray(leaf)
    return arrays


def _moved_by(subject: Subject, sample: Sample, path: str, given: Inputs) -> Iterator[str]:
    """Yield the hook's results that depend on one of the model's inputs."""

    def other(name: str, leaf: Any) -> Any:
        if name != path or not isinstance(leaf, torch.Tensor | np.ndarray):
            return type(leaf)(not leaf) if name == path else leaf
        like = torch if isinstance(leaf, torch.Tensor) else np
        return like.zeros_like(leaf) if leaf.any() else like.ones_like(leaf)

    try:
        again = _call(subject, trees.map_inputs(other, subject, sample))
    except InputError:  # it refuses that value, so it reads the input
        again = {}
    return (key for key in given if key not in again or not np.array_equal(given[key], again[key]))


def rounded(way: matching.Way, asked: Given) -> dict[str, np.ndarray]:
    """Return the model's float inputs that reach the file as whole numbers, with those numbers."""
    given = way.convert(asked) if isinstance(way, Converted) else {}
    floats = ((way[name], a) for name, a in given.items() if way[name] in asked.inputs and a.size)
    return {
        path: array
        for path, array in floats
        if asked.inputs[path].dtype.kind == "f" and (array % 1 == 0).all() and np.abs(array).max() > 1
    }


def channels(array: np.ndarray) -> np.ndarray:
    """Return a view of an image by channels, for each of which a preprocessing may differ."""
    axis = next((a for a in (-3, -1) if array.ndim > 2 and array.shape[a] <= _MOST_CHANNELS), None)
    return array[None] if axis is None else np.moveaxis(array, axis, 0)


def with_origins(trace: Trace, way: Converted, inputs: Inputs) -> None:
    """Let a trace start from the model's inputs, so that each conversion lies in a span."""
    origins: dict[str, Traced] = {}
    hooked = {path for paths in way.hooked.values() for path in paths}  # all that these become has one origin
    for position, item in enumerate(trace.tensors):
        if item.role != "input" or item.name not in way:
            continue
        paths = [path for path in way.hooked.get(item.name) or [way[item.name]] if path in inputs]
        is_unchanged = len(paths) == 1 and np.array_equal(inputs[paths[0]], item.read())
        if is_unchanged and paths[0] not in hooked:
            continue
        for path in paths:
            array, read = inputs[path], functools.partial(np.asarray, inputs[path])
            origins[path] = Traced(
                f"the model's {path}", array.shape, array.dtype, read, role="input", parents=()
            )
        kind = Op.SUPPLIED if item.name in way.hooked else Op.OTHER
        if is_unchanged:
            kind = Op.REARRANGES
        parents = tuple(origins[path].name for path in paths)
        trace.tensors[position] = dataclasses.replace(item, role="result", parents=parents, kind=kind)
    trace.tensors[:0] = origins.values()
