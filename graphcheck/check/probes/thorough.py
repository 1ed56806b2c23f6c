"""All the probes of `--probe`: changes that suit any model, and those that its ops and its code suggest."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import torch

from graphcheck.check.probes import general, sizes, values
from graphcheck.check.probes.probe import MOST_WORK, Allowance, work_of
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.reference.model import Case

_FEWEST_PROBES, _MOST_PROBES = 8, 128  # however large, and however small, the model is
_LAYERED = 4  # at low precision the layers of every probe are compared, which costs so many times more


def cases(runner: ProbeRunner, *, low_precision: bool, notices: list[str] | None = None) -> Iterator[Case]:
    """Yield a case for each probe that changes the first sample, and that the reference itself accepts.

    `notices` gets a line if some probes were left out for their cost.
    """
    generator, tape = torch.Generator().manual_seed(runner.reference.seed), runner.first.tape
    share = _LAYERED if low_precision else 1
    work = max(MOST_WORK, _FEWEST_PROBES * Allowance.price(work_of(tape.steps))) // share
    for_sizes = Allowance(work, _MOST_PROBES // share)
    for_values = Allowance(work, _MOST_PROBES // share)
    module = runner.reference.subject.module

    groups = sizes.groups(runner)
    for probe in itertools.chain(
        sizes.general(groups, runner, generator),
        general.probes(tape, generator),
        sizes.derived(groups, runner, for_sizes, generator),
        values.derived(tape, module, runner.candidate, for_values, generator, in_range=low_precision),
    ):
        if case := runner.run_once(probe):
            out_of_range = low_precision and not probe.in_range
            yield dataclasses.replace(case, degenerate=case.degenerate or out_of_range)

    left_out = for_sizes.cut + for_values.cut + runner.endless
    if notices is not None and left_out:
        notices.append(f"{left_out} more probes were left out, to bound the time.")
