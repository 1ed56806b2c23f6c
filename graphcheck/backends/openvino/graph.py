"""Reads an IR's ports and wiring, and gives each tensor a name of its own."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphcheck.backends.driver import Arrays, NodeResult, Scale
from graphcheck.backends.openvino.script import ov
from graphcheck.tensors.port import Port
from graphcheck.tensors.trace import Op

_KINDS = {
    Op.REARRANGES: "Reshape Transpose Squeeze Unsqueeze Identity",
    Op.EXPANDS: "Broadcast",
    Op.MEASURES: "ShapeOf",
    Op.SIZED: "Reshape Squeeze Split VariadicSplit Broadcast",
    Op.PRODUCT: "MatMul Einsum Convolution GroupConvolution ConvolutionBackpropData DeformableConvolution "
    "GroupConvolutionBackpropData ScaledDotProductAttention LSTMSequence GRUSequence RNNSequence LSTMCell "
    "GRUCell RNNCell",
    Op.ATTENDS: "ScaledDotProductAttention",
    Op.NORM: "MVN BatchNormInference GroupNormalization NormalizeL2",
    Op.AFFINE: "Add Multiply BatchNormInference",
    Op.SORTS: "TopK",
    Op.BRANCHES: "If Loop TensorIterator",
    Op.DRAWS: "RandomUniform Multinomial",
    Op.QUANTIZED: "FakeQuantize FakeConvert",
}
_SOURCES = ("Parameter", "ReadValue", "RandomUniform")  # of all that is not constant
_MADE_UP = re.compile(r"\d+|.*\.\d+|Result_\d+")  # the tracer's names for values, and the converter's
_INTEGERS = " as integers"  # ends the name of what a FakeQuantize has between its two halves
_IN_NUMPY = ("f16", "f32", "f64", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "boolean")


@functools.cache
def _kind_of(op: str) -> Op:
    return Op.by_table(_KINDS, lambda ops: op in ops.split())


def type_of(port: Any) -> str:
    """Return OpenVINO's name for the elements of an input or output, such as "f16"."""
    return port.get_element_type().get_type_name()


