"""Makes a `Trace` of what a driver tapped.

The aligner reads an activation's grid as ONNX writes it: a node that quantizes or dequantizes has its scale
and its zero point for further operands. So those are added here, and integers are read as real numbers.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphcheck.backends.driver import Scale
from graphcheck.runtime import tensor_files
from graphcheck.runtime.tensor_files import TensorFile
from graphcheck.tensors.trace import Op, Stored, Trace, Traced

Record = dict[str, Any]


@dataclass(kw_only=True)
class FileTrace(Trace):
    """The trace of a backend's file."""

    files: dict[str, TensorFile]  # of the results that have values, by the driver's names for them
    own_names: Mapping[str, str]  # the driver's name for each result that has another one here

    @functools.cached_property
    def _varying(self) -> set[str]:
        names = set(self.outputs)
        for tensor in self.tensors:
            reads_an_input = tensor.role == "input" or not names.isdisjoint(tensor.parents or ())
            if reads_an_input or Op.DRAWS in tensor.kind:
                names.add(tensor.name)
        return names

    def varies(self, tensor: Traced) -> bool:
        return super().varies(tensor) and tensor.name in self._varying

    def discard(self) -> None:
        tensor_files.discard(self.files)


class FileWeights:
    """The constants of one file, which all its traces share."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.tensors = []
        self.quantized = {record["name"]: record for record in records if record["bits"]}
        self._stored: list[Stored] | None = None
        for record in records:
            file = _file_of(record)
            kind = Op.QUANTIZED if record["bits"] else Op.OTHER
            self.tensors.append(
                Traced(
                    record["name"], file.shape, file.dtype, file.read, role="constant", parents=(), kind=kind
                )
            )

    def stored(self, results: Sequence[Traced]) -> list[Stored]:
        """Return the quantized matrices. The aligner knows a file by these objects, so they are made once."""
        if self._stored is None:
            first_readers = {
                parent: result.node for result in reversed(results) for parent in result.parents or ()
            }
            self._stored = []
            for name, record in self.quantized.items():
                if name in first_readers and len(record["values"]["shape"]) > 1:
                    self._stored.append(_as_matrix(record, first_readers[name]))
        return self._stored


def trace_of(
    run: Record, feeds: Mapping[str, np.ndarray], weights: FileWeights, aliases: Mapping[str, str]
) -> FileTrace:
    """Return the trace of a worker's reply. The `feeds` and the keys of `aliases` have the driver's names."""
    output_sources = {aliases.get(name, name): source for name, source in run["outputs"].items()}
    # An output is a tensor of its own here, so whatever else bears its name gets another.
    names = {name: f"{name} as computed" for name in output_sources}
    names |= {name: names.get(aliases[name], aliases[name]) for name in feeds if name in aliases}

    inputs = [
        Traced(names.get(name, name), array.shape, array.dtype, array.view, role="input", parents=())
        for name, array in feeds.items()
    ]
    constants = [_renamed(tensor, names) for tensor in weights.tensors]
    results = []
    rounds_activations = False
    for record in run["results"]:
        result = _result(record)
        rounds_activations |= Op.QUANTIZED in result.kind
        if not weights.quantized.keys().isdisjoint(record["parents"]):
            result = dataclasses.replace(result, kind=result.kind | Op.QUANTIZED)
        if record["scale"] and result.kind & (Op.QUANTIZES | Op.DEQUANTIZES):
            parameters = _parameters(result.name, Scale(*record["scale"]))
            constants += parameters
            result = dataclasses.replace(
                result, parents=(record["parents"][0], *(p.name for p in parameters))
            )
        results.append(_renamed(result, names))

    tensors = [*inputs, *constants, *_with_repeats_as_copies(results)]
    by_name = {tensor.name: tensor for tensor in tensors}
    for name, source in output_sources.items():
        tensors.append(_as_output(name, by_name[names.get(source, source)]))
    return FileTrace(
        tensors,
        outputs=list(output_sources),
        stored=() if rounds_activations else weights.stored(results),  # else only results can be judged
        noun="file",
        files={record["name"]: _file_of(record) for record in run["results"] if record["values"]},
        own_names={ours: own for own, ours in names.items()},
    )


def _with_repeats_as_copies(results: list[Traced]) -> list[Traced]:
    """Return the results, with each product that repeats an earlier one told as a copy of that.

    LiteRT's converter computes a product once for each shape in which it is read. The model's result can
    have only one partner, and all its readers must descend from that.
    """
    origins: dict[str, str] = {}  # for each rearranged tensor, the one that has its elements first
    firsts: dict[tuple[str, ...], Traced] = {}
    told = []
    for result in results:
        operands = [origins.get(parent, parent) for parent in result.parents or ()]
        if Op.REARRANGES in result.kind and operands:
            origins[result.name] = operands[0]
        elif Op.PRODUCT in result.kind and result.role == "result":
            first = firsts.setdefault((result.op, *operands), result)
            if first.node != result.node and np.array_equal(first.read().ravel(), result.read().ravel()):
                result = dataclasses.replace(result, parents=(first.name,), kind=Op.REARRANGES)
        told.append(result)
    return told


def _file_of(record: Record) -> TensorFile:
    return tensor_files.tensor_of(record["values"])


def _result(record: Record) -> Traced:
    kind = Op(record["kind"])
    if kind & (Op.QUANTIZES | Op.DEQUANTIZES) or (record["scale"] and Op.REARRANGES not in kind):
        kind |= Op.QUANTIZED
    described = functools.partial(
        Traced,
        record["name"],
        node=record["node"] or record["name"],
        op=record["op"],
        parents=tuple(record["parents"]),
        kind=kind,
    )
    if record["values"] is None:
        return described((0,), np.dtype(bool), functools.partial(np.zeros, 0), role="untapped")
    file = _file_of(record)
    if record["scale"] and file.dtype.kind in "iu":
        read = functools.partial(_real_numbers, file, Scale(*record["scale"]))
        return described(file.shape, np.dtype(np.float32), read)
    return described(file.shape, file.dtype, file.read)


def _real_numbers(file: TensorFile, scale: Scale) -> np.ndarray:
    return (file.read().astype(np.float32) - np.float32(scale.zero_point)) * np.float32(scale.step)


def _parameters(result: str, scale: Scale) -> list[Traced]:
    """Return a result's scale and zero point, as constants."""
    arrays = {
        "scale": np.array(scale.step, np.float32),
        "zero point": np.array(scale.zero_point, scale.dtype),
    }
    return [
        Traced(f"the {what} of {result}", (), array.dtype, array.view, role="constant", parents=())
        for what, array in arrays.items()
    ]


def _renamed(tensor: Traced, names: Mapping[str, str]) -> Traced:
    parents = tuple(names.get(parent, parent) for parent in tensor.parents or ())
    if tensor.name not in names and parents == tensor.parents:
        return tensor
    return dataclasses.replace(tensor, name=names.get(tensor.name, tensor.name), parents=parents)


def _as_output(name: str, source: Traced) -> Traced:
    role = "untapped" if source.role == "untapped" else "result"
    return Traced(
        name,
        source.shape,
        source.dtype,
        source.read,
        op="output",
        role=role,
        parents=(source.name,),
        kind=Op.REARRANGES,
    )


def _as_matrix(record: Record, node: str) -> Stored:
    file = _file_of(record)
    shape = (file.shape[0], math.prod(file.shape[1:]))

    def read(rows: slice) -> np.ndarray:
        return file.read().reshape(shape)[rows].astype(np.float32)

    return Stored(
        record["name"], node, shape, read, record["bits"], record["block"], gathered=record["gathered"]
    )
