"""The phrases that the terminal, the page and JUnit share."""

from __future__ import annotations

import math

from graphcheck.results import Cost, Finding, Metric, Output, Scored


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
