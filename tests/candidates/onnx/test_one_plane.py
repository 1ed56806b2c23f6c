"""The stage of a fault in a result that is too large for `onnx.reference`."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from graphcheck.candidates.onnx import one_plane, opsets


class Warp(nn.Module):
    def forward(self, x):
        grid = x[:, :2].permute(0, 2, 3, 1).tanh()
        return nn.functional.grid_sample(x, grid, align_corners=False)


def plainly(graph, x):
    return onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"x": x.numpy()})[0]


@pytest.mark.parametrize(
    "layer",
    [
        nn.AvgPool2d(2),
        nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)),
        nn.Upsample(scale_factor=2),
        nn.Upsample(size=(7, 9), mode="bilinear"),
        Warp(),
    ],
)
def test_a_plane_alone_has_the_values_that_it_has_in_the_whole(exported, layer):
    x = torch.randn(2, 3, 6, 6)
    graph = exported(layer, x, input_names=["x"])
    whole = plainly(graph, x)
    plane = one_plane.around(graph, {"x": x.numpy()}, (1, 2, 1, 0), whole.shape)
    (alone,) = opsets.evaluate(plane.model, plane.inputs)
    assert alone.shape[:2] == (1, 1)
    np.testing.assert_allclose(alone, whole[plane.window], atol=1e-5)


def test_a_kernels_bug_in_a_large_resize_is_not_put_down_to_the_file(check, exported):
    model, x = nn.Sequential(nn.Tanh(), nn.Upsample(size=64)), torch.randn(2, 1024, 26)
    graph = exported(model, x, input_names=["x"])
    if np.allclose(plainly(graph, x), model(x).numpy(), atol=1e-5):
        pytest.skip("this onnxruntime picks torch's frames")
    (finding,) = check(model, x, graph).findings
    assert (finding.modules[0], finding.stage) == ("1", "kernel")


def test_a_large_resize_that_is_written_wrongly_is_the_files_fault(check, exported):
    x = torch.randn(2, 1024, 16)
    graph = exported(nn.Sequential(nn.Tanh(), nn.Upsample(size=64, mode="linear", align_corners=True)), x)
    (finding,) = check(nn.Sequential(nn.Tanh(), nn.Upsample(size=64, mode="linear")), x, graph).findings
    assert (finding.modules[0], finding.stage) == ("1", "export")


def test_a_stage_that_one_plane_is_too_large_to_settle_is_said_to_be_open(check, exported):
    x = torch.randn(1, 1, 170, 170)
    graph = exported(nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True), x)
    report = check(nn.Upsample(scale_factor=2, mode="bilinear").eval(), x, graph)
    assert [finding.stage for finding in report.findings] == ["export"]
    assert any("may be onnxruntime's own" in notice for notice in report.notices)
