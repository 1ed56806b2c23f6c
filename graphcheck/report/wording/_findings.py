"""What a report says about one finding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from graphcheck.precision import POLICIES
from graphcheck.report.wording._phrases import RANKED_LAYERS, culprits, occasion, place, scientific, some
from graphcheck.results import (
    Comparison,
    Detail,
    Element,
    Finding,
    Metric,
)

STAGES = {
    "capture": "what the exporter captured is not what the model does in eager mode",
    "translation": "the exporter translated it to ONNX wrongly",
    "onnx-optimizer": "the exporter's optimizer broke it",
    "runtime-optimizer": "onnxruntime's graph optimizer broke it",
    "kernel": "the graph is right, and the provider computes it wrongly",
    "export": "the file itself is wrong",
    "converter": "the file itself is wrong, whichever of the runtime's kernels run it",
    "quantization": "a loss of quantization; the file rounds correctly, but loses too much accuracy",
    "calibration": "a loss of quantization; the file computes correctly, but a scale here does not fit",
    "inputs": "to_onnx_inputs computes the file's input otherwise than the model",
    "port": "the other module's own code or weights differ, in plain torch on the CPU too",
    "compiler": "the module is right when it runs eagerly, and compiling it breaks it",
    "device": "the module is right on the CPU, and the device computes it wrongly",
    "precision": "the module is right in float32, and the lower precision breaks it",
}
_KINDS = {
    "value": "wrong values",
    "shape": "a wrong shape",
    "dtype": "a wrong dtype",
    "nonfinite": "a difference in NaN or infinite values",
    "precision": "too much rounding error",
    "distribution": "random numbers of another distribution",
    "interface": "inputs or outputs that are not the model's",
    "state": "state that is kept between calls",
    "budget": "more error than the budget allows",
}
_HARMLESS_SHARE = 0.1  # of the largest effect; errors add up in their squares, so it adds half a percent


def has_figures(finding: Finding) -> bool:
    """Say whether a finding's error is a number worth printing; if not, its kind says how far off it is."""
    return finding.kind not in ("shape", "dtype", "nonfinite") and math.isfinite(finding.error)


def kind_in_words(finding: Finding) -> str:
    """Say what is wrong, as "a wrong shape"."""
    return _KINDS.get(finding.kind, finding.kind)


def what_is_wrong(finding: Finding) -> str:
    """Say what is wrong and where, as "a wrong shape in blocks.0"."""
    return f"{kind_in_words(finding)} in {culprits(finding)[0]}"


def error(finding: Finding) -> str:
    if not has_figures(finding):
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
    remark = detail.without_figures if has_figures(finding) else detail
    return "error", f"{error(finding)}{on}: {remark}"


def size_opens_with_error(finding: Finding, report: Comparison) -> bool:
    """Say whether the text of `size` starts with the number in the finding's `error`."""
    return has_figures(finding) and not _is_unmet_bound(finding, report.metrics)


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
        return "this alone gives the outputs another shape, or NaN or infinite values"
    return f"this alone gives an output a relative error of {scientific(error)}"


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
    names = some(list(dict.fromkeys(culprits(finding)[0] for finding in findings)), RANKED_LAYERS)
    most = scientific(max(finding.effect or 0.0 for finding in findings))
    return f"{len(findings)} more with little effect on the outputs ({most} at most), in {names}"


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


def reason(finding: Finding) -> str:
    """Say in one line what was wrong, for the change that repairs it."""
    where = " ".join(filter(None, (finding.op, finding.source and f"at {finding.source}")))
    figure = finding.detail or (f"error {error(finding)}" if has_figures(finding) else finding.kind)
    if finding.probe:
        where = f"{where} on probe '{finding.probe}'".strip()
    return ": ".join(filter(None, (where, figure))) + (f"; {STAGES[finding.stage]}" if finding.stage else "")


def _is_unmet_bound(finding: Finding, metrics: list[Metric]) -> bool:
    """Such a finding's numbers are a metric's value and bound, and no error and limit."""
    return finding.kind == "budget" and any(not m.passed and m.bound == finding.limit for m in metrics)
