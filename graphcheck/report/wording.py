"""The phrases that the terminal, the page and JUnit share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from graphcheck.precision import POLICIES
from graphcheck.results import (
    Attempt,
    Comparison,
    Cost,
    Coverage,
    Detail,
    Element,
    Excuse,
    Figures,
    Finding,
    Layer,
    Metric,
    Output,
    Place,
    Scored,
)
from graphcheck.verdict import excuses

STAGES = {
    "capture": "torch captured another program than the one that runs eagerly",
    "translation": "the exporter translated it to ONNX wrongly",
    "onnx-optimizer": "the exporter's optimizer broke it",
    "runtime-optimizer": "onnxruntime's graph optimizer broke it",
    "kernel": "the graph is right, and the provider computes it wrongly",
    "export": "the file itself is wrong",
    "converter": "the file itself is wrong, whichever of the runtime's kernels run it",
    "quantization": "a loss of quantization; the rounding is done rightly, and costs too much",
    "calibration": "a loss of quantization; the file computes rightly, with a scale that does not fit here",
    "inputs": "to_onnx_inputs computes the file's input otherwise than the model",
    "port": "the other module's own code or weights differ, in plain torch on the CPU too",
    "compiler": "the module is right when it runs eagerly, and compiling it breaks it",
    "device": "the module is right on the CPU, and the device computes it wrongly",
    "precision": "the module is right in float32, and the lower precision breaks it",
}
MODEL_IN_WORDS = "the model itself"
MODEL = f"({MODEL_IN_WORDS})"
_RANKED_LAYERS = 3
_LISTED_SIZES = 12
_LISTED_AXES = 4
_LISTED_OUTPUTS = 4
_HARMLESS_SHARE = 0.1  # of the largest effect; errors add up in their squares, so it adds half a percent


class Figure(NamedTuple):
    """One measure of a file, before and after its repair."""

    label: str
    before: str | None
    after: str | None
    note: str = ""


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def scientific(number: float | str) -> str:
    """JSON holds a number that is not finite as a string."""
    return f"{float(number):.1e}" if number else "0"


def some(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def modules(names: Sequence[str]) -> list[str]:
    return [name or MODEL for name in names]


def culprits(finding: Finding) -> list[str]:
    return modules(finding.modules) or ["(unknown module)"]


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
        return "No file met all that a repair must prove."
    if _fails_strictly(report):
        return "No finding is an error, but what follows keeps this from being a pass."
    return "The two sides could not be shown to agree, and no one layer explains it. See the notes below."


def _why_it_passes(report: Comparison) -> str:
    said = "No output differs by more than is allowed" if report.outputs else "The two sides never part"
    sound = report.layers and not report.findings and all(row.error <= row.limit for row in report.layers)
    said += ", and each layer that was compared is within its limit." if sound else "."
    if excused := [*dict.fromkeys(row.name for row in report.outputs if row.excuse)]:
        said += f" Over its limit, but excused: {some(excused, _LISTED_OUTPUTS)}."
    errors = [row.error for row in report.outputs if row.kind == "value"]
    if POLICIES[report.precision].lossy and any(errors):
        said += f" The limits allow for {report.precision}, and outputs still err by up to {max(errors):.1e},"
        said += f" which is {100 * max(errors):.3g}% of their size."
        if all(metric.bound is None for metric in report.metrics):
            said += " Whether your task can bear that is yours to say, with --max-error or --metric."
    return said + " Warnings and gaps fail only under --strict." * bool(report.findings or report.gaps)


def _has_figures(finding: Finding) -> bool:
    """Say whether a finding's error is a number worth printing; if not, its kind says how far off it is."""
    return finding.kind not in ("shape", "dtype", "nonfinite") and math.isfinite(finding.error)


def error(finding: Finding) -> str:
    if not _has_figures(finding):
        return finding.kind
    return f"{finding.error:.1e}, " + (f"limit {finding.limit:.1e}" if finding.limit else "must be exact")


