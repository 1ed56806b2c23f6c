"""A regression that only the checks of 0.2.0 cause says so, and a real one does not."""

import dataclasses
import json
import math
from pathlib import Path

import pytest

from graphcheck.results import Comparison, Coverage, Finding, Gap, Layer, Output
from graphcheck.zoo import baseline, changes, reports
from graphcheck.zoo.baseline import BaselineEntry, Known
from graphcheck.zoo.job import summarize
from graphcheck.zoo.plan import Key, ZooJob, make_plan

JOB = ZooJob(Key("net", "CPUExecutionProvider"), "net.py", {})
STORED = sorted((Path(__file__).parents[1] / "compatibility").glob("0.1.0-*/files/baseline.json"))
RIGHT = Output("y", 0, 1e-7, 1e-6)
FAULT = Finding(["fc"], "aten.view", "net.py:9", ["n1"], "value", 1.0, 1e-6)
PROBED = dataclasses.replace(FAULT, kind="shape", probe="size 3 on axis 0 of x")
PORTS = Finding([""], None, None, [], "interface", math.inf, 0.0, detail="another order")
OVERFLOW = dataclasses.replace(FAULT, kind="nonfinite", error=math.inf)
LOSS = dataclasses.replace(FAULT, kind="precision")


def entry(version="0.1.0", **fields):
    return BaselineEntry("pass", **{"gaps": (), "environment": {"graphcheck": version}} | fields)


def result(*findings, output=RIGHT, layer=1e-7, **fields):
    fields = {"verdict": "mismatch" if findings else "pass", "coverage": Coverage(3, 3)} | fields
    layers = [Layer(["stem"], "v", layer, 1.0)]
    return summarize(Comparison(findings=list(findings), outputs=[output], layers=layers, **fields))


def off_by(error, limit):
    return Output("y", 0, error, limit, error <= limit)


NUMBER = {"gaps": [Gap(Gap.about_input("speed"), "frozen")], "frozen": {"speed": 1.5}}
WARNED = {"findings": (Known("fc", "nonfinite", "warning", math.inf),)}
BLANK = {"verdict": "error", "error": "Nothing was compared.", "gaps": [Gap("y on sample 0", "it is empty")]}


@pytest.mark.parametrize(
    ("before", "now", "checks"),
    [
        pytest.param(entry(), result(PROBED), ["probes"], id="probe"),
        pytest.param(entry("0.2.0"), result(PROBED), [], id="the-baseline-had-probes"),
        pytest.param(entry(), result(FAULT, output=off_by(1.0, 1e-6)), [], id="real"),
        pytest.param(entry(), result(PROBED, layer=1e-3), [], id="probe-and-real-drift"),
        pytest.param(entry(gaps=("the order of the outputs",)), result(PORTS), ["interface"], id="was-a-gap"),
        pytest.param(entry(), result(PORTS), [], id="the-interface-changed"),
        pytest.param(entry(), result(**NUMBER), ["frozen-number"], id="number"),
        pytest.param(entry(), result(gaps=[Gap("aux", "left out")]), [], id="real-gap"),
        pytest.param(
            entry(**WARNED),
            result(OVERFLOW, output=off_by(math.inf, 0.05), precision="fp16"),
            ["fp16-rounding"],
            id="known-overflow",
        ),
        pytest.param(
            entry(), result(OVERFLOW, output=off_by(math.inf, 0.05), precision="fp16"), [], id="new-overflow"
        ),
        pytest.param(
            entry(output_error=0.7),
            result(LOSS, output=off_by(0.74, 0.3), precision="int8"),
            ["excuses"],
            id="was-excused",
        ),
        pytest.param(
            entry(output_error=0.3),
            result(LOSS, output=off_by(0.34, 0.3), precision="int8"),
            [],
            id="lost-more",
        ),
        pytest.param(entry(gaps=("y on sample 0",)), result(**BLANK), ["nothing-compared"], id="was-blank"),
        pytest.param(entry(), result(**BLANK), [], id="became-blank"),
    ],
)
def test_a_regression_names_the_new_checks_that_alone_cause_it(before, now, checks):
    row = changes.judge(JOB, now, before)
    assert (row.change, row.failed, row.new_checks) == ("regressed", True, checks)


def test_probes_that_the_manifest_asked_for_are_not_new():
    job = dataclasses.replace(JOB, options={"probe": True})
    assert changes.judge(job, result(PROBED), entry()).new_checks == []


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.parents[1].name)
def test_every_report_says_so_against_a_stored_baseline(path, tmp_path):
    before = next(each for each in baseline.read(path).values() if each.verdict == "pass")
    run = reports.ZooRun("zoo", [changes.judge(JOB, result(PROBED), before)], has_baseline=True)
    (pages := reports.Pages(str(tmp_path / "index.html"))).write_index(run)

    assert run.verdict == "mismatch" and "1 regressed only by checks that are new" in run.headline
    assert json.loads(json.dumps(run.to_dict()))["models"][0]["new_checks"] == ["probes"]
    for text in (reports.junit_text(run), reports.markdown_text(run), pages.index.read_text()):
        assert "only a check that is new in graphcheck" in text


def test_a_manifest_sets_probes_and_what_is_meant(tmp_path):
    (manifest := tmp_path / "zoo.toml").write_text(
        'models = [{model = "a.py"}, {model = "b.py", probe = false, accept = "gelu"}, '
        '{model = "c.py", probe = true, skip-input = ["speed"]}]'
    )
    options = [job.options for job in make_plan(manifest, {}).selected]
    assert [each.get("probe") for each in options] == [None, False, True]
    assert (options[1]["accept"], options[2]["skip_input"]) == (["gelu"], ["speed"])
