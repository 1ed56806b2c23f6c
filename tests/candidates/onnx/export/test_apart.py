"""A trial export runs in a fork, and so has a time limit, also on a machine with a GPU."""

import sys
import time

import onnx
import pytest
import torch

from graphcheck.candidates.onnx.export import export
from graphcheck.candidates.onnx.export.apart import export_apart
from graphcheck.errors import ExportError
from graphcheck.loading import models
from graphcheck.options import Options

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


@pytest.fixture
def subject():
    return models.from_objects(torch.nn.Linear(3, 2), torch.randn(1, 3), Options())


@pytest.fixture
def _with_a_used_gpu(monkeypatch, subject):
    """What torch answers in the fork of a process that has used CUDA."""

    def refuse(*_):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    import torch.onnx._internal.exporter._compat

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_rng_state", refuse)


@pytest.mark.usefixtures("_with_a_used_gpu")
def test_a_dynamo_export_of_a_cpu_model_does_not_touch_the_gpu(subject, tmp_path):
    exported = export_apart(lambda: export(subject, Options(), tmp_path), subject, "dynamo", tmp_path)
    assert [node.op_type for node in onnx.load(exported.path).graph.node] == ["Gemm"]


def test_an_export_is_stopped_although_cuda_is_in_use(subject, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.raises(ExportError, match="time was up"):
        export_apart(lambda: time.sleep(30), subject, "legacy", tmp_path, seconds=0.1)
