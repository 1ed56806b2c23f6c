"""Lowers the float graph anew: finds a recipe, and the fewest nodes to leave in float, that hold the budget.

Improvements cost no speed, so they come first. Each is tried on top of those that were kept, and stays if it
helps noticeably. If that is not enough, the nodes are ranked, and `spending` chooses those that go back to
float. Last, ranges are widened if other samples show them to be too narrow.

The invariant: the samples that are held out set no range and no rank. They only judge an outcome.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence

from graphcheck.graph.file import Graph
from graphcheck.repair.lowering import changes, ranking
from graphcheck.repair.lowering.declarations import declared_like
from graphcheck.repair.lowering.preparing import PreparedLowering
from graphcheck.repair.lowering.ranking import NodeGroup, nodes_of
from graphcheck.repair.lowering.recipes import Improvement, Recipe
from graphcheck.repair.lowering.scoring import Score
from graphcheck.repair.lowering.spending import Purse
from graphcheck.repair.lowering.trials import Models, ScoredFiles, Trials
from graphcheck.repair.lowering.tuners import NOTICEABLE, blamed_nodes
from graphcheck.results import Change, Finding

_RANKED_SAMPLES = 4  # each costs a run for every group of nodes
_PRODUCTS_ONLY = "only MatMul and Conv nodes in low precision"


class RecipeTuner:
    """The `Tuner` that holds the best recipe so far, and the nodes that it leaves in float."""

    def __init__(self, trials: Trials, prepared: PreparedLowering) -> None:
        self._trials = trials
        self._shop = trials.shop
        self._given = trials.given.step.source.graph
        self._lowering = prepared.lowering
        self._work = prepared.calibration.work

        recipe = self._lowering.recipe(())
        assert recipe  # only an improvement can have nothing to change
        self._recipe = recipe
        self._floats: list[NodeGroup] = []
        self._improvements: list[Improvement] = []  # that the recipe has, wider ranges aside
        self._recipe_to_rank = recipe
        self._products_hold = False  # with only them low, the budget holds well
        self._tried: dict[tuple[Recipe, frozenset[NodeGroup]], ScoredFiles] = {}

    @property
    def state(self) -> str:
        return self._state_with(self._floats)

    @property
    def is_all_float(self) -> bool:
        return self._recipe.is_all_float(nodes_of(self._floats))

    @property
    def is_short_of_bytes(self) -> bool:
        return self._purse.is_short_of_bytes

    def tune(self) -> None:
        self._improve()
        self._recipe_to_rank = self._recipe  # not the widened one, which the samples held out had a say in
        if not self._score_with(()).has_room:
            self._choose_floats()
        self._widen_if_clipped()

    def trial(self) -> ScoredFiles:
        return self._attempt(self.state, self._recipe, self._floats)

    def build(self) -> Models:
        return self._build(self._recipe, nodes_of(self._floats))

    def retreat(self, graphs: Sequence[Graph], findings: Sequence[Finding]) -> bool:
        blamed = blamed_nodes(graphs, findings)
        in_float = set(nodes_of(self._floats))
        self._purse.taken = [group for group in self._purse.ranked if not in_float.isdisjoint(group.nodes)]
        has_retreated = self._purse.retreat(lambda group: not set(group.nodes).isdisjoint(blamed))
        self._floats = self._purse.taken
        return has_retreated

    def changes(self) -> list[Change]:
        return changes.list_changes(self._shop, self._lowering, self._recipe, self._floats)

    def as_scripted(self) -> Models:
        excluded = changes.nodes_in_code(self._shop, self._lowering, self._recipe, self._floats)
        return {0: declared_like(self._lowering.as_scripted(excluded), self._given)}

    # Improvements.

    def _improve(self) -> None:
        """Keep each improvement that helps, until the budget holds well."""
        if self._attempt("converted again from float", self._recipe, floats=()).score.searched.has_room:
            return
        # One ruined tensor between two products would hide what an improvement does to the products.
        # So recipes are compared with only their products low.
        best = None
        for improvement in self._lowering.improvements:
            self._shop.check_time(f"quantizing with {improvement.value}")
            recipe = self._lowering.recipe([*self._improvements, improvement])
            if recipe is None:
                continue
            if best is None:
                best = self._with_only_products_low(_PRODUCTS_ONLY, self._recipe)
                if best.has_room:
                    break
            score = self._with_only_products_low(f"{improvement.value}, {_PRODUCTS_ONLY}", recipe)
            if score.typical < NOTICEABLE * best.typical:
                self._improvements.append(improvement)
                self._recipe = recipe
                best = score
            if best.has_room:
                break
        self._products_hold = best is not None and best.has_room

    def _with_only_products_low(self, what: str, recipe: Recipe) -> Score:
        return self._trials.glance(what, self._build(recipe, recipe.between_products))

    # Nodes in float.

    @functools.cached_property
    def _purse(self) -> Purse[NodeGroup]:
        return self._new_purse(with_products=True)

    def _choose_floats(self) -> None:
        """Most measurements go to the products, so those are ranked only if the others are not enough."""
        if self._products_hold:
            purse = self._new_purse(with_products=False)
            purse.spend()
            self._floats = purse.taken
            if self._score_with(self._floats).passed:
                return
        self._purse.spend()
        self._floats = self._purse.taken

    def _new_purse(self, *, with_products: bool) -> Purse[NodeGroup]:
        recipe = self._recipe_to_rank
        self._shop.check_time("measuring what the rounding of each node does to the outputs")
        samples = self._trials.scorer.searched
        stride = math.ceil(len(samples) / _RANKED_SAMPLES)
        feeds = [sample.calls[0].feeds for sample in samples[::stride]]
        ranked = ranking.rank(
            recipe,
            feeds,
            self._work,
            self._lowering.weight_bytes,
            self._shop.check_time,
            with_products=with_products,
        )
        spare_bytes = self._attempt(self._state_with(()), recipe, floats=()).spare_bytes
        return Purse(self._shop, ranked, spare_bytes, self._score_with)

    def _score_with(self, floats: Sequence[NodeGroup]) -> Score:
        return self._attempt(self._state_with(floats), self._recipe, floats).score.searched

    def _state_with(self, floats: Sequence[NodeGroup]) -> str:
        return f"{len(nodes_of(floats))} of {len(self._recipe.roundings)} nodes in float"

    # Wider ranges.

    def _widen_if_clipped(self) -> None:
        """Take wider ranges if the samples that were held out err most, and wider ones help.

        Those samples may fail by being clipped, and for that float is no cure.
        """
        searched, held_out = self.trial().score
        if held_out.has_room or held_out.worst <= searched.worst or self._shop.seconds_left <= 0:
            return
        wider = self._lowering.recipe([*self._improvements, Improvement.WIDER_RANGES])
        if wider is None:
            return
        score = self._attempt(Improvement.WIDER_RANGES.value, wider, self._floats).score
        if score.searched.passed and score.overall.worst < held_out.worst:
            self._recipe = wider

    # Trying a file.

    def _attempt(self, what: str, recipe: Recipe, floats: Sequence[NodeGroup]) -> ScoredFiles:
        """Return how a file does, which is measured once."""
        key = recipe, frozenset(floats)
        if key not in self._tried:
            self._tried[key] = self._trials.attempt(what, self._build(recipe, nodes_of(floats)))
        return self._tried[key]

    def _build(self, recipe: Recipe, in_float: Collection[str]) -> Models:
        return {0: declared_like(recipe.build(in_float), self._given)}
