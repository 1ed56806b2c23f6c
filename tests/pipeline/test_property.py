"""With default options, a file that changes an output never passes, and a harmless edit does.

`benchmarks/mutations` runs the same trials for longer, and repeats one with `--seed N --keep DIR`.
"""

import freezing
import graph_edits
import mutating
import numpy as np
import oracle
import pytest
import random_models
from oracle import Truth

from graphcheck.results import Comparison, Gap

QUICK_SEEDS = range(32)
MODELS_TO_SEARCH = 40


@pytest.fixture
def first_mutant(save):
    """Return the first mutant of a kind whose truth is as wanted."""

    def first_mutant(kind, is_wanted):
        for number in range(MODELS_TO_SEARCH):
            try:
                made = mutating.mutant(number * mutating.SEEDS_PER_MODEL, kind)
            except graph_edits.NoPlace:
                continue
            if is_wanted(oracle.judge(made.original, save(made.graph))):
                return made
        pytest.fail(f"the oracle finds no such mutant of the kind '{kind}'")

    return first_mutant


def test_compare_agrees_with_plain_runs_of_both_sides(workers, tmp_path):
    trials = [mutating.trial(mutating.mutant(seed), workers, tmp_path) for seed in QUICK_SEEDS]
    assert [str(trial) for trial in trials if trial.outcome in mutating.FAILURES] == []
    judged = [trial.truth for trial in trials if trial.outcome == "right"]
    assert min(judged.count("changed"), judged.count("same")) >= len(trials) / 5


@pytest.mark.parametrize("kind", freezing.HARMFUL)
def test_a_file_that_is_right_only_on_the_sample_is_a_mismatch(first_mutant, workers, tmp_path, kind):
    made = first_mutant(kind, lambda truth: truth.word == "changed" and truth.shown_by != "the sample")
    trial = mutating.trial(made, workers, tmp_path)
    assert trial.outcome == "right", str(trial)


@pytest.mark.parametrize("kind", freezing.HARMLESS)
def test_a_file_that_only_looks_frozen_passes(first_mutant, workers, tmp_path, kind):
    trial = mutating.trial(first_mutant(kind, lambda truth: True), workers, tmp_path)
    assert (trial.truth, trial.outcome) == ("same", "right"), str(trial)


@pytest.mark.parametrize("kind", ["reordered outputs", "intermediate among outputs", "dropped output"])
def test_an_output_in_another_place_is_a_mismatch(first_mutant, workers, tmp_path, kind):
    trial = mutating.trial(first_mutant(kind, lambda truth: truth.word == "changed"), workers, tmp_path)
    assert trial.outcome == "right", str(trial)


def test_a_named_output_that_is_left_out_passes_with_a_gap_that_names_it(first_mutant, workers, tmp_path):
    made = first_mutant("dropped output", lambda truth: truth.word == "left out")
    trial = mutating.trial(made, workers, tmp_path)
    assert trial.outcome == "named gap", str(trial)


NO_BOXES = Truth("left out", left_out=("boxes",))


@pytest.mark.parametrize(
    ("truth", "verdict", "gap", "expected"),
    [
        (Truth("changed"), "mismatch", None, "right"),
        (Truth("changed"), "pass", None, "false pass"),
        (Truth("changed"), "pass", "boxes", "false pass"),
        (Truth("changed"), "error", None, "no verdict"),
        (Truth("broken"), "error", None, "right"),
        (Truth("broken"), "pass", None, "false pass"),
        (NO_BOXES, "pass", "boxes", "named gap"),
        (NO_BOXES, "pass", "scores", "false pass"),
        (NO_BOXES, "pass", None, "false pass"),
        (Truth("same"), "pass", None, "right"),
        (Truth("same"), "mismatch", None, "false alarm"),
        (Truth("same"), "error", None, "false alarm"),
        (Truth("undecided"), "pass", None, "not judged"),
    ],
)
def test_only_a_named_output_that_is_left_out_is_excused(truth, verdict, gap, expected):
    result = Comparison(verdict, gaps=[Gap(gap, "it was not checked")] if gap else [])
    assert mutating.outcome(truth, result, harmless=True) == expected


@pytest.mark.parametrize(("factor", "truth"), [(1, "same"), (1.0001, "undecided"), (1.02, "changed")])
def test_the_oracle_sees_the_smallest_part_of_an_output(save, factor, truth):
    made = next(
        made
        for made in (mutating.mutant(seed, "nothing") for seed in range(400))
        if max(made.original.model.heads[0].magnitudes) >= 1e6 * min(made.original.model.heads[0].magnitudes)
    )
    graph, unit = made.graph.graph, made.original.model.heads[0].unit
    factors = np.where(unit == unit.min(), factor, 1).astype("float32")
    graph_edits.append(graph, graph.output[0].name, "Mul", factors)
    assert oracle.judge(made.original, save(made.graph)).word == truth


def test_a_seed_repeats_its_model_and_its_mutant():
    first, _, again = (mutating.mutant(seed) for seed in (1, 9, 1))
    assert (first.kinds, first.graph) == (again.kinds, again.graph)
    assert random_models.build(0).graph == first.original.graph
