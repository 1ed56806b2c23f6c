"""The verdict on a model's outputs: a plain eager run against the untapped graph."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphcheck.align import kinds, limits, noise, sampling
from graphcheck.align.limits import Tolerance
from graphcheck.align.replay import Arithmetic, Replay
from graphcheck.align.tape import Tape, Value, span
from graphcheck.results import Output
from graphcheck.tensors.metrics import as_real, difference, is_exact

_OVER_NOISE = 8
_CEILING = 0.02  # noise past this comes from a flip, which is traced on its own and excuses nothing here


def pair_outputs(
    tape: Tape, actual: Mapping[str, Any], *, ordered: bool, results: list[np.ndarray] | None = None
) -> dict[int, str]:
    """Pair the reference's outputs with a graph's: by position if it is `ordered`, else by value."""
    names = list(actual)
    tensors = [i for i, value in enumerate(tape.outputs) if value not in tape.numbers]
    for positions in (list(range(len(tape.outputs))), tensors):
        if ordered and len(positions) == len(names):
            return dict(zip(positions, names, strict=True))
    glimpses = {
        name: sampling.glimpse(actual[name].read()) for name in names if actual[name].dtype.kind != "O"
    }
    costs = []
    for position, result in enumerate(map(sampling.plain_array, results or tape.results)):
        ours = sampling.glimpse(result)
        for index, name in enumerate(names):
            named = _plain(name) == _plain(tape.outputs[position].name)
            if math.prod(actual[name].shape) == result.size and name in glimpses:
                gap = min(float(sampling.distances(glimpses[name][None], ours)[0]), 0.5)
            elif named or (ordered and index == position):
                gap = 1.0
            else:
                continue
            alike = is_exact(result.dtype) == is_exact(actual[name].dtype)
            costs.append(
                (
                    round(gap, 3),
                    not named,
                    actual[name].shape != result.shape,
                    not alike,
                    abs(index - position),
                    position,
                    name,
                )
            )
    pairs: dict[int, str] = {}
    taken: set[str] = set()
    for *_, position, name in sorted(costs):
        if position not in pairs and name not in taken:
            pairs[position] = name
            taken.add(name)
    left = [i for i in tensors if i not in pairs], [name for name in names if name not in taken]
    # What is left over is an extra or a missing output, unless it is visibly the same one in a wrong shape.
    for position, name in zip(*left, strict=False):
        shapes = tape.results[position].shape, actual[name].shape
        similar = len(shapes[0]) == len(shapes[1]) and sum(a != b for a, b in zip(*shapes, strict=True)) == 1
        if not pairs or (len(left[0]) == len(left[1]) and similar):
            pairs[position] = name
    return dict(sorted(pairs.items()))


class Judge:
    """Judges outputs against one tape, running it again in other arithmetics only when one is in doubt."""

    def __init__(
        self, tape: Tape, tolerance: Tolerance, max_error: float | None = None, *, shallow: bool = False
    ):
        """A `shallow` model, such as one operator, has limits at low precision too."""
        self._tape, self._tolerance, self._max_error, self._shallow = tape, tolerance, max_error, shallow
        self._reruns: dict[str, list[Any]] = {}

    def judge(self, position: int, actual: np.ndarray, sample: int, *, calibrate: bool = True) -> Output:
        """Check shape, dtype, special values and error, in that order."""
        value, expected = self._tape.outputs[position], sampling.plain_array(self._tape.results[position])
        output = functools.partial(Output, value.name, sample)
        if expected.shape != actual.shape and not (value in self._tape.numbers and actual.size == 1):
            detail = f"shape {list(actual.shape)}, where the reference has {list(expected.shape)}"
            return output(math.inf, 0.0, False, "shape", detail)
        if not self._dtype_fits(value, expected.dtype, actual.dtype):
            detail = f"dtype {actual.dtype}, where the reference has {expected.dtype}"
            error = math.inf if actual.dtype.kind == "O" else difference(expected, actual).error
            return output(error, 0.0, False, "dtype", detail)
        found = difference(expected, actual)
        if value.random:
            return output(found.error, None, True, "distribution", "follows a random op")
        if found.nonfinite:
            return output(
                math.inf, self.floor(position), False, "nonfinite", nonfinite_detail(expected, actual)
            )
        if self._tolerance.fixed:
            verdict = limits.judge_fixed(expected, actual, self._tolerance, masks=False)
            limit, passed = verdict.limit, verdict.passed
        elif self._tolerance.precision != "fp32" and not self._shallow:
            within = self._max_error is None or found.l2 <= self._max_error or is_exact(expected.dtype)
            return output(found.l2, self._max_error, within)
        else:
            limit = 0.0 if is_exact(expected.dtype) else self.floor(position, found.rms)
            if 0 < limit < found.error and calibrate:
                limit = self._calibrated(position, limit, found.error)
            passed = found.error <= limit
        if passed and self._max_error is not None and found.l2 > self._max_error:
            return output(found.l2, self._max_error, False)
        return output(found.error, limit, passed)

    def _dtype_fits(self, value: Value, expected: np.dtype, actual: np.dtype) -> bool:
        narrowed = self._tolerance.declared != "fp32" and not is_exact(expected) and actual.itemsize == 2
        return expected == actual or value in self._tape.numbers or (narrowed and not is_exact(actual))

    def floor(self, position: int, rms: float = 0.0) -> float:
        """The limit of the noisiest step before an output, and a little for its depth."""
        steps = [step for step in span([self._tape.outputs[position]], ())[0] if not step.moves]
        precision = limits.coarsest(self._tolerance.precision, limits.precision_of(steps))
        noisiest = [max(steps, key=kinds.rounding_steps)] if len(steps) > 1 else []
        noisiest += [step for step in steps if "conv" in step.name][: self._tolerance.fast_convolutions]
        depth = math.sqrt(len(steps)) * (
            2 * limits.FP32 if precision == "fp32" else noise.EPSILON.get(precision, 0) / 4
        )
        return limits.floor([*noisiest, *steps[-1:]], precision, rms, self._tolerance) + depth

    def _calibrated(self, position: int, limit: float, error: float) -> float:
        low = self._tolerance.precision
        first = noise.Shaken(noise.typical_rounding) if low == "fp32" else noise.Lossy(low)
        for name, arithmetic, factor in (
            ("first", first, _OVER_NOISE / 2),
            ("wide", noise.Wide(), _OVER_NOISE),
        ):
            if error > limit:
                found = self._noise(name, arithmetic, position)
                limit = max(
                    limit,
                    factor * found if found < _CEILING or low != "fp32" or self._is_smooth(position) else 0.0,
                )
        return limit

    def _is_smooth(self, position: int) -> bool:
        """With no op that jumps, large noise is cancellation, and a real limit."""
        return not any(map(kinds.is_discrete, span([self._tape.outputs[position]], ())[0]))

    def is_chaotic(self, position: int, error: float) -> bool:
        """Say whether rounding noise alone moves an output about this far."""
        return error <= _OVER_NOISE * self._noise("first", noise.Shaken(noise.typical_rounding), position)

    def _noise(self, name: str, arithmetic: Arithmetic, position: int) -> float:
        if name not in self._reruns:
            self._reruns[name] = Replay(None, arithmetic).get_all(self._tape.outputs)
        tensor, expected = self._reruns[name][position], sampling.plain_array(self._tape.results[position])
        if tensor is None or (again := sampling.plain(tensor)).shape != expected.shape:
            return 0.0
        found = difference(expected, again)
        if (
            found.error > _CEILING
            and name != "plain"
            and self._noise("plain", Arithmetic(), position) > _CEILING
        ):
            return 0.0  # the tape misses something, such as a write through numpy, and that is no noise
        return max(found.l2, found.peak)


def nonfinite_detail(expected: np.ndarray, actual: np.ndarray) -> str:
    """Count the NaNs and infinities of both sides."""
    counts = [(int(np.isnan(x).sum()), int(np.isinf(x).sum())) for x in map(as_real, (actual, expected))]
    if counts[0] == counts[1]:
        return "NaN, infinite or huge values in other places than the reference's"
    return "{} NaN and {} infinite values, where the reference has {} and {}".format(*counts[0], *counts[1])


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
