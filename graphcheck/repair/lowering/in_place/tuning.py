"""Finds the cheapest forms with which the samples hold the budget.

What costs next to nothing comes first: each matrix is rounded again at its own size, and outliers are moved
if that helps. If that is not enough, each rounding's effect is measured, and `spending` chooses the upgrades.

The invariant: the samples that are held out set no scale and no rank. They only judge an outcome.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from graphcheck.graph import writing
from graphcheck.graph.file import Graph
from graphcheck.repair.lowering.in_place import changes, effects
from graphcheck.repair.lowering.in_place.effects import LadderStep
from graphcheck.repair.lowering.in_place.grids import FLOAT
from graphcheck.repair.lowering.in_place.twin import Twin
from graphcheck.repair.lowering.in_place.workpiece import Forms, Workpiece
from graphcheck.repair.lowering.int8 import dynamic
from graphcheck.repair.lowering.scoring import Score
from graphcheck.repair.lowering.spending import Purse
from graphcheck.repair.lowering.trials import Models, ScoredFiles, Trials
from graphcheck.repair.lowering.tuners import NOTICEABLE, blamed_nodes
from graphcheck.repair.surgery import Unfit
from graphcheck.repair.workshop import paths_of
from graphcheck.report.wording import counted
from graphcheck.results import Change, Finding


class WeightTuner:
    """The `Tuner` that holds a form for each matrix."""

    def __init__(self, trials: Trials, workpiece: Workpiece) -> None:
        self._trials = trials
        self._shop = trials.shop
        self._workpiece = workpiece
        self._matrices = workpiece.matrices
        self._upgrades: Sequence[LadderStep] = ()
        self._observed_twin: Twin | None = None
        self._has_observed = False
        self._tried: dict[frozenset[LadderStep], ScoredFiles] = {}

    @property
    def state(self) -> str:
        return self._state_with(self._upgrades)

    @property
    def is_all_float(self) -> bool:
        return self._workpiece.is_whole and set(self._forms_with(self._upgrades).values()) == {FLOAT}

    @property
    def is_short_of_bytes(self) -> bool:
        return self._purse.is_short_of_bytes

    def tune(self) -> None:
        if any(matrix.first_form.block for matrix in self._matrices):
            self._observe()
            self._shop.check_time(f"rounding {counted(len(self._matrices), 'weight')} again")
            for matrix in self._matrices:
                self._shop.check_time()
                matrix.values_in(matrix.first_form)
        # No attempt is hasty yet, so that they show which outputs are tight, and which samples worst.
        self._tried[frozenset()] = self._trials.attempt(self.state, self.build(), hasty=False)
        if not self._score_with(()).has_room:
            self._move_outliers_if_that_helps()
        if not self._score_with(()).has_room and self.trial().spare_bytes >= 0:
            self._purse.spend()
            self._upgrades = self._purse.taken

    def trial(self) -> ScoredFiles:
        return self._attempt(self._upgrades)

    def build(self) -> Models:
        return self._workpiece.build(self._forms_with(self._upgrades))

    def retreat(self, graphs: Sequence[Graph], findings: Sequence[Finding]) -> bool:
        # Where a layer only loses most, the measured effects know better what is worth its cost.
        blamed = blamed_nodes(graphs, [finding for finding in findings if finding.kind != "precision"])
        forms = self._forms_with(self._upgrades)
        accused = {matrix for matrix in self._matrices if changes.is_among(matrix, blamed)}
        was_at_fault = {node for finding in self._shop.first.comparison.findings for node in finding.nodes}
        if not accused and was_at_fault.intersection(blamed):
            raise Unfit("its fault is not in a weight")

        def is_next_for_a_blamed_matrix(upgrade: LadderStep) -> bool:
            ladder = upgrade.matrix.ladder
            return (
                upgrade.matrix in accused
                and ladder.index(upgrade.form) == ladder.index(forms[upgrade.matrix]) + 1
            )

        has_retreated = self._purse.retreat(is_next_for_a_blamed_matrix)
        self._upgrades = self._purse.taken
        return has_retreated

    def changes(self) -> list[Change]:
        return changes.list_changes(self._shop, self._workpiece, self._forms_with(self._upgrades))

    def as_scripted(self) -> Models:
        excluded = changes.nodes_in_code(self._forms_with(self._upgrades))
        ops = {use.float_op for matrix in self._matrices for use in matrix.uses}
        if any(matrix.is_a_table for matrix in self._matrices):
            ops.add("Transpose")  # by which a product shares a table
        weights = changes.format_of(self._matrices)
        in_float = self._workpiece.build(dict.fromkeys(self._matrices, FLOAT))
        scratch = self._shop.job.scratch
        return {
            part: dynamic.quantized(model, ops, weights, excluded, scratch)
            for part, model in in_float.items()
        }

    # The twin.

    def _observe(self) -> Twin:
        """Return the twin, by which the matrices know their operands."""
        if self._observed_twin is None:
            samples = self._trials.scorer.searched
            self._shop.check_time(f"running {counted(len(samples), 'sample')} with the model's own weights")
            self._observed_twin = Twin(self._workpiece, self._trials)
            if not self._has_observed:
                self._observed_twin.observe(samples)
                self._has_observed = True
        return self._observed_twin

    def _move_outliers_if_that_helps(self) -> None:
        self._observe()
        for matrix in self._matrices:
            matrix.factors = matrix.best_factors()
        if all(matrix.factors is None for matrix in self._matrices):
            return
        trial = self._trials.attempt("outliers moved into the weights", self.build(), hasty=False)
        helps = trial.score.searched.typical < NOTICEABLE * self.trial().score.searched.typical
        if helps and trial.spare_bytes >= 0:
            self._tried[frozenset()] = trial
            return
        for matrix in self._matrices:
            matrix.factors = None

    # Upgrades.

    @functools.cached_property
    def _purse(self) -> Purse[LadderStep]:
        twin = self._observe()
        self._observed_twin = None  # it holds all weights in float, and is not needed again
        self._shop.check_time(f"measuring what each of {len(self._matrices)} weights does to the outputs")
        first = self._attempt(())
        samples = effects.samples_for_effects(self._trials.scorer.searched, self._matrices)
        watched = first.score.searched.tight_outputs
        harms = effects.harms(twin, self._matrices, samples, watched, self._shop.check_time)
        all_bytes = sum(map(writing.size_of, paths_of(self._trials.given)))
        ranked = effects.ranked_upgrades(self._matrices, harms, all_bytes)
        return Purse(self._shop, ranked, first.spare_bytes, self._score_with)

    def _forms_with(self, upgrades: Sequence[LadderStep]) -> Forms:
        """Return each matrix's form: the highest that some upgrades give it."""
        forms = {matrix: matrix.first_form for matrix in self._matrices}
        for matrix, form, *_ in upgrades:
            forms[matrix] = max(forms[matrix], form, key=matrix.ladder.index)
        return forms

    def _state_with(self, upgrades: Sequence[LadderStep]) -> str:
        state = f"{counted(len(self._matrices), 'weight')} rounded again"
        upgraded = {upgrade.matrix for upgrade in upgrades}
        return f"{state}, {len(upgraded)} with more precision" if upgraded else state

    def _score_with(self, upgrades: Sequence[LadderStep]) -> Score:
        """Rounding that makes up for errors fits the search's samples, so those held out judge too."""
        return self._attempt(upgrades).score.foreseen_from(self._trials.score_of_given)

    def _attempt(self, upgrades: Sequence[LadderStep]) -> ScoredFiles:
        key = frozenset(upgrades)
        if key not in self._tried:
            models = self._workpiece.build(self._forms_with(upgrades))
            self._tried[key] = self._trials.attempt(self._state_with(upgrades), models)
        return self._tried[key]
