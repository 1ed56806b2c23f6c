"""Runs the method on one tape and one trace.

The idea: a first search for faults gives up as soon as they are widespread, because many faults tend to have
one reason. That may be another precision or checkpoint, or a size that values decide. Only if it is neither
does the search go on, fault by fault.

The invariant: a search that stops before the end says so, by a gap or by a cause that covers every layer.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from graphcheck.align.blame import Cause, wholesale
from graphcheck.align.causes import causes_of
from graphcheck.align.coverage import coverage_of
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.align.quantized import equalized
from graphcheck.align.report_rows import rows_worth_showing
from graphcheck.align.search import resync, steering
from graphcheck.precision import Tolerance
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Tape
from graphcheck.results import Coverage, Gap
from graphcheck.tensors.trace import Trace


@dataclass(frozen=True)
class Alignment:
    """The result of a shadow run."""

    shadow: Shadow
    causes: tuple[Cause, ...]  # one for each fault
    gaps: tuple[Gap, ...] = ()  # what could not be checked

    @property
    def coverage(self) -> Coverage:
        """How many of the reference's results found a partner."""
        return coverage_of(self.shadow)

    @property
    def rows(self) -> list[Row]:
        """The aligned tensors that are worth showing, in execution order."""
        return rows_worth_showing(self.shadow)


def align(
    tape: Tape,
    trace: Trace,
    tolerance: Tolerance,
    outputs: Mapping[int, str],
    *,
    lossy: bool = False,
    foreign: bool = False,
    meant: resync.Meant | None = None,
    outputs_agree: bool = False,
    unscaled: bool = False,
) -> Alignment:
    """Align a run of the reference with a run of the candidate, and return the causes of their differences.

    Args:
        tape: The reference's run.
        trace: The candidate's run on the same input.
        tolerance: The precision that is accepted.
        outputs: The candidate's name for each of the tape's outputs that it has, by position.
        lossy: The candidate is known to round more than float32.
        foreign: The candidate may have been made from other weights.
        meant: Says which faults are intended. Those do not count towards the most that are looked for.
        outputs_agree: The outputs are known to agree but for rounding.
        unscaled: The reference takes weights in a few bits without the factors that their channels show.
    """
    output_names = {tape.outputs[position]: name for position, name in outputs.items()}
    shadow = Shadow(tape, trace, tolerance, output_names)
    if unscaled:
        shadow.unscale_weights()
    resync.align(shadow, patient=False, meant=meant, outputs_agree=outputs_agree)

    widespread = wholesale.explained(shadow, lossy=lossy, foreign=foreign)
    if widespread is not None:
        if widespread.relaxed is None:
            return Alignment(shadow, (widespread.cause,))
        return Alignment(widespread.relaxed, (widespread.cause, *causes_of(widespread.relaxed)))

    followed = steering.follow(shadow, meant)
    if followed is not None:
        return _alignment_past_sizes(followed)

    is_finished = shadow.searched or resync.align(shadow, meant=meant, outputs_agree=outputs_agree)
    if tolerance.declared.grid and not tolerance.fixed:
        equalized.unpair_scaled(shadow)
    gaps = _unreplayed_steps(shadow) if is_finished else (resync.STOPPED,)
    return Alignment(shadow, causes_of(shadow), gaps)


def adopted_outputs(tape: Tape, trace: Trace, tolerance: Tolerance) -> list[np.ndarray]:
    """Return the reference's outputs with every fault adopted, which are then the candidate's own.

    An output that cannot be replayed so keeps the value that it had in the plain run.
    """
    shadow = Shadow(tape, trace, tolerance, {})
    resync.align(shadow, patient=False)
    replayed = Replay(shadow.given).get_all(tape.outputs)
    outputs = []
    for recorded, tensor in zip(tape.results, replayed, strict=True):
        outputs.append(recorded if tensor is None else sampling.plain(tensor))
    return outputs


def _alignment_past_sizes(followed: steering.Followed) -> Alignment:
    """Return the alignment in which a fault that changed a size is the cause of all that the size spoiled."""
    shadow = followed.shadow
    causes = []
    for cause in causes_of(shadow):
        changed_a_size = not followed.deciding.isdisjoint(cause.values)
        if changed_a_size:
            for value in followed.spoiled:
                cause = cause.with_twin(Cause(cause.finding, shadow, value))
        causes.append(cause)
    return Alignment(shadow, tuple(causes), (*followed.gaps, *_unreplayed_steps(shadow)))


def _unreplayed_steps(shadow: Shadow) -> tuple[Gap, ...]:
    """Return a gap for each step that refused the candidate's values, unless a fault may be the reason."""
    if shadow.faults:
        return ()
    gaps = []
    for step, error in shadow.unreplayed.items():
        place = f"{step.op} in {step.site.module or 'the model'}"
        gaps.append(Gap(place, f"given the other side's values, PyTorch raised {error}"))
    return tuple(gaps)
