"""`fix`, from the model to the written file: compare, search, prove, write.

A file that passes is written as it is. A low-precision one that fails is rounded better, and any other has
its bugs repaired one by one. A model in several files is repaired and written as a whole.

The invariant: only a `Repaired` is written, and each of those has passed its proof. Without one, nothing is
written and the verdict is never a pass.
"""

from __future__ import annotations

import dataclasses
import functools
import time
from pathlib import Path

from graphcheck import disk, progress, time_limits
from graphcheck.candidates.onnx.export.patches import exporter_tables_kept
from graphcheck.candidates.onnx.kind import OnnxKind
from graphcheck.errors import TimedOut
from graphcheck.loading import mapping
from graphcheck.loading.subject import Subject
from graphcheck.options import Options
from graphcheck.pipeline import Job
from graphcheck.repair import fusions, next_step
from graphcheck.repair.bugs import advice
from graphcheck.repair.bugs.search import BugSearch
from graphcheck.repair.destinations import Room, destination_of
from graphcheck.repair.lowering import search as lowering_search
from graphcheck.repair.lowering.search import LoweringSearch
from graphcheck.repair.proof import Flaw, Proof
from graphcheck.repair.remembering import RememberingReference
from graphcheck.repair.request import FixRequest
from graphcheck.repair.workshop import (
    Checked,
    Files,
    OutOfTime,
    Repaired,
    Workshop,
    checked,
    graphs_of,
    paths_of,
)
from graphcheck.results import Comparison, Repair
from graphcheck.runtime import in_process
from graphcheck.runtime.client import Workers


def fix(subject: Subject, options: Options, request: FixRequest, workers: Workers) -> Comparison:
    """Write files that pass, and return their report; or return the first ones', with what was tried."""
    mapping.widen(subject.module)  # most repairs export a part of it
    with (
        disk.scratch_folder() as scratch,
        exporter_tables_kept(),
        in_process.with_custom_ops(options),
        request.limiting_runs(options),
    ):
        began = time.monotonic()
        job = Job.of(subject, options, OnnxKind(options, workers), scratch, "stages")
        reference = RememberingReference(job.reference.subject, options.seed, scratch)
        job = dataclasses.replace(job, reference=reference)
        first_file = _FirstFile(job)
        destination = destination_of(request, options.onnx, first_file.given_paths)
        destination.check()

        opening = first_file.opening_diagnosis()
        deadline = time.monotonic() + request.seconds
        shop = Workshop(job, opening, deadline, Room(destination, request.max_size))
        lowering = LoweringSearch(shop) if lowering_search.applies_to(shop) else None
        if lowering is None or not _opening_is_enough(shop):
            with shop.clock_stopped():
                shop.first = first_file.whole_diagnosis

        repaired = None
        last_moment = request.last_moment(time.monotonic() - began)
        try:
            with time_limits.until(last_moment):
                repaired = _search(shop, lowering)
        except (OutOfTime, TimedOut) as error:
            if isinstance(error, TimedOut) and error is not last_moment.error:  # one run passed its own limit
                raise
            shop.remedies.append(
                f"The search was stopped after {request.seconds:g} s; --time-limit gives it longer."
            )

        repair = lowering.report() if lowering else Repair(written=None)
        repair = dataclasses.replace(repair, tried=shop.tried)
        if repaired is None:
            return _report_of_failure(first_file, shop, repair, last_moment)
        progress.step(f"writing {request.out}")
        size = destination.write(paths_of(repaired.files))
        return _report_of_success(repaired, shop, repair, request.out, size)


