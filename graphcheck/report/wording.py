"""The phrases that the terminal, the page and JUnit share."""

from __future__ import annotations

import math
from collections.abc import Callable

from graphcheck.results import Attempt, Comparison, Cost, Figures, Finding, Metric, Output, Repair, Scored

STAGES = {
    "capture": "torch captured another program than the one that runs eagerly",
    "translation": "the exporter translated it to ONNX wrongly",
    "onnx-optimizer": "the exporter's optimizer broke it",
    "runtime-optimizer": "onnxruntime's graph optimizer broke it",
    "kernel": "the graph is right, and the provider computes it wrongly",
    "export": "the file itself is wrong",
}


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def error(finding: Finding) -> str:
    if finding.kind in ("shape", "dtype", "nonfinite") or not math.isfinite(finding.error):
        return finding.kind
    return f"{finding.error:.1e}, " + (f"limit {finding.limit:.1e}" if finding.limit else "must be exact")


def reason(finding: Finding) -> str:
    """Say in one line what was wrong, for the change that repairs it."""
    where = " ".join(filter(None, (finding.op, finding.source and f"at {finding.source}")))
    figure = finding.detail or (
        error(finding) if error(finding) == finding.kind else f"error {error(finding)}"
    )
    return ": ".join(filter(None, (where, figure))) + (f"; {STAGES[finding.stage]}" if finding.stage else "")


def outcome(report: Comparison) -> str:
    """Say what `fix` came to."""
    assert report.repair
    if not (written := report.repair.written):
        return "No repair passed, and nothing was written."
    if not report.changes:
        return f"The file passes already, and was written unchanged to {written}."
    return f"Wrote {written}, with {counted(len(report.changes), 'change')}."


def figures(repair: Repair, precision: str) -> list[tuple[str, str]]:
    """Return each figure of a low-precision file, before and after."""
    spellings: dict[str, Callable[[Figures], str | None]] = {
        "error": lambda of: f"{of.error:.3g}",
        "held out": lambda of: None if of.held_out is None else f"{of.held_out:.3g}",
        "low": lambda of: f"{of.low_share:.1%}",
        "size": lambda of: f"{of.bytes / 1e6:.3g} MB",
        "latency": lambda of: None if of.seconds is None else f"{of.seconds * 1e3:.3g} ms",
    }
    notes = {
        "error": "the worst output on the samples of the search"
        + ", with every result rounded" * (precision == "fp16"),
        "held out": f"the same on {counted(repair.held_out, 'sample')} held out of it",
        "low": "of the multiply-adds",
        "latency": "the first sample, on this machine",
    }
    files = [of for of in (repair.before, repair.after) if of]
    rows = ((label, " -> ".join(filter(None, map(spell, files)))) for label, spell in spellings.items())
    return [(label, text + f"  ({notes.get(label)})" * (label in notes)) for label, text in rows if text]


def attempt(tried: Attempt) -> str:
    return f"{tried.what}: {tried.outcome}" + (
        "" if tried.error is None else f" (output error {tried.error:.2g})"
    )


def occasion(shown: Finding | Output, *, always: bool = False) -> str:
    """Say where it shows, as in "sample 3 (cat.png), step 2, in decoder.onnx"; empty for the only sample."""
    sample = f"sample {shown.sample}" + f" ({shown.sample_name})" * bool(shown.sample_name)
    if isinstance(shown, Finding) and shown.probe:
        sample = f"probe '{shown.probe}'"
    elif not (always or shown.sample or shown.sample_name):
        sample = ""
    step = "" if shown.step is None else f"step {shown.step}" if shown.step else "the prompt (step 0)"
    return ", ".join(filter(None, (sample, step, shown.file and f"in {shown.file}")))


def bound(metric: Metric) -> str:
    return "" if metric.bound is None else f"at {'most' if metric.at_most else 'least'} {metric.bound:g}"


def measured(metric: Metric) -> str:
    """Say the value, and whether it meets its bound."""
    held = f"; {bound(metric)} is {'met' if metric.passed else 'NOT met'}" * (metric.bound is not None)
    return f"{metric.value:.6g} for {metric.output}, over {metric.rows} row{'s' * (metric.rows != 1)}{held}"


def below_the_mean(metric: Metric) -> list[Scored]:
    """Return those of the worst samples that are worse than the mean; the others may be perfect."""
    if all(scored.value == metric.value for scored in metric.worst):
        return []
    low, high = sorted((metric.worst[0].value, metric.value))
    return [scored for scored in metric.worst if not (scored.value < low or scored.value > high)]


def worst(metric: Metric) -> str:
    return ", ".join(f"{scored.name} ({scored.value:.4g})" for scored in below_the_mean(metric))


def layer(cost: Cost) -> str:
    return ", ".join(module or "(the model itself)" for module in cost.modules) or ", ".join(cost.nodes)


def effect(cost: Cost) -> str:
    return f"{cost.effect:.1e}" if math.isfinite(cost.effect) else "another shape, or not finite"


def costs(metric: Metric) -> str:
    """Name the layers that cost most, each with the output's error that it alone makes."""
    return "; ".join(f"{layer(cost)} ({effect(cost)})" for cost in metric.layers)


def is_unmet_bound(finding: Finding, metrics: list[Metric]) -> bool:
    """Such a finding's numbers are a metric's value and bound, and no error and limit."""
    return finding.kind == "budget" and any(not m.passed and m.bound == finding.limit for m in metrics)
