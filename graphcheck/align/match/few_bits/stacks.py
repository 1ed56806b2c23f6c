"""Finds and judges the rounded copy of a stack, which has one matrix for each expert.

The copy must have the experts in the model's order, as the router picks them by number. So every expert is
judged in its own place, whether or not a token of this sample reaches it. They are read one at a time.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from graphcheck.align.match.few_bits.measuring import RELATED, CopyVerdict, measure_copy
from graphcheck.align.match.limits import Judgement
from graphcheck.tensors.trace import Stored

_SKETCHED_EXPERTS = 4  # spread over the stack, so that a copy with a wrong one is still found
_SKETCHED_ROWS = 4  # of each; they differ between a gate that alternates with its value and one that does not


class StackCopy(NamedTuple):
    """The stored matrix that holds a stack, and how well."""

    stored: Stored
    transposed: bool  # each expert's matrix is the transpose of its rows
    measured: CopyVerdict


def sketches_of(stored: Sequence[Stored]) -> dict[Stored, torch.Tensor]:
    """Return the first rows of a few experts, for each stored stack."""
    sketches = {}
    for matrix in stored:
        if matrix.experts:
            rows = matrix.shape[0] // matrix.experts
            starts = [expert * rows for expert in _sketched(matrix.experts)]
            parts = [matrix.read(slice(start, start + min(_SKETCHED_ROWS, rows))) for start in starts]
            sketches[matrix] = torch.from_numpy(np.stack(parts)).flatten(1)
    return sketches


def _sketched(experts: int) -> range:
    return range(0, experts, max(experts // _SKETCHED_EXPERTS, 1))


def copy_of(stack: torch.Tensor, sketches: Mapping[Stored, torch.Tensor]) -> StackCopy | None:
    """Return the likeliest copy of a stack; None if no stored one has any of its experts, in any place."""
    best: tuple[Stored, bool] | None = None
    best_cosine = RELATED
    for transposed in (False, True):
        matrices = stack.mT if transposed else stack
        experts, rows, columns = matrices.shape
        first_rows = torch.nn.functional.normalize(matrices[:, :_SKETCHED_ROWS].float().cpu().flatten(1))
        for matrix, sketch in sketches.items():
            if matrix.experts != experts or matrix.shape != (experts * rows, columns):
                continue
            cosine = float((torch.nn.functional.normalize(sketch) @ first_rows.T).max())
            if cosine > best_cosine:
                best, best_cosine = (matrix, transposed), cosine
    if best is None:
        return None
    matrix, transposed = best
    return StackCopy(matrix, transposed, _judged(stack.mT if transposed else stack, matrix))


def _judged(matrices: torch.Tensor, stored: Stored) -> CopyVerdict:
    """Return the verdict on the first wrong expert, or else on the one that is furthest off."""
    verdicts = []
    for expert, exact in enumerate(matrices):
        rows = slice(expert * len(exact), (expert + 1) * len(exact))
        measured = measure_copy(exact, stored, rows)
        if measured is None:
            rounded = torch.from_numpy(stored.read(rows))
            if not exact.any() and not rounded.any():  # an expert that was pruned
                continue
            error = float((rounded - exact.cpu()).norm() / exact.norm().cpu())
            detail = f"expert {expert} has other weights than the model's: check the order of the experts"
            return CopyVerdict(Judgement(error, 0.0, passed=False), detail)
        if not measured.verdict.passed:
            return CopyVerdict(measured.verdict, f"in expert {expert}, {measured.detail}")
        verdicts.append(measured)
    return max(verdicts, key=lambda measured: measured.verdict.error)
