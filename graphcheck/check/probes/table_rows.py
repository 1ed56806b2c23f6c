"""Tokens whose rows the candidate's embedding table has otherwise than the model's, or lacks.

A sample reads a few of a table's rows. The others, such as those of tokens that were added for fine-tuning,
may be wrong unseen. So the two tables are compared whole, and the row that differs most becomes a probe.
A row that plainly differs, and that no input was found to read, is a gap.

The invariant: a table only suggests a token, and the outputs on it decide. So a table that is stored in some
other way is never a mismatch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from graphcheck.check.probes import contents, token_search
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.reference import kinds, sampling
from graphcheck.reference.model import Case
from graphcheck.reference.replay import PlainWalk, Replay
from graphcheck.reference.tape import Step, Value, span
from graphcheck.results import Gap
from graphcheck.tensors.trace import Traced

_LOOKUPS = ("index", "index_select", "gather")  # torch's beside its embeddings, and that of an ONNX reference
_ELEMENTS_AT_ONCE = 1 << 20  # of a table that may take gigabytes
_MOST_USED = 64  # of the sample's rows; so many tell how the two tables are related
_MOST_ROWS = 8  # that are sought in turn, as the worst may be among a few reserved ones that no token reads
_SAME_TABLE = 0.1  # the error of the sample's rows; 8 bits leave a tenth of it, and another table about 1
_STANDS_OUT = 4  # times the error of those rows, which were shown to be right
_ROUNDING = 1e-5  # of scaling a row in float32
_PLAINLY = 0.02  # twice what 8 bits leave; a lesser error is worth a probe, but no gap


@dataclass(frozen=True)
class SuspectTable:
    """A lookup in a table of which the candidate has a copy that differs."""

    lookup: Step
    rows: dict[int, float]  # with their errors, the worst first; infinite for one that the copy lacks
    is_plainly_wrong: bool  # in the worst of those


def suspects(runner: ProbeRunner, constants: list[Traced]) -> Iterator[SuspectTable]:
    """Yield the lookups whose tables differ, given the candidate's constants."""
    steps = runner.first.tape.steps
    walk = PlainWalk(steps)
    known = set()
    for step in filter(_is_lookup, steps):
        table, indices = step.inputs[:2]
        alike = [constant for constant in constants if _may_be_copy(constant, table)]
        if not alike or (table, *_free_inputs(runner, indices)) in known:
            continue
        known.add((table, *_free_inputs(runner, indices)))
        used = _distinct(walk.get(indices))
        if not used.size or used[0] < 0 or used[-1] >= table.shape[0]:
            continue

        used = used[:_MOST_USED]
        copies = [constant for constant in alike if constant.shape[0] > used[-1]]
        differences = [_differing_rows(table, copy.read(), used) for copy in copies]
        has_right_copy = {} in differences  # so one that differs may be another table that starts alike
        for copy, rows in zip(copies, differences, strict=True):
            if rows:
                yield SuspectTable(step, rows, is_plainly_wrong=not has_right_copy and _is_plain(rows, copy))


def cases(runner: ProbeRunner, suspect: SuspectTable) -> Iterator[Case]:
    """Yield the model's runs on the worst of a suspect's rows that some token leads to."""
    indices = suspect.lookup.inputs[1]
    steps, _ = span([indices], ())
    if _holds_positions(runner, indices) or any(map(kinds.is_product, steps)):
        return
    for row in suspect.rows:
        for tokens in _free_inputs(runner, indices):
            probes = token_search.probes(tokens, indices, row)
            taken = list(filter(None, map(runner.run_quick, probes)))
            if taken:
                yield from taken
                return


def unread(runner: ProbeRunner, suspect: SuspectTable, checked: Sequence[Case]) -> Gap | None:
    """Return the gap for a suspect's worst row, unless it was read by one of the `checked` calls."""
    if not suspect.is_plainly_wrong:
        return None
    row, error = next(iter(suspect.rows.items()))
    table, indices = suspect.lookup.inputs[:2]
    read = np.concatenate([_rows_read(case, table) for case in checked])
    if row in read:
        return None
    holds_positions = _holds_positions(runner, indices)
    if holds_positions and read.max() <= _rows_read(runner.first, table).max():
        return None  # the length is fixed, so the candidate has no use for later positions

    noun = runner.candidate.interface.noun
    fault = "lacks it" if error == math.inf else "has other values there"
    sample = "a sample that is long enough" if holds_positions else "a sample that does"
    why = f"the {noun}'s table {fault}, and no input was found that reads it. Give {sample}"
    return Gap(f"row {row} of the table in {suspect.lookup.site.place}", why)


def _is_plain(rows: dict[int, float], copy: Traced) -> bool:
    """Say whether no way of storing a table explains its worst row. Integers may have a scale for each."""
    worst = max(rows.values())
    return worst == math.inf or (worst > _PLAINLY and copy.dtype.kind not in "iu")


