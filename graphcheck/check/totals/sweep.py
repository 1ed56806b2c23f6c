"""Joins the results of several providers."""

from __future__ import annotations

import dataclasses
from typing import Any

from graphcheck.precision import POLICIES, coarsest
from graphcheck.results import Comparison, Finding


def joined(results: dict[str, Comparison]) -> Comparison:
    """A fault that all of them show is one finding. One that could not run makes the whole an error."""
    ran = {name: result for name, result in results.items() if result.verdict != "error"}
    base = next((result for result in ran.values() if result.findings), next(iter((ran or results).values())))
    findings: dict[object, Finding] = {}
    layers = list(base.layers)
    for result, finding in [(each, finding) for each in ran.values() for finding in each.findings]:
        own = finding.provider if finding.stage in ("kernel", "runtime-optimizer", None) else None
        if (key := (finding.modules[0], finding.source, own)) in findings:
            continue
        if result is not base and finding.layer is not None:
            layers.append(result.layers[finding.layer])
            finding = dataclasses.replace(finding, layer=len(layers) - 1)
        findings[key] = finding
    return dataclasses.replace(
        base,
        verdict=max((result.verdict for result in results.values()), key=("pass", "mismatch", "error").index),
        precision=coarsest(*(POLICIES[result.precision] for result in ran.values())).name,
        findings=list(findings.values()),
        layers=layers,
        outputs=[output for result in ran.values() for output in result.outputs],
        metrics=[metric for result in ran.values() for metric in result.metrics],
        providers={
            name: r.providers.get(name, max(r.providers.values(), default=0)) for name, r in ran.items()
        },
        notices=list(dict.fromkeys(notice for result in ran.values() for notice in result.notices)),
        gaps=list(dict.fromkeys(gap for result in ran.values() for gap in result.gaps)),
        budget=max((result.budget for result in ran.values() if result.budget is not None), default=None),
        error="\n".join(result.error for result in results.values() if result.error) or None,
        sweep=[_row(name, result) for name, result in results.items()],
    )


def _row(provider: str, result: Comparison) -> dict[str, Any]:
    row = {"provider": provider, "verdict": result.verdict, "precision": result.precision}
    return row | {"findings": len(result.findings), "nodes": result.providers, "error": result.error}
