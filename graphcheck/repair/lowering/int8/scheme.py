"""Reads off a static int8 file what its maker chose to quantize, and to which type, so that this can stay."""

from __future__ import annotations

import collections
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnxruntime.quantization import QuantType, registry

from graphcheck.graph.file import Graph
from graphcheck.repair import surgery
from graphcheck.repair.lowering.int8.weights import QUANT_TYPES, WeightFormat
from graphcheck.repair.lowering.products import PLAIN_PRODUCTS

# These always get a grid after them and none before, so that they fuse with the product that they follow.
_CLAMPS = {"Relu", "Clip"}


@dataclass(frozen=True)
class StaticScheme:
    """The choices behind a static int8 file. What its maker left in float stays so."""

    activation_type: QuantType
    has_symmetric_activations: bool
    is_qoperator: bool  # it has integer ops, where a QDQ file has grids around float ones
    ops_to_quantize: set[str]  # what the quantizer is asked for
    ops_that_read_grids: set[str]  # any other op reads unrounded operands, whatever the quantizer does
    rounds_outputs: bool
    float_products: list[str]  # by the names of their nodes

    @classmethod
    def of(cls, given: Graph, weights: WeightFormat) -> StaticScheme:
        """Return the scheme of a file, as far as it suits these weights."""
        zero_points = _zero_points_of_activations(given)
        activation_type = _commonest_type(zero_points)
        is_symmetric = activation_type is QuantType.QInt8 and not any(np.any(zero) for zero in zero_points)
        if weights.quant_type is QuantType.QUInt8 and activation_type is QuantType.QInt8:
            activation_type = QuantType.QUInt8  # no kernel takes signed activations with unsigned weights

        to_grids = {node.input[0] for node in given.nodes if node.op_type == "QuantizeLinear"}
        from_grids = {node.output[0] for node in given.nodes if node.op_type == "DequantizeLinear"}
        is_qoperator = any(node.op_type.startswith(("QLinear", "QGemm")) for node in given.nodes)
        if is_qoperator:  # its ops have other names than the float ones, so all that have such a form count
            quantized_ops = set(registry.QLinearOpsRegistry)
            reading_ops = quantized_ops
        else:
            readers = [node for node in given.nodes if from_grids.intersection(node.input)]
            quantized_ops = {node.op_type for node in readers if to_grids.intersection(node.output)} | _CLAMPS
            reading_ops = {node.op_type for node in readers}

        return cls(
            activation_type=activation_type,
            has_symmetric_activations=is_symmetric,
            is_qoperator=is_qoperator,
            ops_to_quantize=quantized_ops.union(PLAIN_PRODUCTS),
            ops_that_read_grids=reading_ops.union(PLAIN_PRODUCTS) - _CLAMPS,
            rounds_outputs=is_qoperator or not from_grids.isdisjoint(given.outputs),
            float_products=_named_float_products(given, from_grids),
        )


def _zero_points_of_activations(given: Graph) -> list[np.ndarray]:
    zero_points = []
    for node in given.nodes:
        if node.op_type == "QuantizeLinear" and len(node.input) > 2 and node.input[0] in given.varying:
            zero_point = given.constant(node.input[2])
            if zero_point is not None:
                zero_points.append(zero_point)
    return zero_points


def _commonest_type(zero_points: list[np.ndarray]) -> QuantType:
    """Return the type that most zero points have. With none it is uint8, as in ONNX."""
    counts = collections.Counter(surgery.dtype_of(zero_point.dtype) for zero_point in zero_points)
    return QUANT_TYPES[int(max(counts, key=counts.__getitem__, default=ir.DataType.UINT8))]


def _named_float_products(given: Graph, from_grids: set[str]) -> list[str]:
    """Return the products with an operand on no grid. One without a name cannot be found in another graph."""
    names = []
    for node in given.nodes:
        is_in_float = node.op_type in PLAIN_PRODUCTS and not from_grids.issuperset(node.input[:2])
        if is_in_float and not given.is_numbered(node):
            names.append(node.name)
    return names