def size(finding: Finding, report: Comparison) -> tuple[str, str]:
    """Say how far off a finding is, and on which input, with a label."""
    on = f" on {where}" if (where := occasion(finding)) else ""
    if _is_unmet_bound(finding, report.metrics):
        return "metric", f"{finding.detail}{on}"
    if not finding.detail:
        return "error", f"{error(finding)}{on}"
    detail = Detail.of(finding.detail)
    if detail.opens_with_kind:
        return "error", f"{detail}{on}"
    remark = detail.without_figures if _has_figures(finding) else detail
    return "error", f"{error(finding)}{on}: {remark}"


def size_opens_with_error(finding: Finding, report: Comparison) -> bool:
    """Say whether the text of `size` starts with the number in the finding's `error`."""
    return _has_figures(finding) and not _is_unmet_bound(finding, report.metrics)


def facts(finding: Finding, report: Comparison, most_nodes: int) -> Iterator[tuple[str, str]]:
    """Yield all that is known of a finding, but for its modules, op and source line."""
    if finding.against:
        yield "against", place(finding.against)
    if finding.nodes:
        ran = f"  (on {finding.provider})" if finding.provider and len(report.providers) > 1 else ""
        yield "nodes", some(finding.nodes, most_nodes) + ran
    yield size(finding, report)
    if finding.effect is not None:
        yield "effect", effect(finding.effect)
    if finding.worst:
        yield "worst", element(finding.worst)
    if finding.stage:
        yield "stage", f"{finding.stage}: {STAGES[finding.stage]}"
    advice = {"hint": finding.hint, "workaround": finding.workaround, "repro": finding.repro}
    yield from ((label, text) for label, text in advice.items() if text)
    if finding.severity == "warning":
        yield "severity", f"{finding.leniency or 'no output shows it'}; --strict makes it fail"


def effect(error: float) -> str:
    """Say what a finding alone does to the outputs."""
    if not math.isfinite(error):
        return "with this alone, the model's own outputs get another shape or are not finite"
    return f"{scientific(error)} in the worst part of an output, from this alone"


def harmless(report: Comparison) -> list[int]:
    """Return the positions of the findings that do little beside the gravest, and are within the budget."""
    if not POLICIES[report.precision].lossy or report.budget is None:
        return []
    errors = [finding for finding in report.findings if finding.severity == "error"]
    largest = max((finding.effect or 0.0 for finding in errors or report.findings), default=0.0)
    most = min(_HARMLESS_SHARE * largest, report.budget)
    positions = []
    for position, finding in enumerate(report.findings):
        # An exceeded budget or bound is harm that was seen, however many layers share it.
        is_a_layers_fault = finding.kind not in ("budget", "precision")
        if is_a_layers_fault and finding.effect is not None and finding.effect < most:
            positions.append(position)
    return positions


def folded(findings: Sequence[Finding]) -> str:
    """Say in one line which findings are harmless."""
    names = some(list(dict.fromkeys(culprits(finding)[0] for finding in findings)), _RANKED_LAYERS)
    most = scientific(max(finding.effect or 0.0 for finding in findings))
    return f"{len(findings)} more with little effect on the outputs ({most} at most), in {names}"


def place(of: Place) -> str:
    """Say where a fault lies in the candidate's own code."""
    first, *others = modules(of.modules)
    named = f"{first} (with {', '.join(others)})" if others else first
    return "  ".join(filter(None, (named, of.source, of.code)))


def caveats(report: Comparison) -> Iterator[str]:
    """Yield each warning and each gap of a pass, as a line that stands alone."""
    for finding in report.findings:
        where = " ".join(
            filter(None, (culprits(finding)[0], finding.op, finding.source and f"at {finding.source}"))
        )
        said = (" ".join(size(finding, report)), finding.hint, finding.leniency)
        yield f"{where} differs: {'; '.join(filter(None, said))}"
    for gap in report.gaps:
        yield f"not checked: {gap.what}: {gap.why}"


