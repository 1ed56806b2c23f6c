"""Windows' console and code pages, through stand-ins of their documented behaviour. None ran on Windows."""

import io
import json
import os
import subprocess
import sys

import numpy as np

from graphcheck import progress
from graphcheck.loading.quiet import quiet

MODEL = """
import torch

def get_model():
    model = torch.nn.Sequential()
    model.add_module("层", Window())
    return model

class Window(torch.nn.Module):
    def forward(self, x):
        return x * (2 if torch.onnx.is_in_onnx_export() else 3)  # ошибка

def get_inputs():
    return torch.randn(2, 4)
"""


class Console(io.StringIO):
    """`WriteConsoleW` fails once its descriptor has been pointed elsewhere (bpo-30555)."""

    def __init__(self):
        super().__init__()
        self.own = os.fstat(2)

    def write(self, text):
        if not os.path.samestat(os.fstat(2), self.own):
            raise OSError(22, "Incorrect function")
        return super().write(text)


def test_progress_reaches_a_console_while_an_exporter_is_silenced(capfd):
    console = Console()
    with progress.listening(lambda step: console.write(step.text)), quiet(), quiet(progress.step):
        print("stage", end="")
        os.write(2, b"noise")
    assert (console.getvalue(), capfd.readouterr()) == ("stage", ("", ""))


def test_a_narrow_code_page_changes_neither_status_nor_findings(tmp_path):
    def run(*words):
        environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}
        command = [sys.executable, "-m", "graphcheck", *words]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding="cp1252")

    (tmp_path / "model.py").write_text(MODEL, encoding="utf-8")
    done = run("compare", "model.py", "--exporter", "legacy", "--json", "report.json")
    assert done.returncode == 1 and r"\u5c42" in done.stdout, done.stderr
    assert json.loads((tmp_path / "report.json").read_text())["findings"][0]["modules"] == ["层"]
    (tmp_path / "dump").mkdir()
    np.save(tmp_path / "dump/层.npy", np.ones(3))
    done = run("inspect", "dump")
    assert done.returncode == 0 and r"\u5c42" in done.stdout, done.stderr
