"""What each `--metric` measures, on which outputs, and how samples add up."""

import math
import subprocess
import sys

import numpy as np
import pytest

from graphcheck.errors import InputError
from graphcheck.outputs.metrics import Sides, Tallies
from graphcheck.report import wording
from graphcheck.results import Metric, Scored
from graphcheck.tensors import asked
from graphcheck.tensors.agreement import MEASURES, Pair

LOGITS = np.arange(24, dtype=np.float32).reshape(3, 8) % 7
BOXES = np.array([[0, 0, 10, 10], [20, 20, 30, 30], [50, 50, 60, 70]], np.float32)


def rows(name, expected, actual, *beside):
    with np.errstate(all="ignore"):
        return MEASURES[name].rows(Pair(expected, actual, np.ones(expected.shape, bool), beside)).tolist()


def test_top_classes():
    actual = LOGITS.copy()
    actual[0, 0], actual[1] = 9, -actual[1]
    assert rows("top1", LOGITS, actual) == [0, 0, 1]
    assert rows("top5", LOGITS, actual) == [1, 0, 1]
    assert rows("top5", LOGITS[:1], np.zeros((1, 8), "f4")) == [0]
    assert rows("top1", LOGITS, LOGITS * np.nan) == [0, 0, 0]


def test_kl_is_the_same_for_logits_and_probabilities():
    p, q = np.array([[0.5, 0.5, 0]]), np.array([[0.25, 0.75, 0]])
    truth = pytest.approx([0.5 * math.log(2) + 0.5 * math.log(2 / 3)])
    with np.errstate(divide="ignore"):
        assert rows("kl", p, q) == truth
        assert rows("kl", np.log(p) + 3, np.log(q) - 1) == truth


def test_cosine_and_snr_leave_masks_out():
    expected = np.array([[3, 4, -np.inf, -1e9], [0, 0, 0, 0]])
    assert rows("cosine", expected, expected[:, [1, 0, 2, 3]]) == pytest.approx([24 / 25, 1])
    assert rows("snr", expected, expected * 1.1) == pytest.approx([20, 200])


def test_iou_of_masks():
    mask = np.array([[[1, 1], [0, 0]], [[0, 0], [0, 0]]], bool)
    other = mask & np.array([True, False])
    assert rows("iou", mask, other) == [0.5, 1]
    logits = [np.stack([~m, m], 1).astype("f4") for m in (mask, other)]
    assert rows("iou", *logits) == [0.5, 1]


def test_boxes_may_differ_in_order_and_number():
    actual = BOXES[[1, 0]] + np.float32([0, 0, 0, 10])
    assert rows("boxes", BOXES, actual) == [0.8]
    assert rows("iou", BOXES, actual) == pytest.approx([1 / 3])
    assert rows("boxes", BOXES, actual, (np.array([1, 2, 3]), np.array([2, 9]))) == [0.4]
    assert rows("boxes", BOXES[:0], BOXES[:0]) + rows("boxes", BOXES[:0], BOXES) == [1, 0]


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