def element(of: Element) -> str:
    actual, expected = (str(x) if isinstance(x, int) else f"{x:.8g}" for x in (of.actual, of.expected))
    return f"{list(of.index)} is {actual}, reference {expected}"


def worst_output(rows: Sequence[Output]) -> Output:
    return max(rows, key=lambda o: (not o.passed, bool(o.excuse), o.error / o.limit if o.limit else o.error))


def by_urgency(rows: Sequence[Output]) -> list[Output]:
    """Return the wrong outputs, then the excused ones, then the others."""
    return sorted(rows, key=lambda row: (row.passed, row.excuse is None))


def _output_size(output: Output) -> str:
    said = output.detail or f"error {output.error:.1e}" + (
        f", limit {output.limit:.1e}" if output.limit else ""
    )
    return f"{said}, {excuse(output.excuse)}" if output.excuse else said


def excuse(of: Excuse) -> str:
    if of.reason == excuses.METRIC:  # whether that bound is met is known only at the end
        return "left to the bound of --metric"
    return f"excused as {grounds(of)}"


def grounds(of: Excuse) -> str:
    """Say why something is over its limit, how much that covers, and how much it could."""
    amount = f"{of.amount:.2g}" if of.most is None else f"{of.amount:.2g} of at most {of.most:.2g}"
    return f"{of.reason}{f' in {of.place}' if of.place else ''} ({amount})"


def output(row: Output) -> str:
    where = occasion(row)
    return f"{row.name}{f' on {where}' * bool(where)}: {_output_size(row)}"


def outputs(report: Comparison) -> str:
    """Say how many outputs differ, and which is the worst."""
    rows = report.outputs
    total, failing = sum(o.count for o in rows), sum(o.count for o in rows if not o.passed)
    share = f"{failing} of {total} differ" if failing else f"{total} compared"
    if excused := sum(o.count for o in rows if o.excuse):
        share += f", {excused} excused"
    if (steps := len({output.step for output in rows} - {None})) > 1:
        first = min((o.step for o in rows if not o.passed and o.step is not None), default=None)
        share += f" over {steps} steps" + f", from step {first} on" * (first is not None)
    if report.findings and all(finding.probe for finding in report.findings):
        share = f"on your samples, {share}"
    return f"{share}; worst is {output(worst_output(rows))}"


def probes(report: Comparison) -> str:
    """Say how many derived inputs ran, and at which sizes; empty if none was tried."""
    if not (report.probes or report.sizes):
        return ""
    axes: dict[tuple[int, ...], list[str]] = {}
    for each in report.sizes:
        file = f" of {each.file}" if len({other.file for other in report.sizes}) > 1 else ""
        axes.setdefault(tuple(each.tried), []).append(f"{each.input}[{each.axis}]{file}")
    said = [f"{report.probes} ran"]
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
    return [
        (n, f"{row.error:.1e}  {', '.join(modules(row.modules)[:3]) or row.value}")
        for n, row in sorted(rows, key=lambda entry: -entry[1].error)[:_RANKED_LAYERS]
    ]


def budget(report: Comparison) -> str:
    if report.budget is None:
        return ""
    bounded = any(metric.bound is not None for metric in report.metrics)
    wider = ", unless the default yields to a metric's bound" if bounded else ""
    return f"{report.budget:g} for each output part's relative error{wider}; --max-error sets it"


def notes(report: Comparison) -> list[str]:
    return ["The export came from the cache; --no-cache exports afresh."] * report.cached + report.notices


def reason(finding: Finding) -> str:
    """Say in one line what was wrong, for the change that repairs it."""
    where = " ".join(filter(None, (finding.op, finding.source and f"at {finding.source}")))
    figure = finding.detail or (f"error {error(finding)}" if _has_figures(finding) else finding.kind)
    if finding.probe:
        where = f"{where} on probe '{finding.probe}'".strip()
    return ": ".join(filter(None, (where, figure))) + (f"; {STAGES[finding.stage]}" if finding.stage else "")


