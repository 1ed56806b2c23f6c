"""Judges a model's outputs, part by part: a plain eager run against the candidate as deployed."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from graphcheck.align import limits
from graphcheck.check.parts import Part, origins_of, parts_of
from graphcheck.precision import FP32, PrecisionPolicy, Tolerance, coarsest
from graphcheck.reference import kinds, noise, sampling
from graphcheck.reference.model import Case
from graphcheck.reference.replay import Arithmetic, Given, Replay
from graphcheck.reference.tape import Step, Value, span
from graphcheck.results import Output
from graphcheck.tensors.metrics import Difference, centred, difference, is_exact, nonfinite_detail

TIGHT = 0.02  # a float32 limit or noise past this comes from a flip or from cancellation, and proves little
_OVER_SHAKEN = 4  # a step is shaken by its usual error, and its worst is a few times that
_FEW = 16  # elements: their norm is itself a matter of chance, and so is that of their noise
_SEEDS_FOR_FEW = range(2, 10, 2)  # that all of these shakes happen to cancel is then unlikely enough


class _Piece(NamedTuple):
    """One part of one output, on both sides."""

    position: int
    part: Part
    ours: np.ndarray
    theirs: np.ndarray
    found: Difference


class Rounding(NamedTuple):
    """What the steps before an output may lose."""

    noisiest: list[Step]
    last: list[Step]
    policy: PrecisionPolicy
    depth: float

    @classmethod
    def of(cls, steps: list[Step], tolerance: Tolerance) -> Rounding:
        policy = coarsest(tolerance.policy, kinds.policy_of(steps))
        noisiest = [max(steps, key=kinds.rounding_steps)] if len(steps) > 1 else []
        noisiest += [step for step in steps if "conv" in step.name][: tolerance.fast_convolutions]
        # Each step adds its usual error, as noise adds up: two roundings in float32, or the mean size of one.
        depth = math.sqrt(len(steps)) * max(2 * FP32.epsilon, policy.epsilon / 4 * (not policy.grid))
        return cls(noisiest, steps[-1:], policy, depth)


class Judge:
    """Runs the tape again in other arithmetics only when an output is in doubt."""

    def __init__(
        self, case: Case, tolerance: Tolerance, *, shallow: bool = False, given: Given | None = None
    ) -> None:
        """A `shallow` model, such as one operator, has tight limits at low precision too.

        The reference takes over the `given` values, which are the candidate's choices at near ties.
        """
        self._case, self._tape, self._tolerance, self._given = case, case.tape, tolerance, given or {}
        self._budgeted, self._shallow = tolerance.budgeted and not shallow, shallow
        self._reruns: dict[object, list[Any]] = {}
        self._parts: dict[int, list[Part]] = {}
        self._roundings: dict[int, Rounding] = {}

    def expected(self, position: int) -> np.ndarray | None:
        """Return the reference's output; None if the tape cannot run from the given values."""
        if self._given:
            return self._rerun("plain", Arithmetic())[position]
        return sampling.plain_array(self._tape.results[position])

    def judge(self, position: int, actual: np.ndarray, *, calibrate: bool = True) -> Output:
        """Check shape, dtype, special values and each part's error, in that order."""
        value, expected = self._tape.outputs[position], self.expected(position)
        assert expected is not None
        output = functools.partial(Output, value.name, self._case.index)
        if expected.shape != actual.shape and not (value in self._tape.numbers and actual.size == 1):
            detail = f"shape {list(actual.shape)}, where the reference has {list(expected.shape)}"
            return output(math.inf, 0.0, False, "shape", detail)
        if not self._dtype_fits(value, expected.dtype, actual.dtype):
            error = math.inf if actual.dtype.kind == "O" else difference(expected, actual).error
            return output(
                error, 0.0, False, "dtype", f"dtype {actual.dtype}, where the reference has {expected.dtype}"
            )
        whole = difference(expected, actual, masks=self._budgeted)
        if value.random and not self._given:  # many draws decide
            return output(whole.error, None, True, "distribution", "follows a random op")
        if whole.nonfinite:
            return output(
                math.inf, self.floor(position), False, "nonfinite", nonfinite_detail(expected, actual)
            )
        if self._budgeted and self._tolerance.max_error is None and self._names_a_token(value):
            expected, actual = centred(expected), centred(actual)
            whole = difference(expected, actual, masks=True)
        judged = []
        for part in self._parts_of(position, expected) if whole.error else [Part(slice(None), None)]:
            ours, theirs = expected.ravel()[part.where], actual.ravel()[part.where]
            found = whole if ours.size == expected.size else difference(ours, theirs, masks=self._budgeted)
            error, limit, passed = self._measured(_Piece(position, part, ours, theirs, found), calibrate)
            detail = f"error {error:.1e} in {part.name}, limit {limit:.1e}"
            # Where all agree to rounding, the largest part speaks for the output; else the worst does.
            rank = found.rms if passed and not self._budgeted else error / (limit or FP32.epsilon)
            each = output(error, limit, passed, detail=detail if part.name and not passed else None)
            judged.append((not passed, rank, each))
        return max(judged, key=lambda entry: entry[:2])[2]

    def budget(self, position: int) -> float | None:
        """Return what an output's relative error may be, if a budget holds."""
        default = self._budgeted and self._tolerance.max_error is None
        token = default and self._names_a_token(self._tape.outputs[position])
        return (token and self._tolerance.policy.token_budget) or self._tolerance.budget

    def _names_a_token(self, value: Value) -> bool:
        """No sampler sees the mean of a position's logits, which may dwarf them and wanders with rounding."""
        return self._case.step is not None and value.name.endswith("logits") and len(value.shape) == 3

    def _parts_of(self, position: int, expected: np.ndarray) -> list[Part]:
        if position not in self._parts:
            value, tight = self._tape.outputs[position], not self._tolerance.policy.lossy
            origins = origins_of(value, expected.shape, self._given)
            parts = parts_of(origins, expected, self._case.inputs, tight=tight)
            # One operator's results are of one kind, and are held to the limit of the whole.
            self._parts[position] = [Part(slice(None), parts[0].source)] if self._shallow else parts
        return self._parts[position]

    def _dtype_fits(self, value: Value, expected: np.dtype, actual: np.dtype) -> bool:
        narrowed = self._tolerance.declared.lossy and not is_exact(expected) and actual.itemsize == 2
        return expected == actual or value in self._tape.numbers or (narrowed and not is_exact(actual))

    def _measured(self, piece: _Piece, calibrate: bool) -> tuple[float, float, bool]:
        """Return the error, the limit or budget, and whether the one is within the other."""
        tolerance, (position, part, ours, theirs, found) = self._tolerance, piece
        labels = is_exact(ours.dtype) and not _is_rounded(self._tape.outputs[position])
        spent = float(np.mean(ours != theirs)) if labels and found.error else found.l2
        most = tolerance.max_error
        if not self._budgeted:
            error, limit, passed = self._in_limits(piece, calibrate)
            return (
                (spent, most, False)
                if passed and most is not None and spent > most
                else (error, limit, passed)
            )
        if most is not None:
            return spent, most, spent <= most
        budget = self.budget(position) or 0.0
        if labels:  # a mask that is nearly all background must not lose its foreground
            budget *= 1 - np.unique(ours, return_counts=True)[1].max(initial=0) / max(ours.size, 1)
        elif spent > budget:
            budget *= self._cancellation(position, part) if ours.size < _FEW else 1.0
            budget += self._approximation(part, found.rms)
        return spent, float(budget), spent <= budget

    def _in_limits(self, piece: _Piece, calibrate: bool) -> tuple[float, float, bool]:
        position, part, ours, theirs, found = piece
        if self._tolerance.fixed:
            verdict = limits.judge_fixed(ours, theirs, self._tolerance, masks=False)
            return found.error, verdict.limit, verdict.passed
        limit = 0.0 if is_exact(ours.dtype) else self.floor(position, part, found.rms)
        if 0 < limit < found.error and calibrate:
            # With no op that jumps, large noise is cancellation, and a real limit.
            smooth = self._tolerance.policy.lossy or not any(map(kinds.is_discrete, self._steps(position)))
            for factor, moved in self._noises(position, part, ours.size):
                limit = max(limit, factor * moved * (smooth or moved < TIGHT))
                if found.error <= limit:
                    break
        return found.error, limit, found.error <= limit

    def floor(self, position: int, part: Part | None = None, rms: float = 0.0) -> float:
        """The limit of the noisiest step before an output, and a little for its depth."""
        noisiest, last, policy, depth = self._rounding(position)
        # Where one step computes all, a part's source may be only a view of it, as of a complex result.
        last = [part.source] if noisiest and part and part.source else last
        own = limits.floor([*noisiest, *last], policy, rms, self._tolerance)
        return max(own, self._approximation(part, rms)) + depth

    def _rounding(self, position: int) -> Rounding:
        if position not in self._roundings:
            self._roundings[position] = Rounding.of(self._steps(position), self._tolerance)
        return self._roundings[position]

    def is_chaotic(self, position: int, error: float) -> bool:
        """Say whether rounding noise alone moves an output about this far."""
        parts = self._parts.get(position, ())
        return any(
            error <= limits.OVER_FLOAT64 * next(self._noises(position, part, _FEW))[1] for part in parts
        )

    def _steps(self, position: int) -> list[Step]:
        return [step for step in span([self._tape.outputs[position]], ())[0] if not step.moves]

    def _approximation(self, part: Part | None, rms: float) -> float:
        """A tiny probability is right if it is right in absolute terms."""
        if not (rms and part):
            return 0.0
        if not (part.source and kinds.approximated(part.source)):  # beside larger ones, it may underflow
            return FP32.approximation() / rms if part.name and self._budgeted else 0.0
        return limits.approximation(self._tolerance.policy, self._tolerance) / rms

    def _cancellation(self, position: int, part: Part) -> float:
        """A lone logit may happen to be near zero, so it is measured against the terms of its sum."""
        products = [step for step in self._steps(position) if kinds.is_product(step)]
        operands = [value for step in products[-1:] for value in step.inputs if value.dynamic]
        tensors, shake = Replay(self._given).get_all(operands), FP32.gate
        given = {**self._given, **{v: lambda t=t: t for v, t in zip(operands, tensors, strict=True)}}

        def moved(seed: int) -> float:
            shaken = noise.Shaken(lambda step: 0.0 if step else shake, seed)
            return self._moved(position, part, Replay(given, shaken).get(self._tape.outputs[position]))

        return max(1.0, *(moved(seed) / shake for seed in _SEEDS_FOR_FEW)) if operands else 1.0

    def _noises(self, position: int, part: Part, size: int) -> Iterator[tuple[float, float]]:
        """Yield how far other arithmetics move a part, each with the factor that makes a limit of it."""
        policy = self._tolerance.policy
        first = noise.Lossy(policy) if policy.lossy else noise.Shaken(noise.typical_rounding)
        others = [
            (seed, noise.Shaken(noise.typical_rounding, seed)) for seed in _SEEDS_FOR_FEW if size < _FEW
        ]
        for key, arithmetic in (("first", first), ("wide", noise.Wide()), *others):
            moved = self._moved(position, part, self._rerun(key, arithmetic)[position])
            # Where the tape misses something, such as a write through numpy, that is no noise.
            if (
                moved > TIGHT
                and self._moved(position, part, self._rerun("plain", Arithmetic())[position]) > TIGHT
            ):
                moved = 0.0
            yield limits.OVER_FLOAT64 if key == "wide" else _OVER_SHAKEN, moved

    def _rerun(self, key: object, arithmetic: Arithmetic) -> list[Any]:
        if key not in self._reruns:
            tensors = Replay(self._given, arithmetic).get_all(self._tape.outputs)
            self._reruns[key] = [None if tensor is None else sampling.plain(tensor) for tensor in tensors]
        return self._reruns[key]

    def _moved(self, position: int, part: Part, again: Any) -> float:
        expected = self.expected(position)
        if again is None or expected is None or again.shape != expected.shape:
            return 0.0
        again = again if isinstance(again, np.ndarray) else sampling.plain(again)
        found = difference(expected.ravel()[part.where], again.ravel()[part.where])
        return max(found.l2, found.peak)


def _is_rounded(value: Value) -> bool:
    """Say whether integers are a quantity cast from floats, as an image's are, and not labels or indices."""
    while value.step and value.step.inputs and not any(v.dtype.is_floating_point for v in value.step.inputs):
        value = value.step.inputs[0]
    return value.step is not None and value.step.name in ("to_copy", "cast") and value.dtype != torch.bool
