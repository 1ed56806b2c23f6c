"""Decides which of the model's inputs feeds which of a candidate's ports.

The candidate is fed as its users would feed it: by name, and else in order. If only another assignment gives
the model's values, that is a finding, and the check goes on with the assignment that works.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.search import resync, trial
from graphcheck.errors import InputError, ProviderCrash, ProviderError
from graphcheck.interface import assignments, converting, output_forms, pairing
from graphcheck.interface.assignments import Assignment
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.feeding import Feeding
from graphcheck.interface.output_forms import OutputForm
from graphcheck.interface.ports import Interface, Origin
from graphcheck.loading.subject import Subject
from graphcheck.options import Options
from graphcheck.precision import FP32, Tolerance
from graphcheck.reference.model import Case
from graphcheck.results import Gap
from graphcheck.tensors.metrics import difference
from graphcheck.verdict.excuses import TIGHT

_MOST_ALIGNED = 6  # assignments: every order of three inputs; each costs a shadow run
_CLEARLY_LATER = 2  # times as many agreeing results, which no chance pairing gives
_FAULT_WEIGHT = 4  # a wrong assignment spoils the few layers that read the inputs, and the rest still agree


@dataclass(frozen=True)
class Bound:
    """A candidate with its feeding settled, and what is wrong or unchecked about its interface."""

    candidate: Runnable
    causes: tuple[Cause, ...] = ()
    gaps: tuple[Gap, ...] = ()


def interface_fault(detail: str) -> Cause:
    """Return the cause for a fault of the interface that lies in no module."""
    return Cause(blame.finding_at([], "interface", math.inf, 0.0, detail))


def distinct_inputs(case: Case) -> int:
    """Count the inputs of a case that differ. Two that are equal cannot show which is which."""
    if len(case.inputs) <= 1:
        return 1
    return len({hash(array.tobytes()) for array in case.inputs.values()})


def bind(candidate: Runnable, case: Case, subject: Subject, options: Options) -> Bound:
    """Return the candidate with the feeding that holds for this case and all others."""
    bound = _with_inputs_bound(candidate, case, subject, options, forms={})
    interface = candidate.interface
    if not (interface.channels_last or interface.lacks_unit_axes):
        return bound

    observation = bound.candidate.observe(case)  # a refusal comes again when the case is checked
    feeding = bound.candidate.feeding
    may_be_moved = feeding.moves_channels or bool(feeding.hooked)
    forms = output_forms.settled(interface, observation.outputs, case.tape.results, inputs_moved=may_be_moved)
    observation.discard()
    if not forms:
        return bound

    # Only outputs that are read rightly can tell one assignment of the inputs from another.
    bound = _with_inputs_bound(candidate, case, subject, options, forms)
    feeding = bound.candidate.feeding
    moved = [name for name, form in forms.items() if form.channels_last]
    notices = [f"The file's {name} was read with its channels last." for name in moved]
    feeding = dataclasses.replace(feeding, notices=[*feeding.notices, *notices], output_forms=forms)
    return dataclasses.replace(bound, candidate=candidate.fed(feeding))


def _with_inputs_bound(
    candidate: Runnable, case: Case, subject: Subject, options: Options, forms: Mapping[str, OutputForm]
) -> Bound:
    candidate = candidate.fed(Feeding(output_forms=forms))
    interface = candidate.interface
    tolerance = candidate.arithmetic.tolerance(options, model_quantizes=case.quantizes)
    named = assignments.by_name(interface, case.inputs)

    # The honest assignments are those that need no name to be wrong.
    if interface.input_paths is not None:
        honest = [dict(interface.input_paths)]
        if interface.takes_any_call:  # Python's own rules bind its arguments
            return Bound(candidate.fed(Feeding(honest[0])))
        usual = honest[0] | named
        tried = honest
    else:
        converted = _converted(interface, case, tolerance, subject)
        if converted:
            return Bound(candidate.fed(converted))
        honest = assignments.required(interface, case.inputs)
        usual = honest[0]
        tried = list(honest)
        if named:
            against_names = assignments.required(interface, case.inputs, ignoring_names=True)
            tried += [assignment for assignment in against_names if assignment not in honest]

    best = usual if tried == [usual] else _best(candidate, case, tolerance, [usual, *tried], honest)
    if best != usual:
        cause = interface_fault(_what_moved(best, usual, named, interface)).but(sample=case.index)
        return Bound(candidate.fed(Feeding(best)), causes=(cause,))
    if best in honest:
        return Bound(candidate.fed(Feeding(best)))
    gap = Gap("the names of the inputs", "they contradict the export, and this sample does not show it")
    return Bound(candidate.fed(Feeding(honest[0])), gaps=(gap,))


def _what_moved(best: Assignment, usual: Assignment, named: Assignment, interface: Interface) -> str:
    moves = []
    for port, path in best.items():
        if path != usual.get(port):
            moves.append(f"the {interface.noun}'s {port} takes the model's {path}")
    if any(usual.get(port) == path and best.get(port) != path for port, path in named.items()):
        return f"the input names contradict the values: {', '.join(moves)}"
    return f"no names pair the inputs, and they agree only in another order: {', '.join(moves)}"


def _converted(interface: Interface, case: Case, tolerance: Tolerance, subject: Subject) -> Feeding | None:
    """Return the feeding of a candidate that takes other inputs than the model; None if it takes the same."""
    if not (subject.to_onnx_inputs and interface.origin is Origin.FOREIGN):
        if assignments.possible(interface, case.inputs):
            return None
        return converting.by_shapes(interface, case)

    feeding = converting.by_hook(interface, subject, case)
    if tolerance.budgeted or tolerance.fixed:  # such a limit has room for a rounded input
        return feeding
    for path, whole_numbers in converting.rounded(feeding, case).items():
        if _loses_values(case.inputs[path], whole_numbers):
            raise InputError(
                f"to_onnx_inputs rounds {path} of {case.label}, so the two sides get different values.",
                "give samples that it converts without loss, such as whole numbers / 255.",
            )
    return feeding


def _loses_values(array: np.ndarray, whole_numbers: np.ndarray) -> bool:
    """Say whether an input holds more distinct values than its whole numbers can stand for."""
    before = [np.unique(channel).size for channel in converting.channels(array)]
    after = [np.unique(channel).size for channel in converting.channels(whole_numbers)]
    return array.size == whole_numbers.size and len(before) == len(after) and sum(before) > sum(after)


def _best(
    candidate: Runnable, case: Case, tolerance: Tolerance, tried: list[Assignment], honest: list[Assignment]
) -> Assignment:
    """Return the assignment that gives the model's values. The first is the usual one, and wins a tie."""
    acceptable = max(tolerance.budget or 0.0, TIGHT)
    usual_is_the_only_honest = honest == tried[:1]
    good_enough = acceptable if tolerance.budgeted and usual_is_the_only_honest else FP32.gate * TIGHT

    errors: list[float] = []
    for index, assignment in enumerate(tried):
        if assignment in tried[:index]:
            errors.append(errors[tried.index(assignment)])
        else:
            errors.append(_output_error(_assigned(candidate, assignment), case))
        if errors[-1] <= good_enough:
            break
    least = min(errors)
    if least <= acceptable:
        return tried[0] if errors[0] <= least * pairing.CLEARLY else tried[errors.index(least)]

    # A gross fault spoils the outputs of every assignment, but not its layers.
    running = [assignment for assignment in honest if errors[tried.index(assignment)] < math.inf]
    if len(running) < 2:
        return (running or honest)[0]

    traces = [_assigned(candidate, assignment).trace(case) for assignment in running[:_MOST_ALIGNED]]
    shadows = [None if trace is None else Shadow(case.tape, trace, tolerance, {}) for trace in traces]
    return running[_best_aligned(shadows)]