def outcome(report: Comparison) -> str:
    """Say what `fix` came to."""
    assert report.repair
    if not (written := report.repair.written):
        return "No repair passed, and nothing was written."
    if not report.changes:
        return f"The file passes already, and was written unchanged to {written}."
    return f"Wrote {written}, with {counted(len(report.changes), 'change')}."


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def figures(report: Comparison) -> list[Figure]:
    """Return each figure of a repaired file, before and after."""
    repair = report.repair
    assert repair
    if not (repair.before or repair.after):
        # Where a probe or the interface showed the fault, the samples' outputs were right all along.
        had_wrong_output = any(not output.passed for output in repair.first_outputs)
        if not (report.changes and had_wrong_output and report.outputs):
            return []
        before, after = (_output_size(worst_output(rows)) for rows in (repair.first_outputs, report.outputs))
        return [Figure("worst output", before, after)]
    spellings: dict[str, Callable[[Figures], str | None]] = {
        "error": lambda of: f"{of.error:.3g}",
        "held out": lambda of: None if of.held_out is None else f"{of.held_out:.3g}",
        "low": lambda of: f"{of.low_share:.1%}",
        "size": lambda of: f"{of.bytes / 1e6:.3g} MB",
        "latency": lambda of: None if of.seconds is None else f"{of.seconds * 1e3:.3g} ms",
    }
    remarks = {
        "error": "the worst output on the samples of the search"
        + ", with every result rounded" * (report.precision == "fp16"),
        "held out": f"the same on {counted(repair.held_out, 'sample')} held out of it",
        "low": "of the multiply-adds",
        "latency": "the first sample, on this machine",
    }
    rows = (
        Figure(
            label,
            spell(repair.before) if repair.before else None,
            spell(repair.after) if repair.after else None,
            remarks.get(label, ""),
        )
        for label, spell in spellings.items()
    )
    return [row for row in rows if row.before or row.after]


def mended(report: Comparison) -> list[Figure]:
    """Return each finding of the file as it was, with what is left of it."""
    assert report.repair

    def said(finding: Finding) -> str:
        return finding.detail if finding.kind == "budget" and finding.detail else size(finding, report)[1]

    left = {culprits(finding)[0]: said(finding) for finding in report.findings}
    named = ((culprits(finding)[0], finding) for finding in report.repair.first_findings)
    return [Figure(name, said(finding), left.get(name, "no finding")) for name, finding in named]


def attempt(tried: Attempt) -> str:
    return f"{tried.what}: {tried.outcome}" + (
        "" if tried.error is None else f" (output error {tried.error:.2g})"
    )


def occasion(shown: Finding | Output | Layer, *, always: bool = False) -> str:
    """Say where it shows, as in "sample 3 (cat.png), step 2, in decoder.onnx"; empty for the only sample."""
    name = None if isinstance(shown, Layer) else shown.sample_name
    sample = f"sample {shown.sample}" + f" ({name})" * bool(name)
    if not isinstance(shown, Output) and shown.probe:
        sample = f"probe '{shown.probe}'"
    elif not (always or shown.sample or name):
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


def worst_samples(metric: Metric) -> list[str]:
    return [f"{scored.name} ({scored.value:.4g})" for scored in below_the_mean(metric)]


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
        return "another shape, or not finite"
    if cost.without is None:
        return f"{cost.effect:.1e}"
    return f"{cost.effect:.1e} alone, {cost.without:.2e} without it"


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


def _is_unmet_bound(finding: Finding, metrics: list[Metric]) -> bool:
    """Such a finding's numbers are a metric's value and bound, and no error and limit."""
    return finding.kind == "budget" and any(not m.passed and m.bound == finding.limit for m in metrics)
