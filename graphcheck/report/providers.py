"""The terminal report of `graphcheck providers`."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from graphcheck.backends.survey import RuntimeState
from graphcheck.provisioning import Wanted
from graphcheck.report.console import printable
from graphcheck.runtime.survey import Availability


def show(providers: Sequence[Availability], runtimes: Sequence[RuntimeState], console: Console) -> None:
    """Print the providers that run, then the others with how to get each; and likewise the runtimes."""
    width = max(len(name) for name in [row.name for row in providers] + [row.name for row in runtimes])
    for row in sorted(providers, key=lambda row: not row.available):
        facts = [f"{row.provider}, onnxruntime {row.onnxruntime}, {row.precision}", *row.notices]
        if row.folder:
            facts.append(f"installed by graphcheck in {row.folder}")
        _show_row(row, facts, width, console)
    if providers and runtimes:
        console.print("\nThose are onnxruntime's, for --ep. Other runtimes, for --runtime and --against:")
    for state in sorted(runtimes, key=lambda state: not state.available):
        does = "converts, and runs" if state.converts else "runs"
        facts = [f"{state.version}; {does} {', '.join(state.suffixes)} files"]
        if state.reason:
            facts += [*state.reason.splitlines(), f"Next: {state.how}"]
        _show_row(state, facts, width, console)


def show_installed(installed: Sequence[Wanted], console: Console) -> None:
    """Print where each lies, and how to use it."""
    for each in installed:
        flag = "--ep" if each.is_provider else "--runtime"
        line = f"Installed in {each.environment.folder}, where {flag} {each.name} finds it."
        console.print(Text(printable(line)), soft_wrap=True)
    console.print("Your environment was not changed. To remove one, delete its folder.\n")


def _show_row(row: Availability | RuntimeState, facts: list[str], width: int, console: Console) -> None:
    """Print the `facts` of one that runs, or else what to do about it."""
    if row.available:
        state, notes = Text("runs   ", "green"), facts
    elif row.missing:
        state, notes = Text("missing", "dim"), [row.how or ""]
    else:
        state, notes = Text("fails  ", "red"), [*(row.reason or "").splitlines(), f"Next: {row.how}"]
    text = f"\n{'':{width + 11}}".join(map(printable, notes))
    # Commands stay on one line, so that they can be copied.
    console.print(
        Text.assemble((f"{printable(row.name):{width}}  ", "bold"), state, "  ", text), soft_wrap=True
    )
