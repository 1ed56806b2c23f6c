"""Which outputs a `--metric` is taken on, and how samples add up."""

import math
import subprocess
import sys

import numpy as np
import pytest
import scipy.stats

from graphcheck.errors import InputError
from graphcheck.outputs.metrics import Sides, Tallies
from graphcheck.outputs.tallies import Text
from graphcheck.report import wording
from graphcheck.results import Metric, Scored
from graphcheck.tensors import asked

LOGITS = np.arange(24, dtype=np.float32).reshape(3, 8) % 7


def sides(expected, actual, counted=True):
    return Sides(expected, actual, lambda shape: np.broadcast_to(counted, shape))


def test_rows_and_steps_count_singly_and_padding_does_not():
    measures, logits, counted = Tallies(["top1"]), LOGITS[None], np.array([[[True], [True], [False]]])
    spoiled = logits * np.float32([[1], [-1], [-1]])
    measures.add(
        0, "a.txt", {"hidden": sides(logits, -logits, counted), "logits": sides(logits, spoiled, counted)}
    )
    for sign in (1, -1, -1, -1):
        measures.add(1, "", {"logits": sides(LOGITS[:1], sign * LOGITS[:1])})
    (metric,) = measures.metrics()
    assert (metric.output, metric.value, metric.rows) == ("logits", 2 / 6, 6)
    assert [(each.name, each.value) for each in metric.worst] == [("sample 1", 0.25), ("a.txt", 0.5)]


def test_a_function_shows_which_end_is_its_worst():
    def gap(expected, actual):
        return np.abs(expected - actual)[:, 0].max()

    measures = Tallies([gap])
    for index in range(50):
        measures.add(index, "", {"y": sides(LOGITS, LOGITS + index), "flat": sides(LOGITS[0], LOGITS[0])})
    (metric,) = measures.metrics()
    assert (metric.name, metric.value, [each.sample for each in metric.worst]) == (
        "gap",
        24.5,
        [49, 48, 47, 46, 45],
    )


@pytest.mark.parametrize("metric", ["top2", "top1>0.9", "top1>=high", "kl<=nan", ">=1", "", 3])
def test_a_misspelled_metric_is_refused(metric):
    with pytest.raises(InputError, match="metric"):
        Tallies([metric])


@pytest.mark.parametrize("metric", ["boxes", "top1:other"])
def test_a_metric_that_fits_no_output_is_refused(metric):
    measures = Tallies([metric])
    measures.add(0, "", {"y": sides(LOGITS, LOGITS)})
    with pytest.raises(InputError, match=r"(?s)fits no output.*y float32 \[3, 8\]"):
        measures.require_fit()


@pytest.mark.parametrize(
    ("mean", "values", "named"),
    [(0.9, [0, 0, 1], 2), (0.2, [0.5, 0.1, 0], 1), (1, [1, 1], 0), (math.inf, [math.inf, 1], 1)],
)
def test_only_samples_that_are_worse_than_the_mean_are_called_worst(mean, values, named):
    worst = [Scored(index, "a.png", value) for index, value in enumerate(values)]
    assert wording.below_the_mean(Metric("m", "y", mean, worst=worst)) == worst[:named]


