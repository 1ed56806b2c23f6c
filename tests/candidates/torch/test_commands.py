"""`compare`, `dump` and `zoo` on the command line, with a port."""

import json
import subprocess
import sys

import pytest

ORIGINAL = """
import torch
from torch import nn

def get_model():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))

def get_inputs():
    return torch.randn(4, 6)
"""
PORT = """
import original
from torch import nn

class Port(nn.Module):
    def __init__(self):
        super().__init__()
        self.widen, _, self.narrow = original.get_model()

    def forward(self, x):
        return self.narrow(self.widen(x).{activation}())

def get_model():
    return Port().eval()
"""
ZOO = """
[defaults]
exporter = "legacy"
[[models]]
name = "right"
model = "original.py"
against = "right.py"
[[models]]
name = "wrong"
model = "original.py"
against = "wrong.py"
[[models]]
name = "half"
model = "original.py"
runtime = "torch"
precisions = ["bf16"]
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "original.py").write_text(ORIGINAL)
    (tmp_path / "right.py").write_text(PORT.format(activation="tanh"))
    (tmp_path / "wrong.py").write_text(PORT.format(activation="sigmoid"))
    (tmp_path / "zoo.toml").write_text(ZOO)

    def run(line):
        command = [sys.executable, "-m", "graphcheck", *line.split(), "--json", "-"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, json.loads(done.stdout), done.stderr

    return run


def test_a_port_needs_no_inputs_and_its_finding_has_a_reproducer(run, tmp_path):
    status, report, printed = run("compare original.py --against wrong.py --repro repro")
    (finding,) = report["findings"]
    assert (status, finding["modules"][0], finding["against"]["source"]) == (1, "1", "wrong.py:11")
    assert "graphcheck fix" not in printed
    shown = subprocess.run([sys.executable, finding["repro"]], cwd=tmp_path, capture_output=True, text=True)
    assert (shown.returncode, "MISMATCH" in shown.stdout) == (1, True)


def test_a_ports_dump_shows_its_fault_again(run):
    status, written, _ = run("dump original.py --against wrong.py --out layers --side both")
    assert (status, [side["side"] for side in written["sides"]]) == (0, ["torch", "candidate"])
    status, report, _ = run("compare original.py --dump layers/candidate")
    assert (status, report["findings"][0]["modules"][0]) == (1, "1")


def test_a_zoo_holds_ports_and_runtimes(run):
    status, report, _ = run("zoo zoo.toml")
    verdicts = {(job["name"], job["provider"]): job["verdict"] for job in report["models"]}
    assert status == 1
    assert verdicts == {
        ("right", "torch:cpu"): "pass",
        ("wrong", "torch:cpu"): "mismatch",
        ("half", "torch:cpu"): "pass",
    }


def test_a_check_in_torch_loads_nothing_of_onnx():
    script = (
        "import sys, torch, graphcheck\n"
        "report = graphcheck.compare(torch.nn.Linear(4, 4).eval(), torch.ones(2, 4), runtime='torch')\n"
        "print(report.verdict, sorted({'onnx', 'onnxruntime', 'ml_dtypes'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "pass []\n", done.stderr


FORCE = """
import torch

class Force(torch.nn.Module):
    def forward(self, x):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            return torch.autograd.grad(x.square().sum(), x)[0]

def get_model():
    return Force().eval()
"""
DOUBLE = """
import torch

def get_model():
    return torch.fx.symbolic_trace(lambda x: 2 * x).eval()

def get_inputs():
    return torch.randn(8)
"""


def test_autograd_starts_in_the_forked_process_of_a_zoo(tmp_path):
    (tmp_path / "force.py").write_text(FORCE)
    (tmp_path / "double.py").write_text(DOUBLE)
    entry = '[[models]]\nname = "{}"\nmodel = "double.py"\nagainst = "force.py"\n'
    (tmp_path / "zoo.toml").write_text("".join(entry.format(name) for name in "abcd"))  # the abort is a race
    command = [sys.executable, "-m", "graphcheck", "zoo", "zoo.toml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
