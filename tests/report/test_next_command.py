"""The command that a mismatch suggests."""

import dataclasses
import shlex

import numpy as np
import onnx
import pytest
import torch
from report import reports
from small_models import change_weight

import graphcheck
from graphcheck.cli import fix, flags
from graphcheck.options import Options
from graphcheck.report.next_command import with_next
from graphcheck.zoo import job


def next_of(report=None, **options):
    return with_next(report or reports.comparison(), "my model.py", Options(**options)).next


def test_fix_reads_the_command_as_the_options_of_the_check():
    arguments = {"act": "relu", "text": "a 'b'", "word": "true", "n": "3", "sizes": (1, 2), "bias": False}
    given = {
        "onnx": "a b.onnx", "ep": ("cuda", "cpu"), "ep_options": {"device_id": "1"}, "ep_python": "python",
        "custom_ops": ("ops.so",), "opt_level": "none", "exporter": "legacy", "opset": 17, "inputs": "photos",
        "weights": "w.pt:net", "seed": 3, "precision": "fp16", "rtol": 1e-5, "atol": 0.0, "max_error": 0.04,
        "probe": False, "strict": True, "cache": False, "skip_output": ("aux*",), "skip_input": ("mask",),
        "accept": ("act",), "module": "encoder", "steps": 4, "prompt": "-- $HOME", "chat": True,
        "timeout": 9.0, "prompt_length": 64, "samples": 9, "metric": ("top1>=0.99", "snr"),
        "arg": arguments,
    }  # fmt: skip
    not_for_fix = {"dump", "against", "runtime", "device", "runtime_python"}
    left_out = {"repro": "folder", "save": "kept.onnx", "threads": 1, "pictures": True, "round_fp16": False}
    assert {field.name for field in dataclasses.fields(Options)} == {*given, *not_for_fix, *left_out}

    words = shlex.split(next_of(**given, **left_out))
    assert words[:2] == ["graphcheck", "fix"]
    parsed = fix.command.make_context("fix", words[2:]).params
    assert (parsed["model"], flags.to_options(parsed)) == ("my model.py", Options(**given))


def test_the_command_repeats_no_access_token_and_replaces_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fixed.onnx").touch()
    assert next_of(arg={"token": "hf_secret"}) == "graphcheck fix 'my model.py' --out fixed1.onnx"


@pytest.mark.parametrize(
    "options",
    [{"runtime": "openvino"}, {"dump": "folder"}, {"metric": (max,)}, {"arg": {"dtype": torch.float16}}],
    ids=["another-runtime", "a-dump", "a-function", "an-object"],
)
def test_there_is_no_command_where_fix_could_not_repeat_the_check(options):
    assert next_of(**options) is None


def test_a_pass_with_a_warning_has_no_command():
    assert next_of(dataclasses.replace(reports.comparison(), verdict="pass")) is None


@pytest.fixture
def broken(tmp_path, monkeypatch, exported):
    """Write model.py, and bad.onnx with another weight. Return the model and its sample."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(reports.MODEL_FILE)
    exec(reports.MODEL_FILE, names := {})
    model, inputs = names["get_model"](), names["get_inputs"]()
    onnx.save(change_weight(exported(model, *inputs), "/0", np.negative), "bad.onnx")
    return model, inputs


def test_python_gets_the_command_only_for_a_call_that_a_command_can_repeat(broken):
    _, inputs = broken
    report = graphcheck.compare("model.py", onnx="bad.onnx", probe=False)
    assert report.next == "graphcheck fix model.py --onnx bad.onnx --no-probe --out fixed.onnx"
    assert str(report).endswith(report.next)
    with_tensors = graphcheck.compare("model.py", inputs, "bad.onnx", probe=False)
    assert (with_tensors.verdict, with_tensors.next) == ("mismatch", None)


def test_a_job_of_a_zoo_has_the_command_in_its_summary_and_on_its_page(broken, tmp_path):
    options = {"against": "bad.onnx", "probe": False, "pictures": True}
    result = job.check({"model": "model.py", "options": options, "folder": str(tmp_path)})
    command = "graphcheck fix model.py --onnx bad.onnx --no-probe --out fixed.onnx"
    assert result["summary"]["next"] == f"cd {tmp_path} && {command}"
    assert command in result["page"]
