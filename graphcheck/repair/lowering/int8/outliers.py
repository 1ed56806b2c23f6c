"""Moves the outliers of a product's operand into its weight, as SmoothQuant does.

An operand has one grid for all channels, so a few large channels leave the others few steps. Each large
channel is therefore divided by a factor, and its weights are multiplied by as much. That makes the weight
harder to round, so the factors are those with the least estimated error from both roundings together.

The invariant: in float, the product computes what it did before.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphcheck.precision import INT8
from graphcheck.repair import surgery
from graphcheck.repair.lowering.calibration import Calibration, ChannelStatistics, TensorRange
from graphcheck.repair.lowering.products import weight_by_channel
from graphcheck.repair.lowering.recipes import RecipeStep
from graphcheck.repair.surgery import Editor
from graphcheck.report.wording import counted

# How much of a channel's size moves into the weight. With all of it, no channel has room for unseen inputs.
_STRENGTHS = (0.25, 0.5, 0.75)
_WORTH_A_NODE = 2  # times less squared error; a smaller gain does not pay for the Mul and the lost fusion


class Smoothing(NamedTuple):
    """What was done to one product."""

    factors: np.ndarray  # that its operand's channels are divided by
    divider: str  # the Mul node that does so
    old_operand: str
    new_operand: str
    new_range: TensorRange  # of the new operand, on the samples


@dataclass(frozen=True)
class SmoothedGraph:
    """A copy of the float graph, and what was done to each of its products that was changed."""

    model: ir.Model
    smoothings: dict[str, Smoothing]

    @property
    def dividers(self) -> list[str]:
        return [smoothing.divider for smoothing in self.smoothings.values()]

    @property
    def steps(self) -> list[RecipeStep]:
        return [step_for(list(self.smoothings))] if self.smoothings else []


def step_for(products: list[str]) -> RecipeStep:
    """Return what the report says of these products, whose outliers were moved."""
    what = f"moved outliers into the weights of {counted(len(products), 'layer')}, with a Mul before each"
    return RecipeStep(what, "a few large channels left the others only a few of the 256 steps", products)


def copy_of(model: ir.Model, calibration: Calibration, *, move_outliers: bool) -> SmoothedGraph:
    """Return a copy of a float graph. If asked to, move outliers in each product where that is worth it."""
    model = model.clone()
    smoothings = {}
    if move_outliers:
        edit = Editor(model)
        for node in list(model.graph):
            if node.name not in calibration.channels:
                continue
            smoothing = _smooth(edit, node, calibration.channels[node.name])
            if smoothing:
                smoothings[node.name] = smoothing
    surgery.prune(model)
    return SmoothedGraph(model, smoothings)


def _smooth(edit: Editor, product: ir.Node, channels: ChannelStatistics) -> Smoothing | None:
    """Move one product's outliers; return None, and change nothing, if that gains too little."""
    operand, weight = product.inputs[:2]
    new_weight = weight.const_value.numpy().copy()
    by_channel = weight_by_channel(product, new_weight)
    factors = best_factors(by_channel, channels)
    if factors is None:
        return None
    by_channel *= factors.reshape(len(by_channel), 1, -1, 1)  # a view, so this changes `new_weight`

    if product.op_type == "Conv":
        axes_after_channels = new_weight.ndim - 2
    else:
        axes_after_channels = product.attributes.get_int("transA", 0)
    inverses = (1 / factors).reshape(-1, *[1] * axes_after_channels)
    multiplier = edit.constant(inverses, f"{product.name}/inverse_factors")
    new_operand = edit.add("Mul", [operand, multiplier], product.name)
    new_operand.type = operand.type
    new_operand.shape = operand.shape
    product.replace_input_with(0, new_operand)
    product.replace_input_with(1, edit.constant(new_weight, f"{weight.name}_smoothed"))

    return Smoothing(
        factors,
        divider=new_operand.producer().name,
        old_operand=operand.name,
        new_operand=new_operand.name,
        new_range=TensorRange(float((channels.low / factors).min()), float((channels.high / factors).max())),
    )


def best_factors(weight: np.ndarray, operand: ChannelStatistics) -> np.ndarray | None:
    """Return a factor for each channel of the operand; None if none are worth it.

    The weight's axes are [group, result channel, operand channel, kernel position].
    """
    operand_peaks = np.maximum(-operand.low, operand.high)
    if not (np.isfinite(operand.squares).all() and operand_peaks.any() and weight.any()):
        return None
    estimate = _ErrorEstimate(weight, operand)
    operand_excess = _times_the_median(operand_peaks)
    weight_excess = _times_the_median(estimate.kernel_peaks.max(axis=1).ravel())

    choices = [operand_excess**strength / weight_excess ** (1 - strength) for strength in _STRENGTHS]
    best = min(choices, key=estimate.squared_error)
    if estimate.squared_error(best) * _WORTH_A_NODE < estimate.squared_error(np.ones_like(best)):
        return best.astype(np.float32)
    return None


def _times_the_median(peaks: np.ndarray) -> np.ndarray:
    """Return each channel's peak as a multiple of the median one, and 1 at least.

    A channel that was quiet on the samples may be loud on other inputs, so none is amplified for that.
    """
    return np.maximum(peaks / np.median(peaks[peaks > 0]), 1)


class _ErrorEstimate:
    """What int8 does to one product's result, if the rounding errors of all elements are independent."""

    def __init__(self, weight: np.ndarray, operand: ChannelStatistics) -> None:
        self._operand = operand
        self._groups = len(weight)
        self._kernel_size = weight.shape[3]
        self.kernel_peaks = np.abs(weight).max(axis=3)
        # For each channel of the operand: the summed squares of its weights, and its own mean square.
        self._weight_squares = np.square(weight).sum(axis=(1, 3)).ravel()
        self._mean_squares = (operand.squares / operand.count).reshape(self._groups, -1)

    def squared_error(self, factors: np.ndarray) -> float:
        """Return the result's squared error with these factors, up to a constant factor."""
        operand = self._operand
        operand_step = ((operand.high / factors).max() - (operand.low / factors).min()) / INT8.levels
        from_operand = operand_step**2 * (np.square(factors) @ self._weight_squares)

        grouped_factors = factors.reshape(self._groups, -1)
        # Each result channel has its own grid for weights, which is symmetric about zero.
        weight_steps = 2 * (self.kernel_peaks * grouped_factors[:, None]).max(axis=2) / INT8.levels
        operand_power = (self._mean_squares / np.square(grouped_factors)).sum(axis=1)
        from_weights = np.square(weight_steps).sum(axis=1) @ operand_power * self._kernel_size
        return float(from_operand + from_weights)
