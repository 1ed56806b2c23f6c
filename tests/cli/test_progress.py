"""A long run says how far it is: on one live line of a terminal, and now and then in a log."""

import contextlib
import io
import json
import os
import re
import subprocess
import sys

import pytest
import torch
from rich.cells import cell_len
from torch import nn

from graphcheck import progress
from graphcheck.cli import progress_line

COLUMNS = 70
MODEL = """
import torch
from torch import nn

STATE = {"state_out": "state_in"}
NAME = "[red]\\x1b[2J\\n" + "層" * 40

class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.add_module(NAME, nn.Tanh())

    def forward(self, x, state):
        state = self.get_submodule(NAME)(x) + state
        return 2 * state, state

def get_model():
    return Cell()

def get_inputs():
    return [(torch.randn(2, 3), torch.zeros(2, 3)) for _ in range(4)]
"""


class PlainCell(nn.Module):
    def forward(self, x, state):
        state = torch.tanh(x) + state
        return 2 * state, state


@pytest.fixture
def command(tmp_path):
    (tmp_path / "model.py").write_text(MODEL, encoding="utf-8")
    names = {"input_names": ["x", "state_in"], "output_names": ["y", "state_out"]}
    sample = (torch.randn(2, 3), torch.zeros(2, 3))
    torch.onnx.export(PlainCell(), sample, tmp_path / "model.onnx", dynamo=False, **names)
    arguments = [tmp_path / "model.py", "--onnx", tmp_path / "model.onnx", "--steps", "4", "--json", "-"]
    return [sys.executable, "-X", "utf8", "-m", "graphcheck", "compare", *arguments]


def _on_a_terminal(command):
    """Return a command's standard output, and what a terminal got as its standard error."""
    termios = pytest.importorskip("termios")
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, COLUMNS))
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # which is how Linux says that the other end has closed
            while chunk := os.read(screen, 4096):
                shown += chunk
        os.close(screen)
        return process.stdout.read(), shown.decode()


def test_a_terminal_gets_one_live_line_with_the_step_and_the_layer(command):
    printed, shown = _on_a_terminal(command)
    assert json.loads(printed)["verdict"] == "pass", shown
    assert b"step 1/4" not in printed

    live = shown[: shown.index("\n")].rpartition("\r" + " " * (COLUMNS - 1) + "\r")[0]  # up to its wiping
    lines = list(filter(None, live.split("\r")))
    assert {cell_len(line) for line in lines} == {COLUMNS - 1}
    assert list(dict.fromkeys(re.findall(r"step (\d)/4", live))) == ["1", "2", "3", "4"]
    assert r"step 4/4, comparing layers (0%) at [red]\x1b[2J\n層層" in live
    assert "\x1b" not in live


def test_a_log_gets_a_line_only_after_a_long_silence():
    stream, now = io.StringIO(), 0.0
    log = progress_line.Log(stream, clock=lambda: now)
    with progress.listening(log.show), progress.stepping(8) as begin:
        progress.step("running the steps")
        for done in range(8):
            begin(done)
            now += progress_line.SILENT_SECONDS / 2.5
    assert stream.getvalue() == "running the steps...\nstep 4/8\nstep 7/8\n"


def test_a_data_set_says_which_sample_it_has_reached(check, exported):
    model, heard = nn.Tanh(), []
    samples = [(torch.randn(2, 3),) for _ in range(40)]
    with progress.listening(heard.append):
        check(model, samples, exported(model, *samples[0]))
    texts = [step.text for step in heard if step.is_update]
    assert any(re.fullmatch(r"sample 3/40, \[#\.{19}\] \d+:\d\d:\d\d left", text) for text in texts)
    assert not texts[-1].startswith("sample")
