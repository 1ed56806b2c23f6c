import numpy as np
import pytest

from graphcheck.outputs.tallies import FromSample, Mean


@pytest.mark.parametrize("rising", [True, False])
def test_the_samples_that_tie_with_the_last_of_the_worst_are_counted_in_any_order(rising):
    rng = np.random.default_rng(0)
    for _ in range(200):
        values = rng.integers(rng.integers(1, 8), size=rng.integers(1, 30)).tolist()
        mean = Mean(rising)
        for number, value in enumerate(values):
            for _step in range(2):
                mean.add_rows(FromSample(number, ""), np.array([value]))
        ranked = sorted(values, reverse=not rising)
        listed = [scored.value for scored in mean.worst]
        assert listed == ranked[: len(listed)]
        assert mean.more_tied == ranked[len(listed) :].count(listed[-1])
