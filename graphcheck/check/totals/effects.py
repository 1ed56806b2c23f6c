"""Measures what one deviation alone does to the outputs. A large one may be washed out, and a small one not.

The idea: a row's own error is the candidate's tensor, less what the reference computes from the same
operands. That error is added to the reference's plain run, and the rest of the tape is replayed. The *effect*
is the error that an output then has, in its worst part. The result of an encoder is followed through the
decoder, which is in another file.

The invariant: nothing here changes an alignment, or the evidence for a verdict.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from graphcheck.align.blame import Cause
from graphcheck.align.match.shadow import Shadow
from graphcheck.check.call.examination import Examination
from graphcheck.check.probes.allowance import work_of
from graphcheck.reference import sampling
from graphcheck.reference.replay import Given, Replay, ReplayMode
from graphcheck.reference.tape import Step, Value, span
from graphcheck.tensors.metrics import MASKED
from graphcheck.verdict.excuses import TIGHT

KEPT_BYTES = 1 << 27  # of a plain run's results, from which many replays can start
_KINDS_WITH_AN_ERROR = ("value", "nonfinite", "shape")  # that lies in the elements of a row


@dataclass(frozen=True, eq=False)
class Loss:
    """How the candidate departs from the reference at one value."""

    value: Value
    ours: Callable[[], Any]  # what the reference computes from the operands that the candidate had
    theirs: Callable[[], Any]

    @classmethod
    def at(cls, value: Value, operands: Given, theirs: Callable[[], Any]) -> Loss:
        """Return the loss of a value's span, which starts from the given `operands`."""

        def ours() -> Any:
            if value.step is None:
                return value.data
            return Replay(operands).compute(value.step)[value.step.outputs.index(value)]

        return cls(value, ours, theirs)

    @classmethod
    def between(cls, value: Value, ours: Any, theirs: Any) -> Loss:
        """Return the loss that two tensors show."""
        return cls(value, lambda: ours, lambda: theirs)

    def added_to(self, plain: Any) -> Any:
        """Return the value of the plain run with this error; the candidate's own where none can be added."""
        ours, theirs = self.ours(), self.theirs()
        if ours is None or not ours.shape == theirs.shape == plain.shape:
            return theirs
        if not plain.is_floating_point():
            return plain if torch.equal(ours, theirs) else theirs
        agree = (theirs == ours) | (theirs.isnan() & ours.isnan())
        are_masked_out = (torch.minimum(ours, theirs) < -torch.finfo(plain.dtype).max / 2) & (
            torch.maximum(ours, theirs) <= MASKED
        )
        return plain.where(agree | are_masked_out, theirs + (plain - ours))


class _WithLosses(ReplayMode):
    """Runs the steps as recorded, and adds some losses to their results."""

    def __init__(self, losses: Iterable[Loss]) -> None:
        self._losses = {loss.value: loss for loss in losses}

    def enter(self, value: Value, tensor: Any) -> Any:
        return self._losses[value].added_to(tensor) if value in self._losses else tensor

    def run(self, step: Step, tensors: list[Any]) -> list[Any]:
        results = step.run(tensors, False)
        return [self.enter(value, result) for value, result in zip(step.outputs, results, strict=True)]


class PlainRun:
    """The reference's run of one call, which can be made again with some losses added.

    Attributes:
        work: What the replays have cost so far, as `allowance.work_of` counts it.
    """

    def __init__(self, seen: Examination, positions: Sequence[int], kept_bytes: int = 0) -> None:
        """It ends at these outputs. With `kept_bytes` of its results held, a replay starts further on."""
        self.seen = seen
        self.positions = positions
        self.work = 0
        self._outputs = [seen.case.tape.outputs[position] for position in positions]
        wanted = [*self._outputs, *_first_rows(seen, self._outputs, kept_bytes)]
        self._kept = dict(zip(wanted, Replay().get_all(wanted), strict=True))
        self.outputs = [self._kept[output] for output in self._outputs]

    @functools.cached_property
    def steps(self) -> list[Step]:
        steps, _ = span(self._outputs, ())
        return steps

    def outputs_with(self, losses: Sequence[Loss]) -> list[Any]:
        """Return the outputs of a run with these losses; None for one whose steps refuse them."""
        first = min((loss.value.index for loss in losses), default=math.inf)
        replay = Replay(arithmetic=_WithLosses(losses))
        replay.held.update((value, tensor) for value, tensor in self._kept.items() if value.index < first)
        self.work += work_of(span(self._outputs, replay.held)[0])
        return replay.get_all(self._outputs)


