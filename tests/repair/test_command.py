"""`fix` as a user meets it."""

import json
import shlex

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from repair_checks import disagreement
from small_models import change_weight

import graphcheck
from graphcheck.cli import main

MODEL = """\
import torch
from torch import nn

def get_model():
    torch.manual_seed(3)
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3)).eval()

def get_inputs():
    return (torch.randn(4, 6, generator=torch.Generator().manual_seed(1)),)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch, exported):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my model.py").write_text(MODEL)
    exec(MODEL, names := {})
    graph = exported(names["get_model"](), *names["get_inputs"]())
    onnx.save(graph, "good.onnx")
    onnx.save(change_weight(graph, "/2", np.negative), "bad.onnx")
    return tmp_path


def run(*words):
    return CliRunner().invoke(main, words)


def test_a_mismatch_ends_with_a_command_that_repairs_it(folder):
    mismatch = run("compare", "my model.py", "--onnx", "bad.onnx", "--strict", "--json", "compare.json")
    command = mismatch.stdout.splitlines()[-1].strip()
    assert command == "graphcheck fix 'my model.py' --onnx bad.onnx --strict --out fixed.onnx"
    fixed = run(*shlex.split(command)[1:], "--json", "fix.json", "--html", "fix.html")
    assert fixed.exit_code == 0 and "Wrote fixed.onnx, with 1 change." in fixed.stdout
    assert disagreement("my model.py", "fixed.onnx", "bad.onnx") is None
    report = json.loads((folder / "fix.json").read_text())
    assert report.keys() == json.loads((folder / "compare.json").read_text()).keys()
    assert (report["verdict"], report["against"], report["changes"][0]["modules"]) == (
        "pass",
        "fixed.onnx",
        ["2"],
    )
    assert "fix" not in run("compare", "my model.py", "--onnx", "good.onnx").stdout


def test_a_file_that_passes_is_said_to_and_is_copied(folder):
    for _ in range(2):
        result = run("fix", "my model.py", "--onnx", "good.onnx", "--out", "new/fixed.onnx")
        assert result.exit_code == 0 and "passes already" in result.stdout
    assert (folder / "new/fixed.onnx").read_bytes() == (folder / "good.onnx").read_bytes()


def test_no_repair_is_status_1(folder):
    result = run("fix", "my model.py", "--onnx", "bad.onnx", "--out", "fixed.onnx", "--time-limit", "1e-9")
    assert result.exit_code == 1 and "nothing was written" in result.stdout
    assert not (folder / "fixed.onnx").exists()


def test_max_size_bounds_the_repair_of_a_bug_too(folder):
    result = run("fix", "my model.py", "--onnx", "bad.onnx", "--out", "fixed.onnx", "--max-size", "0.0001")
    assert result.exit_code == 1 and "A repair was found" in result.stdout
    assert not (folder / "fixed.onnx").exists()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--out", "bad.onnx"], "an input of this call"),
        (["--out", "good.onnx"], "graphcheck did not write it"),
        (["--out", "."], "is a folder"),
        (["--out", "good.onnx/fixed.onnx"], "Cannot write"),
        (["--out", "same.onnx", "--json", "same.onnx"], "both name"),
        (["--out", "fixed.onnx", "--time-limit", "0"], "time_limit"),
        (["--out", "fixed.onnx", "--max-size", "0"], "max_size"),
    ],
)
def test_a_wrong_call_is_refused_and_loses_nothing(folder, words, said):
    before = {path: path.read_bytes() for path in folder.glob("*.onnx")}
    result = run("fix", "my model.py", "--onnx", "bad.onnx", *words)
    assert result.exit_code == 2 and said in result.stderr
    assert before == {path: path.read_bytes() for path in folder.glob("*.onnx")}


def test_another_model_is_refused_and_an_onnx_file_is_taken_by_against(folder):
    refused = run("fix", "my model.py", "--against", "my model.py", "--out", "fixed.onnx")
    assert refused.exit_code == 2 and "ONNX files alone" in refused.stderr
    assert not (folder / "fixed.onnx").exists()
    assert "another MODEL" not in " ".join(run("fix", "--help").stdout.split())
    assert run("fix", "my model.py", "--against", "good.onnx", "--out", "fixed.onnx").exit_code == 0


def test_from_python(folder):
    report = graphcheck.fix("my model.py", onnx="bad.onnx", out=folder / "fixed.onnx", seed=1)
    assert report.changes[0].modules == ["2"] and "own values back" in str(report)
    graphcheck.assert_close("my model.py", onnx=report.repair.written)
    with pytest.raises(graphcheck.GraphcheckError, match="dump holds no graph"):
        graphcheck.fix("my model.py", out="other.onnx", dump=folder)
