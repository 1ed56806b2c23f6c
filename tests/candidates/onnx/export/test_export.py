"""Both exporters, on real exports that onnxruntime then runs."""

import dataclasses
import io
import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from graphcheck.candidates.onnx.export import export
from graphcheck.candidates.onnx.export.patches import exporter_tables_kept
from graphcheck.errors import ExportError, InputError
from graphcheck.loading import guard, models, trees
from graphcheck.options import Options

both = pytest.mark.parametrize("exporter", ["dynamo", "legacy"])


@pytest.fixture(autouse=True, scope="module")
def _warm():
    with exporter_tables_kept():
        yield


def checked(model, inputs, exporter, folder, **export_options):
    """Export, and assert that the graph and the captured program agree with eager on every sample."""
    options = Options(exporter=exporter)
    subject = models.from_objects(model, inputs, options)
    subject.export_options = export_options
    exported = export(subject, options, folder)
    session = onnxruntime.InferenceSession(exported.path)
    for sample in subject.samples:
        named, copy = dict(trees.named_inputs(subject, sample)), trees.copy_sample(sample)
        actual = session.run(None, {name: np.asarray(named[p]) for name, p in exported.input_paths.items()})
        captured = trees.tensors(exported.captured()(*sample.args, **sample.kwargs))
        with guard.preserved(subject.module, 0):
            expected = trees.tensors(subject.module(*copy.args, **copy.kwargs))
        for eager, deployed, program in zip(expected, actual, captured, strict=True):
            np.testing.assert_allclose(deployed, eager.detach(), atol=1e-5)
            np.testing.assert_allclose(program.detach(), eager.detach(), atol=1e-5)
    return exported


class Mix(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)

    def forward(self, x, unused=None, scale=2.0, y=None):
        print("noise", file=sys.stderr if torch.onnx.is_in_onnx_export() else io.StringIO())
        return self.fc(x) * scale - (0 if y is None else y)


@both
def test_the_graph_is_that_of_the_users_own_call_and_nothing_is_printed(tmp_path, exporter, capfd):
    model, x = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.GELU()).eval(), torch.randn(1, 3, 4)
    ours = onnx.load(checked(model, x, exporter, tmp_path).path).graph
    assert capfd.readouterr() == ("", "")
    torch.onnx.export(model, (x,), tmp_path / "own.onnx", dynamo=exporter == "dynamo", input_names=["input"])
    theirs = onnx.load(tmp_path / "own.onnx").graph
    assert [(n.op_type, n.input, n.attribute) for n in ours.node] == [
        (n.op_type, n.input, n.attribute) for n in theirs.node
    ]
    assert [t.raw_data for t in ours.initializer] == [t.raw_data for t in theirs.initializer]


@both
def test_keywords_in_any_order_with_axes_derived_from_a_first_size_of_one(tmp_path, exporter, capsys):
    samples = [{"y": torch.randn(n, 3), "unused": torch.ones(1), "x": torch.randn(n, 3)} for n in (1, 5)]
    checked(Mix(), samples, exporter, tmp_path)
    assert capsys.readouterr() == ("", "")


@both
def test_numbers_and_defaults(tmp_path, exporter):
    assert checked(Mix(), torch.randn(2, 3), exporter, tmp_path).input_paths == {"x": "x"}
    checked(Mix(), (torch.randn(2, 3), None, 3.0), exporter, tmp_path)


@pytest.mark.parametrize(
    ("exporter", "options"),
    [
        ("legacy", {"dynamic_shapes": {"x": {0: torch.export.Dim("batch")}}, "optimize": True}),
        ("dynamo", {"dynamo": False, "input_names": ["a"], "dynamic_axes": {"a": [0]}}),
    ],
)
def test_options_written_for_the_other_exporter(tmp_path, exporter, options):
    graph = onnx.load(checked(Mix(), torch.randn(2, 3), exporter, tmp_path, **options).path).graph
    assert [bool(dim.dim_param) for dim in graph.input[0].type.tensor_type.shape.dim] == [True, False]


@dataclasses.dataclass(frozen=True)
class Pair:
    left: torch.Tensor
    right: torch.Tensor
    label: str = "pair"


class Swap(nn.Module):
    def forward(self, pair, extra):
        return {"pair": Pair(pair.right + extra["b"], pair.left * extra["a"]), "none": None}


@both
def test_dataclasses_and_a_trailing_dict(tmp_path, exporter):
    def sample(n):
        return Pair(torch.randn(n), torch.randn(n)), {"b": torch.randn(n), "a": torch.randn(n)}

    exported = checked(Swap(), [sample(2), sample(4)], exporter, tmp_path)
    assert list(exported.input_paths.values()) == ["pair.left", "pair.right", "extra.b", "extra.a"]


class Remember(nn.Module):
    def forward(self, x, cache):
        keys, values = cache.update(x + cache.get_seq_length(), -x, 0)
        return (keys * values).sum(2), cache