def _first_rows(seen: Examination, outputs: list[Value], most_bytes: int) -> list[Value]:
    """Return as many of the aligned results before these outputs as fit in so many bytes."""
    if seen.alignment is None or not most_bytes:
        return []
    values: list[Value] = []
    for step in span(outputs, ())[0]:
        for value in step.outputs:
            if value in seen.alignment.shadow.rows:
                most_bytes -= value.size * value.dtype.itemsize
                if most_bytes < 0:
                    return values
                values.append(value)
    return values


class Route:
    """The way to some outputs of one call, from that call's layers and from those of the files before it."""

    def __init__(
        self,
        seen: Examination,
        positions: Sequence[int],
        examined: Sequence[Examination],
        kept_bytes: int = 0,
    ) -> None:
        self._last = PlainRun(seen, positions, kept_bytes)
        self._inputs_by_run: dict[PlainRun, list[Value]] = {}  # that each earlier file's outputs become
        for earlier in examined:
            inputs = handed_over(earlier, seen)
            if inputs:
                self._inputs_by_run[PlainRun(earlier, list(inputs), kept_bytes)] = list(inputs.values())
        self.runs = [*self._inputs_by_run, self._last]

    @property
    def work(self) -> int:
        """What its replays have cost so far."""
        return sum(run.work for run in self.runs)

    @functools.cached_property
    def is_faithful(self) -> bool:
        """Whether a plain replay gives the recorded outputs, as it does not where the tape missed a write."""
        error = self.error_of(self._last.outputs)
        return error is not None and error <= TIGHT

    def effect(self, losses: Sequence[Loss]) -> float | None:
        """Return the error of the worst output if only these were lost; None if the replay refuses them."""
        return self.error_of(self.outputs_with(losses))

    def outputs_with(self, losses: Sequence[Loss]) -> list[Any]:
        """Return the outputs of the last call, with these losses in it and in the calls before it."""
        of_the_last = _on_tape(losses, self._last)
        for run, inputs in self._inputs_by_run.items():
            own = _on_tape(losses, run)
            if not own:
                continue
            for value, plain, moved in zip(inputs, run.outputs, run.outputs_with(own), strict=True):
                if moved is None:
                    return [None] * len(self._last.outputs)
                of_the_last.append(Loss.between(value, plain, moved))
        return self._last.outputs_with(of_the_last)

    def difference(self, whole: list[Any], part: list[Any]) -> list[Any]:
        """Return the outputs that have the errors of one run without those of another; None for labels."""
        outputs = []
        for plain, with_all, with_some in zip(self._last.outputs, whole, part, strict=True):
            are_alike = all(each is not None and each.shape == plain.shape for each in (with_all, with_some))
            if are_alike and plain.is_floating_point():
                outputs.append(with_all.where(with_some == plain, with_all - (with_some - plain)))
            else:
                outputs.append(None)
        return outputs

    def error_of(self, outputs: list[Any]) -> float | None:
        """Return the error in the worst part of any of these outputs; None if one is missing."""
        if any(tensor is None for tensor in outputs):
            return None
        arrays = map(sampling.plain, outputs)
        return max(map(functools.partial(_worst_part, self._last.seen), self._last.positions, arrays))


def _on_tape(losses: Sequence[Loss], run: PlainRun) -> list[Loss]:
    """Return the losses that lie in one run."""
    values = run.seen.case.tape.values
    return [loss for loss in losses if values[loss.value.index : loss.value.index + 1] == [loss.value]]


