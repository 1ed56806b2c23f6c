"""What each `--metric` measures."""

import math

import numpy as np
import pytest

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
