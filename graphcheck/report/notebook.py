"""A report in a notebook: its page in a frame, and its layers as a table."""

from __future__ import annotations

import dataclasses
from html import escape
from typing import Any

from graphcheck.errors import RunError
from graphcheck.report import html, terminal
from graphcheck.results import Comparison, Layer

_FRAME = "width:100%;height:44rem;border:1px solid #8884;resize:vertical"


def framed(comparison: Comparison) -> str:
    """The frame keeps the page's styles and ids apart from the notebook's; some viewers show only text."""
    return (
        f'<iframe title="graphcheck report" sandbox="allow-scripts" style="{_FRAME}" '
        f'srcdoc="{escape(html.render(comparison))}"></iframe>'
        f"<details><summary>As text</summary><pre>{escape(terminal.as_text(comparison))}</pre></details>"
    )


def table(comparison: Comparison) -> Any:
    """Return a DataFrame of the layers: their JSON fields, after the first `module` and whether `blamed`."""
    try:
        import pandas
    except ImportError as error:
        raise RunError("pandas is not installed.", "run `pip install pandas`.") from error
    fields = [field.name for field in dataclasses.fields(Layer) if field.name != "picture"]
    blamed = {finding.layer for finding in comparison.findings}
    rows = []
    for position, layer in enumerate(comparison.layers):
        values = vars(layer) | {"excuse": layer.excuse and dataclasses.asdict(layer.excuse)}
        rows.append([next(iter(layer.modules), None), position in blamed, *(values[name] for name in fields)])
    return pandas.DataFrame(rows, columns=["module", "blamed", *fields])
