"""Which outputs a `--metric` is taken on, and how samples add up."""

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
