"""Gathers examinations into the one result that reports show."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import platform
import sys
from typing import TYPE_CHECKING

import onnx
import torch

from graphcheck._version import __version__
from graphcheck.align import kinds, limits
from graphcheck.align.alignment import Alignment
from graphcheck.align.tape import Tape
from graphcheck.examine.merging import verdict
from graphcheck.examine.run import Run
from graphcheck.loading.subject import Subject
from graphcheck.options import Options
from graphcheck.results import Comparison, Coverage, Finding, Layer

if TYPE_CHECKING:
    from graphcheck.dumps.dump import Dump
    from graphcheck.examine.dumped import Examined

_LOW_COVERAGE = 0.5


def of_runs(subject: Subject, runs: list[Run], findings: list[Finding], options: Options) -> Comparison:
    """Summarize the samples and probes of one provider."""
    first, worker = runs[0], runs[0].target.worker
    samples = [run for run in runs if run.case.probe is None]
    outputs = [dataclasses.replace(o, provider=worker.name) for run in samples for o in run.outputs.values()]
    # The layers are those of the first sample that shows a fault.
    shown = next((run for run in samples if run.causes), first).alignment
    notices = [*subject.notices, *first.candidate.notices, *worker.notices, *_about(subject, first.case.tape)]
    notices += [notice for run in samples for notice in run.notices][:8]
    if len(runs) > len(samples):
        notices.append(f"{len(runs) - len(samples)} probes ran.")
    placement = first.target.placement
    if elsewhere := sum(count for name, count in placement.items() if name != worker.name):
        notices.append(
            f"{worker.name} left {elsewhere} of {sum(placement.values())} nodes to another provider."
        )
    failed = first.shallow and not all(output.passed for output in outputs)
    exported = first.candidate.exported
    return Comparison(
        "mismatch" if failed else verdict(findings, strict=options.strict),
        _precision(first.tolerance.precision, first.case.tape),
        findings,
        _layers(shown, options, worker.name if len(placement) == 1 else None),
        outputs,
        shown.coverage if shown else Coverage(),
        placement,
        environment(worker.version, exported is not None and exported.exporter == "dynamo"),
        subject.name,
        first.candidate.label,
        list(dict.fromkeys([*notices, *_about_coverage(shown)])),
        cached=exported is not None and exported.cached,
    )


def of_dump(
    subject: Subject, examined: Examined, findings: list[Finding], dump: Dump, options: Options
) -> Comparison:
    """Summarize a dump."""
    alignment = examined.alignment
    layers = _layers(alignment, options, None)
    notices = [*subject.notices, *dump.notices, *examined.notices, *_about(subject, examined.case.tape)]
    return Comparison(
        verdict(findings, strict=options.strict),
        _precision(examined.tolerance.precision, examined.case.tape),
        findings,
        layers,
        examined.outputs,
        alignment.coverage,
        environment=environment(None, False),
        model=subject.name,
        against=str(options.dump),
        notices=[*notices, *_about_coverage(alignment)],
    )


def of_sweep(results: dict[str, Comparison]) -> Comparison:
    """Join several providers' results. A fault that all of them show is one finding."""
    ran = [result for result in results.values() if result.verdict != "error"]
    findings: dict[object, Finding] = {}
    for finding in (finding for result in ran for finding in result.findings):
        own = finding.provider if finding.stage in ("kernel", "runtime-optimizer", None) else None
        findings.setdefault((finding.modules[0], finding.source, own), finding)
    errors = [result.error for result in results.values() if result.error]
    rows = [
        {
            "provider": name,
            "verdict": r.verdict,
            "precision": r.precision,
            "findings": len(r.findings),
            "nodes": r.providers,
            "error": r.error,
        }
        for name, r in results.items()
    ]
    base = next((result for result in ran if result.findings), next(iter(ran or results.values())))
    return dataclasses.replace(
        base,
        verdict="error" if errors else "mismatch" if any(r.verdict == "mismatch" for r in ran) else "pass",
        precision=limits.coarsest("fp32", *(result.precision for result in ran)),
        findings=list(findings.values()),
        outputs=[output for result in ran for output in result.outputs],
        providers={
            name: result.providers.get(name, max(result.providers.values(), default=0))
            for name, result in results.items()
            if result in ran
        },
        notices=list(dict.fromkeys(notice for result in ran for notice in result.notices)),
        error="\n".join(errors) or None,
        sweep=rows,
    )


def environment(runtime: str | None, dynamo: bool) -> dict[str, str]:
    """Return the versions that a result depends on."""
    versions = {
        "graphcheck": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    versions["onnx"] = onnx.__version__
    if dynamo:
        versions["onnxscript"] = importlib.metadata.version("onnxscript")
    if runtime:
        versions["onnxruntime"] = runtime
    return versions | {
        name: str(sys.modules[name].__version__)
        for name in ("transformers", "timm", "torchvision")
        if name in sys.modules
    }


def _layers(alignment: Alignment | None, options: Options, provider: str | None) -> list[Layer]:
    layers = alignment.layers(pictures=options.pictures) if alignment else []
    return [layer if layer.provider else dataclasses.replace(layer, provider=provider) for layer in layers]


def _precision(accepted: str, tape: Tape) -> str:
    """A model whose own products are in half precision is reported so."""
    steps = [step for step in tape.steps if kinds.is_product(step.name)] or tape.steps
    low = [step for step in steps if limits.precision_of([step]) != "fp32"]
    return limits.coarsest(accepted, limits.precision_of(low) if 2 * len(low) > len(steps) else "fp32")


def _about(subject: Subject, tape: Tape) -> list[str]:
    notices = []
    modules = subject.module.modules() if subject.module is not None else ()
    if any(isinstance(module, torch.nn.MultiheadAttention) for module in modules):
        notices.append(
            "torch's attention fast path was off; with it, padded positions differ from any export."
        )
    if any(value.random for value in tape.outputs):
        notices.append(
            "The model draws random numbers: they were compared by distribution, later layers exactly."
        )
    return notices


def _about_coverage(alignment: Alignment | None) -> list[str]:
    coverage = alignment.coverage if alignment else Coverage()
    if coverage.aligned >= _LOW_COVERAGE * coverage.total:
        return []
    return [
        f"Low coverage: only {coverage.aligned} of {coverage.total} results found a partner. "
        "A fault among the others is placed less exactly, or missed if no output shows it."
    ]
