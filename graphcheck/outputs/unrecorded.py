"""What to expect of a sample that has no tape, by what the tape of an examined one showed.

It gives floors alone. What only the sample's own tape could tell is not known, so the caller records it.
"""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from graphcheck.outputs import parts
from graphcheck.outputs.expectation import Expectation
from graphcheck.outputs.parts import Part, PartOrigin
from graphcheck.outputs.rounding import Rounding
from graphcheck.reference import kinds, sampling
from graphcheck.reference.padding import Inputs
from graphcheck.reference.tape import Step, Value, span
from graphcheck.tensors.metrics import as_real


class Precedent:
    """What holds for every sample that takes the same way through the model as a recorded one."""

    def __init__(self, recorded: Expectation) -> None:
        self.recorded = recorded
        self.branches = any(map(decides_by_values, recorded.case.tape.steps))
        self.origins = functools.cache(self._origins)
        self.least_rounding = functools.cache(self._least_rounding)
        self.offset = functools.cache(self._offset)

    def _origins(self, position: int) -> list[PartOrigin] | None:
        """Return where an output's elements come from; None where the values decide that."""
        value = self.recorded.value(position)
        steps, sources = parts.arrangement(value)
        chosen = any(v.dynamic and not v.dtype.is_floating_point for step in steps for v in step.inputs)
        if chosen and any(map(kinds.joins, steps)):
            return None
        if any(source.dynamic and not source.size for source in sources):  # another sample may fill it
            return None
        origins = parts.origins_of(value, self.recorded.shape(position), {})
        return [origin for origin in origins if np.any(origin.mask)]

    def _least_rounding(self, position: int) -> Rounding:
        """Return that of a smaller sample, which may have shorter sums and fewer turns of a loop."""
        steps = filter(_rounds_alike, self.recorded.steps_before(position))
        once = {(step.site, step.op): step for step in steps}
        least = Rounding.of(list(once.values()), self.recorded.tolerance)
        return dataclasses.replace(least, noisiest=list(filter(kinds.is_product, least.noisiest)), last=[])

    def _offset(self, position: int) -> np.ndarray | None:
        """Return an output's offset, with a length of 1 on each axis along which it is the same."""
        offset = self.recorded.offset(position)
        if offset is None or not offset.size:
            return None
        for axis in range(offset.ndim):
            first = offset.take([0], axis)
            if np.allclose(offset, first):
                offset = first
        return offset


class Unrecorded(Expectation):
    """The pattern's sample, with another one's results in place of its own."""

    def __init__(self, pattern: Precedent, results: list[np.ndarray], inputs: Inputs) -> None:
        super().__init__(pattern.recorded.case, pattern.recorded.tolerance)
        self._pattern = pattern
        self._results = results
        self._inputs = inputs
        self._known_origins: dict[int, list[PartOrigin]] = {}
        shapes = [(self.case.inputs[path].shape, array.shape) for path, array in inputs.items()]
        self._resized = any(old != new for old, new in shapes)
        self._smaller = any(len(old) != len(new) or np.less(new, old).any() for old, new in shapes)

    def knows(self, position: int) -> bool:
        """Say whether the pattern's tape tells all that a gauge needs of this output."""
        new, old = self.array(position), self._pattern.recorded.array(position)
        if self._pattern.branches or self.value(position).random:
            return False
        if (new.dtype, new.ndim) != (old.dtype, old.ndim) or np.isnan(as_real(new)).all():
            return False

        origins = self._pattern.origins(position)
        if origins and len(origins) == 1:
            origins = [origins[0]._replace(mask=True)]
        elif origins and new.shape != old.shape:
            origins = self._stretched(origins, new.shape)
        elif self._resized:  # its parts may have moved, though its shape has not
            origins = None
        self._known_origins[position] = origins or []
        return bool(origins)

    def array(self, position: int) -> np.ndarray:
        return sampling.plain_array(self._results[position])

    def counted(self, position: int) -> np.ndarray:
        return self.case.counted(position, self.shape(position), self._inputs)

    def parts(self, position: int, *, padded: bool = False) -> list[Part]:
        found = []
        for part in super().parts(position, padded=padded):
            floor_may_be_lower = self._smaller and part.source and not _rounds_alike(part.source)
            found.append(dataclasses.replace(part, source=None) if floor_may_be_lower else part)
        return found

    def _origins(self, position: int) -> list[PartOrigin]:
        return self._known_origins[position]

    def rounding(self, position: int) -> Rounding:
        if self._smaller:
            return self._pattern.least_rounding(position)
        return self._pattern.recorded.rounding(position)

    def offset(self, position: int) -> np.ndarray | None:
        offset, shape = self._pattern.offset(position), self.shape(position)
        if offset is None or any(own not in (1, size) for own, size in zip(offset.shape, shape, strict=True)):
            return None
        return np.broadcast_to(offset, shape)

    def terms(self, position: int, part: Part) -> float:
        return 0.0

    def _stretched(self, origins: list[PartOrigin], shape: tuple[int, ...]) -> list[PartOrigin] | None:
        """Carry parts over to another shape: along axes that do not divide them, or as a cache grows."""
        labels = sum(number * origin.mask for number, origin in enumerate(origins))
        assert isinstance(labels, np.ndarray)
        for axis, size in enumerate(shape):
            if size == labels.shape[axis]:
                continue
            if not np.diff(labels, axis=axis).any():
                labels = labels.take([0], axis)
                continue
            grown = self._length_of(origins[labels.flat[0]].value, labels, axis)
            if len(origins) > 2 or grown is None or grown >= size:
                return None
            labels = labels.take([0] * grown + [-1] * (size - grown), axis)
        return [origin._replace(mask=labels == number) for number, origin in enumerate(origins)]

    def _length_of(self, first: Value | None, labels: np.ndarray, axis: int) -> int | None:
        """Return an input's length in this sample, if the output starts with the whole of that input."""
        if first is None or first not in self.case.tape.inputs or len(first.shape) != labels.ndim:
            return None
        before, after = np.split(labels == labels.flat[0], [first.shape[axis]], axis)
        return self._inputs[first.name].shape[axis] if before.all() and not after.any() else None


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
