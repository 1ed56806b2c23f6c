"""Saves edited graphs in place of the given ones, scores them, and records each such attempt."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from graphcheck.repair.lowering.scoring import Score, Scorer, SplitScore
from graphcheck.repair.workshop import Files, Workshop, discard, paths_of

Models = Mapping[int, ir.Model]  # by the part that each stands in for; any other part stays as it was given


class ScoredFiles(NamedTuple):
    """How some files did."""

    score: SplitScore
    spare_bytes: float  # by which they may still grow


class Trials:
    """The attempts of one search."""

    def __init__(self, shop: Workshop, given: Files, scorer: Scorer) -> None:
        self.shop = shop
        self.given = given
        self.scorer = scorer

    @functools.cached_property
    def score_of_given(self) -> SplitScore:
        return self.scorer.on_all(self.given)

    def saved(self, models: Models) -> Files:
        """Return the given files with these models in their places."""
        candidates = [self.shop.candidate(model, self.given.parts[part]) for part, model in models.items()]
        return self.shop.replacing(self.given, candidates)

    def discard(self, files: Files) -> None:
        """Delete what `saved` wrote."""
        for file, given in zip(files.parts, self.given.parts, strict=True):
            if file is not given:
                discard(file)

    @contextlib.contextmanager
    def trying(self, models: Models) -> Iterator[Files]:
        """Give the block the files of some models, and delete them afterwards."""
        files = self.saved(models)
        try:
            yield files
        finally:
            self.discard(files)

    def attempt(self, what: str, models: Models, *, hasty: bool = True) -> ScoredFiles:
        """Score some models on all samples or, if `hasty`, up to the first on which they fail."""
        self._announce(what)
        with self.trying(models) as files:
            score = self.scorer.on_all(files, hasty=hasty)
            spare_bytes = self.shop.room.left_beside(paths_of(files))
        refusals = [output.detail for output in score.overall.outputs if not output.name]
        if refusals:
            outcome = f"it does not run: {refusals[0]}"
        elif score.overall.passed:
            outcome = "it is within the budget on the samples"
        elif score.searched.passed and not score.overall.unmet:
            outcome = "it is over the budget on a sample that fix did not tune on"
        else:
            outcome = f"it is {score.overall.shortfall}"
        self.shop.note(what, outcome, score.overall.worst)
        return ScoredFiles(score, spare_bytes)

    def glance(self, what: str, models: Models) -> Score:
        """Score some models on a few samples, which is enough to choose between two ways to round."""
        self._announce(what)
        with self.trying(models) as files:
            score = self.scorer.on_a_few(files)
        outcome = "it is within the budget on a few samples" if score.passed else f"it is {score.shortfall}"
        self.shop.note(what, outcome, score.worst)
        return score

    def _announce(self, what: str) -> None:
        self.shop.check_time(f"attempt {len(self.shop.tried) + 1}: {what}")
