"""Whole situations that tempt a false pass, a false alarm or wrong blame. The truth is model-labelled.

A situation is a model file. Its `write_onnx(path)`, if it has one, writes what "{written}" stands for.
Without one, a mismatch rests on the exporter or the runtime, and a plain run must confirm it, on the samples
or on the file's `fresh_inputs()`. If that run and graphcheck both find nothing, upstream has fixed the bug.

expect    the verdict; "no pass" is a mismatch, a gap that fails the run, or status 3
modules   some finding names one of these, and there are two findings at most; with "first", it leads them all
stage     that of the first finding
not_kind  no finding is of this kind
says      the text of the report has these words
report    the public issue, or the architecture, that the situation follows
"""

import json
import warnings
from pathlib import Path

import plain
import pytest
from runtime import vendors

from graphcheck.errors import RunError
from graphcheck.loading import script

SITUATIONS = Path(__file__).parent.parent / "situations"
TRUTH = json.loads((SITUATIONS / "truth.json").read_text())


def options_of(name, written):
    options = dict(TRUTH[name]["options"])
    if "ep" in options:
        options |= {"ep": (options["ep"],), "ep_python": vendors.environment(options["ep"])}
    if write := getattr(script.run_file(SITUATIONS / f"{name}.py"), "write_onnx", None):
        with warnings.catch_warnings(action="ignore"):
            write(str(written))
    return {key: written if value == "{written}" else value for key, value in options.items()}


def rests_on_upstream(name):
    return TRUTH[name]["expect"] == "mismatch" and "{written}" not in TRUTH[name]["options"].values()


def test_every_situation_has_its_truth():
    assert {path.stem for path in SITUATIONS.glob("[!_]*.py")} == set(TRUTH)


@pytest.mark.parametrize("name", [name for name in TRUTH if TRUTH[name]["expect"] == "no pass"])
def test_what_cannot_be_proved_does_not_pass(check, name, tmp_path):
    options = options_of(name, tmp_path / "written.onnx")
    try:
        verdict = check(SITUATIONS / f"{name}.py", None, **options).verdict
    except RunError:
        verdict = "error"
    assert verdict != "pass"


@pytest.mark.parametrize("name", [name for name in TRUTH if TRUTH[name]["expect"] != "no pass"])
def test_a_situation_gets_its_verdict_and_its_blame(check, name, tmp_path):
    truth = TRUTH[name]
    result = check(SITUATIONS / f"{name}.py", None, **options_of(name, tmp_path / "written.onnx"))
    if rests_on_upstream(name) and plain.fault_of(SITUATIONS / f"{name}.py") is None:
        assert result.verdict == "pass", "a plain run does not confirm this mismatch"
        pytest.skip("upstream has fixed this bug: a plain export agrees with the model")
    assert result.verdict == truth["expect"]
    assert truth.get("not_kind") not in [finding.kind for finding in result.findings]
    assert truth.get("says", "") in str(result)
    if "stage" in truth:
        assert result.findings[0].stage == truth["stage"]
    if "modules" in truth:
        named = [module for finding in result.findings for module in finding.modules]
        assert set(named[:1] if truth.get("first") else named) & set(truth["modules"])
        assert len(result.findings) <= 2
