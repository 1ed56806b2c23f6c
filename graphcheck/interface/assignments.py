"""Lists the ways to assign the model's inputs to a candidate's ports, by their names, types and shapes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from graphcheck.errors import InputError
from graphcheck.interface import names
from graphcheck.interface.ports import Interface
from graphcheck.tensors.port import Port

Inputs = Mapping[str, np.ndarray]  # the model's by their paths, or a candidate's by its ports
Assignment = dict[str, str]  # the model's path for each port; a port that is left out gets its usual default

_MOST_ASSIGNMENTS = 24  # every order of four inputs that look alike; each costs a run of the candidate
_MOST_STEPS = 20_000  # of the search for them, which is exponential where none exists

# What transformers assumes when the caller leaves these out; many published files ask for them.
USUAL_DEFAULTS: dict[str, Callable[[tuple[int, ...]], np.ndarray]] = {
    "token_type_ids": np.zeros,
    "attention_mask": np.ones,
    "position_ids": lambda shape: np.broadcast_to(np.arange(shape[-1]), shape),
}


def has_usual_default(name: str, array: np.ndarray) -> bool:
    """Say whether an input holds just what transformers assumes when it is left out."""
    if name not in USUAL_DEFAULTS or array.ndim != 2:
        return False
    return np.array_equal(array, USUAL_DEFAULTS[name](array.shape))


def fits(port: Port, array: np.ndarray, *, same_dtype: bool = False) -> bool:
    """Say whether a port can take an array, cast if need be."""
    if port.dtype is None:
        return False
    if port.dtype != array.dtype and array.ndim > 0:
        same_kind = (port.dtype.kind in "biu") == (array.dtype.kind in "biu")
        # A mask may be float on one side, but an image is never somebody's token ids.
        if same_dtype or not (same_kind or np.isin(array, (0, 1)).all()):
            return False
    if port.shape is None:
        return True
    if len(port.shape) != array.ndim:
        return False
    for declared, size in zip(port.shape, array.shape, strict=True):
        if isinstance(declared, int) and declared != size:
            return False
    return all(end is None or size <= end for end, size in zip(port.largest, array.shape, strict=False))


def by_name(interface: Interface, inputs: Inputs) -> Assignment:
    """Return what the names of the ports ask for."""
    return names.matching(inputs, interface.input_names)


def possible(interface: Interface, inputs: Inputs, *, ignoring_names: bool = False) -> list[Assignment]:
    """Return the assignments that fit, likeliest first: by name, and for the other ports in order."""
    wanted = {} if ignoring_names else by_name(interface, inputs)
    named = {}
    for port in interface.inputs:
        if port.name in wanted and fits(port, inputs[wanted[port.name]]):
            named[port.name] = wanted[port.name]

    open_ports = [port for port in interface.inputs if port.name not in named]
    without_a_default = [port for port in open_ports if port.name not in USUAL_DEFAULTS]
    free_paths = [path for path in inputs if path not in named.values()]
    for ports in (open_ports, without_a_default):
        for same_dtype in (True, False):
            search = _search(ports, free_paths, inputs, same_dtype, itertools.count())
            found = [named | rest for rest in itertools.islice(search, _MOST_ASSIGNMENTS)]
            if found and (found[0] or not interface.inputs):
                return found
    return []


def required(
    interface: Interface, inputs: Inputs, *, ignoring_names: bool = False, giver: str = "The model gets"
) -> list[Assignment]:
    """Return the `possible` assignments. That there is none is the user's error."""
    found = possible(interface, inputs, ignoring_names=ignoring_names)
    if not found:
        raise InputError(
            f"The inputs of {interface.name} are not this model's.\n"
            f"  The file takes: {', '.join(map(str, interface.inputs))}\n  {giver}: {listing(inputs)}",
            "check that the file was exported from this model, with inputs of these shapes. Where it takes "
            "others, such as a uint8 image, let to_onnx_inputs(*sample) in the model file return them. Where "
            "it holds a part of the model, name that with --module.",
        )
    return found


def listing(inputs: Inputs) -> str:
    """Return the names, types and shapes of some inputs, for a message."""
    return ", ".join(f"{path} {array.dtype} {list(array.shape)}" for path, array in inputs.items())


def _search(
    ports: list[Port], free_paths: list[str], inputs: Inputs, same_dtype: bool, steps: Iterator[int]
) -> Iterator[Assignment]:
    if not ports:
        yield {}
        return
    if len(ports) > len(free_paths):
        return
    port, *later_ports = ports
    for path in free_paths:
        if next(steps) < _MOST_STEPS and fits(port, inputs[path], same_dtype=same_dtype):
            other_paths = [other for other in free_paths if other != path]
            for rest in _search(later_ports, other_paths, inputs, same_dtype, steps):
                yield {port.name: path, **rest}
