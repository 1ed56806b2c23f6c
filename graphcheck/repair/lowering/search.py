"""Finds the low-precision files that cost least and hold the budget.

There are two ways to them. `in_place/` rounds the given files' weights again, from the reference's, and keeps
all else. `tuning` makes a new file of the given one's kind from the float graph. Either is tuned on the
samples, by their outputs alone, and is then put to the proof, on all samples and on the probes. Each time
that it fails, it retreats to more precision.

The invariant: once the proofs begin, precision only grows, and by at least one upgrade each time. So the
search ends, at the latest when the float graph itself has failed.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from graphcheck import progress
from graphcheck.errors import ProviderError
from graphcheck.graph import arithmetic
from graphcheck.graph.file import Graph
from graphcheck.precision import FP16
from graphcheck.repair import fusions
from graphcheck.repair.lowering import figures, preparing
from graphcheck.repair.lowering.figures import MeasuredFiles
from graphcheck.repair.lowering.in_place.tuning import WeightTuner
from graphcheck.repair.lowering.in_place.workpiece import Workpiece
from graphcheck.repair.lowering.scoring import Score, Scorer
from graphcheck.repair.lowering.trials import Trials
from graphcheck.repair.lowering.tuners import Tuner
from graphcheck.repair.lowering.tuning import RecipeTuner
from graphcheck.repair.proof import Flaw, Proof
from graphcheck.repair.request import MEGABYTE
from graphcheck.repair.surgery import Unfit
from graphcheck.repair.workshop import Files, Repaired, Workshop, graphs_of, paths_of, worst_error
from graphcheck.report.wording import counted
from graphcheck.results import Change, Comparison, Finding, Repair

_ENOUGH_SAMPLES = 16  # with fewer, a new input is the worst of all more than once in sixteen
_FOR_STEPS = (
    "In a model that runs in steps, fix rounds only the weights of dynamic int8 and of int4 files again."
    " Repair an encoder by itself, with its file as --onnx and its name as --module; or convert the decoder"
    " again with the layers that cost most left in float."
)


def applies_to(shop: Workshop) -> bool:
    """Say whether the first files are the user's own, quantized or in fp16, and have a float reference."""
    sources = [file.source for file in shop.first.files.parts]
    if not sources[0].foreign:
        return False
    reference = shop.job.reference.graph
    if reference and (arithmetic.is_quantized(reference) or arithmetic.float_policy(reference).lossy):
        return False
    if not any(seen.tolerance.declared.lossy for seen in shop.first.examined):
        return False  # as under --precision fp32, or where the model itself quantizes
    return any(source.quantized or source.floats is FP16 for source in sources)


class _Way(NamedTuple):
    """One way to better files."""

    what: str
    tuner: Callable[[Trials], Tuner]


