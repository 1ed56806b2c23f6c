"""A terminal on which names from models and dumps stay text."""

from __future__ import annotations

from typing import IO

from rich.console import Console


def make_console(*, stderr: bool = False) -> Console:
    """Return a console that reads no markup or emoji codes in strings."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    return console


def text_console(buffer: IO[str]) -> Console:
    """Return one that writes plain text. In a notebook, rich would draw it and write nothing."""
    return Console(
        file=buffer,
        width=120,
        markup=False,
        emoji=False,
        highlight=False,
        color_system=None,
        force_jupyter=False,
    )


def printable(text: str, *, lines: bool = False) -> str:
    """Escape control characters, so that a name cannot move the cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or (lines and c == "\n") else repr(c)[1:-1] for c in text)
