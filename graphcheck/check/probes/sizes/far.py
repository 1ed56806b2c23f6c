"""The long size of the quick probes.

One that the model takes is enough, as it lies past every lower threshold too, however that is spelled.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from graphcheck.check.probes.allowance import Allowance, work_of
from graphcheck.check.probes.probe import Probe
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.check.probes.sizes.axes import Group, size_of
from graphcheck.check.probes.sizes.growth import BLOCKS, LONGEST, PAST_AND_AT, Growth
from graphcheck.check.probes.sizes.nearby import past_a_few_times
from graphcheck.check.probes.sizes.resizing import group_resized


def probes(
    group: Group,
    runner: ProbeRunner,
    allowance: Allowance,
    generator: torch.Generator,
    *,
    longest_unprompted: int,
) -> Iterator[Probe]:
    """Yield long sizes, and those by the numbers that the model holds, the largest affordable one first.

    Sizes that no number of the model's points to go up to `longest_unprompted`.
    """
    size = size_of(group, runner.first)
    work_of_double = 2 * work_of(runner.first.tape.steps)
    if not allowance.admits(work_of_double):
        return
    allowance.pay_for_search(work_of_double)
    double = runner.run(group_resized(group, 2 * size, runner, generator))
    if double is None:
        return

    growth = Growth(runner, double.tape, size=size, twin_size=2 * size)
    sizes = set(growth.sizes_by_landmarks(PAST_AND_AT))
    sizes.update(block + 1 for block in BLOCKS if block <= longest_unprompted)
    for new in sorted(sizes, reverse=True):
        is_far = past_a_few_times(size) < new <= LONGEST
        if is_far and allowance.admits(growth.work_at(new)):
            # It costs no work: the model refuses most sizes at once, and one that it takes is the last.
            allowance.pay_for_probe(run_work=0)
            yield group_resized(group, new, runner, generator)
