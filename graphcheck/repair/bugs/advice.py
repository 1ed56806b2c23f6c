"""Says what the user can change, in the model or in its export, where a file is not the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from graphcheck.interface.feeding import Misfit
from graphcheck.reference.model import Case
from graphcheck.reference.tape import Site
from graphcheck.repair.bugs import source_lines
from graphcheck.repair.bugs.fault import SOURCE_STAGES, Fault

_FOR_PORTS = (
    "The file's inputs or outputs are not the model's, and no exchange of names mends that. Export the model "
    "again with all of them, in its own order."
)
_FOR_STATE = (
    "The model keeps state between calls, which no graph can. Let forward take that state as an argument and "
    "return the new one, export again, and name the pair in STATE."
)


def for_frozen_numbers(numbers: Mapping[str, np.ndarray]) -> list[str]:
    """Return how the Python numbers of a file that passes can become its inputs."""
    return [
        f"The file holds only for {path} = {value}. For fix to make {path} an input, give samples that "
        "differ in it, or --strict."
        for path, value in numbers.items()
    ]


def after_repair(fault: Fault, others: Sequence[Case]) -> list[str]:
    """Return what the user must know of a repair, and what keeps the next export from being wrong again."""
    if fault.cause.frozen:
        paths = fault.cause.frozen
        return [f"The file has a new input, {path}, which each call must feed." for path in paths]
    if fault.sound and fault.finding.stage in SOURCE_STAGES:
        return _lines_that_freeze_sizes(fault)
    if fault.finding.stage == "capture":
        return without_repair(fault, others)
    return []


def without_repair(fault: Fault, others: Sequence[Case]) -> list[str]:
    """Return how the user can get rid of a fault. `others` show which lines run only on some inputs."""
    finding = fault.finding
    if fault.cause.frozen:
        return _for_frozen_inputs(fault)
    misfit = _misfit_of(fault)
    if misfit:
        return [f"{misfit.cause} fix keeps the sizes that a file declares: {misfit.next_step}"]
    if finding.kind == "interface" and not fault.seen.refusal:
        return [_FOR_PORTS]
    if finding.kind == "state":
        return [f"{finding.source}: {_FOR_STATE}" if finding.source else _FOR_STATE]
    if fault.is_over_budget and fault.seen.tolerance.budgeted:
        return []  # no fault of a layer, and so none of its source
    if finding.stage == "inputs":
        return [f"Let to_onnx_inputs compute what {fault.place} does."]
    if finding.stage not in SOURCE_STAGES:
        return []
    if fault.sound:
        return _lines_that_freeze_sizes(fault) or [_for_a_size_frozen_somewhere(fault)]
    return _for_frozen_control_flow(fault, others)


def _for_frozen_inputs(fault: Fault) -> list[str]:
    """Return how each frozen input can become one of the file's, and the lines that are in the way."""
    sentences = []
    for path in fault.cause.frozen:
        sentences.append(
            f"To make {path} an input, pass it to the export as a tensor, and let forward use it only in "
            "torch's own ops: no item(), float() or int(), and torch.where for an if. If the file is meant "
            f"for one value of it, give samples with that value and add --skip-input {path}."
        )
    return sentences + source_lines.that_freeze_values(_deciding_sites(fault), turns_vary=False)


def _misfit_of(fault: Fault) -> Misfit | None:
    """Return why the inputs that the file declares do not take the fault's sample, if they do not."""
    try:
        fault.seen.candidate.feeds(fault.seen.case)
    except Misfit as misfit:
        return misfit
    return None


def _lines_that_freeze_sizes(fault: Fault) -> list[str]:
    """Return the lines of the faulty module that turn a size into a number, a branch or a count of turns."""
    assert fault.sound
    return source_lines.that_freeze_sizes(
        first=_sites_in(fault.sound.case, [fault.module]), resized=_sites_in(fault.seen.case, [fault.module])
    )


def _for_a_size_frozen_somewhere(fault: Fault) -> str:
    """Return the advice on a frozen size whose line was not found."""
    assert fault.sound
    return (
        f"The file is right on {fault.sound.case.label}, and not at the sizes of {fault.seen.case.label}; "
        f"that shows at {fault.finding.source or fault.place}. Keep each size there an expression of "
        "x.shape, or export with that axis fixed."
    )


def _for_frozen_control_flow(fault: Fault, others: Sequence[Case]) -> list[str]:
    """Return the lines at which Python decides by a value, or that run only on some inputs."""
    cases = [fault.seen.case, *others]
    sites_by_case = [set(_sites_in(case, fault.finding.modules)) for case in cases]
    run_only_sometimes = set.union(*sites_by_case) - set.intersection(*sites_by_case)
    step_counts = {len(_sites_in(case, [fault.module])) for case in cases}
    turns_vary = len(step_counts) > 1

    suspects = _deciding_sites(fault) | run_only_sometimes
    lines = source_lines.that_freeze_values(suspects, turns_vary=turns_vary)
    if lines or fault.finding.stage != "capture":
        return lines

    # Capture is known to have frozen something, so every line that the modules ran is a suspect.
    lines = source_lines.that_freeze_values(sites_by_case[0], turns_vary=turns_vary)
    if lines:
        return lines
    source = fault.finding.source or fault.place
    return [f"{source} runs otherwise while it is exported. Let it take the same path as in eager mode."]


def _sites_in(case: Case, modules: Sequence[str]) -> list[Site]:
    """Return the site of each step that these modules ran themselves, in order."""
    return [step.site for step in case.tape.steps if step.site.module in modules]


def _deciding_sites(fault: Fault) -> set[Site]:
    return {step.site for step in fault.decisions}
