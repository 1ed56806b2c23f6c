"""Reads what `--metric` asks for: `top1`, `kl<=0.01`, `cosine:pooled>=0.99`, or a function."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphcheck.errors import InputError
from graphcheck.tensors.agreement import MEASURES, OF_TEXTS, Fit, Measure, Pair

_SPELLING = re.compile(r"\s*(?P<name>\w*)\s*(?::(?P<output>[^<>=]+?))?\s*(?:(?P<sign>[<>]=)(?P<bound>.*))?")
_HOW = f"write NAME, 'NAME>=X' or 'NAME<=X', with one of {', '.join(MEASURES)}."


@dataclass(frozen=True, eq=False)
class AskedMetric:
    """One metric, with its bound if it has one."""

    name: str
    measure: Measure
    output: str | None = None  # a glob
    bound: float | None = None
    at_most: bool = False
    own: bool = False  # the user's function, of which nothing is known

    @property
    def is_of_texts(self) -> bool:
        return self.name in OF_TEXTS and not self.own

    def is_met(self, value: float) -> bool:
        return self.bound is None or (value <= self.bound if self.at_most else value >= self.bound)


def parse(metrics: Sequence[str | Callable[..., Any]]) -> list[AskedMetric]:
    """A bound with no name, as in `[function, ">=0.9"]`, belongs to the function before it."""
    asked: list[AskedMetric] = []
    for metric in metrics:
        if callable(metric):
            asked.append(_of_function(metric))
            continue
        spelled = _SPELLING.fullmatch(metric) if isinstance(metric, str) else None
        if spelled and (name := spelled["name"].lower()) in MEASURES:
            plain = AskedMetric(name, MEASURES[name])
        elif spelled and not spelled["name"] and asked and asked[-1].own:
            plain = asked.pop()
        else:
            raise InputError(f"metric cannot be {metric!r}.", _HOW)
        bound = _bound(spelled["bound"], metric) if spelled["sign"] else None
        if bound is not None and spelled["sign"] == ">=" and not plain.own and bound > plain.measure.largest:
            cause = f"No file can meet {metric!r}, as {plain.name} is {plain.measure.largest:g} at most."
            raise InputError(cause, "give a share as 0.98, not in percent.")
        asked.append(
            dataclasses.replace(plain, output=spelled["output"], bound=bound, at_most=spelled["sign"] == "<=")
        )
    return asked


def _bound(text: str, metric: str) -> float:
    try:
        bound = float(text)
    except ValueError:
        bound = math.nan  # and refused with it
    if not math.isfinite(bound):
        raise InputError(f"The bound of the metric {metric!r} is no finite number.", _HOW)
    return bound


def _of_function(function: Callable[..., Any]) -> AskedMetric:
    def rows(pair: Pair) -> np.ndarray:
        values = function(pair.expected.copy(), pair.actual.copy())
        if values is None:
            raise TypeError("it returned None")
        return np.asarray(values, np.float64).ravel()

    measure = Measure(rows, lambda name, array: Fit.LIKELY, "numpy arrays that it gives a number for")
    return AskedMetric(getattr(function, "__name__", type(function).__name__), measure, own=True)
