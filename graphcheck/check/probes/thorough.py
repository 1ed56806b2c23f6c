"""All the probes of `--probe`: changes that suit any model, and those that its ops and its code suggest."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import torch

from graphcheck.check.probes import whole_inputs
from graphcheck.check.probes.aiming import aimed_probes
from graphcheck.check.probes.allowance import MOST_WORK, Allowance, price_of_probe, work_of
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.check.probes.sizes import sweep
from graphcheck.reference.model import Case
from graphcheck.reference.tape import Tape

_FEWEST_PROBES = 8  # however large the model is
_MOST_PROBES = 128  # however small it is
_LAYERED = 4  # at low precision the layers of every probe are compared, which costs so many times more


def cases(runner: ProbeRunner, *, low_precision: bool, notices: list[str] | None = None) -> Iterator[Case]:
    """Yield a case for each probe that changes the first sample, and that the reference itself accepts.

    `notices` gets a line if some probes were left out for their cost.
    """
    tape = runner.first.tape
    generator = torch.Generator().manual_seed(runner.reference.seed)
    for_sizes = _allowance(tape, low_precision=low_precision)
    for_values = _allowance(tape, low_precision=low_precision)

    groups = sweep.groups_of(runner)
    probes = itertools.chain(
        sweep.usual_probes(groups, runner, generator),
        whole_inputs.probes(tape, generator),
        sweep.landmark_probes(groups, runner, for_sizes, generator),
        aimed_probes.probes(runner, for_values, generator, in_range=low_precision),
    )
    for probe in probes:
        case = runner.run_once(probe)
        if case is not None:
            out_of_range = low_precision and not probe.in_range
            yield dataclasses.replace(case, degenerate=case.degenerate or out_of_range)

    left_out = for_sizes.cut + for_values.cut + runner.endless_runs
    if notices is not None and left_out:
        notices.append(f"{left_out} more probes were left out, to bound the time.")


def _allowance(tape: Tape, *, low_precision: bool) -> Allowance:
    """Return what one family of derived probes may cost."""
    work = max(MOST_WORK, _FEWEST_PROBES * price_of_probe(work_of(tape.steps)))
    if low_precision:
        return Allowance(work=work // _LAYERED, probes=_MOST_PROBES // _LAYERED)
    return Allowance(work=work, probes=_MOST_PROBES)
