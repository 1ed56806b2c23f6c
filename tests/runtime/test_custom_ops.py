"""`--custom-ops`, with the real library of onnxruntime-extensions."""

import json
import shutil
import subprocess
import sys

import onnx
import onnxruntime_extensions
import pytest
import torch
from onnx import numpy_helper
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import graphcheck
from graphcheck.errors import InputError, ProviderError, RunError
from graphcheck.zoo import plan, shipping

LIBRARY = onnxruntime_extensions.get_library_path()
X = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))


class NegPos(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clamp(max=0), x.clamp(min=0)

    @staticmethod
    def symbolic(g, x):
        return g.op("ai.onnx.contrib::NegPos", x, outputs=2)


class Split(nn.Module):
    def forward(self, x):
        negative, positive = NegPos.apply(x)
        return positive + 0.1 * negative


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.split, self.last = nn.Linear(32, 32), Split(), nn.Linear(32, 8)

    def forward(self, x):
        return self.last(self.split(self.first(x)))


@pytest.fixture
def model():
    return Net().eval()


@pytest.fixture
def graph(model, exported):
    return exported(model, X)


def test_without_the_library_the_error_names_the_op_and_the_option(model, graph, check, save):
    with pytest.raises(ProviderError, match=r"(?s)ai\.onnx\.contrib::NegPos.*--custom-ops") as raised:
        check(model, X, graph)
    assert "--ep" not in str(raised.value)
    with pytest.raises(RunError, match="--custom-ops"):
        graphcheck.compare(save(graph), X)


def test_with_it_a_correct_file_and_an_export_pass(model, graph, check):
    assert check(model, X, graph, custom_ops=[LIBRARY], strict=True).verdict == "pass"
    assert check(model, X, exporter="legacy", custom_ops=[LIBRARY]).verdict == "pass"


def test_a_fault_behind_the_op_is_placed(model, graph, check):
    (weight,) = (each for each in graph.graph.initializer if each.name == "last.weight")
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * 1.05, weight.name))
    assert [each.modules[0] for each in check(model, X, graph, custom_ops=[LIBRARY]).findings] == ["last"]


def test_a_fault_at_the_op_has_a_reproducer_that_asks_for_the_library(
    model, graph, check, tmp_path, monkeypatch
):
    monkeypatch.setattr(NegPos, "forward", staticmethod(lambda _, x: (x.clamp(max=0), x.clamp(min=0.2))))
    report = check(model, X, graph, custom_ops=[LIBRARY], repro=tmp_path / "repro")
    assert [each.modules[0] for each in report.findings] == ["split"]

    (script,) = tmp_path.glob("repro/*/repro.py")
    assert LIBRARY not in script.read_text()
    without = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert without.returncode == 3 and "beside this script" in without.stderr
    shutil.copy(LIBRARY, script.parent)
    assert "MISMATCH" in subprocess.run([sys.executable, script], capture_output=True, text=True).stdout


def test_a_file_with_the_op_may_be_the_reference_and_be_repaired(graph, save, tmp_path):
    reference, quantized = save(graph), tmp_path / "int8.onnx"
    quantize_dynamic(reference, quantized, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    options = {"onnx": quantized, "custom_ops": LIBRARY, "max_error": 1e-3, "probe": False}
    report = graphcheck.fix(reference, X, out=tmp_path / "fixed.onnx", **options)
    assert report.verdict == "pass" and json.loads(report.to_json())["changes"]


def test_what_is_no_library_is_a_wrong_call(model, graph, check, tmp_path):
    with pytest.raises(InputError, match="is no file"):
        check(model, X, graph, custom_ops=[tmp_path / "ops.so"])
    (tmp_path / "ops.so").write_text("text")
    with pytest.raises(InputError, match=r"--custom-ops .*ops\.so does not load"):
        check(model, X, graph, custom_ops=[tmp_path / "ops.so"])


def test_a_manifest_names_it_from_its_own_folder_and_a_job_takes_it_along(tmp_path):
    (tmp_path / "zoo.toml").write_text('[[models]]\nmodel = "net.py"\ncustom_ops = "ops.so"\n')
    for name in ("net.py", "ops.so"):
        (tmp_path / name).touch()
    (job,) = plan.make_plan(tmp_path / "zoo.toml", {}).selected
    assert job.options["custom_ops"] == [str(tmp_path / "ops.so")]
    assert tmp_path / "ops.so" in shipping.files_of(job)
