"""Reads the wiring of the subgraph that is checked: what each tensor is made of, and by what kind of op."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

from graphcheck.backends.driver import NodeResult
from graphcheck.backends.litert import weights
from graphcheck.backends.litert.model_file import ModelFile, indices, is_quantized, scale_of, type_of
from graphcheck.backends.litert.ports import EntryPoint
from graphcheck.backends.litert.weights import Constant
from graphcheck.tensors.trace import Op

# Built-in ops have capitals. The rest are the names of composite and custom ones, such as odml.rms_norm.
_PATTERNS = {
    Op.REARRANGES: r"(STABLEHLO_)?(RESHAPE|TRANSPOSE)|SQUEEZE|EXPAND_DIMS",
    Op.EXPANDS: r"BROADCAST_TO|STABLEHLO_BROADCAST_IN_DIM",
    Op.MEASURES: r"SHAPE|RANK",
    Op.SIZED: r"RESHAPE|SQUEEZE|SPLIT|SPLIT_V|BROADCAST_TO",
    Op.PRODUCT: r"FULLY_CONNECTED|BATCH_MATMUL|(DEPTHWISE_)?CONV_[23]D(_TRANSPOSE)?|TRANSPOSE_CONV|SVDF"
    r"|(\w+_SEQUENCE_)?(LSTM|RNN)|STABLEHLO_(CONVOLUTION|DOT_GENERAL)|Convolution2DTransposeBias|.*attention",
    Op.ATTENDS: r".*attention",
    Op.NORM: r"\w+_NORMALIZATION|.*_norm",
    Op.AFFINE: r"ADD|MUL|STABLEHLO_(ADD|MULTIPLY)",
    Op.SORTS: r"TOPK_V2|STABLEHLO_SORT",
    Op.BRANCHES: r"IF|WHILE|STABLEHLO_(WHILE|CASE)",
    Op.DRAWS: r"RANDOM_\w+|MULTINOMIAL|STABLEHLO_RNG_BIT_GENERATOR",
    Op.QUANTIZES: r"QUANTIZE",
    Op.DEQUANTIZES: r"DEQUANTIZE",
}
_ROUNDS = Op.QUANTIZES | Op.DEQUANTIZES
_SUMS = ("int32", "int64")  # the types of a quantized bias


@functools.cache
def _kind_of(op: str) -> Op:
    return Op.by_table(_PATTERNS, lambda pattern: re.fullmatch(pattern, op))


class TfliteGraph:
    """The subgraph of an entry. Its tensors are known by their indices, since a file may have no names.

    Attributes:
        results: What each computed tensor is, without its values, in execution order.
        constants: Those that it reads, and those of the subgraphs that it runs.
    """

    def __init__(self, file: ModelFile, entry: EntryPoint) -> None:
        self._file = file
        self._entry = entry
        self._constants_of = functools.cache(functools.partial(weights.constants_of, file))
        self._subgraph = file.model.subgraphs[entry.subgraph]
        self._nodes = self._subgraph.operators or []
        self.tensors = self._subgraph.tensors

        own_constants = self._constants_of(entry.subgraph)
        self._names = {index: constant.name for index, constant in own_constants.items()}
        self.results: dict[int, NodeResult] = {}
        for name, index in entry.inputs.items():
            self._add_input(name, index)
        for place, node in enumerate(self._nodes):
            self._add_node(place, node)
        self.constants = self._constants_in([entry.subgraph, *file.subgraphs_under(self._nodes)])

    def _add_input(self, name: str, index: int) -> None:
        """Name an input. Whoever feeds a quantized one rounds it, which is a step like any other."""
        self._names[index] = name
        scale = scale_of(self.tensors[index])
        if scale is not None:
            self._names[index] = f"{name} as integers"
            self.results[index] = NodeResult(
                self._names[index], None, "QUANTIZE", [name], Op.QUANTIZES, scale=scale
            )

    def _add_node(self, place: int, node: Any) -> None:
        op = self._file.op_of(node)
        operands = indices(node.inputs)
        parents = [self._names[index] for index in operands if index in self._names]  # a state has none
        # A loop's or a composite's own weights show in which precision it computes.
        parents += [constant.name for constant in self._constants_in(self._file.subgraphs_under([node]))]
        for index in indices(node.outputs):
            if index in self._constants_of(self._entry.subgraph):
                continue
            kind = self._kind(node, self.tensors[index])
            scale = scale_of(self.tensors[operands[0] if Op.DEQUANTIZES in kind else index])
            if scale is None or not parents:
                kind &= ~_ROUNDS  # they also convert between float32 and float16
            self._names[index] = f"tensor {index}"
            self.results[index] = NodeResult(
                self._names[index], None, op, parents, kind, f"{op}#{place}", scale
            )

    def _kind(self, node: Any, result: Any) -> Op:
        """Return what a node does to make one of its results."""
        kind = _kind_of(self._file.op_of(node)) | self._rounding(node, self.tensors)
        if getattr(node.builtinOptions, "fusedActivationFunction", 0):
            kind &= ~Op.AFFINE
        if Op.REARRANGES in kind and scale_of(result) != scale_of(self.tensors[node.inputs[0]]):
            kind &= ~Op.REARRANGES  # the same integers then stand for other numbers
        for inner, tensors in self._nodes_in(self._file.subgraphs_under([node])):
            kind |= _kind_of(self._file.op_of(inner)) & (Op.PRODUCT | Op.DRAWS)
            kind |= self._rounding(inner, tensors) & Op.QUANTIZED
        return kind

    def _rounding(self, node: Any, tensors: Any) -> Op:
        """Return whether a node computes with integers, and whether it has a bias of them.

        A product with quantized weights does, also if it is given floats: it rounds those as they come.
        """
        kind = _kind_of(self._file.op_of(node))
        if Op.PRODUCT not in kind:
            makes_integers = any(is_quantized(tensors[index]) for index in indices(node.outputs))
            return Op.QUANTIZED if makes_integers and Op.REARRANGES not in kind else Op.OTHER
        quantized = [tensors[index] for index in indices(node.inputs) if is_quantized(tensors[index])]
        if any(type_of(operand) in _SUMS for operand in quantized):
            return Op.QUANTIZED | Op.SCALED_BIAS
        return Op.QUANTIZED if quantized else Op.OTHER

    def _nodes_in(self, subgraphs: list[int]) -> Iterator[tuple[Any, Any]]:
        """Yield each node of some subgraphs, with the tensors that its indices mean."""
        for index in subgraphs:
            subgraph = self._file.model.subgraphs[index]
            for node in subgraph.operators or ():
                yield node, subgraph.tensors

    def _constants_in(self, subgraphs: list[int]) -> list[Constant]:
        by_name = {each.name: each for index in subgraphs for each in self._constants_of(index).values()}
        return list(by_name.values())

    def name_of(self, index: int) -> str:
        """Return the name of an input, a constant or a result."""
        return self._names[index]

    def index_of(self, name: str) -> int:
        return ({name: index for index, name in self._names.items()} | self._entry.inputs)[name]

    @functools.cached_property
    def ops(self) -> set[str]:
        """The types of its nodes, and of those in the subgraphs that it runs."""
        subgraphs = [self._entry.subgraph, *self._file.subgraphs_under(self._nodes)]
        return {self._file.op_of(node) for node, _ in self._nodes_in(subgraphs)}

    @property
    def has_state(self) -> bool:
        """Whether a run leaves something behind for the next."""
        tensors = (tensor for subgraph in self._file.model.subgraphs for tensor in subgraph.tensors or ())
        return "ASSIGN_VARIABLE" in self.ops or any(tensor.isVariable for tensor in tensors)

    @property
    def floats(self) -> str:
        """The type of most float weights or, where there are none, of the inputs."""
        fed = {type_of(self.tensors[index]) for index in self._entry.inputs.values()}
        of_inputs = next((ours for theirs, ours in weights.FLOATS.items() if theirs in fed), "fp32")
        return weights.usual_float(self.constants) or of_inputs

    @property
    def quantized(self) -> str | None:
        """The coarsest grid of a quantized file. A stray QUANTIZE in a float one does not make it so."""
        of_weights = weights.coarsest_grid(self.constants)
        if of_weights:
            return of_weights
        ports = (*self._entry.inputs.values(), *self._entry.outputs.values())
        has_quantized_ports = any(is_quantized(self.tensors[index]) for index in ports)
        kinds = [result.kind for result in self.results.values()]
        computes_with_integers = any(Op.QUANTIZED in kind and not kind & _ROUNDS for kind in kinds)
        return "int8" if has_quantized_ports or computes_with_integers else None
