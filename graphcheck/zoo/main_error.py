"""The one error that stands for a job in the index of a zoo."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from graphcheck.report import wording
from graphcheck.zoo import baseline
from graphcheck.zoo.changes import ZooRow


class MainError(NamedTuple):
    """An error, and what it is the error of."""

    size: str
    of: str


def main_error(row: ZooRow) -> MainError | None:
    """Return the error of what regressed or is wrong; where nothing is, that of the worst layer."""
    summary = row.summary
    findings = row.worse_findings or summary["findings"]
    if findings:
        gravest = min(findings, key=lambda each: (each["severity"] != "error", each["kind"] == "budget"))
        return _of_finding(gravest, summary)
    wrong = [output for output in summary["outputs"] if not output["passed"]]
    if wrong:
        worst = max(wrong, key=lambda output: float(output["error"]))
        return MainError(_size(worst), f"in {worst['name']}")
    if summary["worst_layer"]:
        return MainError(wording.scientific(summary["worst_layer"]["error"]), "within its limit")
    return None


def _of_finding(finding: Mapping[str, Any], summary: Mapping[str, Any]) -> MainError:
    for metric in baseline.unmet_metrics(summary).values():
        if finding["kind"] == "budget" and finding["error"] == metric["value"]:  # which is no error
            return MainError(f"{metric['name']} {float(metric['value']):.4g}", "misses its bound")
    module = next(iter(finding["modules"]), "") or wording.MODEL_IN_WORDS
    return MainError(_size(finding), f"in {module}")


def _size(wrong: Mapping[str, Any]) -> str:
    """Spell the error of a finding or an output; by its kind, where a number would say nothing."""
    if wrong["kind"] in ("shape", "dtype", "interface"):
        return f"wrong {wrong['kind']}"
    if wrong["kind"] == "nonfinite" or not math.isfinite(float(wrong["error"])):
        return "not finite"
    return wording.scientific(wrong["error"])
