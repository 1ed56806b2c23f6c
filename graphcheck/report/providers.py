"""The terminal report of `graphcheck providers`."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from graphcheck.report.console import printable
from graphcheck.runtime.survey import Availability


def show(rows: Sequence[Availability], console: Console) -> None:
    """Print the providers that run, then the others with how to get each."""
    width = max(len(row.name) for row in rows)
    for row in sorted(rows, key=lambda row: not row.available):
        notes = [row.how or ""]
        if row.available:
            state = Text("runs   ", "green")
            notes = [f"{row.provider}, onnxruntime {row.onnxruntime}, {row.precision}", *row.notices]
        elif row.missing:
            state = Text("missing", "dim")
        else:
            state = Text("fails  ", "red")
            notes = [*(row.reason or "").splitlines(), f"Next: {row.how}"]
        text = f"\n{'':{width + 11}}".join(map(printable, notes))
        # Commands stay on one line, so that they can be copied.
        console.print(
            Text.assemble((f"{printable(row.name):{width}}  ", "bold"), state, "  ", text), soft_wrap=True
        )
