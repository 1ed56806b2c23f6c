"""Joins the reports of several providers into one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from graphcheck.precision import POLICIES, coarsest
from graphcheck.results import Comparison, Finding, Layer
from graphcheck.verdict.severity import errors_first

_BEST_TO_WORST = ("pass", "mismatch", "error")
_STAGES_OF_ONE_PROVIDER = ("kernel", "runtime-optimizer", "quantization", None)  # any other is in the file


def joined(results: dict[str, Comparison]) -> Comparison:
    """Return one report. A provider that could not run makes the whole an error."""
    ran = {name: result for name, result in results.items() if result.verdict != "error"}
    with_findings = [result for result in ran.values() if result.findings]
    base = [*with_findings, *ran.values(), *results.values()][0]  # whose layers are listed
    findings, layers = _findings_once(base, ran.values())

    outputs, metrics, notices, gaps, budgets = [], [], [], [], []
    nodes = {}
    for name, result in ran.items():
        outputs += result.outputs
        metrics += result.metrics
        notices += result.notices
        gaps += result.gaps
        nodes[name] = result.providers.get(name, max(result.providers.values(), default=0))
        if result.budget is not None:
            budgets.append(result.budget)

    return dataclasses.replace(
        base,
        verdict=max((result.verdict for result in results.values()), key=_BEST_TO_WORST.index),
        precision=coarsest(*(POLICIES[result.precision] for result in ran.values())).name,
        findings=findings,
        layers=layers,
        outputs=outputs,
        metrics=metrics,
        providers=nodes,
        notices=list(dict.fromkeys(notices)),
        gaps=list(dict.fromkeys(gaps)),
        budget=max(budgets, default=None),
        error="\n".join(result.error for result in results.values() if result.error) or None,
        sweep=[_row(name, result) for name, result in results.items()],
    )


def _findings_once(base: Comparison, results: Iterable[Comparison]) -> tuple[list[Finding], list[Layer]]:
    """Return the findings, with each fault once and at its gravest, and the layers that they point to."""
    findings: dict[object, Finding] = {}
    layers = list(base.layers)
    for result in results:
        for finding in result.findings:
            provider = finding.provider if finding.stage in _STAGES_OF_ONE_PROVIDER else None
            fault = finding.modules[0], finding.source, provider
            known = findings.get(fault)
            is_graver = known is not None and (known.severity, finding.severity) == ("warning", "error")
            if known is not None and not is_graver:
                continue
            if result is not base and finding.layer is not None:
                layers.append(result.layers[finding.layer])
                finding = dataclasses.replace(finding, layer=len(layers) - 1)
            findings[fault] = finding
    return errors_first(findings.values()), layers


def _row(provider: str, result: Comparison) -> dict[str, Any]:
    return {
        "provider": provider,
        "verdict": result.verdict,
        "precision": result.precision,
        "findings": len(result.findings),
        "nodes": result.providers,
        "error": result.error,
    }
