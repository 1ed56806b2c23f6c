"""`fix`, from the model to the written file: compare, search, prove, write."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from graphcheck import progress
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.candidates.onnx.export.patches import exporter_tables_kept
from graphcheck.candidates.onnx.kind import OnnxKind
from graphcheck.errors import InputError
from graphcheck.graph import arithmetic
from graphcheck.interface.deployment import Deployment
from graphcheck.loading.subject import Subject
from graphcheck.options import Options
from graphcheck.pipeline import Diagnosis, Job
from graphcheck.repair import writing
from graphcheck.repair.bugs import advice
from graphcheck.repair.bugs import search as bugs
from graphcheck.repair.lowering import search as lowering
from graphcheck.repair.proof import Flaw, Proof
from graphcheck.repair.workshop import OutOfTime, Repaired, Workshop
from graphcheck.results import Comparison, Repair
from graphcheck.runtime.client import Workers


def fix(subject: Subject, options: Options, out: Path, seconds: float, workers: Workers) -> Comparison:
    """Write a file that passes, and return its report; or return the first file's, with what was tried."""
    with (
        tempfile.TemporaryDirectory(prefix="graphcheck-", ignore_cleanup_errors=True) as folder,
        exporter_tables_kept(),
    ):
        job = Job.of(subject, options, OnnxKind(options, workers), Path(folder), "stages")
        files = _files(job, out)
        source, compare = files[0].step.source, functools.cache(functools.partial(_diagnosed, job, files))
        given = None if source.exported else source.graph.path
        shop = Workshop(job, _opening(job, files[0], compare), time.monotonic() + seconds, out.name)
        repaired, repair = _searched(shop, compare, seconds)
        repair = dataclasses.replace(repair, tried=shop.tried, advice=list(dict.fromkeys(shop.advice)))
        if repaired is None:
            first = compare().comparison if compare().comparison.verdict != "pass" else shop.first.comparison
            return dataclasses.replace(
                first, verdict=first.verdict.replace("pass", "mismatch"), repair=repair
            )
        progress.step(f"writing {out}")
        writing.write(repaired.path, out, given)
        after = repair.after and dataclasses.replace(repair.after, bytes=writing.size_of(out))
        first = shop.first.comparison
        findings = [dataclasses.replace(finding, layer=None) for finding in first.findings]
        repair = dataclasses.replace(
            repair, written=str(out), after=after, first_findings=findings, first_outputs=first.outputs
        )
        return dataclasses.replace(
            repaired.comparison, against=str(out), changes=repaired.changes, repair=repair
        )


def _files(job: Job, out: Path) -> list[Deployment[OnnxCandidate]]:
    """Return the file to repair, on each provider."""
    found = list(job.kind.open(job).values())
    if len(parts := found[0].parts) > 1:
        raise InputError(
            f"{job.options.onnx} holds a model in {len(parts)} files, and fix writes one.",
            "name the file of the finding with --onnx, and with --module the submodule that it holds.",
        )
    writing.check(out, None if parts[0].source.exported else parts[0].source.graph.path)
    return found


def _diagnosed(job: Job, files: list[Deployment[OnnxCandidate]]) -> Diagnosis:
    """Compare on each provider, up to the first on which the file fails."""
    for each in files:
        if (found := job.against(each)).comparison.verdict != "pass":
            break
    return found


def _opening(job: Job, files: Deployment[OnnxCandidate], compare: Callable[[], Diagnosis]) -> Diagnosis:
    """A low-precision file is compared on one sample at first, which mostly shows that it fails."""
    subject, graph = job.reference.subject, files.step.source.graph
    lowered = arithmetic.rounds_to_integers(graph) or arithmetic.float_policy(graph).lossy
    if not (lowered and files.step.source.foreign and len(job.options.ep) == 1):
        return compare()
    one = dataclasses.replace(subject, samples=subject.samples[:1], more=None, total=1)
    # If this passes, the whole comparison follows, with the quick probes.
    options = dataclasses.replace(job.options, probe=bool(job.options.probe))
    return dataclasses.replace(job, reference=job.reference.of(one), options=options).against(files)


def _searched(
    shop: Workshop, compare: Callable[[], Diagnosis], seconds: float
) -> tuple[Repaired | None, Repair]:
    low, known = lowering.LoweringSearch.of(shop), shop.first.comparison
    fails = known.verdict == "mismatch" and all(metric.passed for metric in known.metrics)
    # Only all samples show whether they differ in a number that the file has frozen.
    if not (low and fails) or shop.start.candidate.frozen:
        paused = shop.seconds_left
        shop.first = compare()
        shop.deadline = time.monotonic() + paused

    repaired = None
    try:
        proof = Proof(shop)
        repaired = _unchanged(shop, proof)
        if not repaired and shop.first.comparison.verdict != "error":  # with which nothing can be proved
            repaired = _mended(shop, proof, low)
    except OutOfTime:
        shop.advice.append(f"The search was stopped after {seconds:g} s; --time-limit gives it longer.")
    if repaired and not repaired.changes:
        shop.advice += advice.for_frozen_numbers(shop.start.candidate.frozen)
    return repaired, low.report() if low else Repair(None)


def _mended(shop: Workshop, proof: Proof, low: lowering.LoweringSearch | None) -> Repaired | None:
    search = bugs.BugSearch(shop, proof)
    if low is None or search.has_frozen_input():
        return search.run()

    # Lowering a file anew mends its bugs too, but for its names and the runtime's.
    findings = [cause.finding for cause in shop.first.causes]
    if any(finding.stage == "runtime-optimizer" or finding.kind == "interface" for finding in findings):
        return low.accepted(search.run()) or low.run(proof)
    repaired = low.run(proof)
    if repaired is None and any(cause.value for cause in shop.first.causes):
        return low.accepted(search.run())
    return repaired


def _unchanged(shop: Workshop, proof: Proof) -> Repaired | None:
    if shop.first.comparison.verdict != "pass":
        return None
    if shop.start.candidate.source.exported:
        # Whoever gets the file has no exporter's word on which input and output is which.
        as_a_file = shop.diagnose(shop.start.candidate)
        if as_a_file.comparison.verdict != "pass":
            shop.note("the export as it is", "it does not pass compare as a file of its own")
            shop.first = as_a_file
            return None
    comparison = proof.everywhere(shop.first)
    if isinstance(comparison, Flaw):
        shop.note("the file as it is", comparison.said)
        shop.first = proof.at_defaults(shop.start.candidate) or shop.first
        return None
    return Repaired(shop.start.candidate.source.graph.path, comparison, [])
