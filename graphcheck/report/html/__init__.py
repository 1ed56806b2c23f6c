"""Report pages: single files that work offline. All text from models and dumps is escaped."""

from __future__ import annotations

import functools
import html
from typing import Any

import jinja2

from graphcheck._version import __version__
from graphcheck.files import MARK
from graphcheck.report import wording
from graphcheck.report.console import printable
from graphcheck.report.html import layers, numbers, steps
from graphcheck.results import Comparison

__all__ = ["framed", "page", "render"]

# Where base.html.j2 takes a banner. Names are escaped, so none can pose as it.
_BANNER = "<!-- banner -->"


def render(comparison: Comparison) -> str:
    """Return the page of `compare`, `diff` or `fix`."""
    comparison = layers.with_rows(comparison)
    return page(
        "report/html/comparison.html.j2",
        report=comparison,
        data=layers.page_data(comparison),
        row_of_cost=functools.partial(layers.row_of_cost, layers=comparison.layers),
        changed=[layers.row_of_change(change, comparison.layers) for change in comparison.changes],
        steps=steps.chart(comparison.outputs),
    )


def framed(text: str, title: str, template: str, **context: Any) -> str:
    """Put a title and a banner on a finished page, for what its caller learnt later."""
    heading = f"<title>{html.escape(printable(title))} · "
    return text.replace("<title>", heading, 1).replace(_BANNER, page(template, **context), 1)


def page(template: str, **context: Any) -> str:
    """Fill a template, named by its path inside the package.

    A whole page extends "report/html/base.html.j2", whose blocks are `title`, `style`, `body` and `script`.
    """
    return numbers.kept_whole(_environment().get_template(template).render(context))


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
    environment.filters["sci"] = wording.scientific
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment
