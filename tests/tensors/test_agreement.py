"""What each `--metric` measures."""

import math

import numpy as np
import pytest

from graphcheck.tensors.agreement import MEASURES, Pair

LOGITS = np.arange(24, dtype=np.float32).reshape(3, 8) % 7


def rows(name, expected, actual):
    with np.errstate(all="ignore"):
        return MEASURES[name].rows(Pair(expected, actual, np.ones(expected.shape, bool))).tolist()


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


def test_iou_of_masks_leaves_out_those_that_are_empty_on_both_sides():
    mask = np.array([[[1, 1], [0, 0]], [[0, 0], [0, 0]]], bool)
    other = mask & np.array([True, False])
    assert rows("iou", mask, other) == [0.5]
    logits = [np.stack([~m, m], 1).astype("f4") for m in (mask, other)]
    assert rows("iou", *logits) == [0.5]
    assert rows("iou", mask[1:], mask[:1]) == [0]
