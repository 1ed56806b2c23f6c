"""A file that changes an output never passes, and a harmless edit is silent.

`scripts/bench-mutations` runs the same trials for longer, and repeats one with `--seed N --keep DIR`.
"""

import mutating
import numpy as np
import oracle
import pytest
import random_models

QUICK_SEEDS = range(32)


def test_compare_agrees_with_a_plain_run_of_both_sides(workers, tmp_path):
    trials = [mutating.trial(seed, workers, tmp_path) for seed in QUICK_SEEDS]
    assert [str(trial) for trial in trials if trial.outcome in mutating.FAILURES] == []
    judged = [trial.truth for trial in trials if trial.outcome == "right"]
    assert min(judged.count("changed"), judged.count("same")) >= len(trials) / 5


@pytest.mark.parametrize("seed", [66, 163, 287])
def test_an_output_in_another_place_does_not_pass(workers, tmp_path, seed):
    trial = mutating.trial(seed, workers, tmp_path)
    assert (trial.truth, trial.outcome in mutating.FAILURES) == ("changed", False)


@pytest.mark.parametrize(("factor", "truth"), [(1, "same"), (1.0001, "undecided"), (1.02, "changed")])
def test_the_oracle_sees_the_smallest_part_of_an_output(save, factor, truth):
    original = next(
        made
        for made in map(random_models.build, range(100))
        if max(made.model.heads[0].magnitudes) >= 1e6 * min(made.model.heads[0].magnitudes)
    )
    graph, unit = original.graph.graph, original.model.heads[0].unit
    mutating.append(
        graph, graph.output[0].name, "Mul", np.where(unit == unit.min(), factor, 1).astype("float32")
    )
    assert oracle.judge(original, save(original.graph)) == truth


def test_a_seed_repeats_its_mutant():
    first, _, again = (mutating.mutant(seed) for seed in (1, 9, 1))
    assert (first.kinds, first.graph) == (again.kinds, again.graph)
