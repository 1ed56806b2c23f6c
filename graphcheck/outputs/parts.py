"""Splits an output into the parts that are judged apart, so that large numbers cannot hide small ones."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Given, Replay
from graphcheck.reference.tape import Step, Value, span
from graphcheck.tensors.metrics import HUGE, as_real, is_exact

_GAP = 16  # numbers this much smaller keep at most four of int8's bits, and weigh under 0.4% in a norm
_CHANCE = 1e-6  # that so many numbers of one distribution lie below such a gap
_BAND = 1000  # float32 holds a channel this much smaller than the largest to its own rounding
_MATERIAL = 0.05  # fewer small channels are the dead ones of a network, which low precision may lose
_DENSE = 0.5  # a channel that is mostly zeros is one that a ReLU cut off, and not one of another unit
_LEAST_EXPONENT = -1074  # of a float64
_MOST_EXPONENT = 1024
_CHUNK = 1 << 18  # elements that stay in the cache
_MARK = 0.25  # added to each label, so that none equals a fill such as 0 or 1


@dataclass(frozen=True)
class Part:
    """Some elements of an output."""

    where: Any  # an index into its flat elements
    source: Step | None  # that computed them; None for an input, a weight or a fill
    name: str = ""  # empty for the whole


class PartOrigin(NamedTuple):
    """The elements of an output that one source line computed."""

    mask: Any  # True for all of them
    value: Value | None  # None for a fill
    name: str = ""


def parts_of(
    origins: Iterable[PartOrigin], expected: np.ndarray, counted: np.ndarray, *, tight: bool
) -> list[Part]:
    """Return the parts that the tape shows, each split again where magnitudes differ; `tight` for float32."""
    parts = []
    for mask, made, name in origins:
        mask, source = mask & counted, made.step if made else None
        scaled = not is_exact(expected.dtype) and not kinds.is_unit(source)
        pieces = list(_by_magnitude(expected, mask, tight)) if scaled else [mask]
        for piece in filter(np.any, pieces):
            top = f"its values up to {np.abs(as_real(expected)[piece]).max():.2g}" if len(pieces) > 1 else ""
            parts.append(Part(slice(None) if piece.all() else piece.ravel(), source, top or name))
    return parts or [Part(slice(None), None)]


def arrangement(value: Value) -> tuple[list[Step], list[Value]]:
    """Return the last steps before an output, which only arrange it, and the tensors that they start from."""
    steps, origins = [], []
    pending, seen = [value], {value}
    while pending:
        step = (made := pending.pop()).step
        operands = {v for v in step.inputs if v.dtype.is_floating_point} if step else set()
        if step and operands and kinds.arranges(step):
            steps.append(step)
            pending += operands - seen
            seen |= operands
        else:
            origins.append(made)
    return steps, sorted(origins, key=lambda origin: origin.index)


def origins_of(value: Value, shape: tuple[int, ...], given: Given) -> Iterator[PartOrigin]:
    """Replay the steps that only arrange the output, with a label in place of each tensor that they take."""
    origins = arrangement(value)[1]
    if value.dtype.is_floating_point and any(map(kinds.joins, span([value], origins)[0])):
        # The calls of one line, as in a loop over time, are one part.
        places = [(origin.step.site, origin.step.op) if origin.step else origin for origin in origins]
        numbers = {place: number + _MARK for number, place in enumerate(dict.fromkeys(places))}
        labels = _labels(value, {o: numbers[place] for o, place in zip(origins, places, strict=True)}, given)
        if labels is not None and labels.shape == shape:
            sources = {numbers[place]: origin for origin, place in zip(origins, places, strict=True)}
            for label in sources:
                step = sources[label].step
                where = f"{step.op} in {step.site.place}" if step else sources[label].name
                yield PartOrigin(labels == label, sources[label], f"the values that come from {where}")
            yield PartOrigin(
                ~np.isin(labels, list(sources)), None, "the elements where the reference has only padding"
            )
            return
    yield PartOrigin(True, origins[-1])


def _labels(value: Value, numbers: Mapping[Value, float], given: Given) -> np.ndarray | None:
    """Masks and indices keep their real values. Without labels, the magnitudes alone show the parts."""
    steps, _ = span([value], numbers)
    arranged, pending = set(), [value]
    while pending:
        if (made := pending.pop()) not in numbers and made not in arranged and made.step:
            arranged.add(made)
            pending += [v for v in made.step.inputs if v.dtype.is_floating_point]
    exact = list(
        {v for step in steps if arranged & {*step.outputs} for v in step.inputs} - arranged - {*numbers}
    )
    replay = Replay()
    replay.held.update(zip(exact, Replay(given).get_all(exact), strict=True))
    replay.held.update(
        (v, torch.full(v.shape, n, dtype=v.dtype, device=v.device)) for v, n in numbers.items()
    )
    return None if (tensor := replay.get(value)) is None else as_real(sampling.plain(tensor))


def _by_magnitude(expected: np.ndarray, mask: np.ndarray, tight: bool) -> Iterator[np.ndarray]:
    """Split along an axis whose slices differ in size, or else between two groups of elements."""
    with np.errstate(all="ignore"):
        sizes = np.asarray(np.abs(as_real(expected)))
        np.copyto(sizes, 0, where=~(mask & (sizes < HUGE) & (sizes > 1 / HUGE)))
    for axis in range(sizes.ndim):
        others = tuple(i for i in range(sizes.ndim) if i != axis)
        filled = np.count_nonzero(sizes, axis=others, keepdims=True)
        dense = filled > _DENSE * np.count_nonzero(mask, axis=others, keepdims=True)
        tops = np.where(dense, sizes.max(axis=others, keepdims=True, initial=0), 0)
        each = int(filled[dense].min(initial=sizes.size))
        if cuts := _cuts(tops, each, tight, _BAND if tight and each > 1 else math.inf):
            group = np.where(dense, np.digitize(tops, cuts), len(cuts))
            yield from (
                piece for k in range(len(cuts) + 1) for piece in _split(sizes, mask & (group == k), tight)
            )
            return
    yield from _split(sizes, mask, tight)


def _split(sizes: np.ndarray, mask: np.ndarray, tight: bool) -> list[np.ndarray]:
    cuts = _cuts(sizes if mask.all() else sizes[mask], 1, tight, math.inf)
    return [mask & (np.digitize(sizes, cuts) == k) for k in range(len(cuts) + 1)] if cuts else [mask]


def _cuts(sizes: np.ndarray, each: int, tight: bool, band: float) -> list[float]:
    """Return where to cut these sizes, of `each` elements apiece: at a gap, or when they span a `band`."""
    counts = _counts_by_exponent(sizes.ravel())
    cuts, present = [], np.flatnonzero(counts)[::-1].tolist()
    top = max(present, default=0)
    for higher, lower in itertools.pairwise(present):
        below, gap = counts[: lower + 1].sum(), 2.0 ** (higher - lower) >= _GAP
        unlikely = (higher - lower) * each * below > math.log2(counts.sum() / _CHANCE)
        if ((gap and unlikely) or 2.0 ** (top - lower) > band) and (
            tight or below >= _MATERIAL * counts.sum()
        ):
            cuts.append(2.0 ** (lower + _LEAST_EXPONENT))
            top = lower
    return cuts[::-1]


def _counts_by_exponent(sizes: np.ndarray) -> np.ndarray:
    """Count the sizes that are not 0 by their binary exponent, from the least on."""
    counts = np.zeros(_MOST_EXPONENT - _LEAST_EXPONENT + 1, np.int64)
    for start in range(0, sizes.size, _CHUNK):
        some = sizes[start : start + _CHUNK]
        counts += np.bincount(np.frexp(some[some > 0])[1] - _LEAST_EXPONENT, minlength=len(counts))
    return counts
