"""Tries a move on other inputs than the one that showed its fault: it may be right on that alone."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence

from graphcheck.align.blame import Cause
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.layers import examine
from graphcheck.check.schedules import opening
from graphcheck.errors import InputError
from graphcheck.loading import trees
from graphcheck.reference.model import SHORT_LIST, Case
from graphcheck.repair.proof import Proof
from graphcheck.repair.workshop import Workshop, quietly
from graphcheck.results import Gap
from graphcheck.tensors.metrics import difference

# While another fault spoils every output, only the layers can tell, which costs too much on all inputs.
_MOST_BESIDE_FAULTS, _MOST_EXAMINED = 4, 24
_NUDGE = 1e-4  # far more than rounding moves an input, and far too little to move a smooth model's outputs


class Trials:
    """The samples, the first one's probes, and those of each sample that shows a fault."""

    def __init__(self, shop: Workshop, proof: Proof) -> None:
        self._shop, self._proof = shop, proof
        self._near: dict[Case, list[Case]] = {shop.start.case: []}

    @functools.cached_property
    def _samples(self) -> dict[Case, bool]:
        """With whether the first file is right on each."""
        reference, start = self._shop.job.reference, self._shop.start
        if start.case.step is not None:  # each step needs the cache of the one before; the proof runs them
            return {}
        cases = list(reference.cases)
        for item in itertools.islice(reference.others(), SHORT_LIST):
            if not isinstance(item, Gap):
                with contextlib.suppress(InputError):  # the comparison has named that sample as a gap
                    cases.append(opening.recorded(reference, start.candidate, *item))
        return {case: not self._proof.failure(case, start.candidate) for case in cases}

    def around(self, seen: Examination[OnnxCandidate]) -> list[Case]:
        """Return the inputs that healthy runtimes agree on, with the probes of one more sample."""
        if seen.case not in self._near:
            if seen.case.probe:  # the first sample's probes are near enough
                self._near[seen.case] = [seen.case]
            elif seen.refusal and not seen.refusal.is_traceable:  # nor would any probe of it reach the graph
                self._near[seen.case] = []
            else:
                with quietly():
                    self._near[seen.case] = [*self._proof.probes_of(seen)]
        near = itertools.chain.from_iterable(self._near.values())
        return [case for case in (*self._samples, *self._proof.probes, *near) if not case.degenerate]

    def flaw(self, seen: Examination[OnnxCandidate], repaired: Sequence[Cause]) -> str | None:
        """What was right must stay so, and no input may still show one of the `repaired` faults."""
        right = [case for case, passes in (self._samples | self._proof.probes).items() if passes]
        for case in sorted(right, key=_cost):
            self._shop.go_on()
            if flaw := self._proof.broken(seen.candidate, [case]):
                return f"it fails {flaw.said}, which was right before"
        others = sorted(
            {*self.around(seen)} - {*right, seen.case}, key=lambda case: (_cost(case), case.label)
        )
        most = _MOST_BESIDE_FAULTS if seen.causes else _MOST_EXAMINED
        failing = (
            found for case in others if (found := self._proof.failure(case, seen.candidate, closely=False))
        )
        for found in itertools.islice(failing, most):
            self._shop.go_on()
            errors = [
                cause for cause in examine(found).released().causes if cause.finding.severity == "error"
            ]
            same = any(_is_at(cause, other) for cause in errors for other in repaired)
            if same and not self._is_on_an_edge(found.case, seen.candidate):
                return f"it is right on {seen.case.label}, but not on {found.case.label}"
        return None

    def _is_on_an_edge(self, case: Case, candidate: OnnxCandidate) -> bool:
        """A probe aims at thresholds, where rounding decides the side. The file must be right on both."""
        try:
            sides = [self._nudged(case, factor) for factor in (1 - _NUDGE, 1 + _NUDGE)] if case.probe else []
        except InputError:  # so the model itself takes only one side
            return False
        if not sides or any(self._proof.failure(side, candidate) for side in sides):
            return False
        results = zip(*(side.tape.results for side in sides), strict=False)
        return any(a.shape != b.shape or difference(a, b).error > _NUDGE**0.5 for a, b in results)

    def _nudged(self, case: Case, factor: float) -> Case:
        sample = trees.map_tensors(lambda x: x * factor if x.is_floating_point() else x, case.sample)
        return dataclasses.replace(self._shop.job.reference.run(sample, case.index), probe=case.probe)


def _cost(case: Case) -> int:
    return sum(case.sizes)


def _is_at(cause: Cause, repaired: Cause) -> bool:
    """A frozen branch or number shows on whichever line follows it."""
    one, other = cause.finding, repaired.finding
    return one.modules[0] == other.modules[0] and (one.source == other.source or other.stage == "capture")
