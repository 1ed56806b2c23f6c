"""The layers of a comparison, packed for the page's script."""

from __future__ import annotations

import base64
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from graphcheck.report import wording
from graphcheck.report.console import printable
from graphcheck.report.html import numbers
from graphcheck.results import Change, Comparison, Cost, Finding, Layer, Picture
from graphcheck.tensors.picture import NOT_FINITE, PEAK

MOST_PICTURES = 8000  # past this many layers, the page draws those nearest to their limits
_NAME_LENGTH = 300
_TALLEST = 255  # a bar is one byte


def with_rows(comparison: Comparison) -> Comparison:
    """Give each finding a row that shows its module, its op and its line.

    A finding names no row in a stored report, or where two dumps stop pairing.
    """
    layers = list(comparison.layers)
    findings: list[Finding] = []
    for finding in comparison.findings:
        row = _likest(finding, comparison.layers) if finding.layer is None else finding.layer
        if row is None:
            row, name = len(layers), next(iter(finding.nodes), finding.kind)
            own = Layer(finding.modules, name, finding.error, finding.limit, None, finding.op, finding.source)
            layers.append(dataclasses.replace(own, sample=finding.sample, probe=finding.probe))
        if all(earlier.layer != row for earlier in findings):
            layers[row] = _showing(finding, layers[row])
        findings.append(dataclasses.replace(finding, layer=row))
    return dataclasses.replace(comparison, layers=layers, findings=findings)


def _showing(finding: Finding, layer: Layer) -> Layer:
    """Return a layer with the finding's place before its own, which may be of an op that was fused in."""
    return dataclasses.replace(
        layer,
        modules=_each_once(*finding.modules[:1], *layer.modules),
        op=finding.op or layer.op,
        source=finding.source or layer.source,
        ops=_each_once(layer.op, *layer.ops),
        sources=_each_once(layer.source, *layer.sources),
    )


def _each_once(*names: str | None) -> list[str]:
    return [name for name in dict.fromkeys(names) if name is not None]


def _likest(finding: Finding, layers: Sequence[Layer]) -> int | None:
    rows = [n for n, layer in enumerate(layers) if _is_over(layer) and {*finding.modules} & {*layer.modules}]
    return max(
        rows, key=lambda n: (layers[n].error == finding.error, layers[n].op == finding.op), default=None
    )


def row_of_change(change: Change, layers: Sequence[Layer]) -> int | None:
    """Return the layer of the repaired file that shows a change best."""
    likeness = [
        (not {*change.nodes}.isdisjoint(layer.nodes), not {*change.modules[:1]}.isdisjoint(layer.modules))
        for layer in layers
    ]
    return max((n for n, like in enumerate(likeness) if any(like)), key=likeness.__getitem__, default=None)


def row_of_cost(cost: Cost, layers: Sequence[Layer]) -> int | None:
    """Return the row of a layer that costs an output much. Its first node is its product, if it has one."""
    likeness = {}
    for row, layer in enumerate(layers):
        has_module = not {*cost.modules[:1]}.isdisjoint(layer.modules)
        has_node = not {*cost.nodes[:1]}.isdisjoint(layer.nodes)
        if layer.file == cost.file and (has_module or has_node):
            likeness[row] = has_module, has_node, cost.op in layer.ops
    return max(likeness, key=likeness.__getitem__, default=None)


def _marks(finding: Finding, comparison: Comparison) -> dict[int, str]:
    """Return each row that a finding names, with its name there. An unmet metric names several."""
    assert finding.layer is not None
    marks = {finding.layer: wording.culprits(finding)[0]}
    if finding.kind != "budget":
        return marks
    for metric in comparison.metrics:
        if not metric.passed and metric.provider == finding.provider:
            for cost in metric.layers[1:]:
                row = row_of_cost(cost, comparison.layers)
                if row is not None and not {*cost.modules[:1]}.isdisjoint(finding.modules):
                    marks.setdefault(row, wording.modules(cost.modules)[0])
            break  # the finding names the layers of the first
    return marks


