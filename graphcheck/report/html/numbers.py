"""Keeps each number of a page on one line. A browser would break "3.0e-01" after its minus sign."""

from __future__ import annotations

import re

# With a point or an exponent, and no part of a name. The page's script uses the same pattern.
PATTERN = r"(?<![\w./-])-?\d{1,20}(?:(?:\.\d{1,20})?e[+-]\d{1,3}|\.\d{1,20})%?(?!\w|\.\w)"

# Names are escaped, so each "<" opens a tag of a template. These elements take no span, or hold a command.
_MARKUP_OR_NUMBER = re.compile(
    rf"<(script|style|title|svg|option|code)\b.*?</\1>|<[^>]*>|{PATTERN}", re.DOTALL
)


def kept_whole(page: str) -> str:
    """Return a filled template with each number of its text in a span that does not wrap."""

    def wrapped(found: re.Match[str]) -> str:
        return found[0] if found[0].startswith("<") else f'<span class="whole">{found[0]}</span>'

    return _MARKUP_OR_NUMBER.sub(wrapped, page)
