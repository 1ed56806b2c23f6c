"""`--timeout` and `--time-limit`: nothing that never ends keeps a command waiting."""

import concurrent.futures
import contextlib
import signal
import sys
import time
import types

import onnx
import onnx.parser
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import graphcheck
from graphcheck import time_limits
from graphcheck.cli import main
from graphcheck.errors import TimedOut
from graphcheck.repair import request, run

ENDLESS = """
<ir_version: 9, opset_import: ["": 18]>
endless (float[2] x) => (float[2] y) <bool yes = {1}> {
    y = Loop("", yes, x) <body = turn (int64 i, bool go, float[2] a) => (bool more, float[2] b) {
        more = Identity(go)
        b = Neg(a)
    }>
}
"""
MODEL = """
import torch
def get_model(): return torch.nn.Tanh()
def get_inputs(): return torch.ones(2)
"""
ONES = torch.ones(2)


class Spinning(nn.Module):
    def forward(self, x):
        while True:
            x = -x


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(ENDLESS), "endless.onnx")
    (tmp_path / "model.py").write_text(MODEL)


@pytest.mark.parametrize(
    "line",
    [
        "compare model.py --onnx endless.onnx",
        "compare endless.onnx",
        "dump model.py --onnx endless.onnx --out dump",
        "fix model.py --onnx endless.onnx --out fixed.onnx",
    ],
)
def test_a_run_past_the_timeout_is_status_3(line, tmp_path):
    result = CliRunner().invoke(main, [*line.split(), "--timeout", "0.2"])
    assert result.exit_code == 3
    assert "within 0.2 s" in result.stderr and "--timeout" in result.stderr
    assert {path.name for path in tmp_path.iterdir()} <= {"endless.onnx", "model.py", "__pycache__"}


def test_with_default_options_it_ends_too_and_the_worker_serves_the_next_check(check, exported, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TimedOut, match="--timeout"):
        patch.setattr(time_limits, "PLAIN_SECONDS", 0.2)
        patch.setattr(time_limits, "TIMES_THE_REFERENCE", 0)
        check(nn.Tanh(), ONES, "endless.onnx")
    assert check(nn.Tanh(), ONES, exported(nn.Tanh(), ONES), timeout=100).verdict == "pass"


def test_the_default_grows_with_the_reference_and_a_given_timeout_does_not():
    def seconds(timeout):
        with time_limits.for_runs(timeout):
            time_limits.note_reference_run(100)
            with time_limits.running("it", is_plain=True):
                return time_limits.seconds_left()

    assert seconds(None) > 4000
    assert seconds(7) <= 7
    assert signal.getsignal(signal.SIGALRM) == signal.SIG_DFL


@pytest.mark.parametrize("platform", ["linux", "darwin"], ids=["forked", "in-this-process"])
def test_a_torch_candidate_is_stopped(check, monkeypatch, platform):
    monkeypatch.setattr(
        "graphcheck.candidates.torch.process.sys", types.SimpleNamespace(**vars(sys) | {"platform": platform})
    )
    with pytest.raises(TimedOut, match=r"(?s)torch:cpu did not run the module within 0.2 s.*--timeout"):
        check(nn.Tanh(), ONES, against=Spinning(), timeout=0.2)


@pytest.mark.parametrize("candidate", [{"onnx": "endless.onnx"}, {"against": Spinning()}])
def test_it_needs_no_main_thread(candidate):
    with concurrent.futures.ThreadPoolExecutor(1) as thread, pytest.raises(TimedOut):
        thread.submit(graphcheck.compare, nn.Tanh(), ONES, timeout=0.2, **candidate).result()


@pytest.mark.parametrize("seconds", ["0", "-1", "nan"])
def test_a_timeout_is_more_than_zero(seconds):
    result = CliRunner().invoke(main, ["compare", "model.py", "--timeout", seconds])
    assert (result.exit_code, "timeout cannot be" in result.stderr) == (2, True)


@pytest.mark.parametrize("model", ["model.py", "endless.onnx"])
def test_the_time_limit_of_fix_ends_an_endless_loop(model, monkeypatch):
    monkeypatch.setattr(request, "_LEAST_SECONDS_FOR_A_RUN", 0.2)
    with pytest.raises(TimedOut, match=r"(?s)within 0.2 s.*--time-limit"):
        graphcheck.fix(model, onnx="endless.onnx", out="fixed.onnx", time_limit=0.1)


def test_a_short_search_leaves_a_slow_model_the_time_to_load(tmp_path, monkeypatch):
    monkeypatch.setattr(request, "_LEAST_SECONDS_TO_FINISH", 0)
    (tmp_path / "slow.py").write_text(f"{MODEL}\nimport time; time.sleep(0.5)")
    report = graphcheck.fix("slow.py", out="fixed.onnx", time_limit=0.01, exporter="legacy", probe=False)
    assert report.outputs


def test_it_ends_a_step_of_the_search_that_never_asks_the_time(exported, save, monkeypatch):
    def hang(*_):
        while True:
            with contextlib.suppress(Exception):
                time.sleep(1000)

    monkeypatch.setattr(request, "_LEAST_SECONDS_TO_FINISH", 0)
    monkeypatch.setattr(request, "_TIMES_TO_FINISH", 0)
    monkeypatch.setattr(run, "_search", hang)
    wrong = save(exported(nn.Sigmoid(), ONES))
    report = graphcheck.fix(nn.Tanh(), ONES, wrong, out="fixed.onnx", time_limit=0.1)
    assert (report.verdict, report.repair.written) == ("mismatch", None)
    assert "--time-limit" in report.repair.advice[0]
