"""What static and dynamic int8 files share. onnxruntime's own quantizers make both."""

from __future__ import annotations

import collections
import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime.quantization import QuantType

from graphcheck.errors import first_line
from graphcheck.graph.file import Graph
from graphcheck.repair import surgery
from graphcheck.repair.lowering import observing, ranges
from graphcheck.repair.lowering.observing import ObservedRanges
from graphcheck.repair.lowering.recipes import RecipeStep
from graphcheck.repair.surgery import Unfit
from graphcheck.report.wording import counted

OUTLIERS = "outliers moved into the weights"
TYPES = {kind.tensor_type: kind for kind in QuantType}


@dataclass(frozen=True)
class Weights:
    """How weights are stored, and why that is not as in the given file."""

    kind: QuantType
    reduce_range: bool
    steps: list[RecipeStep]

    @classmethod
    def like(cls, given: Graph, *, saturates: bool, on_cpu: bool) -> Weights:
        sizes = collections.Counter[int]()
        for tensor in (t for t in given.weights.values() if len(t.dims) > 1 and t.data_type in TYPES):
            sizes[tensor.data_type] += 1
        kind = TYPES[max(sizes, key=sizes.__getitem__, default=onnx.TensorProto.INT8)]
        if not (saturates and kind is QuantType.QInt8):
            return cls(kind, False, [])
        why = "this CPU has no VNNI, so products with int8 weights saturate"
        if on_cpu:
            code = "weight_type=QuantType.QUInt8"
            return cls(QuantType.QUInt8, False, [RecipeStep("made the weights unsigned", why, code=code)])
        return cls(kind, True, [RecipeStep("kept the weights to 7 bits", why, code="reduce_range=True")])


@contextlib.contextmanager
def quantizing() -> Iterator[None]:
    """The quantizers log their advice, and raise whatever their checks meet."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with np.errstate(all="ignore"):
            yield
    except Exception as error:
        raise Unfit(f"onnxruntime's quantizer raised {first_line(error)}") from error
    finally:
        logging.disable(before)


def with_outliers_moved(
    model: ir.Model, seen: ObservedRanges, wanted: bool
) -> tuple[ir.Model, dict, list[RecipeStep]]:
    model = model.clone()
    made = ranges.smooth(model, seen) if wanted else {}
    surgery.prune(model)
    what = f"moved outliers into the weights of {counted(len(made), 'product')}, with a Mul before each"
    why = "a few large channels left the others only a few of the 256 steps"
    return model, made, [RecipeStep(what, why, [*made])] * bool(made)


def per_channel(tool: str, model: ir.Model, weights: Weights, how: str) -> list[RecipeStep]:
    nodes = [node.name for node in model.graph if observing.summed_axis(node) is not None]
    why = "with one scale for a whole weight, its small channels keep few steps"
    code = f'{tool}(..., per_channel=True, extra_options={{"WeightSymmetric": True}})'
    code += "  # of a graph at opset 13 or later" * (tool == "quantize_static")
    step = RecipeStep(
        f"quantized the float graph anew{how}, with a scale for each channel of a weight", why, nodes, code
    )
    paired = "activation_type=QuantType.QUInt8, " * (tool == "quantize_static" and not weights.reduce_range)
    return [step, *(each._replace(code=f"{tool}(..., {paired}{each.code})") for each in weights.steps)]