def _assigned(candidate: Runnable, assignment: Assignment) -> Runnable:
    return candidate.fed(dataclasses.replace(candidate.feeding, paths=assignment))


def _output_error(candidate: Runnable, case: Case) -> float:
    """Return the worst error of the outputs, and 1 at most; infinity if the candidate does not run so."""
    try:
        outputs = candidate.observe(case).required()
    except ProviderCrash:
        raise
    except (ProviderError, InputError):  # this assignment loses, and the chosen one is run again
        return math.inf

    errors = []
    for position, name in pairing.pair(case.tape, outputs, ordered=False).names.items():
        if case.tape.outputs[position].random:
            continue
        expected, actual = case.tape.results[position], outputs[name].read()
        if expected.size != actual.size:
            return 1.0
        found = difference(expected, actual)
        if found.nonfinite:
            return 1.0
        errors.append(found.l2)
    return min(max(errors, default=1.0), 1.0)


def _best_aligned(shadows: list[Shadow | None]) -> int:
    """Return the position of the alignment in which most layers agree; the first wins a tie.

    A wrong assignment fails in the first layers that read the inputs. A ruined file may have more faults
    with the right one, as more of it is then compared, but they begin later. So faults are searched for
    only where the first break comes about as late as in the best.
    """
    early = [_count_before_first_break(shadow) if shadow else 0 for shadow in shadows]
    rivals = {
        position: shadow
        for position, shadow in enumerate(shadows)
        if shadow and early[position] * _CLEARLY_LATER >= max(early)
    }
    if len(rivals) < 2:
        return min(rivals, default=0)

    def agreement(position: int) -> int:
        shadow = rivals[position]
        resync.align(shadow, patient=False)
        return sum(1 if row.verdict.passed else -_FAULT_WEIGHT for row in shadow.rows.values())

    return max(rivals, key=agreement)


def _count_before_first_break(shadow: Shadow) -> int:
    """Pair what agrees until the matching stalls, and count those of the results that depend on an input."""
    for progress in shadow.sweep(0):
        if progress.missed > trial.STALL:
            break
    return sum(value.dynamic and value.step is not None for value in shadow.rows)
