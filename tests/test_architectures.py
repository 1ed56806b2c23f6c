"""The parts of `benchmarks/precision` that decide its figures: the scoring, the log and the child process."""

import ast
import dataclasses
import os
import signal
from pathlib import Path

import pytest
from architectures import isolation, outcomes
from architectures.outcomes import File, Finding, Gain, Outcome, Settings

GAIN = Gain("head.weight", ["head"], moved=0.05)
AT_HEAD = Finding("value", ["head"], "")
AT_STEM = Finding("value", ["stem"], "")
OVER_BUDGET = Finding("budget", ["head"], "")
SETTINGS = Settings(seed=0, exporter=None, kinds=["dynamic", "gain"], probes=True, max_parameters=1e6)


@pytest.mark.parametrize(
    ("gain", "verdict", "findings", "is_right"),
    [
        pytest.param(None, "pass", [], True, id="healthy-passes"),
        pytest.param(None, "mismatch", [OVER_BUDGET], True, id="healthy-costs-too-much"),
        pytest.param(None, "pass", [AT_STEM], False, id="a-warning-at-a-layer-counts"),
        pytest.param(None, None, [], False, id="no-verdict"),
        pytest.param(GAIN, "mismatch", [OVER_BUDGET, AT_HEAD], True, id="gain-found"),
        pytest.param(GAIN, "mismatch", [OVER_BUDGET], False, id="gain-only-over-budget"),
        pytest.param(GAIN, "mismatch", [AT_STEM], False, id="gain-elsewhere"),
        pytest.param(GAIN, "mismatch", [AT_HEAD, AT_STEM], False, id="gain-with-a-false-alarm"),
        pytest.param(GAIN, "pass", [AT_HEAD], False, id="gain-only-a-warning"),
    ],
)
def test_a_file_is_scored(gain, verdict, findings, is_right):
    assert File("dynamic", 0.1, gain, verdict, findings=findings).is_judged_rightly is is_right


def test_the_log_gives_back_the_last_outcome_with_the_same_settings(tmp_path):
    log = tmp_path / "results.jsonl"
    wanted = Outcome("timm:a", SETTINGS, files={"gain": File("dynamic", 0.1, GAIN, findings=[AT_HEAD])})
    outcomes.append(log, Outcome("timm:a", SETTINGS))
    outcomes.append(log, wanted)
    outcomes.append(log, Outcome("timm:a", dataclasses.replace(SETTINGS, seed=1)))
    assert outcomes.read(log, SETTINGS) == {"timm:a": wanted}


@pytest.mark.parametrize(
    ("ending", "seconds", "reason"),
    [
        pytest.param(lambda: os._exit(7), 60, "status 7", id="dies"),
        pytest.param(signal.pause, 2, "more than 2 s", id="hangs"),
    ],
)
def test_a_child_that_stops_has_delivered_its_progress(tmp_path, ending, seconds, reason):
    def steps():
        yield "built"
        ending()

    progress = isolation.in_child(steps(), seconds, tmp_path / "log.txt")
    assert next(progress) == "built"
    with pytest.raises(isolation.Stopped, match=reason):
        next(progress)


def test_only_the_checking_imports_graphcheck():
    importers = set()
    for path in Path(outcomes.__file__).parent.glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        if "graphcheck" in {module.partition(".")[0] for module in modules}:
            importers.add(path.stem)
    assert importers == {"checking"}
