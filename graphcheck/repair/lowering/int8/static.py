"""Quantizes weights and activations to fixed grids, in the manner of the given file.

The quantizer runs once for a recipe, with as much low as may be. A file with some nodes in float is a copy of
that result, in which those nodes read past their grids.

The invariant: all files of one recipe have the same grids. So two of them differ only by the nodes in float,
and what the ranking measured of a node holds in each.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnxruntime.quantization import CalibrationMethod, calibrate, qdq_quantizer, quant_utils

from graphcheck.graph.file import Graph
from graphcheck.repair import surgery
from graphcheck.repair.lowering.calibration import Calibration, TensorRange
from graphcheck.repair.lowering.float_session import Arrays
from graphcheck.repair.lowering.int8 import biases, outliers, qdq, ranges
from graphcheck.repair.lowering.int8.outliers import SmoothedGraph
from graphcheck.repair.lowering.int8.quantizer import quantizing
from graphcheck.repair.lowering.int8.scheme import StaticScheme
from graphcheck.repair.lowering.int8.weights import WeightFormat, per_channel_call, per_channel_step
from graphcheck.repair.lowering.products import PLAIN_PRODUCTS
from graphcheck.repair.lowering.recipes import (
    OUTPUTS,
    Improvement,
    OperandRoundings,
    Recipe,
    RecipeStep,
    as_python_list,
)
from graphcheck.report.wording import counted
from graphcheck.tensors.metrics import HUGE

LEAST_OPSET = 13  # for a scale on each channel
# A tensor that a probe takes to so many times its peak on the samples is a mask or a position.
_UNBOUNDED = 4

_WIDENING = RecipeStep(
    "widened each activation's range by how much its peak varies",
    "samples that were held out of the calibration went past the ranges of the others",
)
_TIGHTENING = RecipeStep(
    "cut each activation's range to where its squared error is least",
    "a few extreme values made the steps coarse for all others",
)


class StaticLowering:
    """QDQ, with activations on fixed grids."""

    improvements = (Improvement.CORRECTED_BIASES, Improvement.MOVED_OUTLIERS, Improvement.TIGHTER_RANGES)
    weight_bytes = 1

    def __init__(
        self,
        model: ir.Model,
        given: Graph,
        weights: WeightFormat,
        calibration: Calibration,
        tensors_of: Callable[[ir.Model], Iterator[Arrays]],
    ) -> None:
        """`tensors_of` runs a float graph on the samples, and yields the tensors of each."""
        self._model = model
        self._weights = weights
        self._calibration = calibration
        self._tensors_of = tensors_of
        self._scheme = StaticScheme.of(given, weights)
        self._quantized_before: dict[frozenset[Improvement], ir.Model] = {}  # the quantizer takes seconds

    def code_for_floats(self, in_float: Sequence[str]) -> str:
        return f"quantize_static(..., nodes_to_exclude={as_python_list(in_float)})"

    def as_scripted(self, in_float: Sequence[str]) -> ir.Model:
        """Its calibration would find the samples' extremes, which are known here already."""
        return self._by_the_quantizer(
            self._model.clone(), self._calibration.ranges, in_float, keeps_clamps=False
        )

    def recipe(self, improvements: Collection[Improvement]) -> Recipe | None:
        move_outliers = Improvement.MOVED_OUTLIERS in improvements
        source = outliers.copy_of(self._model, self._calibration, move_outliers=move_outliers)
        if move_outliers and not source.smoothings:
            return None
        steps = [*self._steps_of_weights(source.model), *source.steps]

        tensor_ranges = self._sample_ranges(source)
        if Improvement.WIDER_RANGES in improvements:
            tensor_ranges = self._widened(tensor_ranges, source)
            steps.append(_WIDENING)
        elif Improvement.TIGHTER_RANGES in improvements:
            tensor_ranges = ranges.tightened(tensor_ranges, self._tensors_of(source.model))
            steps.append(_TIGHTENING)

        key = frozenset(improvements) - {Improvement.CORRECTED_BIASES}  # which comes after the quantizer
        if key not in self._quantized_before:
            self._quantized_before[key] = self._quantize(source, tensor_ranges)
        quantized = self._quantized_before[key].clone()

        if Improvement.CORRECTED_BIASES in improvements:
            corrected = biases.correct_biases(quantized, source, self._calibration)
            if not corrected:
                return None
            steps.append(_step_of_biases(corrected))
        return self._recipe_from(quantized, source, steps)

    def _steps_of_weights(self, model: ir.Model) -> list[RecipeStep]:
        code = f"{per_channel_call('quantize_static')}  # of a graph at opset {LEAST_OPSET} or later"
        first_step = per_channel_step(model, code, changes_to_qdq=self._scheme.is_qoperator)
        return [first_step, *self._weights.steps("quantize_static", takes_activation_type=True)]

    # The ranges.

    def _sample_ranges(self, source: SmoothedGraph) -> dict[str, TensorRange]:
        """Return each tensor's range on the samples, also for the operands that smoothing made."""
        tensor_ranges = dict(self._calibration.ranges)
        for smoothing in source.smoothings.values():
            tensor_ranges[smoothing.new_operand] = smoothing.new_range
        return tensor_ranges

    def _widened(
        self, tensor_ranges: Mapping[str, TensorRange], source: SmoothedGraph
    ) -> dict[str, TensorRange]:
        """Return the ranges with headroom. A smoothed operand gets as much as the one that it came from."""
        calibrated_as = {
            smoothing.new_operand: smoothing.old_operand for smoothing in source.smoothings.values()
        }
        widened = {}
        for name, tensor_range in tensor_ranges.items():
            sample_ranges = self._calibration.sample_ranges[calibrated_as.get(name, name)]
            widened[name] = tensor_range.scaled(ranges.headroom(sample_ranges))
        return widened

    # The quantizer.

    def _quantize(self, source: SmoothedGraph, tensor_ranges: Mapping[str, TensorRange]) -> ir.Model:
        # The quantizer would delete a Relu that its grid enforces, which is then lost with that grid.
        return self._by_the_quantizer(source.model, tensor_ranges, source.dividers, keeps_clamps=True)

    def _by_the_quantizer(
        self,
        model: ir.Model,
        tensor_ranges: Mapping[str, TensorRange],
        excluded: Sequence[str],
        *,
        keeps_clamps: bool,
    ) -> ir.Model:
        scheme = self._scheme
        extremes = {}
        for name, (low, high) in tensor_ranges.items():
            extremes[name] = (np.array(low, np.float32), np.array(high, np.float32))
        extra_options = {
            "QDQKeepRemovableActivations": keeps_clamps,
            "WeightSymmetric": True,
            "ActivationSymmetric": scheme.has_symmetric_activations,
        }
        proto = surgery.as_proto(model)
        quant_utils.add_infer_metadata(proto)  # or the quantizer infers its types again, by way of the disk
        with quantizing():
            quantizer = qdq_quantizer.QDQQuantizer(
                proto,
                per_channel=True,
                reduce_range=self._weights.has_seven_bits,
                weight_qType=self._weights.quant_type,
                activation_qType=scheme.activation_type,
                tensors_range=calibrate.TensorsData(CalibrationMethod.MinMax, extremes),
                nodes_to_quantize=[],
                nodes_to_exclude=[*scheme.float_products, *excluded],
                op_types_to_quantize=sorted(scheme.ops_to_quantize),
                extra_options=extra_options,
            )
            quantized = ir.from_proto(quantizer.quantize_model())
        surgery.prune(quantized)
        return quantized

    # The nodes that are never low.

    def _recipe_from(self, quantized: ir.Model, source: SmoothedGraph, steps: list[RecipeStep]) -> Recipe:
        """Return the recipe of a quantized graph, after taking away the grids that no file should have."""
        model = source.model
        qdq.return_to_float(quantized, model, self._outside_the_scheme(source))
        unbounded = {node.name for node in model.graph if self._reads_unbounded_values(node)}
        own_nodes = {node.name for node in model.graph} | {OUTPUTS}  # and none of the quantizer's

        mask_readers = []
        roundings: dict[str, OperandRoundings] = {}
        for name, operand_roundings in qdq.roundings_of(quantized).items():
            if name in unbounded:
                mask_readers.append(name)
            elif name in own_nodes:
                roundings[name] = operand_roundings
        if mask_readers:
            steps = [*steps, self._step_of_masks(mask_readers)]
        qdq.return_to_float(quantized, model, mask_readers)

        def build(in_float: Collection[str]) -> ir.Model:
            copy = quantized.clone()
            qdq.return_to_float(copy, model, in_float)
            return copy

        return Recipe(model, roundings, build, steps)

    def _outside_the_scheme(self, source: SmoothedGraph) -> set[str]:
        """Return the nodes that are to read no grid, as their like in the given file read none."""
        scheme = self._scheme
        names = {node.name for node in source.model.graph if node.op_type not in scheme.ops_that_read_grids}
        names.update(scheme.float_products, source.dividers)
        if not scheme.rounds_outputs:
            names.add(OUTPUTS)
        return names

    def _reads_unbounded_values(self, node: ir.Node) -> bool:
        """Say whether a node is no product, and has an operand that no fixed grid can hold."""
        if node.op_type in PLAIN_PRODUCTS:
            return False
        for operand in node.inputs:
            if operand is None:
                continue
            peak = self._calibration.probed_peak(operand.name)
            if peak >= HUGE:
                return True
            if not operand.is_initializer() and peak > _UNBOUNDED * self._calibration.sample_peak(
                operand.name
            ):
                return True
        return False

    def _step_of_masks(self, nodes: list[str]) -> RecipeStep:
        what = f"left {counted(len(nodes), 'node')} in float"
        why = "they read a mask, or values that other inputs take far out of the samples' range"
        return RecipeStep(what, why, nodes, self.code_for_floats(nodes), nodes_in_code=nodes)


def _step_of_biases(corrected: list[str]) -> RecipeStep:
    why = "the rounding errors of a weight do not average out on operands whose mean is not zero"
    return RecipeStep(f"corrected the biases of {counted(len(corrected), 'layer')}", why, corrected)
