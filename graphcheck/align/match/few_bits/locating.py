"""Finds the rounded copy of each of the reference's weights among the candidate's stored matrices.

One stored matrix may hold several of the reference's one under another, as it does query, key and value. So
a weight is looked for by its *sketch*, which is the start of one of its rows. The cosine of that with each
stored row says where the weight may begin, and the best few places are then measured in full. A
stack of experts is looked for as a whole, by `stacks`.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from graphcheck.align.match.few_bits import stacks
from graphcheck.align.match.few_bits.measuring import RELATED, chunks_of, measure_copy
from graphcheck.align.match.limits import Judgement
from graphcheck.tensors.trace import Stored

_SKETCH_COLUMNS = 64  # strangers then correlate by 0.125 or so, and one row in two precisions by over 0.9
_SKETCHED_ROWS = 8  # a padding row is all zeros, so the largest of a few stands for its matrix
_MOST_PLACES = 8  # that are measured in full for one weight, each of which reads a whole copy
_KEY_LINES = 64  # the rows, and the columns, whose crossings tell one weight from another


class WeightKey(NamedTuple):
    """What a weight is known by from one tape to the next."""

    shape: tuple[int, ...]
    elements: bytes  # a sample of them
    gathered: bool  # rows are looked up in it, as in an embedding
    is_stack: bool  # it has a matrix for each expert


class RoundedCopy(NamedTuple):
    """Where the candidate keeps a weight, and how well."""

    matrix: int  # its position among the stored ones
    rows: slice
    transposed: bool  # the weight is the transpose of those rows
    verdict: Judgement
    detail: str  # what is wrong with it, if it fails


class _Sketch(NamedTuple):
    """One row of a weight, by which that weight is looked for."""

    key: WeightKey
    transposed: bool
    row: int
    row_count: int  # of the whole weight
    direction: np.ndarray  # of the row's first columns, with length 1


class _PossibleCopy(NamedTuple):
    """Stored rows that a sketch points to."""

    cosine: float
    stored: Stored
    rows: slice
    transposed: bool


def key_of(tensor: torch.Tensor, *, gathered: bool, is_stack: bool = False) -> WeightKey:
    """Return the key of a weight, which reads only a few thousand of its elements."""
    rows = tensor[:, 0] if is_stack else tensor.flatten(1)
    row_stride = rows.shape[0] // _KEY_LINES + 1
    column_stride = rows.shape[1] // _KEY_LINES + 1
    sample = rows[::row_stride, ::column_stride]
    return WeightKey(tuple(tensor.shape), sample.double().cpu().numpy().tobytes(), gathered, is_stack)


def locate_copies(
    weights: dict[WeightKey, torch.Tensor], stored: Sequence[Stored]
) -> dict[WeightKey, RoundedCopy]:
    """Return the copy of each weight that has one."""
    copies = {}
    has_stacks = any(key.is_stack for key in weights)
    sketches = stacks.sketches_of(stored) if has_stacks else {}
    for key, tensor in weights.items():
        found = stacks.copy_of(tensor, sketches) if key.is_stack else None
        if found is not None:
            rows = slice(0, found.stored.shape[0])
            copies[key] = RoundedCopy(stored.index(found.stored), rows, found.transposed, *found.measured)

    # A model that runs its experts one by one has their matrices in the stored stacks. Others do not.
    searched = [matrix for matrix in stored if not (matrix.experts and has_stacks)]
    matrices = {key: tensor for key, tensor in weights.items() if not key.is_stack}
    for key, places in _possible_copies(matrices, searched).items():
        places.sort(key=lambda place: -place.cosine)
        for place in places[:_MOST_PLACES]:
            exact = as_rows(weights[key], transposed=place.transposed)
            measured = measure_copy(exact, place.stored, place.rows)
            if measured is not None:
                matrix = stored.index(place.stored)
                copies[key] = RoundedCopy(
                    matrix, place.rows, place.transposed, measured.verdict, measured.detail
                )
                break
    return copies


def _possible_copies(
    weights: dict[WeightKey, torch.Tensor], stored: Sequence[Stored]
) -> dict[WeightKey, list[_PossibleCopy]]:
    """Return where each weight may be. Each stored matrix is unpacked once, for all sketches together."""
    sketches_by_width_and_use = _sketch_all(weights)
    places: dict[WeightKey, list[_PossibleCopy]] = collections.defaultdict(list)
    for matrix in stored:
        sketches = sketches_by_width_and_use.get((matrix.shape[1], matrix.gathered))
        if not sketches:
            continue
        stored_directions = _unit_rows(_first_columns(matrix))
        cosines = stored_directions @ np.array([sketch.direction for sketch in sketches]).T
        for sketch, cosine_by_row in zip(sketches, cosines.T, strict=True):
            place = _best_place(matrix, sketch, cosine_by_row)
            if place is not None:
                places[sketch.key].append(place)
    return places


def _first_columns(matrix: Stored) -> np.ndarray:
    """Return the columns of a stored matrix that sketches have, without holding the others."""
    pieces = []
    for rows in chunks_of(*matrix.shape):
        pieces.append(matrix.read(rows)[:, :_SKETCH_COLUMNS].copy())
    return np.concatenate(pieces)


def _sketch_all(weights: dict[WeightKey, torch.Tensor]) -> dict[tuple[int, bool], list[_Sketch]]:
    """Return the weights' sketches, by the length of their rows and by whether those are looked up."""
    sketches: dict[tuple[int, bool], list[_Sketch]] = collections.defaultdict(list)
    for key, tensor in weights.items():
        orientations = [False, True] if tensor.dim() == 2 else [False]
        for transposed in orientations:
            rows = as_rows(tensor, transposed=transposed)
            corner = rows[:_SKETCHED_ROWS, :_SKETCH_COLUMNS].float().cpu().numpy()
            largest = int(np.abs(corner).sum(1).argmax())
            sketch = _Sketch(key, transposed, largest, len(rows), _unit_rows(corner)[largest])
            sketches[rows.shape[1], key.gathered].append(sketch)
    return sketches


def _best_place(matrix: Stored, sketch: _Sketch, cosine_by_row: np.ndarray) -> _PossibleCopy | None:
    """Return the rows of a stored matrix that fit a sketched weight best, if any are related to it."""
    possible_starts = matrix.shape[0] - sketch.row_count + 1
    if possible_starts <= 0:
        return None
    cosine_by_start = cosine_by_row[sketch.row : sketch.row + possible_starts]
    start = int(cosine_by_start.argmax())
    cosine = float(cosine_by_start[start])
    if cosine > RELATED:
        return _PossibleCopy(cosine, matrix, slice(start, start + sketch.row_count), sketch.transposed)
    return None


def as_rows(tensor: torch.Tensor, *, transposed: bool, is_stack: bool = False) -> torch.Tensor:
    """Return a weight as the matrix that a graph would store."""
    matrices = tensor.mT if transposed else tensor
    return matrices.flatten(0, -2) if is_stack else matrices.flatten(1)


def from_rows(rows: torch.Tensor, shape: tuple[int, ...], *, transposed: bool) -> torch.Tensor:
    """Return a stored matrix as the weight of that shape."""
    if transposed:
        return rows.reshape(*shape[:-2], shape[-1], shape[-2]).mT
    return rows.reshape(shape)


def _unit_rows(rows: np.ndarray) -> np.ndarray:
    """Return each row scaled to length 1; a row of zeros stays one."""
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.maximum(lengths, np.finfo(np.float32).tiny)