class IrGraph:
    """One `openvino.Model`. Two readings of a file give its tensors the same names.

    Attributes:
        computing: The nodes whose results are no constants, in execution order, less the inputs and outputs.
        outputs: The tensor that each output is, by the output's name.
    """

    def __init__(self, model: Any) -> None:
        self.model = _with_float32_for_bfloat16(model)
        self.nodes = self.model.get_ordered_ops()
        labels = [node.get_friendly_name() for node in self.nodes]
        for port in self.model.inputs:
            labels[self._place[port.get_node().get_instance_id()]] = _best_name(port) or "input"
        self._labels = _distinct(labels)

        self.ports = [self._port(port) for port in self.model.inputs]
        chosen = [_best_name(port) for port in self.model.outputs]
        names = _distinct([name or f"output {position}" for position, name in enumerate(chosen)])
        sources = [self.name_of(result.input_value(0)) for result in self.model.get_results()]
        self.outputs = dict(zip(names, sources, strict=True))
        self.named_outputs = [name for name in chosen if name in names and not _MADE_UP.fullmatch(name)]

        self.varying: set[str] = set()
        self._of_sizes_alone: set[str] = set()
        self.computing: list[Any] = []
        for node in self.nodes:
            self._follow(node)

    @functools.cached_property
    def _place(self) -> dict[int, int]:
        return {node.get_instance_id(): place for place, node in enumerate(self.nodes)}

    def _follow(self, node: Any) -> None:
        """Note whether a node's results depend on the inputs, and whether only on their sizes."""
        op = node.get_type_name()
        read = self.varying.intersection(self.operands(node))
        if op in ("Result", "Assign") or not (read or op in _SOURCES):
            return
        names = [self.name_of(output) for output in node.outputs()]
        self.varying.update(names)
        if op == "ShapeOf" or (op not in _SOURCES and read <= self._of_sizes_alone):
            self._of_sizes_alone.update(names)
        if op != "Parameter":
            self.computing.append(node)

    def name_of(self, source: Any) -> str:
        """Return the name of a node's output."""
        label = self._labels[self._place[source.get_node().get_instance_id()]]
        return f"{label}:{source.get_index()}" if source.get_index() else label

    def operands(self, node: Any) -> list[str]:
        return [self.name_of(source) for source in node.input_values()]

    def source_of(self, name: str) -> Any:
        """Return the node's output that has a name."""
        name = name.removesuffix(_INTEGERS)
        return next(
            output for node in self.nodes for output in node.outputs() if self.name_of(output) == name
        )

    def _port(self, port: Any) -> Port:
        declared = port.get_partial_shape()
        dtype = np.dtype(port.get_element_type().to_dtype())
        if declared.rank.is_dynamic:
            return Port(self.name_of(port), dtype, None)
        shape = tuple(size.get_length() if size.is_static else None for size in declared)
        ends = tuple(size.get_max_length() if size.is_dynamic else -1 for size in declared)
        return Port(self.name_of(port), dtype, shape, tuple(None if end < 0 else end for end in ends))

    @property
    def declares_channels_last(self) -> bool:
        ends = (*self.model.get_parameters(), *self.model.get_results())
        return any(str(node.get_layout()).endswith(",C]") for node in ends)

    def worth_tapping(self) -> Iterator[tuple[str, Any]]:
        """Yield the results to tap, with their names. Sizes are left alone, so that they still fold."""
        outputs = set(self.outputs.values())
        for node in self.computing:
            for output in node.outputs():
                name = self.name_of(output)
                is_a_size = name in self._of_sizes_alone and type_of(output) in ("i32", "i64")
                if not is_a_size and name not in outputs and type_of(output) not in ("string", "dynamic"):
                    yield name, output

    def add_output(self, source: Any) -> Any:
        """Make a node's output one of the model's too, in a type that numpy has, and return that."""
        if type_of(source) not in _IN_NUMPY:
            source = ov.opset13.convert(source, "f32").output(0)
        self.model.add_results([ov.opset13.result(source)])
        return source

    def results_of(self, node: Any, values: Arrays, scale: Scale | None) -> Iterator[NodeResult]:
        """Yield a node's results. One with a `scale` is told as two steps: to integers, and back."""
        op = node.get_type_name()
        parents = self.operands(node)
        label = self.name_of(node.output(0))
        for output in node.outputs():
            name = self.name_of(output)
            if scale is None:
                yield NodeResult(name, values.get(name), op, parents, _kind_of(op), label)
            else:
                yield NodeResult(name + _INTEGERS, values.get(name), op, parents, Op.QUANTIZES, label, scale)
                yield NodeResult(name, values.get(name), op, [name + _INTEGERS], Op.DEQUANTIZES, label, scale)


def _best_name(port: Any) -> str:
    """Return the one of a tensor's names that somebody is likeliest to have chosen; "" if it has none."""
    own = port.get_node().get_friendly_name()
    return min(
        port.get_names(), key=lambda name: (bool(_MADE_UP.fullmatch(name)), name != own, name), default=""
    )


def _distinct(names: list[str]) -> list[str]:
    """Return the names, with its place added to each that is empty or is there twice."""
    counts = collections.Counter(names)
    return [name if name and counts[name] == 1 else f"{name}#{place}" for place, name in enumerate(names)]


def _with_float32_for_bfloat16(model: Any) -> Any:
    """Return a model whose ports have no bfloat16, which numpy lacks."""
    if not any(type_of(port) == "bf16" for port in (*model.inputs, *model.outputs)):
        return model
    steps = ov.preprocess.PrePostProcessor(model)
    for ports, step_of in ((model.inputs, steps.input), (model.outputs, steps.output)):
        for position, port in enumerate(ports):
            if type_of(port) == "bf16":
                step_of(position).tensor().set_element_type(ov.Type.f32)
    return steps.build()
