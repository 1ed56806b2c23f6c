"""`fix`, from the model to the written file: compare, search, prove, write."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
import time
from pathlib import Path

from graphcheck import progress
from graphcheck.candidates.onnx.folder import Files
from graphcheck.errors import InputError
from graphcheck.export.patches import exporter_tables_kept
from graphcheck.loading.subject import Subject
from graphcheck.options import Options
from graphcheck.pipeline import Diagnosis, Job
from graphcheck.repair import writing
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
        job = Job.of(subject, options, workers, Path(folder), "stages")
        first = _diagnosed(job, out)
        source = first.examined[0].onnx.source
        given = None if source.exported else source.graph.path
        shop = Workshop(job, first, time.monotonic() + seconds)
        repaired, repair = _searched(shop, seconds)
        repair = dataclasses.replace(repair, tried=shop.tried, advice=list(dict.fromkeys(shop.advice)))
        if repaired is None:
            verdict = "error" if first.comparison.verdict == "error" else "mismatch"
            return dataclasses.replace(first.comparison, verdict=verdict, repair=repair)
        progress.step(f"writing {out}")
        writing.write(repaired.path, out, given)
        after = repair.after and dataclasses.replace(repair.after, bytes=writing.size_of(out))
        repair = dataclasses.replace(repair, written=str(out), after=after)
        return dataclasses.replace(
            repaired.comparison, against=str(out), changes=repaired.changes, repair=repair
        )


def _diagnosed(job: Job, out: Path) -> Diagnosis:
    """Compare on each provider, up to the first on which the file fails."""
    for files in job.candidates(None, None).values():
        assert isinstance(files, Files)
        if len(files.parts) > 1:
            raise InputError(
                f"{job.options.onnx} holds a model in {len(files.parts)} files, and fix writes one.",
                "name the file of the finding with --onnx, and with --module the submodule that it holds.",
            )
        writing.check(out, None if files.step.source.exported else files.step.source.graph.path)
        if (found := job.against(files)).comparison.verdict != "pass":
            break
    return found


def _searched(shop: Workshop, seconds: float) -> tuple[Repaired | None, Repair]:
    proof, low = Proof(shop), lowering.Search.of(shop)
    try:
        repaired = _unchanged(shop, proof, low)
        mend = functools.cache(bugs.Search(shop, proof).run)
        # Lowering a file anew mends its bugs too, but for the runtime's.
        if not repaired and (
            not low or any(c.finding.stage == "runtime-optimizer" for c in shop.first.causes)
        ):
            repaired = low.accepted(mend()) if low else mend()
        if not repaired and low:
            located = any(cause.value for cause in shop.first.causes)
            repaired = low.run(proof) or low.accepted(mend() if located else None)
    except OutOfTime:
        repaired = None
        shop.advice.append(f"The search was stopped after {seconds:g} s; --time-limit gives it longer.")
    return repaired, low.report() if low else Repair(None)


def _unchanged(shop: Workshop, proof: Proof, low: lowering.Search | None) -> Repaired | None:
    if shop.first.comparison.verdict != "pass" or (low and not low.holds_as_given()):
        return None
    comparison = proof.everywhere(shop.first)
    if isinstance(comparison, Flaw):
        shop.note("the file as it is", comparison.said)
        shop.first = proof.at_defaults(shop.start.onnx) or shop.first
        return None
    return Repaired(shop.start.onnx.source.graph.path, comparison, [])