@both
@pytest.mark.parametrize("window", [None, 64])
def test_a_kv_cache_goes_in_and_comes_out(tmp_path, exporter, window):
    transformers = pytest.importorskip("transformers")

    def sample(past):
        cache = transformers.DynamicCache(
            config=transformers.MistralConfig(num_hidden_layers=1, sliding_window=window)
        )
        cache.update(torch.randn(1, 2, past, 4), torch.randn(1, 2, past, 4), 0)
        return torch.randn(1, 2, 1, 4), cache

    samples = [sample(3), sample(5)]
    exported = checked(Remember(), samples, exporter, tmp_path)
    assert list(exported.input_paths.values()) == ["x", "cache.0.key", "cache.0.value"]
    assert samples[0][1].get_seq_length() == 3


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x)


class Branch(nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x


def nested(layer):
    block = nn.Sequential(nn.Linear(3, 3), layer)
    return nn.Sequential(nn.ReLU(), nn.Sequential(block))


@pytest.mark.parametrize(
    ("exporter", "layer", "words"),
    [
        ("dynamo", Spectrum, "linalg_eig"),
        ("legacy", Spectrum, "linalg_eig"),
        ("dynamo", Branch, "data-dependent"),
    ],
)
def test_what_does_not_export_is_named_with_its_module_and_line(tmp_path, exporter, layer, words):
    with pytest.raises(ExportError) as caught:
        checked(nested(layer()), torch.randn(3, 3), exporter, tmp_path)
    assert words in str(caught.value) and "module '1.0.1'" in str(caught.value)
    assert "test_export.py:" in str(caught.value)


class ThreeOps(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = Spectrum()
        self.again = Spectrum()

    def forward(self, x):
        x = x + self.first(x) + self.again(x.relu())
        q, r = torch.linalg.qr(x)
        return torch.special.airy_ai((q @ r).softmax(1)).mean(0)


@both
def test_every_op_that_does_not_export_is_named_once(tmp_path, exporter):
    with pytest.raises(ExportError) as caught:
        checked(ThreeOps(), torch.randn(3, 3), exporter, tmp_path)
    lines = caught.value.cause.splitlines()
    assert lines.pop(2) == "In all, 3 ops do not export. The others:"
    ops, sources = lines[::2], lines[1::2]
    assert "in module 'first'" in ops[0]
    for op, source, name in zip(ops, sources, ["eigvalsh", "qr", "airy_ai"], strict=True):
        assert name in op and name in source and "test_export.py:" in source


def test_inputs_that_eager_rejects_are_the_users_error(tmp_path):
    with pytest.raises(InputError, match=r"sample 0 \(x: float32\[2, 7\]\)(.|\n)*self.fc\(x\)"):
        checked(Mix(), torch.randn(2, 7), "legacy", tmp_path)
    with pytest.raises(InputError, match="holds opset, which"):
        checked(Mix(), torch.randn(2, 3), "legacy", tmp_path, opset=17)
    with pytest.raises(InputError, match="no opset 99"):
        checked(Mix(), torch.randn(2, 3), "dynamo", tmp_path, opset_version=99)


def test_a_scripted_module(tmp_path):
    checked(
        torch.jit.script(nn.Sequential(nn.Linear(3, 3), nn.GELU())), torch.randn(2, 3), "legacy", tmp_path
    )


DYING = """
import os, signal, torch
EXPORT_OPTIONS = {"dynamo": False}
class Model(torch.nn.Module):
    def forward(self, x):
        if torch.onnx.is_in_onnx_export():
            os.kill(os.getpid(), signal.SIGSEGV)
        return x + 1
def get_inputs(): return torch.ones(2)
"""


def test_an_exporter_that_dies_is_status_3_with_a_report(tmp_path):
    (tmp_path / "dying.py").write_text(DYING)
    command = [sys.executable, "-m", "graphcheck", "compare", "dying.py", "--json", "-"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"]) == (3, "error")
    assert "The exporter died by SIGSEGV while exporting with legacy" in report["error"]
    assert "--exporter" in report["error"] and "Traceback" not in done.stderr


def test_kept_tables_neither_keep_a_custom_translation_nor_miss_a_new_one(monkeypatch):
    from onnxscript import opset18
    from torch.onnx._internal.exporter._torchlib import _torchlib_registry as torchlib

    selu = torch.ops.aten.selu.default

    def ops(**options):
        with exporter_tables_kept():
            program = torch.onnx.export(torch.nn.SELU().eval(), (torch.ones(2),), verbose=False, **options)
        return [node.op_type for node in program.model.graph]

    assert [ops(custom_translation_table={selu: lambda x: opset18.Neg(x)}), ops()] == [["Neg"], ["Selu"]]
    monkeypatch.setattr(torchlib, "_registry", list(torchlib.get_torchlib_ops()))
    torchlib.onnx_impl(selu, trace_only=True)(lambda x: opset18.Abs(x))
    assert ops() == ["Abs"]
