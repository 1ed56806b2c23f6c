"""How static and dynamic int8 files store their weights, and what the report says of that."""

from __future__ import annotations

import collections
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnxruntime.quantization import QuantType

from graphcheck.graph.file import Graph
from graphcheck.repair.lowering import products
from graphcheck.repair.lowering.recipes import RecipeStep

QUANT_TYPES = {quant_type.tensor_type: quant_type for quant_type in QuantType}  # by ONNX's type
WHY_PER_CHANNEL = "with one scale for a whole weight, its small channels keep few steps"


@dataclass(frozen=True)
class WeightFormat:
    """The type of the weights, and how that differs from the given file's."""

    quant_type: QuantType
    is_made_unsigned: bool = False
    has_seven_bits: bool = False

    @classmethod
    def like(cls, given: Graph, *, cpu_saturates: bool, runs_on_cpu: bool) -> WeightFormat:
        """Return the format of most of a file's weights, unless this CPU computes wrongly with that."""
        counts = collections.Counter[int]()
        tables = {node.input[0] for node in given.every_node() if node.op_type == "Gather"}  # always unsigned
        for tensor in given.weights.values():
            if len(tensor.dims) > 1 and tensor.name not in tables and tensor.data_type in QUANT_TYPES:
                counts[tensor.data_type] += 1
        quant_type = QUANT_TYPES[max(counts, key=counts.__getitem__, default=onnx.TensorProto.INT8)]

        if not (cpu_saturates and quant_type is QuantType.QInt8):
            return cls(quant_type)
        if runs_on_cpu:
            return cls(QuantType.QUInt8, is_made_unsigned=True)
        return cls(quant_type, has_seven_bits=True)

    def steps(self, function: str, *, takes_activation_type: bool) -> list[RecipeStep]:
        """Return how it differs from the given file's, with the call of the quantizer's `function`."""
        why = "this CPU has no VNNI, so products with int8 weights saturate"
        if self.has_seven_bits:
            return [RecipeStep("kept the weights to 7 bits", why, code=f"{function}(..., reduce_range=True)")]
        if self.is_made_unsigned:
            arguments = "weight_type=QuantType.QUInt8"
            if takes_activation_type:
                arguments = f"activation_type=QuantType.QUInt8, {arguments}"
            return [RecipeStep("made the weights unsigned", why, code=f"{function}(..., {arguments})")]
        return []


def per_channel_call(function: str) -> str:
    """Return the call of the quantizer's `function` that gives each channel of a weight its own scale."""
    return f'{function}(..., per_channel=True, extra_options={{"WeightSymmetric": True}})'


def per_channel_step(model: ir.Model, code: str, *, changes_to_qdq: bool = False) -> RecipeStep:
    """Return the step with which every int8 recipe begins."""
    what = "quantized the float graph anew"
    if changes_to_qdq:
        what += " in the QDQ format"
    what += ", with a scale for each channel of a weight"
    nodes = [node.name for node in model.graph if products.summed_axis(node) is not None]
    return RecipeStep(what, WHY_PER_CHANNEL, nodes, code)
