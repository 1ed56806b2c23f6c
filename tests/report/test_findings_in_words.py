"""What real findings say, where a true verdict could still send the user the wrong way."""

import dataclasses
import math

import pytest
import torch
import torchvision
from small_models import Lambda
from torch import nn

from graphcheck.options import Options
from graphcheck.report.next_command import with_next
from graphcheck.report.terminal import as_text

X = torch.randn(30, 6, generator=torch.Generator().manual_seed(0))


def layers(*middle, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Linear(8, 5)).eval()


class Detector(nn.Module):
    """It pads the boxes that it keeps to a fixed number."""

    def __init__(self, iou):
        super().__init__()
        self.head, self.iou = layers(), iou

    def forward(self, x):
        raw = self.head(x).sigmoid()
        boxes = torch.cat([raw[:, :2], raw[:, :2] + raw[:, 2:4]], 1)
        kept = boxes[torchvision.ops.nms(boxes, raw[:, 4], self.iou)]
        return nn.functional.pad(kept.reshape(-1), (0, 4 * (40 - kept.shape[0]))).reshape(40, 4)


def test_another_threshold_of_nms_is_one_finding_at_the_users_line_and_its_node(check, exported):
    report = check(Detector(0.5).eval(), X, exported(Detector(0.7), X))
    (finding,) = report.findings
    assert "torchvision.ops.nms(boxes, raw" in finding.code and "/NonMaxSuppression" in finding.nodes
    assert "where the reference has only padding" in report.outputs[0].detail

    beside_a_layer = dataclasses.replace(finding, modules=["", "0"])
    text = as_text(dataclasses.replace(report, findings=[beside_a_layer]))
    assert "1. the model itself (with module 0)" in text


def test_after_another_checkpoint_the_next_step_is_the_weights_and_no_repair(check, exported):
    report = check(layers(nn.ReLU()), X, exported(layers(nn.ReLU(), seed=1), X))
    assert "differ wholesale" in report.findings[0].detail and "--weights" in report.findings[0].hint
    assert with_next(report, "model.py", Options()).next is None


def with_a_nan_weight():
    model = layers(nn.ReLU())
    model[0].weight.data[1, 1] = math.nan
    return model


@pytest.mark.parametrize(
    ("model", "x", "said"),
    [
        (with_a_nan_weight(), X, "starts at the weight 0.weight."),
        (layers(Lambda(lambda x: (x - 99).sqrt())), X, "starts at aten.sqrt in module 1 (test_findings"),
        (layers(Lambda(lambda x: (x.log().nan_to_num(0, 0, 0) - 99).sqrt())), X, "starts at aten.sqrt"),
        (layers(), X * math.nan, "starts at the input"),
        (Lambda(lambda x: x[x > 9]), X, "something to detect"),
    ],
    ids=["weight", "op", "not-one-that-is-masked", "input", "empty"],
)
def test_a_model_that_returns_no_numbers_is_told_why(check, exported, model, x, said):
    report = check(model, x, exported(model, x), probe=False)
    assert report.verdict == "error" and said in report.error
    assert ("detect" in report.error) != ("starts at" in report.error)


def halved_if_large(x):
    return x * 0.5 if x.abs().max() > 1 else x


def halved_if_small(x):
    return x * 0.5 if x.abs().max() < 1 else x


def wrong_in_a_branch_that_it_keeps(x):
    return torch.where(x.abs().max() > 1, x * 0.6, x)


def only_looks(x):
    if x.abs().max() > 1:
        print("large")
    return x.relu()


@pytest.mark.parametrize(
    ("function", "converted", "is_frozen"),
    [
        (halved_if_large, halved_if_large, True),
        (halved_if_small, halved_if_small, True),
        (halved_if_large, wrong_in_a_branch_that_it_keeps, False),
        (only_looks, lambda x: x.clamp(0, 1), False),
    ],
    ids=["a-step-is-missing", "a-step-too-many", "the-graph-chooses", "the-branch-computes-nothing"],
)
def test_a_frozen_branch_is_named_only_where_it_is_the_cause(check, exported, function, converted, is_frozen):
    small = X[:3] * 0.1
    report = check(layers(Lambda(function)), small, exported(layers(Lambda(converted)), small))
    hint = report.findings[0].hint or ""
    assert ("kept only the branch that the sample took at test_findings" in hint) == is_frozen
