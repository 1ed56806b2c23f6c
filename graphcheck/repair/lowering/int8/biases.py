"""Corrects the biases of quantized products for the rounding of their weights.

On an operand whose mean is not zero, the rounding errors of a weight do not average out. They shift each
channel of the result by a constant, which the bias can take back at no cost.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphcheck.repair.lowering.calibration import Calibration
from graphcheck.repair.lowering.int8 import qdq
from graphcheck.repair.lowering.int8.outliers import SmoothedGraph
from graphcheck.repair.lowering.products import weight_by_channel
from graphcheck.repair.surgery import Editor

_WEIGHT = 1  # the positions among a product's inputs
_BIAS = 2


def correct_biases(quantized: ir.Model, source: SmoothedGraph, calibration: Calibration) -> list[str]:
    """Correct the biases of a graph that was quantized from `source`, and return the changed products."""
    edit = Editor(quantized)
    originals = {node.name: node for node in source.model.graph}
    corrected = []
    for node in quantized.graph:
        if node.name not in calibration.channels or not _has_correctable_bias(node):
            continue
        channels = calibration.channels[node.name]
        operand_means = channels.sums / channels.count
        if node.name in source.smoothings:
            operand_means = operand_means / source.smoothings[node.name].factors

        shift = _mean_loss(node, originals[node.name], operand_means)
        if _shift_bias(edit, node, shift):
            corrected.append(node.name)
    return corrected


def _has_correctable_bias(product: ir.Node) -> bool:
    """Say whether a product has a weight and a bias of its own, both on grids, and scales neither."""
    if len(product.inputs) <= _BIAS:
        return False
    weight_grid = qdq.grid_of(product.inputs[_WEIGHT])
    bias_grid = qdq.grid_of(product.inputs[_BIAS])
    if weight_grid is None or bias_grid is None or not bias_grid.inputs[0].is_initializer():
        return False
    is_unscaled = all(product.attributes.get_float(name, 1.0) == 1 for name in ("alpha", "beta"))
    return is_unscaled and len(product.inputs[_BIAS].uses()) == 1


def _mean_loss(product: ir.Node, original: ir.Node, operand_means: np.ndarray) -> np.ndarray:
    """Return what each channel of a product's result lacks on average, because its weight is rounded."""
    rounded = qdq.dequantized(product.inputs[_WEIGHT].producer())
    lost = original.inputs[_WEIGHT].const_value.numpy() - rounded
    lost_by_channel = weight_by_channel(product, lost).sum(axis=3)  # [group, result channel, operand channel]
    grouped_means = operand_means.reshape(len(lost_by_channel), -1)
    return np.einsum("goi,gi->go", lost_by_channel, grouped_means).ravel()


def _shift_bias(edit: Editor, product: ir.Node, shift: np.ndarray) -> bool:
    """Add to a product's bias, in whole steps of its grid. Say whether it has one entry for each channel."""
    grid = product.inputs[_BIAS].producer()
    bias, scale = grid.inputs[:2]
    integers = bias.const_value.numpy()
    if integers.shape != shift.shape:
        return False
    limits = np.iinfo(integers.dtype)
    shifted = integers + np.rint(shift / scale.const_value.numpy())
    shifted = shifted.clip(limits.min, limits.max).astype(integers.dtype)
    grid.replace_input_with(0, edit.constant(shifted, f"{bias.name}_corrected"))
    return True