def _worst_part(seen: Examination, position: int, actual: np.ndarray) -> float:
    """Return an output's error as a budget would measure it; infinity for another shape, or for a NaN."""
    output = seen.gauge.measure(position, actual, calibrate=False)
    if output.kind not in ("value", "distribution"):
        return math.inf
    if output.kind == "value" and seen.tolerance.budgeted:
        return output.error  # which is also large where an output has lost only its variation
    return seen.gauge.loss(position, actual)


def handed_over(earlier: Examination, later: Examination) -> dict[int, Value]:
    """Return the inputs of a call that are results of another file's call, by those results' positions."""
    is_a_pair = earlier.case.file != later.case.file and earlier.case.index == later.case.index
    if not is_a_pair or earlier.case.probe or later.case.probe or earlier.case.step or later.case.step:
        return {}
    if earlier.alignment is None or later.alignment is None:
        return {}

    inputs = {}
    for position in final_outputs(earlier):
        recorded = earlier.case.tape.results[position]
        for value in later.case.tape.inputs:
            if value.shape != recorded.shape or value not in later.alignment.shadow.live:
                continue
            # The later call was recorded from the candidate's result, or else from the model's own.
            taken = sampling.plain(value.data)
            if np.array_equal(taken, earlier.actual(position)) or np.array_equal(taken, recorded):
                inputs[position] = value
    return inputs


def final_outputs(seen: Examination) -> list[int]:
    """Return the outputs that both sides have, but for a cache, which only the next call reads."""
    cached = seen.cached
    return [position for position in seen.pairs if position not in cached]


def exact_weights(shadow: Shadow) -> Given:
    """Return what an alignment has adopted, but for the candidate's rounded weights."""
    return {value: read for value, read in shadow.given.items() if value in shadow.rows}


def losses_of(cause: Cause) -> list[Loss]:
    """Return the loss at each place where a fault shows; none if the rows do not hold all of it."""
    losses = []
    for occurrence in cause.occurrences:
        shadow, row = occurrence.shadow, occurrence.row
        if shadow is None or row is None or occurrence.value is None:
            return []
        if occurrence.finding.kind not in _KINDS_WITH_AN_ERROR:
            return []
        is_a_stored_weight = occurrence.partner is None  # which the alignment has adopted
        operands = exact_weights(shadow) if is_a_stored_weight else shadow.given
        theirs = functools.partial(shadow.catalog.tensor, row.partner, row.value)
        losses.append(Loss.at(row.value, operands, theirs))
    return losses


class Effects:
    """The effects of the findings of one check."""

    def __init__(self, examined: Sequence[Examination]) -> None:
        self._examined = examined
        self._routes: dict[tuple[object, ...], Route] = {}

    def of(self, cause: Cause, seen: Examination) -> float | None:
        """Return what a fault alone does to the outputs of its call; None if that is unknown."""
        losses = losses_of(cause)
        is_only_a_form = cause.finding.kind == "shape" and cause.row is not None and cause.row.verdict.passed
        if not losses or is_only_a_form:
            return None
        reach = seen.reach(cause)
        reached = [position for position in seen.pairs if seen.case.tape.outputs[position] in reach]
        if not reached:
            return None

        reader = next((later for later in self._examined if handed_over(seen, later)), None)
        if reader is not None and final_outputs(reader):
            route = self._route(reader, final_outputs(reader), before=(seen,))
        else:
            is_more_than_a_cache = not set(reached).isdisjoint(final_outputs(seen))
            route = self._route(seen, final_outputs(seen) if is_more_than_a_cache else reached, before=())
        return route.effect(losses) if route.is_faithful else None

    def _route(self, seen: Examination, positions: list[int], before: tuple[Examination, ...]) -> Route:
        key = seen, *positions, *before
        if key not in self._routes:
            self._routes[key] = Route(seen, positions, before, KEPT_BYTES if len(seen.causes) > 1 else 0)
        return self._routes[key]
