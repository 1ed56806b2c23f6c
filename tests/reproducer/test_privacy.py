"""A reproducer is sent to a vendor, so it holds no path of this machine and none of the model's source."""

import runpy
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from onnx import helper

import graphcheck
from graphcheck import reproducer
from graphcheck.reproducer import graph_file

MODEL = """\
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        trade_secret = x * (2 if torch.onnx.is_in_onnx_export() else 3)
        return trade_secret.tanh()

def get_model():
    return Model().eval()

def get_inputs():
    return torch.randn(2, 4)
"""


@pytest.mark.parametrize("exporter", ["dynamo", "legacy"])
def test_no_byte_of_it_names_a_path_or_a_line_of_source(check, tmp_path, monkeypatch, exporter):
    (model := tmp_path / "alice" / "model.py").parent.mkdir()
    model.write_text(MODEL)
    (finding,) = check(model, None, exporter=exporter, probe=False, repro=tmp_path / "repro").findings

    private = [
        "alice",
        "trade_secret",
        tmp_path,
        Path(torch.__file__).parent,
        Path(graphcheck.__file__).parent,
    ]
    content = b"".join(file.read_bytes() for file in Path(finding.repro).parent.iterdir())
    assert [word for word in map(str, private) if word.encode() in content] == []
    monkeypatch.setattr(sys, "argv", ["repro.py"])
    assert runpy.run_path(finding.repro)["main"]() == 1
    without_packages = subprocess.run(
        [sys.executable, "-S", "-E", finding.repro], capture_output=True, text=True
    )
    assert without_packages.returncode == 3 and "Install it" in without_packages.stderr


def test_notes_are_cleared_at_every_depth(tmp_path):
    def noted(part):
        part.doc_string = "/home/alice"
        if hasattr(part, "metadata_props"):
            part.metadata_props.add(key="stack_trace", value="/home/alice")
        return part

    value = noted(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, []))
    weight = noted(helper.make_tensor("w", onnx.TensorProto.FLOAT, [], [1.0]))
    constant = noted(helper.make_node("Constant", [], ["y"], value=weight))
    branch = noted(helper.make_graph([constant], "branch", [], [value], [weight]))
    choice = noted(helper.make_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch))
    noted(choice.attribute[0])
    function = noted(helper.make_function("local", "f", [], ["y"], [constant], []))
    model = helper.make_model(noted(helper.make_graph([choice], "main", [], [value])), functions=[function])

    graph_file.save_graph(noted(model), tmp_path)
    assert b"alice" not in (tmp_path / "model.onnx").read_bytes()
    assert onnx.load(tmp_path / "model.onnx").graph.node[0].attribute[0].g.node[0].op_type == "Constant"


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ("/home/alice/qairt/libQnnHtp.so", "libQnnHtp.so"),
        ('{"CPU": {"CACHE_DIR": "/home/alice/cache"}}', '{"CPU": {"CACHE_DIR": "cache"}}'),
        ('{"CACHE_DIR": "C:\\\\Users\\\\alice\\\\cache"}', '{"CACHE_DIR": "cache"}'),
        ("HETERO:GPU,CPU", "HETERO:GPU,CPU"),
    ],
)
def test_a_providers_options_lose_their_folders(given, written):
    assert reproducer._without_folders({"option": given}) == {"option": written}
