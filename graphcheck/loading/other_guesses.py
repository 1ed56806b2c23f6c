"""Searches for inputs that an ONNX file takes, after it has refused those that `onnx_inputs` made up.

A file often declares less than it needs: a height of "?" that must be 48, or an axis with no name that is
the batch. Only a run tells, so guesses are run in the order of how likely they are:

1. All sides of images and all lengths change together, since pictures are usually square.
2. Each `_Unknown` changes by itself. It has a list of choices, the likeliest first, and the sets of choices
   come in the order of the product of their places. So one unlikely change is tried about as early as two
   likely ones, and a graph with many unknowns does not spend all its trials on the last.
"""

from __future__ import annotations

import heapq
import itertools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from graphcheck.loading import onnx_inputs
from graphcheck.loading.onnx_inputs import Feeds, Shapes

# Past either, a user is quicker with --inputs. A refusal takes from a tenth of a millisecond to a second.
MOST_TRIALS = 5000
MOST_SECONDS = 30
_MOST_ELEMENTS = 1 << 22  # of a trial's inputs, unless the first guess had more: a picture of 1024 by 1024

_SIDES = (256, 128, 96, 64, 48, 32, 112, 160, 192, 320, 384, 416, 512, 640, 299, 28, 16, 8, 1024)
_LENGTHS = (512, 128, 256, 64, 32, 80, 1024, 8, 4, 2, 3, 77, 100, 3000, 1)
_SECONDS_OF_SOUND = (16000, 48000)
_COUNTS = (1, 2, 3, 4, 8, 16, 32)  # of a batch, or of an image's channels
_LONGEST = 4096  # of a size that the graph mentions; beyond lie vocabularies, and attention needs gigabytes
_MOST_IN_A_SETTING = 4  # elements of an input such as a rate, a count, a size or the scales of a Resize


class _Unknown(NamedTuple):
    """A free size that some axes share, or the value of a setting."""

    axes: list[tuple[str, int]]  # each an input and an axis
    setting: str | None  # an input that is filled with the value
    choices: list[int]


def first_that_runs(
    model: onnx.ModelProto, path: Path, refused: Feeds, run: Callable[[Feeds], list[np.ndarray]]
) -> Feeds | None:
    """Return other inputs on which `run` gives an output that is not empty; None if none were found."""
    deadline = time.monotonic() + MOST_SECONDS
    inputs = onnx_inputs.interface(model, path)
    uses = onnx_inputs.Uses(model.graph)
    most_elements = max(_MOST_ELEMENTS, sum(array.size for array in refused.values()))

    for shapes, settings in itertools.islice(_guesses(model, inputs, refused), MOST_TRIALS):
        if time.monotonic() > deadline:
            break
        if sum(map(math.prod, shapes.values())) > most_elements:
            continue
        feeds = onnx_inputs.drawn(inputs, shapes, uses)
        for name, value in settings.items():
            feeds[name][...] = np.array(value).astype(feeds[name].dtype)
        if is_taken(feeds, run):
            return feeds
    return None


def is_taken(feeds: Feeds, run: Callable[[Feeds], list[np.ndarray]]) -> bool:
    """Say whether a graph runs on these inputs, and gives something to compare."""
    try:
        return any(output.size for output in run(feeds))
    except Exception:  # onnxruntime's errors share no narrower class
        return False


def _guesses(
    model: onnx.ModelProto, inputs: list[onnx.ValueInfoProto], refused: Feeds
) -> Iterator[tuple[Shapes, dict[str, int]]]:
    """Yield the shapes of all inputs, with the values of the settings that are not to be drawn."""
    first = {name: list(array.shape) for name, array in refused.items()}
    tried = [first]
    for side, length in itertools.zip_longest(_SIDES, _LENGTHS[:-1], fillvalue=_LENGTHS[0]):
        shapes = onnx_inputs.shapes_for(inputs, side, length)
        if shapes not in tried:
            tried.append(shapes)
            yield shapes, {}

    unknowns = _unknowns(model, inputs, refused)
    for places in _by_product([len(unknown.choices) for unknown in unknowns]):
        shapes = {name: list(shape) for name, shape in first.items()}
        settings = {}
        for unknown, place in zip(unknowns, places, strict=True):
            if not place:
                continue
            value = unknown.choices[place - 1]
            if unknown.setting:
                settings[unknown.setting] = value
            for name, axis in unknown.axes:
                shapes[name][axis] = value
        yield shapes, settings


