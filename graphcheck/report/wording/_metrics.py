"""What a report says about metrics, and about the layers that cost most."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphcheck.report.wording._phrases import modules
from graphcheck.results import (
    Comparison,
    Cost,
    Metric,
    Scored,
)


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


def worst_samples(metric: Metric) -> list[str]:
    """Name the worst samples with their values, and count those that tie with the last."""
    named = below_the_mean(metric)
    texts = [f"{scored.name} ({scored.value:.4g})" for scored in named]
    if metric.more_tied and len(named) == len(metric.worst):
        texts.append(f"and {metric.more_tied} more at {named[-1].value:.4g}")
    return texts


def both_texts(metric: Metric) -> list[tuple[str, str]]:
    """Return what the two sides generated from each of the worst prompts on which they part, with labels."""
    rows = []
    for scored in metric.worst:
        if scored.expected != scored.actual:
            rows.append((f"{scored.name}, reference", f'"{scored.expected}"'))
            rows.append((f"{scored.name}, candidate", f'"{scored.actual}"'))
    return rows


def worst(metric: Metric) -> str:
    return ", ".join(worst_samples(metric))


def _costly(layers: Sequence[Cost]) -> list[str]:
    """Name some layers, each with what it costs; by its op too where one module has several of them."""
    texts = []
    for cost in layers:
        name = ", ".join(modules(cost.modules)) or ", ".join(cost.nodes)
        if cost.op and sum(other.modules == cost.modules for other in layers) > 1:
            name += f" {cost.op}"
        if cost.file:
            name += f" in {cost.file}"
        texts.append(f"{name} ({_effect(cost)})")
    return texts


def _effect(cost: Cost) -> str:
    if not math.isfinite(cost.effect):
        return "alone it gives another shape, or NaN or infinite values"
    if cost.without is None:
        return f"output error {cost.effect:.1e} from it alone"
    return f"output error {cost.effect:.1e} from it alone, {cost.without:.2e} from all the others"


def costliest(metric: Metric) -> list[str]:
    """Name the layers that cost most, each with the output's error that it alone makes."""
    return _costly(metric.layers)


def costly_layers(report: Comparison) -> list[str]:
    """Name the layers that cost the outputs most, unless a metric names some."""
    if any(metric.layers for metric in report.metrics):
        return []
    return _costly(report.costs)


def costs(metric: Metric) -> str:
    return "; ".join(costliest(metric))
