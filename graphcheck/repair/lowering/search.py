"""Finds the lowering that keeps most work low and holds the budget.

The given file is not patched, as its weights are rounded already. A new one of its kind is made from the
float graph, and tuned on some of the samples, by their outputs alone. That file is then put to the proof, on
all samples and on the probes. Each time that it fails, more nodes go back to float.

The invariant: once the proofs begin, the nodes in float only grow, and by at least one each time. So the
search ends, at the latest when the float graph itself has failed.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple

from graphcheck import progress
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.errors import ProviderError
from graphcheck.graph import arithmetic
from graphcheck.precision import FP16
from graphcheck.repair.lowering import changes, figures, preparing, retreat
from graphcheck.repair.lowering.figures import MeasuredFile
from graphcheck.repair.lowering.ranking import nodes_of
from graphcheck.repair.lowering.recipes import Lowering
from graphcheck.repair.lowering.scoring import Scorer, SplitScore
from graphcheck.repair.lowering.tuning import RecipeTuner
from graphcheck.repair.proof import Flaw, Proof
from graphcheck.repair.surgery import Unfit
from graphcheck.repair.workshop import Repaired, Workshop, discard, worst_error
from graphcheck.report.wording import counted
from graphcheck.results import Comparison, Repair

_ENOUGH_SAMPLES = 16  # with fewer, a new input is the worst of all more than once in sixteen


def applies_to(shop: Workshop) -> bool:
    """Say whether the first file is the user's own, is in int8 or fp16, and has a float reference."""
    first_sample = shop.first_sample
    source = first_sample.candidate.source
    runs_in_steps = first_sample.case.step is not None
    if runs_in_steps or not source.foreign:
        return False

    reference = shop.job.reference.graph
    if reference and (arithmetic.is_quantized(reference) or arithmetic.float_policy(reference).lossy):
        return False

    declared = first_sample.tolerance.declared
    return declared is FP16 or bool(declared.grid and arithmetic.rounds_to_integers(source.graph))


class _Proved(NamedTuple):
    """A file that passed its proof."""

    score: SplitScore
    comparison: Comparison


class _Disproved(NamedTuple):
    """A file that failed its proof."""

    why: str
    error: float | None  # of its worst output
    blamed: set[str]  # the nodes that its findings point to


class LoweringSearch:
    """The search for one int8 or fp16 file, and the figures of its result."""

    def __init__(self, shop: Workshop) -> None:
        self._shop = shop
        # In the user's own session. The shop's first diagnosis may yet become one at the defaults.
        self._given = shop.first_sample.candidate
        self._result: MeasuredFile | None = None
        shop.cpu_worker()  # so that it loads while the first file is compared

    @functools.cached_property
    def _scorer(self) -> Scorer:
        progress.step("reading the samples")
        return Scorer(self._shop)

    def run(self, proof: Proof) -> Repaired | None:
        """Return a file that was lowered anew and is proved; None if there is none."""
        shop = self._shop
        sample_count = len(self._scorer.searched) + len(self._scorer.held_out)
        if sample_count < _ENOUGH_SAMPLES:
            shop.advice.append(
                f"With {counted(sample_count, 'sample')}, other inputs may well exceed the budget."
                " Give a few dozen real ones with --inputs."
            )

        try:
            probes = [probe for probe in proof.probes if not probe.degenerate]
            prepared = preparing.prepare(shop, self._given, self._scorer, probes)
            tuner = RecipeTuner(shop, self._given, self._scorer, prepared)
            tuner.tune()
            return self._retreat_until_proved(prepared.lowering, tuner, proof)
        except (Unfit, ProviderError) as error:
            shop.note("lowering the float graph anew", error.cause)
            return None

    # The proof.

    def _retreat_until_proved(self, lowering: Lowering, tuner: RecipeTuner, proof: Proof) -> Repaired | None:
        """Return the first file that is proved, as more and more nodes are left in float."""
        shop = self._shop
        last_failure = None
        while True:
            in_float = nodes_of(tuner.floats)
            what = f"the proof, with {len(in_float)} of {len(tuner.recipe.roundings)} nodes in float"
            progress.step(what)
            candidate = shop.candidate(tuner.build(), self._given)
            outcome = self._prove(candidate, proof)
            if isinstance(outcome, _Proved):
                break

            shop.note(what, outcome.why, outcome.error)
            last_failure = shop.tried[-1]
            discard(candidate)
            shop.check_time()
            further_floats = retreat.next_to_float(tuner.still_low(), outcome.blamed)
            if not further_floats:
                return None
            tuner.floats += further_floats

        self._result = self._measure(candidate, outcome.score)
        if tuner.recipe.is_all_float(in_float):
            shop.advice.append("Nothing is left in low precision. A wider budget would keep some of it.")
        elif last_failure:
            shop.advice.append(f"With less in float, the proof failed: {last_failure.outcome}.")
        listed = changes.list_changes(shop, lowering, tuner.recipe, tuner.floats)
        return Repaired(candidate.source.graph.path, outcome.comparison, listed)

    def _prove(self, candidate: OnnxCandidate, proof: Proof) -> _Proved | _Disproved:
        """Put a file to the proof. Its outputs are scored first, which is far quicker than a comparison."""
        score = self._scorer.score_all(candidate)
        if not score.passed:
            why = "it is over the budget"
            if score.searched.passed:
                why += " on a sample that was held out"
            return _Disproved(why, score.worst, blamed=set())

        diagnosis = self._shop.diagnose(candidate)
        for seen in diagnosis.examined:
            if seen.refusal:  # no node in float would change that
                discard(candidate)
                raise Unfit(f"the float graph does not run on {seen.case.label} either")

        outcome = proof.finish(diagnosis)
        if isinstance(outcome, Flaw):
            blamed = retreat.blamed_nodes(candidate.source.graph, outcome.findings)
            return _Disproved(outcome.why, worst_error(diagnosis.comparison), blamed)
        return _Proved(score, outcome)

    # The figures.

    def measure_result(self, path: Path) -> None:
        """Take the figures for the report from a file that another search has repaired."""
        candidate = self._shop.opened(path, self._given)
        self._result = self._measure(candidate, self._scorer.score_all(candidate))

    def report(self) -> Repair:
        """Return the figures of the given file and of the result; none if nothing was tried."""
        if not self._shop.tried:
            return Repair(written=None)
        given = self._measure(self._given, self._scorer.score_all(self._given))
        return Repair(
            written=None,
            before=given.figures,
            after=self._result.figures if self._result else None,
            in_float=self._result.products_in_float if self._result else [],
            held_out=len(self._scorer.held_out),
        )

    def _measure(self, candidate: OnnxCandidate, score: SplitScore) -> MeasuredFile:
        return figures.measure(candidate, score, self._shop, has_held_out=bool(self._scorer.held_out))