def page_data(comparison: Comparison) -> dict[str, Any]:
    """Return JSON data in which each text stands once, and layers refer to it by number.

    Errors come as text too, so that the page rounds them exactly as the terminal does.
    """
    texts: dict[str, int] = {}

    def text(value: str | None) -> int:
        return texts.setdefault(value or "", len(texts))

    layers = comparison.layers
    drawn = set(sorted(range(len(layers)), key=lambda index: -_badness(layers[index]))[:MOST_PICTURES])
    findings = [_finding(finding, comparison) for finding in comparison.findings]
    drawn |= {row for finding in findings for row, _ in finding["marks"]}
    rows = []
    for index, layer in enumerate(layers):
        sizes = layer.error, layer.limit, layer.inherited
        given = "" if comparison.cumulative else wording.occasion(layer, always=True)
        excuse = wording.grounds(layer.excuse) if layer.excuse else None
        names = layer.value, layer.dtype, layer.provider, given, excuse, layer.incomparable
        ops = _each_once(layer.op, *layer.ops)
        sources = _each_once(layer.source, *layer.sources)
        rows.append(
            [
                [[*map(text, several)] for several in (layer.modules, ops, sources)],
                [*map(text, names)],
                [*map(_number, sizes)],
                [text(None if size is None else wording.scientific(size)) for size in sizes],
                [int(size) for size in layer.shape],
                _is_over(layer),
                _picture(layer.picture) if layer.picture and index in drawn else None,
            ]
        )
    return {
        "texts": [_clip(printable(value)) for value in texts],
        "layers": rows,
        "findings": findings,
        "numberPattern": numbers.PATTERN,
        "cumulative": comparison.cumulative,
        "words": {"model": wording.MODEL, "error": wording.sentence(wording.layer_error(comparison))},
        "shades": {"peak": PEAK, "notFinite": NOT_FINITE, "tallest": _TALLEST},
    }


def _finding(finding: Finding, comparison: Comparison) -> dict[str, Any]:
    shows_error = wording.size_opens_with_error(finding, comparison)
    return {
        "layer": finding.layer,
        "marks": [[row, _clip(printable(name))] for row, name in _marks(finding, comparison).items()],
        "nodes": [_clip(printable(node)) for node in finding.nodes],
        "warning": finding.severity == "warning",
        "size": printable(wording.size(finding, comparison)[1]),
        "error": wording.scientific(finding.error) if shows_error else None,
        "worst": finding.worst and wording.element(finding.worst),
        "leniency": printable(finding.leniency or ""),
        "hint": printable(finding.hint or ""),
    }


def _is_over(layer: Layer) -> bool:
    return not layer.error <= layer.limit


def _badness(layer: Layer) -> float:
    if not layer.error:
        return 0.0
    return layer.error / layer.limit if layer.limit and math.isfinite(layer.error) else math.inf


def _clip(name: str) -> str:
    return name if len(name) <= _NAME_LENGTH else f"{name[: _NAME_LENGTH - 60]}…{name[-59:]}"


def _number(value: float | None) -> float | str | None:
    if value is None:
        return None
    if math.isfinite(rounded := float(f"{value:.4g}")):
        return rounded
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _picture(picture: Picture) -> list[Any]:
    tallest = max([1, *picture.expected, *picture.actual])
    # Rounded up, so that a bin with a single outlier stays visible.
    bars = [math.ceil(_TALLEST * count / tallest) for count in (*picture.expected, *picture.actual)]
    shades = [shade for row in picture.error_map for shade in row]
    return [
        [*map(_number, (picture.low, picture.high, picture.peak))],
        [base64.b64encode(bytes(values)).decode() for values in (bars, shades)],
        len(picture.error_map),
        picture.shape,
        picture.axis,
        picture.worst,
        picture.nonfinite,
        picture.of_operand,
    ]
