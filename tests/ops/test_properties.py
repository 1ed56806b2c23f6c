"""Results that cannot be compared value by value: random ones, and those that torch leaves open."""

import re
import runpy

import numpy as np
import plain
import pytest
import torch
from ops.checking import check_calls, exported_as, run_ops
from scipy import stats

from graphcheck.ops import pack, unspecified
from graphcheck.ops.call import Observed, OpCall
from graphcheck.ops.model import Result, Target
from graphcheck.ops.onnx import whole_repro
from graphcheck.ops.suites import random_ops
from graphcheck.options import Options
from graphcheck.tensors import distributions
from graphcheck.tensors.distributions import Law, chance_if_independent, gap, gap_limit

SIZE = (random_ops.N, 1)
COIN = Law(0, 1, discrete=True)


def normal(rng):
    return rng.normal(size=SIZE)


def coin(p):
    return lambda rng: (rng.random(SIZE) < p) * 1.0


def channels(rng, shared=1):
    return np.broadcast_to(rng.random((*SIZE, shared)) > 0.2, (*SIZE, 2)) * 1.25


def permutation(rng):
    return rng.permutation(random_ops.N)


@pytest.mark.parametrize(
    ("law", "right", "tested", "expected"),
    [
        pytest.param(Law(), normal, normal, None, id="normal"),
        pytest.param(COIN, coin(0.1), coin(0.1), None, id="coin"),
        pytest.param(Law(levels=True), channels, channels, None, id="dropout2d"),
        pytest.param(Law(permutation=True), permutation, permutation, None, id="randperm"),
        pytest.param(Law(), normal, lambda r: normal(r) * 1.05, "another distribution", id="5%-too-wide"),
        pytest.param(COIN, coin(0.1), coin(0.11), "another distribution", id="p-off-by-0.01"),
        pytest.param(Law(0, 1), lambda r: r.random(SIZE), normal, "outside [0, 1]", id="range"),
        pytest.param(Law(levels=True), channels, lambda r: channels(r) / 1.25, "only", id="unscaled"),
        pytest.param(Law(levels=True), channels, lambda r: channels(r, 2), "within a channel", id="mask"),
        pytest.param(Law(), normal, lambda r: normal(np.random.default_rng(1)), "identical", id="frozen"),
        pytest.param(
            Law(permutation=True), permutation, lambda r: np.arange(random_ops.N), "another", id="identity"
        ),
    ],
)
def test_draws_are_judged_against_torchs(law, right, tested, expected):
    rng = np.random.default_rng(0)
    found = distributions.violation(law, right(rng), [tested(rng), tested(rng)], [tested(rng)], 1e-7)
    assert found is None if expected is None else expected in found


def test_weak_dependence_and_a_repeating_run_are_found():
    rng = np.random.default_rng(0)
    reference, one, two, later = (normal(rng) for _ in range(4))
    leaning = 0.05 * one + (1 - 0.05**2) ** 0.5 * two
    assert "one graph are not" in distributions.violation(Law(), reference, [one, leaning], [later], 1e-7)
    assert "two runs are identical" in distributions.violation(Law(), reference, [one, two], [one], 1e-7)


@pytest.mark.parametrize("shape", [(1, 3), (2, 2), (2, 3), (2, 4), (8, 8)])
@pytest.mark.parametrize("shared", [0, 0.1])
def test_the_chi_square_test_is_scipys(shape, shared):
    rng = np.random.default_rng(0)
    left, right = (rng.integers(labels, size=4000) for labels in shape)
    right = 2 * np.where(rng.random(left.size) < shared, left, right)
    expected = stats.chi2_contingency(stats.contingency.crosstab(left, right).count).pvalue
    assert chance_if_independent(left, right) == pytest.approx(expected, rel=1e-9, abs=0)


