"""Finds a recipe, and the fewest nodes to leave in float, with which the samples hold the budget.

Improvements cost no speed, so they come first. Each is tried on top of those that were kept, and stays if it
helps noticeably. If that is not enough, the nodes are ranked, and bisection finds how many from the top of
the ranking must go back to float. Last, ranges are widened if other samples show them to be too narrow.

The invariant: the samples that are held out set no range and no rank. They only judge an outcome.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Collection

import onnx_ir as ir

from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.repair.lowering import ranking
from graphcheck.repair.lowering.declarations import declared_like
from graphcheck.repair.lowering.preparing import PreparedLowering
from graphcheck.repair.lowering.ranking import NodeGroup, nodes_of
from graphcheck.repair.lowering.recipes import Improvement, Recipe
from graphcheck.repair.lowering.scoring import Score, Scorer, SplitScore
from graphcheck.repair.workshop import OutOfTime, Workshop

_RANKED_SAMPLES = 4  # each costs a run for every group of nodes
_NOTICEABLE = 0.95  # two roundings of one graph differ by about this factor, so a smaller gain may be chance


class RecipeTuner:
    """The best recipe so far, and the nodes that it leaves in float."""

    def __init__(
        self, shop: Workshop, given: OnnxCandidate, scorer: Scorer, prepared: PreparedLowering
    ) -> None:
        self._shop = shop
        self._scorer = scorer
        self._given = given
        self._lowering = prepared.lowering
        self._work = prepared.calibration.work

        recipe = self._lowering.recipe(())
        assert recipe  # only an improvement can have nothing to change
        self.recipe = recipe
        self.floats: list[NodeGroup] = []
        self._improvements: list[Improvement] = []  # that the recipe has, wider ranges aside
        self._recipe_to_rank = recipe

    def tune(self) -> None:
        """Settle the `recipe` and the `floats`."""
        score = self._improve()
        self._recipe_to_rank = self.recipe  # not the widened one, which the samples held out had a say in
        if not score.has_room:
            self.floats = self._fewest_floats(passes_with_none=score.passed)
        self._widen_if_clipped()

    def build(self) -> ir.Model:
        """Return the low graph as it stands."""
        return self._build(self.recipe, nodes_of(self.floats))

    def still_low(self) -> list[NodeGroup]:
        """Return the groups that are not in float, with those first that are least worth it."""
        return [group for group in self._ranking if group not in self.floats]

    # Improvements.

    def _improve(self) -> Score:
        """Keep each improvement that helps, until the budget holds well. Return the last recipe's score."""
        score = self._attempt("lowered anew", self.recipe, in_float=())
        # One ruined tensor between two products would hide what an improvement does to the products.
        # So recipes are compared with only their products low.
        best_products = None
        for improvement in self._lowering.improvements:
            if score.has_room or (best_products and best_products.has_room):
                break
            self._shop.check_time(f"quantizing with {improvement.value}")
            recipe = self._lowering.recipe([*self._improvements, improvement])
            if recipe is None:
                continue
            if best_products is None:
                best_products = self._attempt("only products low", self.recipe, self.recipe.between_products)
            products = self._attempt(
                f"{improvement.value}, only products low", recipe, recipe.between_products
            )
            is_better = products.typical < _NOTICEABLE * best_products.typical
            if not is_better:
                continue

            self._improvements.append(improvement)
            self.recipe = recipe
            best_products = products
            if products.passed:
                what = ", ".join(kept.value for kept in self._improvements)
                score = self._attempt(what, recipe, in_float=())
            else:
                score = products  # with more nodes low, it would fail too
        return score

    # Nodes in float.

    @functools.cached_property
    def _ranking(self) -> list[NodeGroup]:
        recipe = self._recipe_to_rank
        self._shop.check_time(f"measuring what each of {len(recipe.roundings)} nodes does to the outputs")
        samples = self._scorer.searched
        stride = math.ceil(len(samples) / _RANKED_SAMPLES)
        feeds = [self._given.feeds(sample.case).arrays for sample in samples[::stride]]
        return ranking.rank(recipe, feeds, self._work, self._shop.check_time)

    def _fewest_floats(self, *, passes_with_none: bool) -> list[NodeGroup]:
        """Return the shortest start of the ranking that is enough; when time is up, the shortest so far."""
        products = set(self.recipe.products)
        passing: list[list[NodeGroup]] = [[]] if passes_with_none else []

        def is_enough(count: int) -> bool:
            floats = self._ranking[:count]
            nodes = nodes_of(floats)
            score = self._attempt(
                f"{len(nodes)} of {len(self.recipe.roundings)} nodes in float", self.recipe, nodes
            )
            if not score.passed:
                return False
            passing.append(floats)
            # Room for unseen inputs is worth any node but a product.
            more_would_cost_a_product = not products.isdisjoint(nodes_of(self._ranking[: count + 1]))
            return score.has_room or more_would_cost_a_product

        try:
            counts = range(len(self._ranking))
            return self._ranking[: bisect.bisect_left(counts, True, key=is_enough)]
        except OutOfTime:
            if not passing:
                raise
            self._shop.advice.append("Time was up before the search was done; --time-limit gives it longer.")
            return min(passing, key=len)

    # Wider ranges.

    def _widen_if_clipped(self) -> None:
        """Take wider ranges if the samples that were held out err most, and wider ones help.

        Those samples may fail by being clipped, and for that float is no cure.
        """
        searched, held_out = self._score_on_all_samples(self.recipe)
        if held_out.has_room or held_out.worst <= searched.worst:
            return
        wider = self._lowering.recipe([*self._improvements, Improvement.WIDER_RANGES])
        if wider is None:
            return

        worst = self._score_on_all_samples(wider).worst
        is_better = worst < held_out.worst
        self._shop.note(Improvement.WIDER_RANGES.value, "better" if is_better else "no better", worst)
        if is_better:
            self.recipe = wider

    # Trying a file.

    def _attempt(self, what: str, recipe: Recipe, in_float: Collection[str]) -> Score:
        """Return a file's score on the samples of the search, and record it as an attempt."""
        shop = self._shop
        shop.check_time(f"attempt {len(shop.tried) + 1}: {what}")
        with shop.trying(self._build(recipe, in_float), self._given) as candidate:
            score = self._scorer.score_searched(candidate)
        outcome = "it holds on the samples of the search" if score.passed else "it is over the budget"
        shop.note(what, outcome, score.worst)
        return score

    def _score_on_all_samples(self, recipe: Recipe) -> SplitScore:
        with self._shop.trying(self._build(recipe, nodes_of(self.floats)), self._given) as candidate:
            return self._scorer.score_all(candidate)

    def _build(self, recipe: Recipe, in_float: Collection[str]) -> ir.Model:
        return declared_like(recipe.build(in_float), self._given.source.graph)
