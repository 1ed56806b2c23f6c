"""The phrases that the terminal, the page and JUnit share."""

from __future__ import annotations

from graphcheck.results import Cost, Finding, Metric, Output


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


def worst(metric: Metric) -> str:
    """Name the worst samples, unless none is worse than the mean."""
    if all(scored.value == metric.value for scored in metric.worst):
        return ""
    return ", ".join(f"{scored.name} ({scored.value:.4g})" for scored in metric.worst)


def layer(cost: Cost) -> str:
    return ", ".join(module or "(the model itself)" for module in cost.modules) or ", ".join(cost.nodes)


def costs(metric: Metric) -> str:
    """Name the layers that cost most, each with the output's error that it alone makes."""
    return "; ".join(f"{layer(cost)} ({cost.effect:.1e})" for cost in metric.layers)


def is_unmet_bound(finding: Finding, metrics: list[Metric]) -> bool:
    """Such a finding's numbers are a metric's value and bound, and no error and limit."""
    return finding.kind == "budget" and any(not m.passed and m.bound == finding.limit for m in metrics)