def test_the_kolmogorov_smirnov_gap_and_its_limit_are_scipys():
    ours, theirs = np.random.default_rng(0).normal(size=(2, random_ops.N)).round(2)
    assert gap(ours, theirs) == pytest.approx(stats.ks_2samp(ours, theirs, method="asymp").statistic)
    rate = distributions.OPERATOR_FALSE_ALARM_RATE
    chance = stats.kstwo.sf(gap_limit(random_ops.N, rate), random_ops.N // 2)
    assert 0.95 * rate < chance <= rate


def test_the_stated_false_alarm_rate_covers_every_test():
    draws = [draw for draws in random_ops.DRAWS.values() for draw in draws]
    columns = sum(max(2, len(draw.rows[0])) for draw in draws)
    tests_per_column = 4  # two of its distribution, and two of independence
    assert columns * tests_per_column <= distributions.MOST_SUITE_TESTS


def test_healthy_random_operators_pass(workers):
    result = run_ops(workers, "normal.in_place", "nn.functional.dropout", suite="random")
    assert [(row.status, row.compared) for row in result.rows] == [("pass", 2), ("pass", 2)]


def a_coin_keeps_its_odds():
    (draws,) = plain.converted(torch.bernoulli, torch.full((10_000,), 0.1))
    return abs(draws.mean() - 0.1) < 0.02  # over six standard deviations


def two_coins_differ():
    first, second = plain.converted(lambda p: (p.bernoulli(), p.bernoulli()), torch.full((100,), 0.5))
    return not np.array_equal(first, second)


def no_index_is_drawn_twice():
    (draws,) = plain.converted(lambda weights: weights.multinomial(5), torch.ones(100, 5))
    return (np.sort(draws) == np.arange(5)).all()


@pytest.mark.parametrize(
    ("name", "position", "expected", "is_fixed"),
    [
        ("bernoulli", 0, "another distribution", a_coin_keeps_its_odds),
        ("bernoulli", 1, "two draws in one graph are identical", two_coins_differ),
        ("multinomial", 2, "repeat an index", no_index_is_drawn_twice),
    ],
)
def test_upstream_bugs_are_caught(workers, name, position, expected, is_fixed):
    (result,) = check_calls(workers, [random_ops.builders(name, "float32", "plain")[position]()])
    if result.verdict == "pass" and is_fixed():
        pytest.skip("upstream has fixed this")
    assert result.kind == "distribution" and expected in result.reason


@pytest.mark.parametrize("random", [True, False])
def test_a_whole_calls_reproducer_shows_a_fault_and_only_a_fault(workers, tmp_path, random):
    drawn = random_ops.builders("randn_like", "float32", "plain")[0]()
    call = drawn if random else OpCall("sin", lambda x: [x.sin()], (torch.ones(3),))
    failure = Result(0, Target("cpu"), "mismatch", output=0, limit=1e-6)
    for status, scale in ((0, 1), (1, 1.1)):

        def wrong(x, scale=scale):
            return [output * scale for output in call.function(x)]

        member = pack.prepare(0, exported_as(wrong, call.function, *call.args, rule=call.rule), 0)
        script = whole_repro.write(member, failure, Options(repro=tmp_path / str(status)), workers)
        assert not re.search("(import|from) (graphcheck|scipy)", script.read_text())
        with pytest.raises(SystemExit, match=str(status)):
            runpy.run_path(script, run_name="__main__")


TIED = torch.tensor([2.0, 1.0, 2.0, 1.0, 0.0])


@pytest.mark.parametrize(
    ("indices", "stable", "expected"),
    [
        ([4, 3, 1, 2, 0], False, None),
        ([4, 1, 3, 0, 2], True, None),
        ([4, 3, 1, 2, 0], True, "stable"),
        ([4, 1, 1, 0, 2], False, "repeated"),
        ([4, 0, 3, 1, 2], False, "not the input's"),
        ([4, 1, 3, 0, 5], False, "out of range"),
    ],
)
def test_sort_may_order_ties_freely_unless_stable(indices, stable, expected):
    values, wanted = (x.numpy() for x in TIED.sort(stable=True))
    seen = Observed([values, wanted], [values, np.array(indices)], None, 1e-7)
    found = unspecified.rule_for("sort").violation(
        OpCall("sort", torch.sort, (TIED,), {"stable": stable}), seen
    )
    assert found is None if expected is None else expected in found


def test_another_choice_among_ties_passes_on_the_provider_and_a_wrong_one_does_not(workers):
    def from_the_end(x, k):
        values, indices = x.flip(0).topk(k)
        return values, 4 - indices

    def shifted(x, k):
        values, indices = x.topk(k)
        return values, indices + 1

    rule = unspecified.rule_for("topk")
    calls = [exported_as(wrong, torch.topk, TIED, 3, rule=rule) for wrong in (from_the_end, shifted)]
    assert [result.verdict for result in check_calls(workers, calls)] == ["pass", "mismatch"]


@pytest.mark.parametrize(
    ("name", "equivalent"),
    [
        ("linalg.eigh", lambda w, v: (w, -v)),
        ("linalg.eig", lambda w, v: (w[::-1], 1j * v[:, ::-1])),
        ("linalg.svd", lambda u, s, vh: (-u, s, -vh)),
        ("svd", lambda u, s, v: (-u, s, -v)),
        ("linalg.qr", lambda q, r: (-q, -r)),
    ],
)
def test_factorizations_may_differ_in_sign_and_in_nothing_else(name, equivalent):
    function = getattr(torch.linalg if "." in name else torch, name.rpartition(".")[2])
    call = OpCall(name, function, (torch.randn(4, 4, generator=torch.Generator().manual_seed(0)),))
    expected = [x.resolve_conj().numpy() for x in function(*call.args)]
    rule, actual = unspecified.rule_for(name), list(equivalent(*expected))
    assert rule.violation(call, Observed(expected, actual, None, 1e-7)) is None
    actual[-1] = actual[-1] * 1.001
    assert "miss" in rule.violation(call, Observed(expected, actual, None, 1e-7))
