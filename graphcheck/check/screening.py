"""Judges a sample that has no tape, by what the tape of an examined one showed.

It is the same judge, held to the floors alone. What only the sample's own tape could tell is a doubt.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Collection, Mapping

import numpy as np

from graphcheck.candidates import Outputs
from graphcheck.check import parts
from graphcheck.check.examination import Examination
from graphcheck.check.judge import Judge, Rounding
from graphcheck.check.parts import Origin, Part
from graphcheck.precision import Tolerance
from graphcheck.reference import kinds, sampling
from graphcheck.reference.model import Case
from graphcheck.reference.tape import Step, Value, span
from graphcheck.results import Output
from graphcheck.tensors.metrics import as_real

Inputs = Mapping[str, np.ndarray]


def screened(
    like: Examination, results: list[np.ndarray], deployed: Outputs, inputs: Inputs, index: int
) -> dict[int, Output] | None:
    """Return the verdict on each output that `like` paired, if all pass; None if any fails or is in doubt.

    `like` must have had the same `inputs` by name, so a prompt does not vouch for a step with a cache.
    """
    outputs = at_floors(like, results, deployed, inputs, index)
    return outputs if outputs and all(output.passed for output in outputs.values()) else None


def at_floors(
    like: Examination,
    results: list[np.ndarray],
    deployed: Outputs,
    inputs: Inputs,
    index: int,
    aside: Collection[int] = (),
) -> dict[int, Output] | None:
    """The same with the outputs that fail, which a measured limit or a near tie may yet excuse.

    Those `aside` are not judged.
    """
    if like.refusal or like.pairing.misnamed or not like.pairs or like.outputs.keys() != like.pairs.keys():
        return None
    same = (inputs.keys(), deployed.keys()) == (like.case.inputs.keys(), like.deployed.keys())
    if not same or len(results) != len(like.case.tape.outputs):
        return None
    if like.judge not in _PATTERNS:
        _PATTERNS[like.judge] = _Pattern(like.case, like.tolerance)
    screen, outputs = _Screen(_PATTERNS[like.judge], results, inputs), {}
    for position in (p for p in like.pairs if p not in aside):
        if not screen.knows(position):
            return None
        output = screen.judge(position, deployed[like.pairs[position]].read(), calibrate=False)
        outputs[position] = dataclasses.replace(output, sample=index)
    return outputs


class _Pattern:
    """What holds for every sample that takes the same way through the model as this one."""

    def __init__(self, case: Case, tolerance: Tolerance) -> None:
        self.case, self.tolerance = case, tolerance
        self.branches = any(map(decides_by_values, case.tape.steps))
        self.origins = functools.cache(self._origins)
        self.rounding = functools.cache(self._rounding)

    def _origins(self, position: int) -> list[Origin] | None:
        """None where the values decide which element comes from where."""
        value, shape = (
            self.case.tape.outputs[position],
            sampling.plain_array(self.case.tape.results[position]).shape,
        )
        steps, sources = parts.arrangement(value)
        chosen = any(v.dynamic and not v.dtype.is_floating_point for step in steps for v in step.inputs)
        if chosen and any(map(kinds.joins, steps)):
            return None
        origins = list(parts.origins_of(value, shape, {}))
        unseen = any(source.dynamic and not source.size for source in sources)
        return None if unseen else [origin for origin in origins if np.any(origin.mask)]

    def _rounding(self, position: int, smaller: bool) -> Rounding:
        """A `smaller` sample may have shorter sums and fewer turns of a loop, and so a lower floor."""
        steps = [step for step in span([self.case.tape.outputs[position]], ())[0] if not step.moves]
        if not smaller:
            return Rounding.of(steps, self.tolerance)
        once = {(step.site, step.op): step for step in filter(_rounds_alike, steps)}
        least = Rounding.of([*once.values()], self.tolerance)
        return least._replace(noisiest=[*filter(kinds.is_product, least.noisiest)], last=[])


_PATTERNS: weakref.WeakKeyDictionary[Judge, _Pattern] = weakref.WeakKeyDictionary()


class _Screen(Judge):
    """The judge of the pattern's sample, with another one's results in place of its own."""

    def __init__(self, pattern: _Pattern, results: list[np.ndarray], inputs: Inputs) -> None:
        super().__init__(pattern.case, pattern.tolerance)
        self._pattern, self._results, self._inputs = pattern, results, inputs
        self._origins: dict[int, list[Origin]] = {}
        shapes = [(pattern.case.inputs[path].shape, array.shape) for path, array in inputs.items()]
        self._resized = any(old != new for old, new in shapes)
        self._smaller = any(len(old) != len(new) or np.less(new, old).any() for old, new in shapes)

    def knows(self, position: int) -> bool:
        """Say whether the pattern's tape tells all that the judge needs of this output."""
        expected, old = self.expected(position), sampling.plain_array(self._tape.results[position])
        if self._pattern.branches or self._tape.outputs[position].random:
            return False
        if (expected.dtype, expected.ndim) != (old.dtype, old.ndim) or np.isnan(as_real(expected)).all():
            return False
        origins = self._pattern.origins(position)
        if origins and len(origins) > 1 and (self._resized or expected.shape != old.shape):
            origins = self._stretched(origins, expected.shape) if expected.shape != old.shape else None
        elif origins and len(origins) == 1:
            origins = [origins[0]._replace(mask=True)]
        self._origins[position] = origins or []
        return bool(origins)

    def _stretched(self, origins: list[Origin], shape: tuple[int, ...]) -> list[Origin] | None:
        """Carry parts over to another shape: along axes that do not divide them, or as a cache grows."""
        labels = sum(number * origin.mask for number, origin in enumerate(origins))
        assert isinstance(labels, np.ndarray)
        for axis in (axis for axis, size in enumerate(shape) if size != labels.shape[axis]):
            if not np.diff(labels, axis=axis).any():
                labels = labels.take([0], axis)
                continue
            first = origins[labels.flat[0]].value
            if (
                len(origins) > 2
                or (grown := self._length_of(first, labels, axis)) is None
                or grown >= shape[axis]
            ):
                return None
            labels = labels.take([0] * grown + [-1] * (shape[axis] - grown), axis)
        return [origin._replace(mask=labels == number) for number, origin in enumerate(origins)]

    def _length_of(self, first: Value | None, labels: np.ndarray, axis: int) -> int | None:
        """Return an input's length in this sample, if the output starts with the whole of that input."""
        if first is None or first not in self._tape.inputs or len(first.shape) != labels.ndim:
            return None
        before, after = np.split(labels == labels.flat[0], [first.shape[axis]], axis)
        return self._inputs[first.name].shape[axis] if before.all() and not after.any() else None

    def expected(self, position: int) -> np.ndarray:
        return sampling.plain_array(self._results[position])

    def _parts_of(self, position: int, expected: np.ndarray) -> list[Part]:
        tight = not self._tolerance.policy.lossy
        found = parts.parts_of(self._origins[position], expected, self._inputs, tight=tight)
        unsure = {p.source for p in found if p.source and self._smaller and not _rounds_alike(p.source)}
        return [dataclasses.replace(p, source=None) if p.source in unsure else p for p in found]

    def _rounding(self, position: int) -> Rounding:
        return self._pattern.rounding(position, self._smaller)

    def _cancellation(self, position: int, part: Part) -> float:
        return 1.0


def decides_by_values(step: Step) -> bool:
    """Python read a number that the model computed, and may have branched on it.

    What it reads of masks and token ids alone chooses among ways to compute the same thing.
    """
    read = [value for value in step.inputs if value.dynamic] if not step.outputs else []
    if not read:
        return False
    steps, roots = span(read, ())
    floats = any(value.name and value.dtype.is_floating_point for value in roots)
    return floats or any(step.draws for step in steps)


def _rounds_alike(step: Step) -> bool:
    """A step whose floor does not depend on the sample's size: a weight fixes the length of its sums."""
    if kinds.is_product(step) and not kinds.is_recurrent(step):
        return any(not value.dynamic and len(value.shape) > 1 for value in step.inputs)
    return kinds.rounding_steps(step) <= kinds.ELEMENTWISE_EPSILONS
