"""The layers of a comparison, packed for the page's script."""

from __future__ import annotations

import base64
import math
from collections.abc import Sequence
from typing import Any

from graphcheck.report.console import printable
from graphcheck.results import Comparison, Finding, Layer, Picture

MOST_PICTURES = 8000  # past this many layers, the page draws those nearest to their limits
_NAME_LENGTH = 300


def row_of(finding: Finding, layers: Sequence[Layer]) -> int | None:
    """Return the index of the layer that shows a finding, if one does."""
    if finding.layer is not None:
        return finding.layer
    rows = [
        index
        for index, layer in enumerate(layers)
        if not layer.error <= layer.limit
        and (layer.error == finding.error or not set(finding.modules).isdisjoint(layer.modules))
    ]

    def likeness(index: int) -> tuple[bool, ...]:
        layer = layers[index]
        named = not set(finding.modules).isdisjoint(layer.modules)
        return named, layer.error == finding.error, layer.op == finding.op

    return max(rows, key=likeness, default=None)


def page_data(comparison: Comparison, marked: Sequence[int | None]) -> dict[str, Any]:
    """Return JSON data in which each text stands once, and layers refer to it by number."""
    texts: dict[str, int] = {}

    def text(value: str | None) -> int:
        return texts.setdefault(value or "", len(texts))

    layers = comparison.layers
    drawn = set(sorted(range(len(layers)), key=lambda index: -_badness(layers[index]))[:MOST_PICTURES])
    rows = [
        [
            [text(module) for module in layer.modules],
            *map(text, (layer.value, layer.op, layer.source, layer.dtype, layer.provider)),
            [int(size) for size in layer.shape],
            *map(_number, (layer.error, layer.limit, layer.inherited)),
            not layer.error <= layer.limit,
            _picture(layer.picture) if layer.picture and index in drawn else None,
        ]
        for index, layer in enumerate(layers)
    ]
    return {"texts": [_clip(printable(value)) for value in texts], "layers": rows, "findings": list(marked)}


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
    bars = [math.ceil(255 * count / tallest) for count in (*picture.expected, *picture.actual)]
    shades = [shade for row in picture.error_map for shade in row]
    packed = [base64.b64encode(bytes(values)).decode() for values in (bars, shades)]
    return [*map(_number, (picture.low, picture.high, picture.peak)), len(picture.error_map), *packed]