def _by_product(lengths: list[int]) -> Iterator[tuple[int, ...]]:
    """Yield a place in each list, counted from 1, the smallest product first. Place 0 is "as it was"."""
    start = (0,) * len(lengths)
    pending = [(1, start)]
    seen = {start}
    while pending:
        _, places = heapq.heappop(pending)
        if places != start:
            yield places
        for index, length in enumerate(lengths):
            later = (*places[:index], places[index] + 1, *places[index + 1 :])
            if later[index] <= length and later not in seen:
                seen.add(later)
                heapq.heappush(pending, (math.prod(place + 1 for place in later), later))


def _unknowns(model: onnx.ModelProto, inputs: list[onnx.ValueInfoProto], refused: Feeds) -> list[_Unknown]:
    mentioned = _mentioned_sizes(model.graph)
    unknowns: dict[object, _Unknown] = {}
    for value in inputs:
        array = refused[value.name]
        dims = onnx_inputs.declared(value)
        for axis, dim in enumerate(dims):
            if isinstance(dim, int):
                continue
            key = dim if dim.strip("?") else (tuple(dims), axis)  # inputs that are declared alike stay alike
            if key not in unknowns:
                sizes = dict.fromkeys(_sizes_for(array, axis, mentioned))
                unknowns[key] = _Unknown([], None, [size for size in sizes if size != array.shape[axis]])
            unknowns[key].axes.append((value.name, axis))

        if array.size <= _MOST_IN_A_SETTING and all(isinstance(dim, int) for dim in dims):
            values = [1, 0]
            if array.dtype.kind in "iu":
                values += [*_SECONDS_OF_SOUND, *_in_turn(_LENGTHS, mentioned)]
            unknowns[value.name, "value"] = _Unknown([], value.name, list(dict.fromkeys(values)))
    return list(unknowns.values())


def _sizes_for(array: np.ndarray, axis: int, mentioned: list[int]) -> list[int]:
    """Return the sizes to try on an axis. A side or a last axis of 1 would leave little to check."""
    is_real = array.dtype.kind not in "biu"
    is_last = axis == array.ndim - 1
    if axis == 0 and not is_last:
        return [*_COUNTS, *mentioned]
    if is_real and array.ndim >= 4:
        sides = _in_turn(_SIDES, [size for size in mentioned if size not in _COUNTS])
        may_be_channels = axis == 1 or is_last
        return [*sides[:2], *_COUNTS[:4], *sides] if may_be_channels else [*sides, *_COUNTS]
    lengths = _in_turn(_LENGTHS, mentioned)
    if not is_last:
        return [1, *lengths]  # a recurrent state has its batch in the middle
    return [*lengths, *_SECONDS_OF_SOUND] if is_real else lengths


def _in_turn(usual: tuple[int, ...], mentioned: list[int]) -> list[int]:
    return [size for pair in itertools.zip_longest(usual, mentioned) for size in pair if size]


def _mentioned_sizes(graph: onnx.GraphProto) -> list[int]:
    """Return the axes of the weights and the numbers in the shapes that the nodes read, earliest first."""
    constants = onnx_inputs.constants_in(graph)
    sizes: list[int] = []
    for node in onnx_inputs.nodes_in(graph):
        for tensor in (constants[name] for name in node.input if name in constants):
            sizes += onnx_inputs.whole_numbers(tensor) or tensor.dims
    return [size for size in dict.fromkeys(sizes) if 1 < size <= _LONGEST]
