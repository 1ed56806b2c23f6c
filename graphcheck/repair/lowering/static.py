"""Quantizes weights and activations to fixed grids, in the manner of the given file."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np
import onnx_ir as ir
from onnxruntime import quantization
from onnxruntime.quantization import QuantType, calibrate, qdq_quantizer

from graphcheck.graph.file import Graph
from graphcheck.repair import surgery
from graphcheck.repair.lowering import qdq, ranges
from graphcheck.repair.lowering.int8 import (
    OUTLIERS,
    TYPES,
    Weights,
    per_channel,
    quantizing,
    with_outliers_moved,
)
from graphcheck.repair.lowering.observing import Feeds, ObservedRanges, Range
from graphcheck.repair.lowering.recipes import OUTPUTS, WIDER, Recipe, RecipeStep, listed
from graphcheck.repair.lowering.work import PRODUCTS
from graphcheck.repair.surgery import Editor
from graphcheck.report.wording import counted
from graphcheck.tensors.metrics import HUGE

_RANGES, _MEANS = "tighter ranges", "corrected biases"
_ACTIVATIONS = ("Relu", "Clip")
LEAST_OPSET = 13  # for a scale on each channel
_UNBOUNDED = 4  # times its range on the samples: such a tensor is a mask or a position, and no activation


class Static:
    """QDQ, with activations on fixed grids."""

    improvements = (_MEANS, OUTLIERS, _RANGES)

    def __init__(
        self,
        model: ir.Model,
        given: Graph,
        weights: Weights,
        seen: ObservedRanges,
        tensors: Callable[[ir.Model], Iterator[Feeds]],
    ) -> None:
        self._model, self._weights, self._seen, self._tensors = model, weights, seen, tensors
        self._made: dict[frozenset[str], ir.Model] = {}  # the quantizer takes seconds
        rounds = [node for node in given.nodes if node.op_type == "QuantizeLinear"]
        zeros = [
            given.constant(n.input[2]) for n in rounds if len(n.input) > 2 and n.input[0] in given.varying
        ]
        kinds = collections.Counter(surgery.dtype_of(zero.dtype) for zero in zeros if zero is not None)
        self._kind = TYPES[int(max(kinds, key=kinds.__getitem__, default=ir.DataType.UINT8))]
        self._symmetric = self._kind is QuantType.QInt8 and not any(np.any(zero) for zero in zeros)
        if weights.kind is QuantType.QUInt8 and self._kind is QuantType.QInt8:  # no kernel takes that pair
            self._kind = QuantType.QUInt8
        rounded = {node.output[0] for node in given.nodes if node.op_type == "DequantizeLinear"}
        readers = [node for node in given.nodes if rounded.intersection(node.input)]
        written = {node.input[0] for node in rounds}
        self._integers = any(node.op_type.startswith(("QLinear", "QGemm")) for node in given.nodes)
        # What the file's maker left in float stays so: the ops that read no grid, and these products.
        self._ops = {node.op_type for node in readers if written.intersection(node.output)} | {
            *PRODUCTS,
            *_ACTIVATIONS,
        }
        self._readers = {node.op_type for node in readers} | {
            *PRODUCTS,
            *[OUTPUTS] * bool(rounded & {*given.outputs}),
        }
        self._spared = [
            n.name
            for n in given.nodes
            if n.op_type in PRODUCTS and not (rounded.issuperset(n.input[:2]) or given.is_numbered(n))
        ]
        if self._integers:
            self._ops = self._readers = {*quantization.registry.QLinearOpsRegistry, *PRODUCTS, OUTPUTS}

    def code(self, floats: Sequence[str]) -> str:
        return f"quantize_static(..., nodes_to_exclude={listed(floats)})"

    def recipe(self, improvements: Collection[str]) -> Recipe | None:
        seen, how = self._seen, " in the QDQ format" * self._integers
        model, smoothed, steps = with_outliers_moved(self._model, seen, OUTLIERS in improvements)
        if OUTLIERS in improvements and not smoothed:
            return None
        steps, nodes = (
            [*per_channel("quantize_static", model, self._weights, how), *steps],
            {n.name: n for n in model.graph},
        )
        spans = dict(seen.ranges)
        for name, (_, factors) in smoothed.items():
            extremes = (seen.channels[name].low / factors).min(), (seen.channels[name].high / factors).max()
            spans[nodes[name].inputs[0].name] = float(extremes[0]), float(extremes[1])
        if WIDER in improvements:
            sources = {
                nodes[name].inputs[0].name: nodes[made].inputs[0].name for name, (made, _) in smoothed.items()
            }
            room = {name: ranges.headroom(seen.extremes[sources.get(name, name)]) for name in spans}
            spans = {name: (low * room[name], high * room[name]) for name, (low, high) in spans.items()}
            why = "samples that were held out of the calibration went past the ranges of the others"
            steps.append(RecipeStep("widened each activation's range by how much its peak varies", why))
        elif _RANGES in improvements:
            spans = ranges.tightened(spans, self._tensors(model))
            why = "a few extreme values made the steps coarse for all others"
            code = (
                "quantize_static(..., calibrate_method=CalibrationMethod.Percentile)  # its nearest setting"
            )
            steps.append(
                RecipeStep("cut each activation's range to where its squared error is least", why, code=code)
            )
        if (key := frozenset(improvements) - {_MEANS}) not in self._made:
            self._made[key] = self._quantized(
                model, spans, [*self._spared, *(name for name, _ in smoothed.values())]
            )
        low = self._made[key].clone()
        if _MEANS in improvements:
            if not (corrected := _correct_biases(low, nodes, seen, smoothed)):
                return None
            why = "the rounding errors of a weight do not average out on operands whose mean is not zero"
            steps.append(
                RecipeStep(f"corrected the biases of {counted(len(corrected), 'product')}", why, corrected)
            )
        unbounded = [
            name
            for name, node in nodes.items()
            if node.op_type not in PRODUCTS and self._reads_unbounded(node)
        ]
        idle = {name for name, node in nodes.items() if node.op_type not in self._readers - {*_ACTIVATIONS}}
        idle |= {
            *self._spared,
            *(name for name, _ in smoothed.values()),
            *[OUTPUTS] * (OUTPUTS not in self._readers),
        }
        rounded = qdq.roundings_of(qdq.in_float(low, model, idle))
        if masked := [name for name in rounded if name in unbounded]:
            why = "they read a mask, or values that other inputs take far out of the samples' range"
            steps.append(
                RecipeStep(f"left {counted(len(masked), 'node')} in float", why, masked, self.code(masked))
            )
        qdq.in_float(low, model, masked)
        readers = {*nodes, OUTPUTS} - {*masked}
        roundings = {name: each for name, each in rounded.items() if name in readers}
        return Recipe(model, roundings, lambda floats: qdq.in_float(low.clone(), model, floats), steps)

    def _reads_unbounded(self, node: ir.Node) -> bool:
        seen = self._seen
        peaks = ((seen.probed.get(v.name, 0.0), v) for v in node.inputs if v is not None)
        return any(
            peak >= HUGE or (not v.is_initializer() and peak > _UNBOUNDED * seen.peak(v.name))
            for peak, v in peaks
        )

    def _quantized(self, model: ir.Model, spans: dict[str, Range], spared: list[str]) -> ir.Model:
        weights = self._weights
        data = {
            name: (np.array(low, np.float32), np.array(high, np.float32))
            for name, (low, high) in spans.items()
        }
        # The quantizer would delete a Relu that its grid enforces, which is then lost with that grid.
        options = {
            "QDQKeepRemovableActivations": True,
            "WeightSymmetric": True,
            "ActivationSymmetric": self._symmetric,
        }
        with quantizing():
            quantizer = qdq_quantizer.QDQQuantizer(
                surgery.as_proto(model),
                True,
                weights.reduce_range,
                weights.kind,
                self._kind,
                calibrate.TensorsData(quantization.CalibrationMethod.MinMax, data),
                [],
                spared,
                sorted(self._ops - {OUTPUTS}),
                options,
            )
            low = ir.from_proto(quantizer.quantize_model())
        surgery.prune(low)
        return low


def _correct_biases(
    low: ir.Model, plain: dict[str, ir.Node], seen: ObservedRanges, smoothed: dict
) -> list[str]:
    corrected, edit = [], Editor(low)
    for node in [node for node in low.graph if node.name in seen.channels and len(node.inputs) > 2]:
        weight, bias, channels = (
            qdq.grid_of(node.inputs[1]),
            qdq.grid_of(node.inputs[2]),
            seen.channels[node.name],
        )
        unscaled = all(node.attributes.get_float(name, 1.0) == 1 for name in ("alpha", "beta"))
        if not (weight and bias and unscaled and bias.inputs[0].is_initializer()):
            continue
        means = channels.sums / channels.count / smoothed.get(node.name, (None, 1))[1]
        shift = ranges.mean_shift(
            node, plain[node.name].inputs[1].const_value.numpy() - qdq.dequantized(weight), means
        )
        whole, scale = (value.const_value.numpy() for value in bias.inputs[:2])
        if whole.shape == shift.shape and len(node.inputs[2].uses()) == 1:
            limits = np.iinfo(whole.dtype)
            moved = (whole + np.rint(shift / scale)).clip(limits.min, limits.max).astype(whole.dtype)
            bias.replace_input_with(0, edit.constant(moved, f"{bias.inputs[0].name}_corrected"))
            corrected.append(node.name)
    return corrected