class _FirstFile:
    """The files to repair, as they were given or exported, on each provider that the user named."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._deployments: list[Files] = list(job.kind.open(job).values())
        self._sources = [part.source for part in self._deployments[0].parts]

    @property
    def given_paths(self) -> list[Path]:
        """Where the user keeps them; none if the model was exported here."""
        return [source.graph.given for source in self._sources if not source.exported]

    @functools.cached_property
    def whole_diagnosis(self) -> Checked:
        """Their comparison on all samples: on the first provider on which they fail, or else on the last."""
        for files in self._deployments:
            diagnosis = checked(self._job, files)
            if diagnosis.comparison.verdict != "pass":
                break
        return diagnosis

    def opening_diagnosis(self) -> Checked:
        """Return the comparison to begin with.

        A low-precision file is compared on one sample at first, which mostly shows that it fails.
        """
        job = self._job
        is_low_precision = any(source.quantized or source.floats.lossy for source in self._sources)
        needs_all_samples = bool(job.options.metric)  # one sample has no rank, and may have no box
        is_one_given_file = self._sources[0].foreign and len(job.options.ep) == 1
        if needs_all_samples or not (is_low_precision and is_one_given_file):
            return self.whole_diagnosis

        subject = job.reference.subject
        one_sample = dataclasses.replace(subject, samples=subject.samples[:1], more=None, total=1)
        # The quick probes are left out. If this passes, the whole comparison follows, with them.
        options = dataclasses.replace(job.options, probe=bool(job.options.probe))
        short_job = dataclasses.replace(job, reference=job.reference.of(one_sample), options=options)
        return checked(short_job, self._deployments[0])


def _opening_is_enough(shop: Workshop) -> bool:
    """Say whether one sample has shown that a low-precision file fails, whatever the others would show."""
    comparison = shop.first.comparison
    if comparison.verdict != "mismatch":
        return False
    if not all(metric.passed for metric in comparison.metrics):
        return False  # a metric's bound is for all samples together
    # Only all samples show whether they differ in a number that the file has frozen.
    return not shop.first_sample.candidate.frozen


def _search(shop: Workshop, lowering: LoweringSearch | None) -> Repaired | None:
    """Return a file that is proved, with as few changes as the searches find."""
    proof = Proof(shop)
    repaired = _proved_unchanged(shop, proof)
    if repaired is None and shop.first.comparison.verdict != "error":  # after an error, nothing can be proved
        repaired = _proved_with_changes(shop, proof, lowering)
    excess = repaired and shop.room.objection_to(paths_of(repaired.files))
    if excess:
        shop.note("the file that passes", excess)
        shop.remedies.append(
            f"The file passes, but {excess}, and fix makes none smaller. Allow it more, or quantize further."
        )
        return None
    if repaired and not repaired.changes:
        shop.advice += advice.for_frozen_numbers(shop.first_sample.candidate.frozen)
    return repaired


def _proved_unchanged(shop: Workshop, proof: Proof) -> Repaired | None:
    """Return the first file, if it needs no repair.

    If it passes `compare` and fails the proof, the diagnosis that shows why becomes the shop's first.
    """
    if shop.first.comparison.verdict != "pass":
        return None
    files = shop.first.files
    if files.step.source.exported:
        # Whoever gets the file has no exporter's word on which input and output is which.
        as_a_file = shop.diagnose(files)
        if as_a_file.comparison.verdict != "pass":
            shop.note("the export as it is", "it does not pass compare as a file of its own")
            shop.first = as_a_file
            return None

    outcome = proof.on_every_provider(shop.first)
    if isinstance(outcome, Flaw):
        shop.note("the file as it is", outcome.why)
        shop.first = proof.at_defaults(files) or shop.first
        return None
    return Repaired(files, outcome, changes=[])


def _proved_with_changes(shop: Workshop, proof: Proof, lowering: LoweringSearch | None) -> Repaired | None:
    """Return the result of the first search that succeeds. The findings say which search goes first."""
    bugs = BugSearch(shop, proof)
    if lowering is None or bugs.has_frozen_input():
        return bugs.run()

    def without_bugs() -> Repaired | None:
        repaired = bugs.run()
        if repaired:
            lowering.measure_result(repaired.files)
        return repaired

    # Lowering a file anew mends its bugs too, except for wrong names and the runtime's own bugs.
    findings = [cause.finding for cause in shop.first.causes]
    if any(finding.stage == "runtime-optimizer" or finding.kind == "interface" for finding in findings):
        return without_bugs() or lowering.run(proof)

    repaired = lowering.run(proof)
    has_faulty_layer = any(cause.value for cause in shop.first.causes)
    if repaired is None and has_faulty_layer:
        return without_bugs()
    return repaired


def _report_of_failure(
    first_file: _FirstFile, shop: Workshop, repair: Repair, last_moment: time_limits.Deadline
) -> Comparison:
    """Return the first file's report, which is no pass even if only the proof found fault with it."""
    try:
        with time_limits.until(last_moment):
            comparison = first_file.whole_diagnosis.comparison
    except TimedOut as error:
        if error is not last_moment.error:
            raise
        comparison = shop.first.comparison
        shop.advice.append("This report is of the first sample alone, as the time was up.")
    if comparison.verdict == "pass":
        comparison = shop.first.comparison  # which may show what the proof found
    remedies = shop.remedies or next_step.after_failure(shop, comparison)
    repair = dataclasses.replace(repair, advice=list(dict.fromkeys([*remedies, *shop.advice])))
    verdict = "mismatch" if comparison.verdict == "pass" else comparison.verdict
    return dataclasses.replace(comparison, verdict=verdict, repair=repair)


def _report_of_success(
    repaired: Repaired, shop: Workshop, repair: Repair, out: Path, size: int
) -> Comparison:
    """Return the written file's report, with what was wrong with the first file."""
    after = repair.after and dataclasses.replace(repair.after, bytes=size)
    lost_fusions = fusions.remarks_on(graphs_of(shop.first.files), graphs_of(repaired.files))
    advice = list(dict.fromkeys([*shop.advice, *lost_fusions, *shop.room.destination.remarks]))
    first = shop.first.comparison
    # A finding's `layer` is a position among the first file's layers, which this report does not hold.
    first_findings = [dataclasses.replace(finding, layer=None) for finding in first.findings]
    repair = dataclasses.replace(
        repair,
        written=str(out),
        advice=advice,
        after=after,
        first_findings=first_findings,
        first_outputs=first.outputs,
    )
    return dataclasses.replace(repaired.comparison, against=str(out), changes=repaired.changes, repair=repair)
