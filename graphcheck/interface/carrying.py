"""Feeds a candidate that carries a cache or state: an empty one at first, and then its own."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Mapping

import numpy as np

from graphcheck.interface import assignments, state_links
from graphcheck.interface.assignments import Inputs
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.feeding import OWN, Call, Feeding
from graphcheck.interface.ports import Interface
from graphcheck.tensors.port import Port

_GROWING_AXIS = re.compile(r"(?i)past|sequence|seq_?len|total")


def with_own_state(candidate: Runnable, state: Inputs) -> Runnable:
    """Return the candidate with these of its ports given, whatever a call holds for them."""
    if not state:
        return candidate
    state = in_buffers(state, candidate.interface.windows)

    def convert(call: Call) -> Inputs:
        return {**candidate.feeds(call).arrays, **state}

    return candidate.fed(Feeding(candidate.feeding.paths, convert, candidate.feeding.notices))


def from_zeros(candidate: Runnable, state_ports: Collection[str], first: Call) -> Runnable:
    """Return the candidate, fed with a state that the samples lack, as the model makes or keeps its own."""
    interface = candidate.interface
    other_ports = [port for port in interface.inputs if port.name not in state_ports]
    stateless = dataclasses.replace(interface, inputs=other_ports)
    plain = Feeding(assignments.required(stateless, first.inputs)[0])

    def convert(call: Call) -> Inputs:
        given = plain.feeds(stateless, call).arrays
        empty = {
            port.name: empty_state(port, interface, given)
            for port in interface.inputs
            if port.name not in given
        }
        return {**given, **empty}

    paths = {name: plain.paths.get(name, OWN) for name in interface.input_names}
    return candidate.fed(Feeding(paths, convert))


def in_buffers(arrays: Inputs, windows: Mapping[str, int]) -> Inputs:
    """Return the arrays with each cache of an attention window cut, or padded, to the window's length."""
    buffered = dict(arrays)
    for name, cache in arrays.items():
        if name in windows:
            missing = max(windows[name] - cache.shape[2], 0)
            buffered[name] = np.pad(cache[:, :, -windows[name] :], [(0, 0), (0, 0), (0, missing), (0, 0)])
    return buffered


def empty_state(
    port: Port, interface: Interface, given: Inputs, like: np.ndarray | None = None
) -> np.ndarray:
    """Return a cache with no position, or a state of zeros. `like` is the model's, after the prompt."""
    declared = port.shape or ()
    if like is not None and like.ndim != len(declared):
        like = None
    batch, sizes = _sizes_of(given, interface)
    grows = not state_links.has_fixed_size(interface.state.takes.get(port.name, ""))

    shape = []
    for position, axis in enumerate(declared):
        holds_positions = grows and like is not None and position == len(declared) - 2
        if isinstance(axis, int):
            shape.append(axis)
        elif not grows and like is not None and position:
            shape.append(like.shape[position])
        elif holds_positions or _GROWING_AXIS.search(axis or ""):
            shape.append(0)
        elif sizes.get(axis):
            shape.append(sizes[axis])
        elif like is not None and position:
            shape.append(like.shape[position])
        else:
            shape.append(batch)
    return np.zeros(shape, port.dtype)


def _sizes_of(given: Inputs, interface: Interface) -> tuple[int, dict[object, int]]:
    """Return the batch size of the given inputs, and the size that they give to each named axis."""
    batches: list[int] = []
    sizes: dict[object, int] = {}
    for port in interface.inputs:
        if port.name not in given:
            continue
        shape = given[port.name].shape
        if port.name != "position_ids":  # which may start with an axis for time, height and width
            batches += shape[:1]
        for axis, size in zip(port.shape or (), shape, strict=False):
            if axis:
                sizes[axis] = size
    return (batches[0] if batches else 1), sizes
