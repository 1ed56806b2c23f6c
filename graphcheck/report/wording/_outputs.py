"""What a report says about the model's outputs, and about why one may be over its limit."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphcheck.report.wording._phrases import occasion
from graphcheck.results import (
    Comparison,
    Excuse,
    Output,
)
from graphcheck.verdict import excuses

# By an excuse's reason, as the JSON has it: the clause that follows "because".
_GROUNDS = {
    excuses.NEAR_TIE: "rounding flipped {amount} of the choices{place} between nearly equal values",
    excuses.ROUNDING_ALONE: "float32 rounding alone can move PyTorch's own output by {amount}",
    excuses.CARRIED_ROUNDING: "each step is right, and rounding adds up to {amount} in the state",
    excuses.NEAR_ZERO: "it is a sum near zero, and is off by only {amount} of its terms",
    excuses.TINY: "it is tiny, and its absolute error is only {amount}",
    excuses.CACHE: "it is a low-precision cache that only the next step reads, off by {amount}",
    excuses.METRIC: "your --metric bound decides in place of that limit",
    excuses.ACCEPTED: "its error of {amount} comes from the accepted deviation{place}",
    excuses.DERIVED_INPUT: "the file was not calibrated for this made-up input, and is off by {amount}",
}


def worst_output(rows: Sequence[Output]) -> Output:
    return max(rows, key=lambda o: (not o.passed, bool(o.excuse), o.error / o.limit if o.limit else o.error))


def by_urgency(rows: Sequence[Output]) -> list[Output]:
    """Return the wrong outputs, then the excused ones, then the others; each with the largest error first."""

    def rank(row: Output) -> tuple[bool, bool, float]:
        error = math.inf if math.isnan(row.error) else row.error
        return row.passed, row.excuse is None, -error

    return sorted(rows, key=rank)


def output_size(output: Output) -> str:
    if output.incomparable:
        return f"not comparable, as {output.incomparable}"
    said = output.detail or f"error {output.error:.1e}" + (
        f", limit {output.limit:.1e}" if output.limit else ""
    )
    return f"{said}, {excuse(output.excuse)}" if output.excuse else said


def excuse(of: Excuse) -> str:
    if of.reason == excuses.METRIC:  # whether that bound is met is known only at the end
        return f"but {grounds(of)}"
    return f"allowed because {grounds(of)}"


def grounds(of: Excuse) -> str:
    """Say why something is over its limit, how much that covers, and how much it could."""
    if of.reason == excuses.NEAR_TIE:
        amount = _percent(of.amount)
        most = None if of.most is None else _percent(of.most)
    else:
        amount = f"{of.amount:.2g}"
        most = None if of.most is None else f"{of.most:.2g}"
    said = _GROUNDS[of.reason].format(amount=amount, place=f" in {of.place}" if of.place else "")
    return said if most is None else f"{said} (at most {most} may pass)"


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def output(row: Output) -> str:
    where = occasion(row)
    return f"{row.name}{f' on {where}' * bool(where)}: {output_size(row)}"


def outputs(report: Comparison) -> str:
    """Say how many outputs differ, and which is the worst."""
    rows = report.outputs
    total, failing = sum(o.count for o in rows), sum(o.count for o in rows if not o.passed)
    share = f"{failing} of {total} differ" if failing else f"{total} compared"
    if excused := sum(o.count for o in rows if o.excuse):
        share += f", {excused} allowed over the limit"
    if (steps := len({output.step for output in rows} - {None})) > 1:
        first = min((o.step for o in rows if not o.passed and o.step is not None), default=None)
        share += f" over {steps} steps" + f", from step {first} on" * (first is not None)
    if report.findings and all(finding.probe for finding in report.findings):
        share = f"on your samples, {share}"
    return f"{share}; worst is {output(worst_output(rows))}"