def test_a_bound_that_the_shell_took_is_refused(tmp_path):
    command = [sys.executable, "-m", "graphcheck", "compare", "m.py", "--metric", "top1"]
    with (tmp_path / "=0.98").open("w") as redirected:
        done = subprocess.run(command, cwd=tmp_path, stdout=redirected, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2 and "'NAME>=0.98'" in done.stderr


def test_a_bound_in_percent_is_refused():
    with pytest.raises(InputError, match="top1 is 1 at most"):
        asked.parse(["top1>=98"])


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("f4")


def measured(metric, **outputs):
    measures = Tallies([metric])
    measures.add(0, "", {name: sides(array, array) for name, array in outputs.items()})
    measures.require_fit()
    return measures


PIXELS_AND_SCORES = np.concatenate([100 + normal(1, 4, 50), np.full((1, 8, 50), 0.01, "f4")], 1)


@pytest.mark.parametrize(
    ("metric", "outputs", "fitting"),
    [
        pytest.param("cosine", {"logits": normal(1, 1)}, "rank", id="cosine-of-one-logit"),
        pytest.param("cosine", {"logits": normal(8, 1)}, "rank", id="cosine-of-a-batch-of-those"),
        pytest.param("cosine", {"y": normal(1)}, "snr", id="cosine-of-one-number"),
        pytest.param("cosine", {"y": np.arange(6).reshape(2, 3)}, "top1", id="cosine-of-labels"),
        pytest.param("cosine", {"y": PIXELS_AND_SCORES}, "boxes", id="cosine-of-a-head"),
        pytest.param("snr", {"y": PIXELS_AND_SCORES}, "boxes", id="snr-of-a-head"),
        pytest.param("top1", {"y": PIXELS_AND_SCORES}, "boxes", id="top1-of-a-head"),
        pytest.param("top1", {"logits": normal(4, 1)}, "rank", id="top1-of-one-class"),
        pytest.param("kl", {"logits": normal(1, 1, 8, 8)}, "iou", id="kl-of-one-class"),
        pytest.param("top5", {"logits": normal(4, 5)}, "top1", id="top5-of-five"),
        pytest.param(
            "top1", {"logits": normal(2, 1), "hidden_states.0": normal(2, 3, 8)}, "rank", id="features"
        ),
        pytest.param("boxes", {"y": normal(9, 5)}, "top1", id="boxes-of-five-logits"),
        pytest.param("boxes", {"y": np.full((2, 9, 8), 1 / 8, "f4")}, "top1", id="boxes-of-probabilities"),
        pytest.param("iou", {"last_hidden_state": normal(1, 9, 8)}, "cosine", id="iou-of-features"),
        pytest.param("rank", {"y": normal(1, 3, 8, 8)}, "cosine", id="rank-of-a-picture"),
        pytest.param("wer", {"logits": normal(2, 8)}, "top1", id="wer-without-generation"),
    ],
)
def test_a_metric_that_says_nothing_is_refused_for_one_that_does(metric, outputs, fitting):
    with pytest.raises(InputError, match="fits no output") as refused:
        measured(metric, **outputs)
    assert fitting in refused.value.next_step
    measured(fitting, **outputs)


def test_of_several_outputs_those_that_a_metric_says_nothing_of_are_named():
    measures = measured("cosine", logits=normal(2, 1), pooled=normal(2, 8))
    assert [metric.output for metric in measures.metrics()] == ["pooled"]
    assert "cosine says nothing of logits" in measures.notices[0]


def test_a_glob_gets_a_metric_that_is_only_unlikely_to_be_meant():
    assert [metric.value for metric in measured("top1:hidden", hidden=normal(2, 8)).metrics()] == [1]


def ranked(ours, theirs, queries):
    measures = Tallies(["rank"])
    for index, (own, other, query) in enumerate(zip(ours, theirs, queries, strict=True)):
        measures.add(index, "", {"logits": sides(np.float32([[own]]), np.float32([[other]]))}, query)
    return measures


def test_rank_is_spearmans_within_each_query_wherever_its_pairs_lie():
    ours, noise = normal(2, 30)
    ours = ours + np.arange(30) % 3 * 100  # across queries, the order is easy
    theirs = (ours + noise).round()  # with ties
    (metric,) = ranked(ours, theirs, "abc" * 10).metrics()
    truth = [scipy.stats.spearmanr(ours[start::3], theirs[start::3])[0] for start in range(3)]
    assert (metric.value, metric.rows) == (pytest.approx(np.mean(truth)), 3)
    assert metric.worst[0].name == f'"{"abc"[np.argmin(truth)]}"'


def test_samples_that_share_no_query_are_ranked_together():
    ours, theirs = normal(2, 6)
    (metric,) = ranked(ours, theirs, ["a", "b", "c", None, None, None]).metrics()
    assert metric.value == pytest.approx(scipy.stats.spearmanr(ours, theirs)[0])


@pytest.mark.parametrize(("theirs", "value"), [([0, 0, 0], 0), ([1, 2, math.nan], -1), ([3, 2, 1], -1)])
def test_scores_that_are_lost_keep_no_order(theirs, value):
    assert [metric.value for metric in ranked([1, 2, 3], theirs, "aaa").metrics()] == [value]


def test_two_classes_are_ranked_by_their_difference():
    measures, ours = Tallies(["rank"]), normal(7, 2)
    measures.add(0, "", {"logits": sides(ours, ours + 9 * normal(7, 1))})
    assert [(metric.value, metric.rows) for metric in measures.metrics()] == [(1, 1)]


def test_wer_counts_the_words_of_all_texts_together():
    measures = Tallies(["wer", "text"])
    measures.expect_texts("logits", [])
    measures.add_texts(0, "", Text([1, 2, 3, 4], "a b c d"), Text([1, 3, 4, 5, 6], "a c d e f"))
    measures.add_texts(1, "", Text([1, 2], "a b"), Text([1, 2], "a b"))
    wer, text = measures.metrics()
    assert (wer.value, text.value) == (3 / 6, (1 / 5 + 1) / 2)
    assert (wer.worst[0].value, wer.worst[0].expected, wer.worst[0].actual) == (0.75, "a b c d", "a c d e f")
