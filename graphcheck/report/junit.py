"""JUnit XML, which CI systems show as test results. It follows junit-10.xsd of Jenkins's xunit plugin."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from graphcheck.files import MARK
from graphcheck.report import wording
from graphcheck.report.console import printable
from graphcheck.results import Comparison, Finding

# The element that marks each status; a passing case has none.
_ELEMENTS = {
    "pass": None,
    "mismatch": "failure",
    "failure": "failure",
    "error": "error",
    "skipped": "skipped",
    "unsupported": "skipped",
    "known": "skipped",
}
# GitLab's parser drops a whole file for one text over 10 MB, and names from a model can be of any length.
_MOST_CHARACTERS = 50_000


@dataclass(frozen=True)
class JunitCase:
    """One test case. The first line of its message is the summary."""

    name: str
    status: str  # pass, mismatch, error or skipped; unsupported and known count as skipped
    message: str = ""
    classname: str = ""
    seconds: float = 0.0


def render(suite_name: str, cases: Sequence[JunitCase]) -> str:
    """Return a document with one test suite."""
    kinds = [_ELEMENTS[case.status] for case in cases]
    totals = {
        "name": _text(suite_name),
        "tests": str(len(cases)),
        "failures": str(kinds.count("failure")),
        "errors": str(kinds.count("error")),
        "time": f"{sum(case.seconds for case in cases):.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, skipped=str(kinds.count("skipped")))
    for case, kind, names in zip(cases, kinds, _distinct_names(suite_name, cases), strict=True):
        element = ElementTree.SubElement(suite, "testcase", names, time=f"{case.seconds:.3f}")
        text = _text(case.message, lines=True)
        if kind:
            ElementTree.SubElement(element, kind, message=text.partition("\n")[0]).text = text
        elif text:
            ElementTree.SubElement(element, "system-out").text = text
    ElementTree.indent(root)
    body = ElementTree.tostring(root, encoding="unicode")
    return f'<?xml version="1.0" encoding="utf-8"?>\n<!-- {MARK} -->\n{body}\n'


def _text(text: str, *, lines: bool = False) -> str:
    """XML cannot hold most control characters, nor half of a surrogate pair."""
    cut = text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
    return printable(cut, lines=lines)


def _distinct_names(suite_name: str, cases: Sequence[JunitCase]) -> Iterator[dict[str, str]]:
    """Of cases with one name GitLab reads only the first, so a pass would hide a failure."""
    taken: set[tuple[str, str]] = set()
    repeats: Counter[str] = Counter()
    for case in cases:
        classname, name = _text(case.classname or suite_name), _text(case.name)
        distinct = name
        while (classname, distinct) in taken:
            repeats[name] += 1
            distinct = f"{name} ({repeats[name] + 1})"
        taken.add((classname, distinct))
        yield {"name": distinct, "classname": classname}


def cases_of(comparison: Comparison) -> list[JunitCase]:
    """Return a case for each finding, gap and metric, and one for the verdict where none carries it."""
    model, failed = comparison.model, comparison.verdict == "mismatch"
    # Warnings and gaps fail only under --strict, which shows as a mismatch that nothing else explains.
    strict = failed and all(finding.severity != "error" for finding in comparison.findings)
    strict &= all(metric.passed for metric in comparison.metrics)
    cases = []
    for finding in comparison.findings:
        name = next(iter(finding.modules), "") or "(model)"
        name += f" on {finding.provider}" if comparison.sweep and finding.provider else ""
        status = "mismatch" if strict or (failed and finding.severity == "error") else "pass"
        cases.append(JunitCase(name, status, _describe(finding), model))
    for gap in comparison.gaps:
        cases.append(
            JunitCase(f"not checked: {gap.what}", "mismatch" if strict else "skipped", gap.why, model)
        )
    basis = _basis(comparison)
    carrier = next((n for n, case in enumerate(cases) if case.status == comparison.verdict), None)
    if carrier is None:
        headline = comparison.error or f"{comparison.verdict}: {wording.coverage(comparison)}"
        lines = [headline, *basis, *comparison.notices]
        cases.append(JunitCase("compare", comparison.verdict, "\n".join(lines), model))
    else:
        message = "\n".join([cases[carrier].message, *basis])
        cases[carrier] = dataclasses.replace(cases[carrier], message=message)
    for metric in comparison.metrics:
        name = f"{metric.name} of {metric.output} {wording.bound(metric)}".strip()
        name += f" on {metric.provider}" * bool(comparison.sweep)
        details = (
            ("worst", wording.worst(metric)),
            ("cost most", wording.costs(metric)),
            *wording.both_texts(metric),
        )
        lines = [wording.measured(metric), *(f"{label}: {text}" for label, text in details if text)]
        cases.append(JunitCase(name, "pass" if metric.passed else "mismatch", "\n".join(lines), model))
    return cases


def _basis(comparison: Comparison) -> list[str]:
    """Return what the verdict rests on beside the samples: the probes that ran, and each excuse."""
    lines = []
    if probes := wording.probes(comparison):
        lines.append(f"probes: {probes}")
    for output in comparison.outputs:
        if output.excuse:
            lines.append(wording.output(output))
    for layer in comparison.layers:
        if layer.excuse:
            name = ", ".join(wording.modules(layer.modules)) or layer.value
            lines.append(f"layer {name}: {wording.excuse(layer.excuse)}")
    return lines


def _describe(finding: Finding) -> str:
    facts = {
        "modules": ", ".join(wording.culprits(finding)),
        "op": finding.op,
        "source": "  ".join(filter(None, (finding.source, finding.code))),
        "against": finding.against and wording.place(finding.against),
        "nodes": ", ".join(finding.nodes),
        "stage": finding.stage,
        "provider": finding.provider,
        "probe": finding.probe,
        "on": wording.occasion(dataclasses.replace(finding, probe=None)),
        "detail": finding.detail,
        "effect": None if finding.effect is None else wording.effect(finding.effect),
        "only a warning": finding.leniency,
        "hint": finding.hint,
        "workaround": finding.workaround,
        "reproducer": finding.repro,
    }
    summary = f"{finding.kind} {finding.severity}: {wording.what_is_wrong(finding)}"
    if math.isfinite(finding.error):
        summary += f", {finding.error:.1e} against a limit of {finding.limit:.1e}"
    return "\n".join([summary, *(f"{label}: {value}" for label, value in facts.items() if value)])