def _is_lookup(step: Step) -> bool:
    """Say whether a step chooses rows of a weight."""
    is_an_embedding = step.name.startswith("embedding") and len(step.inputs) >= 2  # a bag has offsets too
    if not is_an_embedding and not (step.name in _LOOKUPS and len(step.inputs) == 2):
        return False
    table, indices = step.inputs[:2]
    is_a_weight = table.step is None and not table.dynamic and not table.opaque
    is_a_matrix = len(table.shape) == 2 and table.dtype.is_floating_point
    return is_a_weight and is_a_matrix and contents.holds_integers(indices)


def _free_inputs(runner: ProbeRunner, indices: Value) -> list[Value]:
    """Return the inputs of numbers that some indices come from, and that a probe may change."""
    _, roots = span([indices], ())
    free = []
    for value in runner.first.tape.inputs:
        is_of_numbers = contents.holds_integers(value) or (value.dtype.is_floating_point and not value.opaque)
        if value in (indices, *roots) and is_of_numbers and value.size and value.name not in runner.fixed:
            free.append(value)
    return free


def _holds_positions(runner: ProbeRunner, indices: Value) -> bool:
    """Say whether only a length decides how far indices go. Some models count their unpadded tokens."""
    steps, _ = span([indices], ())
    return not _free_inputs(runner, indices) or any(step.name == "cumsum" for step in steps)


def _rows_read(case: Case, table: Value) -> np.ndarray:
    """Return the rows that any call read of one of the first sample's tables."""
    indices = []
    for step in filter(_is_lookup, case.tape.steps):
        if (step.inputs[0].name, step.inputs[0].shape) == (table.name, table.shape):
            indices.append(step.inputs[1])
    return np.concatenate([np.empty(0, np.int64), *map(_distinct, Replay().get_all(indices))])


def _distinct(indices: torch.Tensor | None) -> np.ndarray:
    """Return replayed indices in order, each once; none if they could not be replayed."""
    return np.empty(0, np.int64) if indices is None else np.unique(sampling.plain(indices))


def _may_be_copy(constant: Traced, table: Value) -> bool:
    is_as_wide = len(constant.shape) == 2 and constant.shape[1] == table.shape[1]
    return is_as_wide and constant.dtype.kind not in "Ob" and _is_about_as_long(constant, table)


def _is_about_as_long(constant: Traced, table: Value) -> bool:
    """Spares reading every matrix of the table's width. A vocabulary is padded or extended by far less."""
    return table.shape[0] / 2 <= constant.shape[0] <= table.shape[0] * 2


def _differing_rows(table: Value, copy: np.ndarray, used: np.ndarray) -> dict[int, float] | None:
    """Return the worst rows of a table's copy with their errors, the worst first; None if it is no copy."""
    expected, actual = _rows(table, used), _floats(copy[used])
    if not (np.isfinite(expected).all() and np.isfinite(actual).all() and actual.std() and expected.any()):
        return None
    # A scale may be folded into the copy, or it may hold integers with a zero point.
    scale, offset = map(float, np.polyfit(actual.ravel().astype(np.float64), expected.ravel(), 1))
    usual_length = np.linalg.norm(expected, axis=1).mean()

    def errors(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            distances = np.linalg.norm(actual * scale + offset - expected, axis=1)
            relative = distances / np.maximum(np.linalg.norm(expected, axis=1), usual_length)
        return np.nan_to_num(relative, nan=np.inf)

    noise = errors(expected, actual).max()
    if noise > _SAME_TABLE:
        return None

    shared = min(len(copy), table.shape[0])
    of_rows = np.empty(shared)
    rows_at_once = max(_ELEMENTS_AT_ONCE // table.shape[1], 1)
    for start in range(0, shared, rows_at_once):
        rows = slice(start, min(start + rows_at_once, shared))
        of_rows[rows] = errors(_rows(table, np.arange(rows.start, rows.stop)), _floats(copy[rows]))

    differing = {}
    if shared < table.shape[0]:
        differing = dict.fromkeys((table.shape[0] - 1, shared), math.inf)
    for row in np.argsort(-of_rows, kind="stable")[:_MOST_ROWS].tolist():
        if of_rows[row] > max(_STANDS_OUT * noise, _ROUNDING):
            differing[row] = float(of_rows[row])
    return differing


def _rows(table: Value, numbers: np.ndarray) -> np.ndarray:
    """Return some of the model's rows. A lookup widens only those of a table that stays in its file."""
    indices = torch.as_tensor(numbers, dtype=torch.long, device=table.device)
    return _floats(sampling.plain(torch.nn.functional.embedding(indices, table.data)))


def _floats(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32, copy=False)
