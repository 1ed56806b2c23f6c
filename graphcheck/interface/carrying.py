"""Feeds a graph that carries a cache or state: its own, from its last call."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from graphcheck.candidates import Given
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.errors import InputError
from graphcheck.graph.file import Graph, Port
from graphcheck.interface import matching, state_links
from graphcheck.interface.converting import Converted
from graphcheck.interface.matching import Inputs

OWN = "(its own)"  # in a way, for an input that is none of the model's
_GROWS = re.compile(r"(?i)past|sequence|seq_?len|total")


def with_own(candidate: OnnxCandidate, own: Inputs) -> OnnxCandidate:
    """Return the candidate with these of its inputs given, whatever the sample holds for them."""
    if not own:
        return candidate
    notices = candidate.way.notices if isinstance(candidate.way, Converted) else []
    own = _in_buffers(own, state_links.windows(candidate.source.graph))
    return candidate.fed(Converted(candidate.way, lambda asked: {**candidate.feeds(asked), **own}, notices))


def _in_buffers(given: Inputs, windows: Mapping[str, int]) -> Inputs:
    def buffer(cache: np.ndarray, length: int) -> np.ndarray:
        return np.pad(cache[:, :, -length:], [(0, 0), (0, 0), (0, max(length - cache.shape[2], 0)), (0, 0)])

    return {name: buffer(array, windows[name]) if name in windows else array for name, array in given.items()}


def from_zeros(candidate: OnnxCandidate, state: Iterable[str], first: Given) -> OnnxCandidate:
    """Feed a graph whose `state` the sample does not have, as the model makes or keeps its own."""
    graph, rest = candidate.source.graph, copy.copy(candidate.source.graph)
    rest.inputs = [port for port in graph.inputs if port.name not in state]
    way = matching.ways(rest, first.inputs, matching.by_name(rest, first.inputs))[0]

    def convert(asked: Given) -> Inputs:
        given = matching.feed(rest, way, asked.inputs, asked.label)
        return {
            port.name: given[port.name] if port.name in given else _empty(port, graph, given)
            for port in graph.inputs
        }

    return candidate.fed(
        Converted({port.name: way.get(port.name, OWN) for port in graph.inputs}, convert, [])
    )


def as_decoder(candidate: OnnxCandidate, first: Inputs, cache: Mapping[str, np.ndarray]) -> OnnxCandidate:
    """Feed a transformers model's decoder, given its `first` inputs and the `cache` that it then returns."""
    graph, in_slot = candidate.source.graph, {slot: path for path, slot in state_links.slots(cache).items()}
    takes = state_links.Carried.by_convention(graph).takes
    ids = "decoder_input_ids" if "decoder_input_ids" in first else "input_ids"
    mask = ids.replace("input_ids", "attention_mask")
    hidden = next((path for path in first if path.startswith("encoder_outputs.")), "")
    paths = {name: name for name in first} | {"input_ids": ids, "attention_mask": mask}
    paths |= {"encoder_hidden_states": hidden, "encoder_attention_mask": "attention_mask"} if hidden else {}
    paths |= {name: in_slot.get(slot, OWN) for name, slot in takes.items()}

    def past(inputs: Inputs) -> int:
        if mask in inputs:
            return inputs[mask].shape[1] - inputs[ids].shape[1]
        own = (path for path, slot in state_links.slots(inputs).items() if "encoder" not in slot)
        return max((inputs[path].shape[-2] for path in own if inputs[path].ndim > 1), default=0)

    def positions(inputs: Inputs) -> np.ndarray:
        return np.arange(inputs[ids].shape[1]) + past(inputs)

    usual: dict[str, Callable[[Inputs], np.ndarray]] = {
        "attention_mask": lambda x: np.ones((len(x[ids]), past(x) + x[ids].shape[1]), np.int64),
        "encoder_attention_mask": lambda x: np.ones(x[hidden].shape[:2], np.int64),
        "position_ids": lambda x: np.broadcast_to(positions(x), x[ids].shape),
        "cache_position": positions,
        "token_type_ids": lambda x: np.zeros_like(x[ids]),
        "use_cache_branch": lambda x: np.array([bool(state_links.slots(x))]),
        "num_logits_to_keep": lambda x: np.array(x[ids].shape[1]),
    }
    if unknown := [
        p for p in graph.inputs if paths.get(p.name) not in first and p.name not in {*usual, *takes}
    ]:
        given = ", ".join(f"{path} {array.dtype} {list(array.shape)}" for path, array in first.items())
        ports = ", ".join(str(port) for port in graph.inputs if port.name not in takes)
        raise InputError(
            f"Nothing says what the input {unknown[0].name} of {graph.path} is.\n"
            f"  The file takes: {ports}{', and a cache' * bool(takes)}\n  The model gets: {given}",
            "name the submodule that the file holds with --module, or write a model file with "
            "to_onnx_inputs and STATE.",
        )

    def convert(asked: Given) -> Inputs:
        inputs = asked.inputs
        given = {p.name: inputs[paths[p.name]] for p in graph.inputs if paths.get(p.name) in inputs}
        given |= {
            p.name: usual[p.name](inputs) for p in graph.inputs if p.name in usual and p.name not in given
        }
        for port in graph.inputs:
            if port.name not in given or (port.name in takes and not matching.fits(port, given[port.name])):
                given[port.name] = _empty(port, graph, given, cache.get(paths[port.name]))
        return _in_buffers(given, state_links.windows(graph))

    way = {
        p.name: paths[p.name] if p.name in takes or paths.get(p.name) in first else OWN for p in graph.inputs
    }
    return candidate.fed(Converted(way, convert, []))


def naming_cache(candidate: OnnxCandidate, cache: Iterable[str]) -> OnnxCandidate:
    """Tell a candidate which of the model's outputs its cache is."""
    in_slot = {slot: path for path, slot in state_links.slots(cache).items()}
    gives = state_links.Carried.by_convention(candidate.source.graph).gives
    return dataclasses.replace(candidate, cache={name: in_slot.get(slot) for name, slot in gives.items()})


def _empty(port: Port, graph: Graph, given: Inputs, like: np.ndarray | None = None) -> np.ndarray:
    """A cache starts with no position, and a state with zeros. `like` is the model's, after the prompt."""
    fed = [(other.shape or (), given[other.name].shape) for other in graph.inputs if other.name in given]
    sizes = {axis: size for axes, shape in fed for axis, size in zip(axes, shape, strict=False) if axis}
    batch, shape = next((shape[0] for _, shape in fed if shape), 1), list[int]()
    alike = like is not None and like.ndim == len(port.shape or ())
    for position, axis in enumerate(port.shape or ()):
        if isinstance(axis, int):
            shape.append(axis)
        elif _GROWS.search(axis or "") or (alike and position == len(port.shape or ()) - 2):
            shape.append(0)
        else:
            usual = like.shape[position] if like is not None and alike and position else batch
            shape.append(int(sizes.get(axis or "") or usual))
    return np.zeros(shape, port.dtype)
