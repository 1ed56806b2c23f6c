"""Works out which of the model's inputs goes to which input of a graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from graphcheck.errors import InputError
from graphcheck.graph import names
from graphcheck.graph.file import Graph, Port

Inputs = Mapping[str, np.ndarray]  # the model's, by path
Way = dict[str, str]  # graph input -> path; a graph input that is left out gets its default

MOST_WAYS = 24  # every order of four inputs that look alike; each costs a run of the graph
_MOST_STEPS = 20_000  # of the search for them, which is exponential where none exists
# What transformers assumes when the caller leaves these out; many published files ask for them.
_DEFAULTS: dict[str, Callable[[tuple[int, ...]], np.ndarray]] = {
    "token_type_ids": np.zeros,
    "attention_mask": np.ones,
    "position_ids": lambda shape: np.broadcast_to(np.arange(shape[-1]), shape),
}


class Misfit(InputError):
    """A sample is not of the types and shapes that the graph declares."""


def has_usual_default(name: str, array: np.ndarray) -> bool:
    """Say whether an input holds just what transformers assumes when it is left out."""
    return name in _DEFAULTS and array.ndim == 2 and np.array_equal(array, _DEFAULTS[name](array.shape))


def by_name(graph: Graph, inputs: Inputs) -> Way:
    """Return what the names of a graph's inputs ask for."""
    return names.matching(inputs, (port.name for port in graph.inputs))


def ways(graph: Graph, inputs: Inputs, settled: Way, giver: str = "The model gets") -> list[Way]:
    """Return the `possible_ways`; that there is none is the user's error."""
    if found := possible_ways(graph, inputs, settled):
        return found
    given = ", ".join(f"{path} {array.dtype} {list(array.shape)}" for path, array in inputs.items())
    raise InputError(
        f"The inputs of {graph.path} are not this model's.\n"
        f"  The file takes: {', '.join(map(str, graph.inputs))}\n  {giver}: {given}",
        "check that the file was exported from this model, with inputs of these shapes. Where it takes "
        "others, such as a uint8 image, let to_onnx_inputs(*sample) in the model file return them. Where "
        "it holds a part of the model, name that with --module.",
    )


def possible_ways(graph: Graph, inputs: Inputs, settled: Way) -> list[Way]:
    """Return the ways to feed a graph beside the `settled` inputs: by type and shape, in order first."""
    named = {
        p.name: settled[p.name]
        for p in graph.inputs
        if p.name in settled and fits(p, inputs[settled[p.name]])
    }
    ports = [port for port in graph.inputs if port.name not in named]
    free = [path for path in inputs if path not in named.values()]
    required = [port for port in ports if port.name not in _DEFAULTS]
    for wanted, strict in itertools.product((ports, required), (True, False)):
        found = _assignments(wanted, free, inputs, strict, itertools.count())
        listed = [{**named, **way} for way in itertools.islice(found, MOST_WAYS)]
        if listed and (listed[0] or not graph.inputs):
            return listed
    return []


def feed(graph: Graph, way: Way, inputs: Inputs, label: str) -> dict[str, np.ndarray]:
    """Return a graph's inputs for one sample, in its own dtypes."""
    feeds = {}
    for port in graph.inputs:
        if port.name in way:
            array = inputs.get(way[port.name])
        else:
            like = next((a for a in inputs.values() if a.dtype.kind == "i" and a.ndim == 2), None)
            array = None if like is None else _DEFAULTS[port.name](like.shape).astype(np.int64)
        if array is None or not fits(port, array):
            found = "nothing" if array is None else f"{array.dtype} {list(array.shape)}"
            raise Misfit(
                f"{label.capitalize()} does not fit the graph's input {port}: it has {found}.",
                "give samples of the shapes that the graph takes, or export those axes as dynamic.",
            )
        with np.errstate(over="ignore"):
            feeds[port.name] = np.asarray(array, dtype=port.dtype, order="C")
    return feeds


def _assignments(
    ports: list[Port], free: list[str], inputs: Inputs, strict: bool, steps: Iterator[int]
) -> Iterator[Way]:
    if not ports:
        yield {}
    for path in free if ports and len(ports) <= len(free) else ():
        if next(steps) < _MOST_STEPS and fits(ports[0], inputs[path], strict):
            for rest in _assignments(ports[1:], [p for p in free if p != path], inputs, strict, steps):
                yield {ports[0].name: path, **rest}


def fits(port: Port, array: np.ndarray, strict: bool = False) -> bool:
    """Say whether an input of a graph can take an array; `strict` asks for its very dtype."""
    if port.dtype is None:
        return False
    other = port.dtype != array.dtype and array.ndim > 0
    same_kind = (port.dtype.kind in "biu") == (array.dtype.kind in "biu")
    # A mask may be float on one side, but an image is never somebody's token ids.
    if other and (strict or not (same_kind or np.isin(array, (0, 1)).all())):
        return False
    if port.shape is None:
        return True
    sizes = zip(port.shape, array.shape, strict=False)
    return len(port.shape) == array.ndim and all(not isinstance(a, int) or a == b for a, b in sizes)
