"""Names the model's branches that no sample or probe took, where taking them would change an output.

An export freezes each `if` on a tensor's values as the sample had it. `decisions.py` looks for an input that
goes the other way. Where it finds none, the model is made to go that way on the sample itself.

The invariant: an assertion, a warning or a shortcut to the same result is no gap, as the forced run then
raises or gives the same outputs.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.outputs.gauge import Gauge
from graphcheck.precision import Tolerance
from graphcheck.reference import record
from graphcheck.reference.model import Case
from graphcheck.reference.tape import Site, span
from graphcheck.results import Gap


def untaken(runner: ProbeRunner, checked: Iterable[Case]) -> Iterator[Gap]:
    """Yield a gap for each of the first sample's branches that all cases took alike, if that matters."""
    answers: dict[Site, set[bool]] = collections.defaultdict(set)
    for case in checked:
        for site, given in case.tape.answers.items():
            answers[site] |= given

    tried_lines = set()  # equal blocks share their lines, and each try costs a run
    for site in runner.first.tape.answers:
        went_both_ways = len(answers[site]) == 2
        if went_both_ways or site.source in tried_lines or _is_frozen_on_purpose(runner, site):
            continue
        tried_lines.add(site.source)
        if _other_way_matters(runner, site):
            why = (
                f"at {site.source or 'one line'} it chooses by its input's values, and the first samples and "
                "all probes went the same way. An export may keep only that way, so give a sample that goes "
                "the other"
            )
            yield Gap(f"the other branch of {site.module or 'the model'}", why)


def _is_frozen_on_purpose(runner: ProbeRunner, site: Site) -> bool:
    """Say whether a choice rests only on inputs that the candidate does not take, which is judged apart."""
    tape = runner.first.tape
    _, roots = span(tape.asked[site], ())
    inputs = [value for value in tape.inputs if value in roots or value in tape.asked[site]]
    return bool(inputs) and all(value.name in runner.fixed for value in inputs)


def _other_way_matters(runner: ProbeRunner, site: Site) -> bool:
    """Say whether an output of the first sample changes if the model is made to go the other way there."""
    first, reference = runner.first, runner.reference
    try:
        forced = record.record(
            reference.subject, first.sample, reference.seed, most_steps=runner.most_steps, overruled=site
        )
    except Exception:  # that way is the model's refusal of an input, so it has no result to compare
        return False
    if len(forced.results) != len(first.tape.outputs):
        return True
    gauge = Gauge.of(first, Tolerance())
    for position, value in enumerate(first.tape.outputs):
        if not value.random and not gauge.measure(position, forced.results[position]).passed:
            return True
    return False
