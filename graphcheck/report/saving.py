"""Writes a comparison's page and its JUnit file, where they are asked for."""

from __future__ import annotations

from graphcheck import files
from graphcheck.files import StrPath
from graphcheck.results import Comparison


def save(comparison: Comparison, html_path: StrPath | None, junit_path: StrPath | None) -> None:
    """Write the files."""
    if html_path is not None:
        from graphcheck.report import html

        files.write_atomically(html_path, html.render(comparison))
    if junit_path is not None:
        from graphcheck.report import junit

        files.write_atomically(
            junit_path, junit.render(comparison.model or "graphcheck", junit.cases_of(comparison))
        )
