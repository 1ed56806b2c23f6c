"""Mutates random models' graphs and interfaces, and holds `compare`, at its defaults, to a plain oracle.

A seed decides the model, the sample and the mutation, so `trial(mutant(seed), ...)` repeats a failure.
"""

from __future__ import annotations

import copy
import functools
import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

import freezing
import mutations
import onnx
import oracle
import random_models
from graph_edits import NoPlace

from graphcheck import pipeline
from graphcheck.errors import GraphcheckError
from graphcheck.loading import models
from graphcheck.options import Options
from graphcheck.results import Comparison
from graphcheck.runtime.client import Workers

HARMFUL = (*mutations.HARMFUL, *freezing.HARMFUL)
HARMLESS = (*mutations.HARMLESS, *freezing.HARMLESS)
FAILURES = ("false pass", "false alarm", "no verdict", "crash")
SEEDS_PER_MODEL = 4  # an export costs as much as a comparison

_FREEZINGS = freezing.HARMFUL | freezing.HARMLESS
_EDITS = mutations.HARMFUL | mutations.HARMLESS


@dataclass(frozen=True)
class Mutant:
    """A model, and its graph after one mutation; half have a harmless one on top, as a disguise."""

    seed: int
    original: random_models.Original
    graph: onnx.ModelProto
    kinds: tuple[str, ...]


@dataclass(frozen=True)
class Trial:
    """What the oracle and `compare` made of one mutant.

    outcome:
        "right", or one of FAILURES, where "no verdict" is an error on a changed file that onnxruntime opens;
        "named gap", for a pass whose gaps name each output that is left out;
        "not judged", where the oracle is undecided, or a harmful edit changed nothing that it tried.
    """

    seed: int
    kinds: Sequence[str]
    truth: str  # the oracle's word
    shown_by: str
    outcome: str
    detail: str = ""

    def __str__(self) -> str:
        truth = f"{self.truth} on {self.shown_by}" if self.shown_by else self.truth
        return f"{self.outcome}: seed {self.seed} ({', '.join(self.kinds)}; {truth}) {self.detail}"


@functools.lru_cache(maxsize=16)
def _traced(number: int) -> freezing.Traced:
    return freezing.trace(random_models.build(number))


def mutant(seed: int, kind: str | None = None) -> Mutant:
    """Return the mutant of a seed; with a `kind`, that mutation alone of the seed's model.

    Raises:
        NoPlace: The model has nothing that the given kind applies to.
    """
    traced, rng = _traced(seed // SEEDS_PER_MODEL), Random(f"mutation {seed}")
    graph = copy.deepcopy(traced.original.graph)

    def apply(kind: str) -> str:
        if kind in _FREEZINGS:
            _FREEZINGS[kind](graph.graph, rng, traced)
        else:
            _EDITS[kind](graph.graph, rng)
        return kind

    def apply_one_of(kinds: Sequence[str]) -> str:
        while True:
            try:
                return apply(rng.choice(kinds))
            except NoPlace:
                continue

    if kind:
        return Mutant(seed, traced.original, graph, (apply(kind),))
    kinds = [apply_one_of(HARMFUL + HARMLESS)]
    if rng.random() < 0.5:
        kinds.append(apply_one_of(list(mutations.HARMLESS)))
    return Mutant(seed, traced.original, graph, tuple(kinds))


def trial(made: Mutant, workers: Workers, folder: Path) -> Trial:
    """Write a mutant into `folder`, and hold `compare` to the oracle. Every file gets the same options."""
    path = folder / "mutant.onnx"
    onnx.save(made.graph, path)
    truth = oracle.judge(made.original, path)
    ending = functools.partial(Trial, made.seed, made.kinds, truth.word, truth.shown_by)
    options = Options(onnx=path, cache=False)
    try:
        subject = models.from_objects(made.original.model, made.original.inputs, options)
        result = pipeline.compare(subject, options, workers=workers, depth="layers")
    except GraphcheckError as error:
        result = Comparison("error", error=error.cause)
    except Exception:
        return ending("crash", traceback.format_exc(limit=-3))
    return ending(outcome(truth, result, harmless=made.kinds[0] in HARMLESS), _said(result))


def outcome(truth: oracle.Truth, result: Comparison, *, harmless: bool) -> str:
    """Return how a result stands to the truth, in the words of `Trial.outcome`."""
    passed = result.verdict == "pass"
    if truth.word == "same" and harmless:
        return "right" if passed else "false alarm"
    if truth.word in ("same", "undecided"):
        return "not judged"
    if passed:
        named = {word for gap in result.gaps for word in re.findall(r"\w+", gap.what)}
        excused = truth.word == "left out" and named.issuperset(truth.left_out)
        return "named gap" if excused else "false pass"
    if result.verdict == "mismatch" or truth.word == "broken":
        return "right"
    return "no verdict"


def _said(result: Comparison) -> str:
    parts = [result.error] if result.error else []
    for finding in result.findings:
        what = finding.detail or finding.error
        parts.append(f"{finding.kind} {finding.severity} in {finding.modules}: {what}")
    parts += [f"gap in {gap.what}: {gap.why}" for gap in result.gaps]
    return "; ".join(parts)
