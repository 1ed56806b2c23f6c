"""Finds a layer whose weights are all a few percent off, which int8's limits are too wide to show.

The idea: rounding noise points nowhere, and a gain points one way. So a row's error is fitted to what scaling
one of its weights would do to the result. Over many channels the noise cancels in that fit, and a gain stays.
So a noisy layer with few channels can hide one.

The invariant: a gain is a fault only if it is far beyond what chance and rounding explain. The
pairs whose gain a later layer undoes on purpose have been taken back by then, in `equalized`.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.match import grid_limits, judging
from graphcheck.align.match.limits import Judgement
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.span import Span
from graphcheck.align.match.span_grids import SpanGrids
from graphcheck.align.match.state import Row
from graphcheck.align.search.weights import leaves_of
from graphcheck.precision import INT8
from graphcheck.reference import kinds
from graphcheck.reference.replay import ReplayMode
from graphcheck.reference.tape import Step, Value
from graphcheck.tensors.metrics import MASKED, as_real

LEAST_GAIN = grid_limits.FLOOR  # a smaller one is within the error that any int8 tensor may have
_SIGMAS = 4  # of a deviation that is itself the worst case: all of a channel's noise pulls one way
_TRIAL_GAIN = 1 / 32  # small enough for a ReLU to stay linear, and far above float32's rounding
_MOST_WEIGHTS = 3  # in one span; each costs a replay, and more cannot be told apart
_LEAST_ERROR = LEAST_GAIN / 8  # of a row; a bias is seldom so large that it hides more of a gain


class Gain(NamedTuple):
    """How much larger the candidate's weights are in one step, as fitted on the row that holds it."""

    step: Step
    excess: float  # 0.05 for weights that are 5% too large
    noise: float  # the error that it leaves, relative to what the weights contribute
    limit: float  # the excess that chance and rounding explain

    @property
    def is_significant(self) -> bool:
        return abs(self.excess) > self.limit


# Each fit costs replays, and is asked for twice. No gain refers to its row, so each goes with it.
_GAINS: weakref.WeakKeyDictionary[Row, Gain | None] = weakref.WeakKeyDictionary()


def wrong_gains(shadow: Shadow) -> Iterator[Cause]:
    """Yield a cause for each agreeing row whose error is a gain."""
    for row in sorted(shadow.rows.values(), key=lambda row: row.value.index):
        gain = gain_of(shadow, row) if row.verdict.passed else None
        if gain is not None and gain.is_significant:
            yield _cause_of(shadow, row, gain)


def gain_of(shadow: Shadow, row: Row) -> Gain | None:
    """Return the gain that explains most of a row's error; None for a row without rounded weights."""
    if row not in _GAINS:
        _GAINS[row] = _best_fit(shadow, row)
    return _GAINS[row]


def _best_fit(shadow: Shadow, row: Row) -> Gain | None:
    value = row.value
    is_activation = value.dynamic and value.step is not None and value.dtype.is_floating_point
    is_measured = row.kind == "value" and not row.verdict.excuse and row.verdict.error < shadow.gate
    if not (is_activation and is_measured) or row.verdict.error < _LEAST_ERROR:
        return None
    # What a dump's grids clipped is not known, and looks like a gain. Weights are the same on a probe.
    if not shadow.catalog.has_graph or shadow.tolerance.uncalibrated:
        return None
    span = judging.span_of(shadow, value, row.partner)
    steps = span.steps
    weighted = [step for step in steps if applies_a_weight(step)]
    # What rounding does to a product of two activations, such as attention's, can be a gain itself.
    has_other_products = any(kinds.is_product(step) and step not in weighted for step in steps)
    if not span.policy.grid or has_other_products or not 0 < len(weighted) <= _MOST_WEIGHTS:
        return None

    if shadow.catalog.count_products(row.partner.index) < kinds.count_products(steps):
        return None  # the partner was not made by these weights, and only looks alike

    grids = SpanGrids(shadow, span, row.partner)
    is_dynamic = not grids.of_values
    is_rounded = grids.of_values.pop(value, None) is not None  # a trial gain would be lost in its steps
    actual = as_real(shadow.catalog.read(row.partner))
    if is_rounded:  # what lies at an end may have been clipped, and says nothing of a gain
        actual = np.where((actual > actual.min()) & (actual < actual.max()), actual, np.nan)
    fits = list(_fits(span, grids, weighted, actual, dynamic=False))
    if is_dynamic and any(abs(fit.excess) > LEAST_GAIN for fit in fits):
        fits += _fits(span, grids, weighted, actual, dynamic=True)
    return min(fits, key=_preference, default=None)


