"""Tokens whose rows the candidate's embedding table has otherwise than the model's, or lacks.

A sample reads a few of a table's rows. The others, such as those of tokens that were added for fine-tuning,
may be wrong unseen. So the two tables are compared whole, and the row that differs most becomes a probe.

The invariant: a table only suggests a token, and the outputs on it decide. So a table that is stored in some
other way costs a probe at most, and is never a false alarm.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from graphcheck.check.probes import contents
from graphcheck.check.probes.decisions import before_any_view
from graphcheck.check.probes.probe import Probe, replacing_on_tape
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.reference import sampling
from graphcheck.reference.tape import Value
from graphcheck.tensors.trace import Traced

_LOOKUPS = ("embedding", "index", "index_select", "gather")  # torch's, and that of an ONNX reference
_ELEMENTS_AT_ONCE = 1 << 20  # of a table that may take gigabytes
_MOST_USED = 64  # of the sample's rows; so many tell how the two tables are related
_SAME_TABLE = 0.1  # the error of the sample's rows; 8 bits leave a tenth of it, and another table about 1
_STANDS_OUT = 4  # times the error of those rows, which were shown to be right
_ROUNDING = 1e-5  # of scaling a row in float32


def probes(runner: ProbeRunner, constants: list[Traced]) -> Iterator[Probe]:
    """Yield inputs with a token whose row is suspect, given the candidate's constants."""
    for table, tokens in _lookups(runner):
        used = np.unique(sampling.plain(tokens.data))[:_MOST_USED]
        for constant in constants:
            is_as_wide = len(constant.shape) == 2 and constant.shape[1] == table.shape[1]
            if not is_as_wide or constant.dtype.kind in "Ob" or constant.shape[0] <= used.max():
                continue
            if not _is_about_as_long(constant, table):
                continue
            row = _suspect_row(table, constant.read(), used)
            if row is not None and row <= torch.iinfo(tokens.dtype).max:
                yield from _with_token(tokens, row)


def _lookups(runner: ProbeRunner) -> list[tuple[Value, Value]]:
    """Return each weight whose rows an input chooses, with that input."""
    lookups = []
    for step in runner.first.tape.steps:
        if step.name not in _LOOKUPS or len(step.inputs) != 2:
            continue
        table, tokens = step.inputs[0], before_any_view(step.inputs[1])
        is_a_weight = table.step is None and not table.dynamic and not table.opaque
        is_a_free_input = tokens.step is None and tokens.dynamic and tokens.name not in runner.fixed
        if is_a_weight and is_a_free_input and _chooses_rows(tokens, table):
            lookups.append((table, tokens))
    return list(dict.fromkeys(lookups))


def _chooses_rows(tokens: Value, table: Value) -> bool:
    is_a_matrix = len(table.shape) == 2 and table.dtype.is_floating_point
    if not is_a_matrix or not contents.holds_integers(tokens) or not tokens.size:
        return False
    numbers = sampling.plain(tokens.data)
    return bool(numbers.min() >= 0 and numbers.max() < table.shape[0])


def _is_about_as_long(constant: Traced, table: Value) -> bool:
    """Spares reading every matrix of the table's width. A vocabulary is padded or extended by far less."""
    return table.shape[0] / 2 <= constant.shape[0] <= table.shape[0] * 2


def _suspect_row(table: Value, copy: np.ndarray, used: np.ndarray) -> int | None:
    """Return a row that a table's copy lacks, or that differs most; None if all agree, or it is no copy."""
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
    if len(copy) < table.shape[0]:
        return table.shape[0] - 1

    worst_row, worst_error = None, max(_STANDS_OUT * noise, _ROUNDING)
    rows_at_once = max(_ELEMENTS_AT_ONCE // table.shape[1], 1)
    for start in range(0, table.shape[0], rows_at_once):
        rows = slice(start, min(start + rows_at_once, table.shape[0]))
        of_rows = errors(_rows(table, np.arange(rows.start, rows.stop)), _floats(copy[rows]))
        if of_rows.max() > worst_error:
            worst_row, worst_error = start + int(of_rows.argmax()), of_rows.max()
    return worst_row


def _rows(table: Value, numbers: np.ndarray) -> np.ndarray:
    """Return some of the model's rows. A lookup widens only those of a table that stays in its file."""
    indices = torch.as_tensor(numbers, dtype=torch.long, device=table.device)
    return _floats(sampling.plain(torch.nn.functional.embedding(indices, table.data)))


def _floats(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32, copy=False)


def _with_token(tokens: Value, token: int) -> Iterator[Probe]:
    """Yield the token at each end and in the middle, as some places are padding or hold a needed marker."""
    for place in dict.fromkeys((tokens.size // 2, 0, tokens.size - 1)):
        changed = tokens.data.flatten().clone()
        changed[place] = token
        yield Probe(f"{token} among {tokens.name}", replacing_on_tape({tokens: changed.view(tokens.shape)}))
