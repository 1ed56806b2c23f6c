"""What a report says about the run as a whole: its verdict, and how much was checked."""

from __future__ import annotations

from typing import Any

from graphcheck.precision import POLICIES
from graphcheck.report.wording._phrases import RANKED_LAYERS, counted, modules, some
from graphcheck.results import (
    Comparison,
    Coverage,
)

_LISTED_SIZES = 12
_LISTED_AXES = 4
_LISTED_OUTPUTS = 4
_OUTSIDE_THE_FILE = (
    "A pass does not cover your application's preprocessing, or whether it calls model.eval()."
)


def against(report: Comparison) -> str:
    where = f" on {next(iter(report.providers))}" if len(report.providers) == 1 else ""
    return f"against {report.against}{where}, {report.precision}"


def counts(report: Comparison) -> str:
    """Count what there is to read, as "1 finding, 2 gaps"."""
    errors = sum(finding.severity == "error" for finding in report.findings)
    numbers = {"finding": errors, "warning": len(report.findings) - errors, "gap": len(report.gaps)}
    said = ", ".join(counted(number, noun) for noun, number in numbers.items() if number)
    return said + ", and --strict accepts none" * _fails_strictly(report)


def _fails_strictly(report: Comparison) -> bool:
    faulty = any(finding.severity == "error" for finding in report.findings)
    return (
        report.verdict == "mismatch"
        and not (faulty or report.repair)
        and bool(report.findings or report.gaps)
    )


def why(report: Comparison) -> str:
    """Say what the verdict means."""
    if report.verdict == "error":
        return "The check could not be made in full, so this is neither a pass nor a mismatch."
    if report.verdict == "pass":
        return _why_it_passes(report)
    kinds = {finding.kind for finding in report.findings if finding.severity == "error"}
    if kinds == {"budget"}:
        return "No layer is at fault, but the outputs lose more than their budget or a metric's bound allows."
    if kinds:
        return "The two sides differ by more than is allowed. Each finding is one cause of that."
    if report.repair:
        return "No repaired file passed every check."
    if _fails_strictly(report):
        return "No finding is an error, but what follows keeps this from being a pass."
    return "The two sides could not be shown to agree, and no one layer explains it. See the notes below."


def _why_it_passes(report: Comparison) -> str:
    said = "No output differs by more than is allowed" if report.outputs else "The two dumps agree"
    sound = report.layers and not report.findings and all(row.error <= row.limit for row in report.layers)
    said += ", and each layer that was compared is within its limit." if sound else "."
    if excused := [*dict.fromkeys(row.name for row in report.outputs if row.excuse)]:
        said += f" Over its limit, for a reason that is no fault: {some(excused, _LISTED_OUTPUTS)}."
    errors = [row.error for row in report.outputs if row.kind == "value"]
    if POLICIES[report.precision].lossy and any(errors):
        said += f" The limits allow for {report.precision}, and outputs still err by up to {max(errors):.1e},"
        said += f" which is {100 * max(errors):.3g}% of their size."
        if all(metric.bound is None for metric in report.metrics):
            said += " Whether your task can bear that is yours to say, with --max-error or --metric."
    if report.findings or report.gaps:
        said += " Warnings, and what was not checked, fail only under --strict."
    return said


def probes(report: Comparison) -> str:
    """Say how many derived inputs ran, and at which sizes; empty if none was tried."""
    if not (report.probes or report.sizes):
        return ""
    axes: dict[tuple[int, ...], list[str]] = {}
    for each in report.sizes:
        file = f" in {each.file}" if len({other.file for other in report.sizes}) > 1 else ""
        axes.setdefault(tuple(each.tried), []).append(f"axis {each.axis} of {each.input}{file}")
    said = [f"{counted(report.probes, 'extra input')} ran"]
    for tried, names in axes.items():
        sizes = some([str(size) for size in tried], _LISTED_SIZES)
        only = len(tried) == 1 and report.verdict == "pass"
        said.append(f"{some(names, _LISTED_AXES)} at {'size' if len(tried) == 1 else 'sizes'} {sizes}")
        said[-1] += ", as the model took no other" if only else ""
    return "; ".join(said) if report.sizes else f"{said[0]}, with other values; the file has no dynamic axis"


def coverage(report: Comparison) -> str:
    """Say what share of the model was checked, and how much of that only with a neighbour."""
    of = report.coverage
    said = share_checked(of)
    if of.with_neighbour:
        said += f": {of.aligned} alone, {of.with_neighbour} with a neighbour"
    if of.incomparable:
        said += f"; {of.incomparable} not comparable, as both sides hold only NaN or infinity there"
    return said


def share_checked(of: Coverage) -> str:
    if not of.total:
        return "only the outputs checked"
    percent = 100 * of.checked // of.total  # rounded down, so that 100% is all
    return f"{percent}% of {counted(of.total, 'operation')} checked"


def placement(report: Comparison) -> str:
    return ", ".join(f"{count} on {name}" for name, count in report.providers.items())


def swept(row: dict[str, Any]) -> str:
    """Say what one of several providers did."""
    nodes = sum(row["nodes"].values())
    took = f"{row['precision']}, {row['nodes'].get(row['provider'], nodes)} of {nodes} nodes"
    return f"{row['provider']}: {'could not run' if row['error'] else took}"


def layer_error(report: Comparison) -> str:
    """Name what a layer's `error` is in this report."""
    return "error so far" if report.cumulative else "own error"


def losing(report: Comparison) -> list[tuple[int, str]]:
    """Return the position and text of the layers that lose most, unless a fault or their costs name some."""
    faulty = any(finding.severity == "error" for finding in report.findings)
    has_costs = report.costs or any(metric.layers for metric in report.metrics)
    if not POLICIES[report.precision].lossy or faulty or has_costs:
        return []
    # The row of a random draw holds a test statistic, and no loss.
    drawn = any(output.kind == "distribution" for output in report.outputs)
    rows = [(n, row) for n, row in enumerate(report.layers) if not drawn or row.inherited is not None]
    verb = "is off by" if report.cumulative else "adds an error of"
    texts = []
    for position, row in sorted(rows, key=lambda entry: -entry[1].error)[:RANKED_LAYERS]:
        name = ", ".join(modules(row.modules)[:3]) or row.value
        texts.append((position, f"{name} {verb} {row.error:.1e}"))
    return texts


def budget(report: Comparison) -> str:
    if report.budget is None:
        return ""
    bounded = any(metric.bound is not None for metric in report.metrics)
    said = f"each output may have a relative error of {report.budget:g}; --max-error sets it"
    return f"{said}, and without that a --metric bound replaces it" if bounded else said


def notes(report: Comparison) -> list[str]:
    """Return the report's notices, and under the pass of a model what that pass says nothing of."""
    said = []
    if report.cached:
        said.append("The export came from the cache; --no-cache exports afresh.")
    said += report.notices
    if report.verdict == "pass" and report.outputs:  # two dumps have no outputs, and no application
        said.append(_OUTSIDE_THE_FILE)
    return said