def _preference(gain: Gain) -> tuple[bool, float]:
    """Rank the fits of one row. A product and the norm after it fit alike, and then it is the product's."""
    return not kinds.is_product(gain.step), gain.noise


def applies_a_weight(step: Step) -> bool:
    """Say whether a step's result on the input grows in proportion to one of the model's own tensors."""
    if not step.outputs or not step.outputs[0].dynamic or step.inner or kinds.is_recurrent(step):
        return False
    scales = kinds.is_product(step) or step.name in ("embedding", "mul") or "norm" in step.name
    return scales and bool(leaves_of(step)) and sum(operand.dynamic for operand in step.inputs) == 1


class _Scaling(ReplayMode):
    """Rounds operands as the candidate does, and runs one step as if its weights were a little larger."""

    def __init__(self, grids: SpanGrids, scaled: Step | None, *, dynamic: bool) -> None:
        """A `dynamic` candidate rounds each product's operand to a grid that just holds it."""
        self._grids = grids
        self._scaled = scaled
        self._dynamic = dynamic

    def enter(self, value: Value, tensor: Any) -> Any:
        return self._grids.enter(value, tensor)

    def run(self, step: Step, tensors: list[Any]) -> list[Any]:
        factor = 1 + _TRIAL_GAIN if step is self._scaled else 1
        if not kinds.is_product(step):
            results = self._grids.run(step, tensors)
            return results if factor == 1 else [results[0] * factor, *results[1:]]

        # Scaling the operand does the same as scaling the weights, which are far more, and spares the bias.
        operands = []
        for value, tensor in zip(step.inputs, tensors, strict=True):
            if value.dynamic:
                tensor = (INT8.round(tensor, signs=None) if self._dynamic else tensor) * factor
            operands.append(tensor)
        return self._grids.run(step, operands)


def _fits(
    span: Span, grids: SpanGrids, weighted: list[Step], actual: np.ndarray, *, dynamic: bool
) -> Iterator[Gain]:
    """Yield the gain that each of a span's weights would need, to give the candidate's result."""
    unknown = np.full(actual.shape, np.nan, np.float32)
    expected = span.replayed(_Scaling(grids, None, dynamic=dynamic), unknown)
    telling = (np.abs(expected) < -MASKED) & np.isfinite(actual)
    error = np.where(telling, actual - expected, 0).astype(np.float64)
    for step in weighted:
        scaled = span.replayed(_Scaling(grids, step, dynamic=dynamic), unknown)
        contribution = np.where(telling, scaled - expected, 0).astype(np.float64) / _TRIAL_GAIN
        squares = float(np.square(contribution).sum())
        # A norm or a saturated sigmoid after the step may leave nothing of its gain.
        if not squares > np.square(error).sum():
            continue
        excess = float((error * contribution).sum()) / squares
        noise = math.sqrt(float(np.square(error - excess * contribution).sum()) / squares)
        channels = _count_channels(step, contribution)
        unseen_noise = LEAST_GAIN / channels  # the fit takes all of one channel's noise for a gain
        limit = max(LEAST_GAIN, _SIGMAS * max(noise, unseen_noise) / math.sqrt(channels))
        if excess < 0 and -excess > limit:  # what is rounded to zero or clipped only ever shrinks a result
            limit += noise**2 + sum(grid.shrinkage for grid in grids.inner)
        yield Gain(step, excess, noise, limit)


def _count_channels(step: Step, contribution: np.ndarray) -> float:
    """Count the channels that carry a result, each by its share. Only their noises are independent."""
    if contribution.ndim < 2:
        return 1.0
    axis = 1 if "conv" in step.name or "batch" in step.name else contribution.ndim - 1
    squares = np.square(np.moveaxis(contribution, axis, 0)).reshape(contribution.shape[axis], -1).sum(1)
    return float(squares.sum() ** 2 / np.square(squares).sum())


def _cause_of(shadow: Shadow, row: Row, gain: Gain) -> Cause:
    """Return the cause for a gain, at the step whose weights have it."""
    others = [step for step in blame.busy_steps(shadow, row.value) if step is not gain.step]
    steps = [gain.step, *blame.likeliest_first(others)]
    detail = f"it computes as if its weights were {1 + gain.excess:.3g} times the model's: check their scale"
    finding = blame.finding_at(steps, "value", abs(gain.excess), gain.limit, detail)
    failing_row = Row(row.value, row.partner, Judgement(abs(gain.excess), gain.limit, passed=False))
    return blame.with_nodes_and_worst(Cause(finding, shadow, row.value, row.partner, failing_row))
