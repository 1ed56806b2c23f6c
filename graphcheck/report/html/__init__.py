"""Report pages: single files that work offline. All text from models and dumps is escaped."""

from __future__ import annotations

import functools
import math
from typing import Any

import jinja2

from graphcheck._version import __version__
from graphcheck.files import MARK
from graphcheck.report import wording
from graphcheck.report.console import printable
from graphcheck.report.html import layers
from graphcheck.results import Comparison

__all__ = ["page", "render"]


def render(comparison: Comparison) -> str:
    """Return the page of `compare` or `diff`."""
    rows = [layers.row_of(finding, comparison.layers) for finding in comparison.findings]
    return page(
        "report/html/comparison.html.j2",
        report=comparison,
        findings=list(zip(comparison.findings, rows, strict=True)),
        data=layers.page_data(comparison, rows),
    )


def page(template: str, **context: Any) -> str:
    """Fill a template, named by its path inside the package.

    It extends "report/html/base.html.j2", whose blocks are `title`, `style`, `body` and `script`.
    """
    return _environment().get_template(template).render(context)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("graphcheck", ""),
        autoescape=True,
        finalize=lambda value: printable(value, lines=True) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"mark": MARK, "version": __version__, "wording": wording}
    environment.filters["sci"] = _scientific
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


def _scientific(number: float | str | None) -> str:
    if number is None:
        return "none"
    value = float(number)
    if not value or not math.isfinite(value):
        return f"{value:g}"
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{mantissa}e{int(exponent)}"
