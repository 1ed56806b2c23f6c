import math

import pytest

from graphcheck.results import Output
from graphcheck.verdict import State, excuses
from graphcheck.verdict.excuses import Flips

WRONG = Output("y", 0, 0.4, 0.3, passed=False)


def test_an_excuse_leaves_the_measurement_as_it_was():
    excused = excuses.granted(WRONG, excuses.cache(WRONG.error))
    assert (excused.error, excused.limit, excused.excuse.amount) == (0.4, 0.3, 0.4)
    assert (State.of(WRONG), State.of(excused)) == (State.WRONG, State.EXCUSED)
    assert excuses.withdrawn(excused) == excuses.granted(WRONG, None) == WRONG


BOUNDED = {
    "rounding-alone": (lambda amount: excuses.rounding_alone(amount, noise=0.01), 0.08),
    "carried-rounding": (excuses.carried_rounding, 0.02),
    "near-zero": (lambda amount: excuses.near_zero(amount, budget=0.3), 0.3),
    "tiny": (lambda amount: excuses.tiny(amount, accuracy=1e-7), 1e-7),
    "cache": (excuses.cache, math.sqrt(2)),
    "accepted": (lambda amount: excuses.accepted(amount, 0.01, "act"), 0.01),
    "derived-input": (lambda amount: excuses.derived_input(amount, ruin=0.5), 0.5),
}


@pytest.mark.parametrize("name", BOUNDED)
def test_an_excuse_covers_so_much_and_no_more(name):
    excuse, most = BOUNDED[name]
    assert excuse(most).most == most
    assert [excuse(amount) for amount in (most * 1.01, math.inf, math.nan)] == [None] * 3


@pytest.mark.parametrize(
    ("flipped", "made", "budget", "excused"),
    [
        pytest.param(1, 1, 0.05, True, id="a-lone-label"),
        pytest.param(2, 2, 0.3, False, id="both-of-two"),
        pytest.param(3, 8, 0.3, True, id="chance"),
        pytest.param(6, 8, 0.3, False, id="most-of-a-few"),
        pytest.param(3000, 10_000, 0.3, True, id="the-budget"),
        pytest.param(3100, 10_000, 0.3, False, id="over-the-budget"),
    ],
)
def test_a_share_of_flips_is_held_to_the_budget(flipped, made, budget, excused):
    assert (excuses.near_tie(Flips(flipped, made, budget), "argmax") is not None) == excused


def test_only_an_excuse_that_knows_nothing_of_the_output_leaves_a_gap():
    noisy = excuses.granted(WRONG, excuses.rounding_alone(0.4, 0.1))
    flipped = excuses.granted(WRONG, excuses.near_tie(Flips(1, 3, 0.3), "argmax"))
    assert excuses.gap_of(noisy, "sample 0").what == "y on sample 0"
    assert excuses.gap_of(flipped, "sample 0") is None
