"""Makes int8 lose less with nothing returned to float: outliers, ranges and the mean of rounding errors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphcheck.precision import INT8
from graphcheck.repair.lowering.observing import Channels, ObservedRanges, Range
from graphcheck.repair.surgery import Editor

# How much of a channel's size moves into the weight. With all of it, no channel has room for unseen inputs.
_STRENGTHS = (0.25, 0.5, 0.75)
_WORTH_A_NODE = 2  # times less squared error; a smaller gain does not pay for the Mul and the lost fusion
_SHRUNK = np.linspace(1, 0.3, 15)  # the shares of a range that are tried
_DEVIATIONS = 3  # of the samples' peaks; the largest of a few dozen is two above their mean, and five is rare
_ROUNDING = 1 / 12  # the mean square of a rounding error, in steps


def by_channel(node: ir.Node, weight: np.ndarray) -> np.ndarray:
    """View a product's weight as [group, result channel, operand channel, kernel position]."""
    if node.op_type == "Conv":
        groups = node.attributes.get_int("group", 1)
        return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    return (weight if node.attributes.get_int("transB", 0) else weight.T)[None, :, :, None]


def smooth(model: ir.Model, seen: ObservedRanges) -> dict[str, tuple[str, np.ndarray]]:
    """Divide large channels of operands, and multiply their weights by as much, as SmoothQuant does.

    Returns for each changed product its new node, and the factors.
    """
    edit, made = Editor(model), {}
    for node in [node for node in model.graph if node.name in seen.channels]:
        weight, channels = node.inputs[1].const_value.numpy().copy(), seen.channels[node.name]
        view = by_channel(node, weight)
        if (factors := _factors(view, channels)) is None:
            continue
        view *= factors.reshape(len(view), 1, -1, 1)
        after = weight.ndim - 2 if node.op_type == "Conv" else node.attributes.get_int("transA", 0)
        inverse = edit.constant((1 / factors).reshape(-1, *[1] * after), f"{node.name}/inverse_factors")
        operand = edit.add("Mul", [node.inputs[0], inverse], node.name)
        operand.type, operand.shape = node.inputs[0].type, node.inputs[0].shape
        node.replace_input_with(0, operand)
        node.replace_input_with(1, edit.constant(weight, f"{node.inputs[1].name}_smoothed"))
        made[node.name] = operand.producer().name, factors
    return made


def _factors(weight: np.ndarray, operand: Channels) -> np.ndarray | None:
    sizes = np.maximum(-operand.low, operand.high)
    if not (np.isfinite(operand.squares).all() and sizes.any() and weight.any()):
        return None
    magnitudes = np.abs(weight).max(axis=3)
    norms = np.square(weight).sum(axis=(1, 3)).ravel()
    powers = (operand.squares / operand.count).reshape(len(weight), -1)

    def error(factors: np.ndarray) -> float:
        """Of the product's result, if the rounding errors of all elements are independent."""
        step = ((operand.high / factors).max() - (operand.low / factors).min()) / INT8.levels
        grouped = factors.reshape(len(weight), -1)
        steps = 2 * (magnitudes * grouped[:, None]).max(axis=2) / INT8.levels
        of_weights = (
            np.square(steps).sum(axis=1) @ (powers / np.square(grouped)).sum(axis=1) * weight.shape[3]
        )
        return float(step**2 * (np.square(factors) @ norms) + of_weights)

    # A channel that was quiet on the samples may be loud on other inputs, so none is amplified.
    tops = magnitudes.max(axis=1).ravel()
    sizes, tops = (np.maximum(x / np.median(x[x > 0]), 1) for x in (sizes, tops))
    best = min((sizes**strength / tops ** (1 - strength) for strength in _STRENGTHS), key=error)
    return best.astype(np.float32) if error(best) * _WORTH_A_NODE < error(np.ones_like(best)) else None


def tightened(ranges: Mapping[str, Range], samples: Iterable[Mapping[str, np.ndarray]]) -> dict[str, Range]:
    """Return for each tensor the range with the least squared error, from rounding and clipping together."""
    errors = {name: np.zeros(len(_SHRUNK)) for name in ranges}
    for values in samples:
        for name in ranges.keys() & values.keys():
            array, (low, high) = values[name], ranges[name]
            steps = _SHRUNK * (high - low) / INT8.levels
            errors[name] += np.count_nonzero(array) * np.square(steps) * _ROUNDING
            outer = array[(array < low * _SHRUNK[-1]) | (array > high * _SHRUNK[-1])].astype(np.float64)
            errors[name] += [np.square(outer - outer.clip(low * s, high * s)).sum() for s in _SHRUNK]
    shares = {name: float(_SHRUNK[np.argmin(errors[name])]) for name in ranges}
    return {name: (low * shares[name], high * shares[name]) for name, (low, high) in ranges.items()}


def headroom(extremes: Sequence[Range]) -> float:
    """Return how much wider a range must be for other inputs. One that an op bounds does not vary."""
    peaks = np.abs(extremes).max(axis=1)
    return 1 + _DEVIATIONS * float(peaks.std() / peaks.max()) if peaks.any() else 1.0


def mean_shift(node: ir.Node, lost: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return what each result channel lacks on average, if the weight lacks `lost`."""
    view = by_channel(node, lost).sum(axis=3)
    return np.einsum("goi,gi->go", view, means.reshape(len(view), -1)).ravel()
