"""Chooses the graph of a file that is checked, and names and orders its inputs and outputs."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphcheck.backends.litert.model_file import ModelFile, indices, scale_of, shape_of, text, type_of
from graphcheck.backends.litert.weights import NO_NUMBERS, dtype_of
from graphcheck.tensors.port import Port

_USUAL_SIGNATURE = "serving_default"
_NUMBERED = re.compile(r"(args|inputs?|outputs?)_(\d+)")  # by a converter, in the order of the model's own
_MADE_UP = re.compile(r"(outputs?|Identity|(Stateful)?PartitionedCall)([_: ]\d+)*(_output)?|.*#\d+")
_OF_A_TENSOR = re.compile(rf"^{_USUAL_SIGNATURE}_|:0$")  # what converters put around the name of a port


@dataclass(frozen=True, kw_only=True)
class EntryPoint:
    """The way into a file: one subgraph, with the index of the tensor for each of its ports."""

    subgraph: int
    signature: str | None  # by which it is run; the first subgraph needs none
    inputs: dict[str, int]
    outputs: dict[str, int]
    notices: list[str]

    @property
    def named_outputs(self) -> list[str]:
        return [name for name in self.outputs if not _MADE_UP.fullmatch(name)]


def entry_of(file: ModelFile) -> EntryPoint:
    """Return the usual signature or, failing that, what `Interpreter.invoke` runs."""
    signatures = {text(each.signatureKey): each for each in file.model.signatureDefs or ()}
    first = min(signatures, key=lambda key: signatures[key].subgraphIndex, default=None)
    key = _USUAL_SIGNATURE if _USUAL_SIGNATURE in signatures else first
    signature = None if key is None else signatures[key]
    subgraph = signature.subgraphIndex if signature else 0
    graph = file.model.subgraphs[subgraph]

    inputs = _named(graph, indices(graph.inputs), signature and signature.inputs, "input")
    outputs = _named(graph, indices(graph.outputs), signature and signature.outputs, "output")
    notices = []
    if len(signatures) > 1:
        others = ", ".join(other for other in signatures if other != key)
        notices.append(f"Only the file's signature {key} was checked, and not {others}.")
    for noun, ports, listed in (("input", inputs, graph.inputs), ("output", outputs, graph.outputs)):
        if list(ports.values()) != indices(listed):
            notices.append(
                f"The file's {noun}s were taken in its signature's order. get_{noun}_details() has another."
            )
    return EntryPoint(
        subgraph=subgraph,
        signature=key if subgraph else None,
        inputs=inputs,
        outputs=outputs,
        notices=notices,
    )


def _named(graph: Any, listed: list[int], of_signature: Sequence[Any] | None, noun: str) -> dict[str, int]:
    """Return some ports by their names in the signature, or else by those of their tensors.

    A signature lists its ports by the alphabet, and TensorFlow lists a graph's in any order. So where the
    signature numbers them, its numbers decide.
    """
    ports = [(text(port.name), int(port.tensorIndex)) for port in of_signature or ()]
    if {index for _, index in ports} != set(listed):
        ports = [(_OF_A_TENSOR.sub("", text(graph.tensors[index].name)), index) for index in listed]
    elif all(_NUMBERED.fullmatch(name) for name, _ in ports):
        ports.sort(key=lambda port: int(port[0].rpartition("_")[2]))
    else:
        ports.sort(key=lambda port: listed.index(port[1]))

    counts = collections.Counter(name for name, _ in ports)
    named = {}
    for place, (name, index) in enumerate(ports):
        if not name:
            named[f"{noun} {place}"] = index
        else:
            named[name if counts[name] == 1 else f"{name}#{place}"] = index
    return named


def port_of(name: str, graph: Any, index: int) -> Port:
    """Return what a subgraph declares of one of its inputs."""
    tensor = graph.tensors[index]
    if type_of(tensor) in NO_NUMBERS:
        return Port(name, None, None)
    dtype = np.dtype(np.float32) if scale_of(tensor) else dtype_of(tensor)
    if tensor.shapeSignature is not None and len(tensor.shapeSignature):
        return Port(name, dtype, tuple(None if size < 0 else int(size) for size in tensor.shapeSignature))
    # Older files do not tell a scalar from a tensor of any rank.
    is_of_any_rank = not (shape_of(tensor) or tensor.hasRank) and any(each.hasRank for each in graph.tensors)
    return Port(name, dtype, None if is_of_any_rank else shape_of(tensor))