class LoweringSearch:
    """The search for one model's low-precision files, and the figures of its result."""

    def __init__(self, shop: Workshop) -> None:
        self._shop = shop
        # In the user's own session. The shop's first diagnosis may yet become one at the defaults.
        self._given = shop.first.files
        self._trials: Trials | None = None
        self._result: MeasuredFiles | None = None
        self._script_error: float | None = None
        shop.cpu_worker()  # so that it loads while the first file is compared

    def run(self, proof: Proof) -> Repaired | None:
        """Return files that are rounded better and are proved; None if there are none."""
        shop = self._shop
        for way in self._ways(proof):
            try:
                tuner = way.tuner(self._started_trials())
                tuner.tune()
                repaired = self._retreat_until_proved(tuner, proof)
            except (Unfit, ProviderError) as error:
                shop.note(way.what, error.cause)
                continue
            if repaired:
                return repaired
        return None

    def _started_trials(self) -> Trials:
        """Return the trials, for which the samples are read when they are first needed."""
        if self._trials is None:
            progress.step("reading the samples")
            self._trials = Trials(self._shop, self._given, Scorer(self._shop))
        return self._trials

    # The ways.

    def _ways(self, proof: Proof) -> Iterator[_Way]:
        """Yield the ways that suit the files, with that first which keeps most of what their maker chose."""
        shop = self._shop
        graphs = graphs_of(self._given)
        is_fp16 = shop.first_sample.tolerance.declared is FP16
        rounds_activations = shop.first_sample.tolerance.declared.grid and arithmetic.rounds_to_integers(
            graphs[0]
        )

        def anew(trials: Trials, *, from_the_file: bool) -> Tuner:
            probes = [probe for probe in proof.probes if not probe.degenerate]
            return RecipeTuner(trials, preparing.prepare(trials, probes, from_the_file=from_the_file))

        ways_anew = []
        if shop.script is None and (is_fp16 or rounds_activations):
            ways_anew.append(
                _Way("converting the float graph again", functools.partial(anew, from_the_file=False))
            )

        workpiece = Workpiece.of(shop, self._given)
        if workpiece is None:
            if fusions.fused_ops(graphs) and ways_anew:
                yield _Way(
                    "converting the file's own graph again", functools.partial(anew, from_the_file=True)
                )
            elif shop.script and _fails_by_its_precision(shop.first.comparison):
                shop.remedies.append(_FOR_STEPS)
            yield from ways_anew
            return

        in_place = _Way("rounding its weights again", functools.partial(WeightTuner, workpiece=workpiece))
        if workpiece.is_whole or fusions.fused_ops(graphs):
            yield from (in_place, *ways_anew)
        else:
            yield from (*ways_anew, in_place)

    # The proof.

    def _retreat_until_proved(self, tuner: Tuner, proof: Proof) -> Repaired | None:
        """Return the first files that are proved, as more and more is left precise."""
        shop = self._shop
        trials = self._started_trials()
        last_failure = None
        while True:
            trial = tuner.trial()
            graphs: list[Graph] = []
            findings: Sequence[Finding] = ()
            if trial.spare_bytes < 0:
                break
            if trial.score.overall.passed:
                what = f"the final check, with {tuner.state}"
                progress.step(what)
                files = trials.saved(tuner.build())
                outcome = self._prove(what, files, proof)
                if isinstance(outcome, Comparison):
                    self._advise_on(tuner, last_failure)
                    self._result = figures.measure(files, trial.score, trials)
                    return Repaired(files, outcome, self._with_measured_code(tuner, trial.score.overall))
                last_failure = shop.tried[-1].outcome
                graphs = graphs_of(files)
                findings = outcome.findings
                trials.discard(files)
            shop.check_time()
            if not tuner.retreat(graphs, findings):
                break

        if trial.spare_bytes < 0 or tuner.is_short_of_bytes:
            shop.remedies.append(self._on_max_size(trial.spare_bytes, trial.score.overall))
        return None

    def _prove(self, what: str, files: Files, proof: Proof) -> Comparison | Flaw:
        """Return the report of files that are proved; or else their flaw, which is noted as an attempt."""
        diagnosis = self._shop.diagnose(files)
        for seen in diagnosis.examined:
            if seen.refusal:  # no precision would change that
                raise Unfit(f"it does not run on {seen.case.label}, whatever its precision")
        outcome = proof.finish(diagnosis)
        if isinstance(outcome, Flaw):
            self._shop.note(what, outcome.why, worst_error(diagnosis.comparison))
        return outcome

    # What the report says.

    def _advise_on(self, tuner: Tuner, last_failure: str | None) -> None:
        advice = self._shop.advice
        scorer = self._started_trials().scorer
        sample_count = len(scorer.searched) + len(scorer.held_out)
        if sample_count < _ENOUGH_SAMPLES:
            advice.append(
                f"With {counted(sample_count, 'sample')}, other inputs may well exceed the budget."
                " Give a few dozen real ones with --inputs."
            )
        if tuner.is_all_float:
            advice.append("Nothing is left in low precision. A wider budget would keep some of it.")
        elif last_failure:
            advice.append(f"A file with more in low precision was within the budget, but {last_failure}.")

    def _on_max_size(self, spare_bytes: float, score: Score) -> str:
        """Return the remedy where the files may not grow as far as the budget needs."""
        limit = f"--max-size {self._shop.room.max_size:g}"
        if spare_bytes < 0:
            return (
                f"The smallest file that fix makes is {-spare_bytes / MEGABYTE:.2g} MB over {limit}."
                " Allow it more."
            )
        return (
            f"Within {limit}, an output still errs by {score.worst:.3g}."
            " Allow more megabytes, or more error with --max-error or a --metric bound."
        )

    def _with_measured_code(self, tuner: Tuner, score: Score) -> list[Change]:
        """Return the changes, with what their lines for the user's script reach; or else without them."""
        changes = tuner.changes()
        if not any(change.code for change in changes):
            return changes
        what = "the lines for your own script"
        progress.step(f"measuring {what}")
        trials = self._started_trials()
        try:
            with trials.trying(tuner.as_scripted()) as files:
                scripted = trials.scorer.on_all(files).overall
                megabytes = self._shop.room.destination.size(paths_of(files)) / MEGABYTE
        except (Unfit, ProviderError) as error:
            self._shop.note(what, f"they are left out, as {error.cause}")
            return [dataclasses.replace(change, code=None) for change in changes]

        self._script_error = scripted.worst
        standing = "within the budget" if scripted.passed else scripted.shortfall
        remark = (
            f"# The lines of all changes together reach an error of {scripted.worst:.3g}"
            f" with {megabytes:.3g} MB. The written file has {score.worst:.3g}.\n"
            f"# A file from these lines alone is {standing}."
        )
        first = next(change for change in changes if change.code)
        remarked = dataclasses.replace(first, code=f"{first.code}\n{remark}")
        return [remarked if change is first else change for change in changes]

    def measure_result(self, files: Files) -> None:
        """Take the figures for the report from files that another search has repaired."""
        trials = self._started_trials()
        self._result = figures.measure(files, trials.scorer.on_all(files), trials)

    def report(self) -> Repair:
        """Return the figures of the given files and of the result; none if no file was scored."""
        if self._trials is None:
            return Repair(written=None)
        return Repair(
            written=None,
            before=figures.measure(self._given, self._trials.score_of_given, self._trials).figures,
            after=self._result.figures if self._result else None,
            in_float=self._result.products_in_float if self._result else [],
            held_out=len(self._trials.scorer.held_out),
            script_error=self._script_error,
        )


def _fails_by_its_precision(comparison: Comparison) -> bool:
    kinds = {finding.kind for finding in comparison.findings if finding.severity == "error"}
    return kinds <= {"budget", "precision", "nonfinite"}
