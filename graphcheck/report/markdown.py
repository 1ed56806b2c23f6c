"""Text for a Markdown summary."""

from __future__ import annotations

import re

from graphcheck.report.console import printable


def literal(text: str) -> str:
    """Character references cannot start any Markdown syntax. An underscore inside a word starts none."""
    markup = r"[\\`*\[\]<>|&~$@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", printable(text.replace("\n", " ")))
