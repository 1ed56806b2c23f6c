"""Plans, baselines and their rules, without running a model."""

import dataclasses
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from graphcheck.errors import InputError
from graphcheck.report import html
from graphcheck.results import Comparison, Coverage, Finding, Gap, Layer, Metric, Output
from graphcheck.zoo import baseline, changes, reports, shipping
from graphcheck.zoo.job import summarize
from graphcheck.zoo.plan import Key, Plan, ZooJob, make_plan

CPU, QNN = "CPUExecutionProvider", "QNNExecutionProvider"
JOB = ZooJob(Key("net", QNN), "net.py", {})


def fault(module="block.act", error=1e-3, severity="error"):
    return Finding([module], "aten.gelu", "net.py:9", ["n1"], "value", error, 1e-6, severity=severity)


def result(*findings, layer=2e-7, output=3e-7, aligned=40, cpu=0, torch="2.11.0"):
    return summarize(
        Comparison(
            "mismatch" if any(finding.severity == "error" for finding in findings) else "pass",
            findings=list(findings),
            layers=[Layer(["stem"], "v", layer, 1.0, provider=CPU if cpu else QNN)],
            outputs=[Output("y", 0, output, 1.0)],
            coverage=Coverage(aligned, 50),
            providers={QNN: 9, CPU: cpu},
            environment={"torch": torch},
        )
    )


CRASH = summarize(Comparison("error", error="The job died by SIGSEGV."))


def judged(before, now, job=JOB):
    return changes.judge(job, now, before and baseline.entry_of(job.key, before, "zoo"))


@pytest.mark.parametrize(
    ("before", "now", "change", "failed", "words"),
    [
        pytest.param(result(), result(layer=4e-6, aligned=39), "same", False, "", id="noise"),
        pytest.param(result(), result(fault()), "regressed", True, "new finding: block.act", id="finding"),
        pytest.param(result(), result(layer=1e-3), "regressed", True, "error of stem grew", id="layer"),
        pytest.param(result(), result(output=1e-3), "regressed", True, "outputs' error grew", id="output"),
        pytest.param(result(), result(aligned=30), "regressed", True, "coverage fell", id="coverage"),
        pytest.param(result(cpu=1), result(cpu=2), "regressed", True, "to the CPU, in stem", id="fallback"),
        pytest.param(result(), CRASH, "regressed", True, "no longer runs", id="crash"),
        pytest.param(result(fault()), CRASH, "regressed", True, "SIGSEGV", id="known-fault-now-crashes"),
        pytest.param(CRASH, CRASH, "same", False, "SIGSEGV", id="known-crash"),
        pytest.param(CRASH, result(cpu=3), "fixed", False, "again", id="runs-again"),
        pytest.param(result(fault()), result(fault(error=2e-3)), "same", False, "block.act", id="known"),
        pytest.param(
            result(fault()), result(fault(error=0.1)), "regressed", True, "1.0e-03", id="known-grew"
        ),
        pytest.param(result(fault()), result(fault("head")), "regressed", True, "head", id="moved"),
        pytest.param(result(fault()), result(fault(), fault()), "regressed", True, "new", id="second"),
        pytest.param(
            result(fault(severity="warning")), result(fault()), "regressed", True, "a warning", id="worse"
        ),
        pytest.param(
            result(dataclasses.replace(fault(), kind="budget")),
            result(dataclasses.replace(fault("head"), kind="budget", stage="quantization")),
            "same",
            False,
            "head",
            id="a-known-loss-at-another-layer",
        ),
        pytest.param(
            result(dataclasses.replace(fault(), stage="export")),
            result(dataclasses.replace(fault(), stage="calibration")),
            "same",
            False,
            "block.act",
            id="a-known-scale-in-other-words",
        ),
        pytest.param(result(fault()), result(), "fixed", False, "block.act", id="fixed"),
        pytest.param(None, result(), "new", False, "", id="new"),
        pytest.param(None, result(fault()), "new", True, "block.act", id="new-and-wrong"),
    ],
)
def test_changes(before, now, change, failed, words):
    row = judged(before, now)
    assert (row.change, row.failed) == (change, failed)
    assert words in "\n".join(row.explanation())


ACCEPTED = dataclasses.replace(fault(), stage="translation", code="return gelu(x)")
NAMES = Finding(
    [""], None, None, [], "interface", 1.0, 0.0, detail="y_0 and y_1 are swapped (off by 1.2e-03)"
)


def after_accepting(tmp_path, before, now):
    accept(path := tmp_path / "baseline.json", before)
    return changes.judge(JOB, now, baseline.read(path)[JOB.key])


@pytest.mark.parametrize(
    ("known", "edit", "change"),
    [
        (ACCEPTED, {"op": "aten.mul"}, "regressed"),
        (ACCEPTED, {"code": "return gelu(gate)"}, "regressed"),
        (ACCEPTED, {"stage": "kernel"}, "regressed"),
        (ACCEPTED, {"modules": ["block.fc", "block.act"]}, "regressed"),
        (ACCEPTED, {"source": "net.py:12", "nodes": ["n7"], "code": "return  gelu(x)  # slow"}, "same"),
        (NAMES, {"detail": "y_0 and y_2 are swapped (off by 1.2e-03)"}, "regressed"),
        (NAMES, {"detail": "y_0 and y_1 are swapped (off by 2.5e+00)"}, "same"),
    ],
)
def test_an_accepted_fault_stands_only_for_itself(tmp_path, known, edit, change):
    assert (
        after_accepting(tmp_path, result(known), result(dataclasses.replace(known, **edit))).change == change
    )


@pytest.mark.parametrize(
    ("before", "now", "change"),
    [(None, 1e-3, "regressed"), (1e-3, 1e-1, "regressed"), (1e-3, 2e-3, "same"), (1e-3, None, "same")],
)
def test_an_accepted_wrong_output_does_not_hide_another(tmp_path, before, now, change):
    def scores_off_by(error):
        outputs = [Output("boxes", 0, 0.5, 1e-6, False), Output("scores", 0, error or 0, 1e-6, not error)]
        return summarize(Comparison("mismatch", findings=[fault()], outputs=outputs))

    assert after_accepting(tmp_path, scores_off_by(before), scores_off_by(now)).change == change


@pytest.mark.parametrize(
    ("error", "change"),
    [("Cannot export aten.foo in /b/net.py after 12 s.", "same"), ("The job died by SIGSEGV.", "regressed")],
)
def test_an_accepted_error_does_not_hide_another(tmp_path, error, change):
    known = "Cannot export aten.foo in /a/net.py after 3 s."
    summaries = (summarize(Comparison("error", error=text)) for text in (known, error))
    assert after_accepting(tmp_path, *summaries).change == change


@pytest.mark.parametrize(
    ("before", "now", "change"),
    [
        pytest.param(result(output=0.05), result(output=0.15), "regressed", id="int8-loses-three-times-more"),
        pytest.param(result(output=0.05), result(output=0.06), "same", id="int8-on-another-machine"),
        pytest.param(result(output=3e-4), result(output=9e-4), "same", id="fp16-on-another-machine"),
        pytest.param(result(layer=0.02), result(layer=0.06), "regressed", id="a-layer"),
        pytest.param(result(fault(error=0.06)), result(fault(error=0.2)), "regressed", id="a-known-fault"),
    ],
)
def test_only_rounding_may_grow_several_times(tmp_path, before, now, change):
    assert after_accepting(tmp_path, before, now).change == change


def test_an_error_on_record_with_one_digit_still_holds():
    entry = dataclasses.replace(baseline.entry_of(JOB.key, result(), ""), output_error=0.1)
    assert changes.judge(JOB, result(output=0.149), entry).change == "same"


@pytest.mark.parametrize(
    ("name", "bound", "before", "now", "change"),
    [
        ("top1", 0.98, 0.97, 0.1, "regressed"),
        ("top1", 0.98, 0.97, 0.965, "same"),
        ("top1", 0.98, 0.1, 0.9, "same"),
        ("cosine", 0.99, 0.988, 0.95, "regressed"),
        ("snr", 30, 25, 15, "regressed"),
        ("snr", 30, 5, 29, "same"),
        ("kl", 0.01, 0.02, 0.05, "regressed"),
    ],
)
def test_an_accepted_metric_may_get_better_and_not_worse(tmp_path, name, bound, before, now, change):
    def unmet(value):
        metric = Metric(name, "y", value, bound, passed=False, at_most=name == "kl")
        finding = Finding([""], None, None, [], "budget", value, bound, detail=f"{name} of y is {value}")
        return summarize(Comparison("mismatch", findings=[finding], metrics=[metric]))

    assert after_accepting(tmp_path, unmet(before), unmet(now)).change == change


def test_what_looks_like_a_model_and_gets_no_job_is_named(tmp_path):
    for name in ("net.py", "net.onnx", "speech/asr.py", "layers/__init__.py", "layers/norm.py", "data/x.npy"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    beside, subfolder = make_plan(tmp_path, {}).notices
    assert beside.startswith("Not checked: net.onnx, since net.py")
    assert subfolder.startswith("Not checked: the subfolder speech.")


GAP = summarize(Comparison("pass", gaps=[Gap("output aux", "the file leaves it out")]))


def test_a_new_gap_is_a_regression_and_every_report_shows_a_known_one(tmp_path):
    assert after_accepting(tmp_path, summarize(Comparison("pass")), GAP).reasons == [
        "no longer checked: output aux"
    ]
    run = reports.ZooRun("zoo", [after_accepting(tmp_path, GAP, GAP)], has_baseline=True)
    (pages := reports.Pages(str(tmp_path / "index.html"))).write_index(run)
    assert (run.verdict, run.headline) == ("pass", "NO REGRESSION: 1 pass; 1 with gaps")
    for text in (reports.junit_text(run), reports.markdown_text(run), pages.index.read_text()):
        assert "not checked: output aux: the file leaves it out" in text


def test_an_entry_without_details_keeps_its_meaning_through_another_ones_update(tmp_path):
    sample = Path(__file__).with_name("data") / "baseline-1.json"
    (path := tmp_path / "b.json").write_bytes(sample.read_bytes())
    baseline.update(path, lambda entries: {**entries, Key("other", CPU): baseline.entry_of(JOB.key, GAP, "")})
    entry = baseline.read(path)[JOB.key]
    assert entry == baseline.read(sample)[JOB.key]
    other = dataclasses.replace(ACCEPTED, modules=["block.fc", "block.act"])
    row = changes.judge(JOB, result(other) | {"gaps": GAP["gaps"]}, entry)
    assert row.change == "same"
    assert "too old to tell this failure from another" in row.reasons[-1]


@pytest.mark.parametrize(
    ("results", "settings", "expected"),
    [
        ([], {}, "pass"),
        ([result(), CRASH], {}, "error"),
        ([result(fault()), CRASH], {}, "mismatch"),
        ([CRASH], {"has_baseline": True}, "mismatch"),
        ([result(fault()), CRASH], {"has_baseline": True, "updated": "b.json"}, "pass"),
    ],
)
def test_the_verdict_of_a_run(results, settings, expected):
    assert reports.ZooRun("zoo", [judged(None, each) for each in results], **settings).verdict == expected


def test_a_regression_names_the_versions_that_changed():
    row = judged(result(), result(fault(), torch="2.12.0"))
    assert row.explanation()[-1].endswith("torch 2.11.0 -> 2.12.0")


def test_a_waiver_excuses_a_failure_but_not_its_worsening():
    job = dataclasses.replace(JOB, waiver="upstream bug")
    assert not judged(None, result(fault()), job).failed
    assert not judged(result(), result(fault()), job).failed
    assert judged(result(fault()), result(fault(), fault("head")), job).failed
    assert "waiver" in judged(result(fault()), result(), job).reasons[-1]


def accept(path, now, reason=None):
    def change(recorded):
        row = changes.judge(JOB, now, recorded.get(JOB.key))
        return changes.updated(recorded, [row], Plan("zoo", [JOB], [JOB]), reason)

    baseline.update(path, change)
    return path.read_text()


def test_an_update_is_stable_and_keeps_the_reason_until_the_fix(tmp_path):
    path = tmp_path / "baseline.json"
    first = accept(path, result(fault(error=1.4e-3), layer=1.4e-4), "upstream bug")
    assert accept(path, result(fault(error=1.6e-3), layer=1.6e-4)) == first
    assert baseline.read(path)[JOB.key].waiver == "upstream bug"
    assert "waiver" not in accept(path, result())


def test_format_1_opens(tmp_path):
    sample = Path(__file__).with_name("data") / "baseline-1.json"
    recorded = baseline.read(sample)
    assert changes.judge(JOB, result(fault(), cpu=2), recorded[JOB.key]).waiver == "upstream bug"
    assert recorded[Key("old", CPU, "fp16")].environment == {"torch": "2.10.0"}
    (saved := tmp_path / "b.json").write_bytes(b"\xef\xbb\xbf" + sample.read_bytes().replace(b"\n", b"\r\n"))
    assert baseline.read(saved) == recorded


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 2}', "has format 2"),
        ('{"format": 1, "baseline": [{"na', "damaged"),
        ('{"format": 1, "models": []}', "no baseline"),
        ("[" * 100_000, "damaged"),
    ],
    ids=["newer", "truncated", "a-report", "nested"],
)
def test_what_is_no_baseline_is_refused_and_kept(tmp_path, text, message):
    (path := tmp_path / "b.json").write_text(text)
    with pytest.raises(InputError, match=message):
        accept(path, result())
    assert path.read_text() == text


MANIFEST = """
[defaults]
providers = ["cpu", "QNN"]
[providers.qnn]
resources = { NPU = 1 }
ep_options = { soc_model = 57 }
[[models]]
model = "a.py"
precisions = ["fp16", "INT8"]
tags = "big"
[[models]]
model = "sub/b.py:Net"
onnx = "b.onnx"
providers = ["cpu"]
timeout = 5
"""


def plan_of(tmp_path, text=MANIFEST, given=None, **choice):
    (tmp_path / "zoo.toml").write_text(text)
    return make_plan(tmp_path / "zoo.toml", given or {}, **choice)


def test_a_manifest_is_a_matrix(tmp_path):
    jobs = {str(job.key): job for job in plan_of(tmp_path).selected}
    assert list(jobs) == [f"a on {p} in {q}" for p in ("cpu", "qnn") for q in ("fp16", "int8")] + [
        "b:Net on cpu"
    ]
    assert (jobs["a on qnn in int8"].resources, jobs["a on cpu in int8"].resources) == ({"NPU": 1}, {})
    assert jobs["a on qnn in int8"].options["ep_options"] == {"soc_model": 57}
    assert (jobs["b:Net on cpu"].options["onnx"], jobs["b:Net on cpu"].timeout) == (
        str(tmp_path / "b.onnx"),
        5,
    )
    assert len(plan_of(tmp_path, tags=["big"], given={"providers": ["cpu"]}).selected) == 2


def test_a_manifest_names_the_outputs_to_skip(tmp_path):
    text = """
    defaults = {skip_output = "aux*"}
    models = [{model = "a.py"}, {model = "b.py", skip-output = []}]
    """
    assert [job.options["skip_output"] for job in plan_of(tmp_path, text).selected] == [["aux*"], []]


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_shards_share_out_every_job_once_and_report_a_missing_model_once(tmp_path, count):
    shards = [plan_of(tmp_path, shard=f"{index + 1}/{count}") for index in range(count)]
    keys = [job.key for job in shards[0].everything]
    assert sorted(job.key for shard in shards for job in shard.selected) == keys
    assert [key for shard in shards for key in shard.gone([*keys, Key("gone", CPU)])] == [Key("gone", CPU)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no model"),
        ("[[models]\n", "not TOML"),
        ("format = 2", "has format 2"),
        ("[[models]]\nname = 'a'", "names no model"),
        ("[[models]]\nmodel = 'a.py'\ntimeot = 3", "did you mean timeout"),
        ("[[models]]\nmodel = 'a.py'\ntimeout = '3'", "give a number"),
        ("[[models]]\nmodel = 'a.py'\nproviders = ['cudaa']", "Did you mean cuda"),
        ("[[models]]\nmodel = 'a.py'\nprecisions = ['fp4']", "cannot be 'fp4'"),
        ("[[models]]\nmodel = 'a.py'\n[[models]]\nmodel = 'x/a.py'", "twice"),
    ],
)
def test_a_bad_manifest_is_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as caught:
        plan_of(tmp_path, text)
    assert "zoo.toml" in str(caught.value)


def test_a_job_carries_what_its_model_imports_and_names_and_no_more(tmp_path):
    sources = {
        "a.py": "import _util\nfrom blocks.conv import Conv\nWEIGHTS = 'data/a.pt'",
        "_util.py": "open('labels.txt')",
        **dict.fromkeys(
            ["blocks/conv.py", "data/a.pt", "data/b.pt", "labels.txt", "b.py", "extra/1.bin"], ""
        ),
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (job,) = plan_of(tmp_path, "[[models]]\nmodel = 'a.py'\nfiles = ['extra/*.bin']").selected
    assert shipping.pack(job)["contents"].keys() == sources.keys() - {"b.py", "data/b.pt"}


def test_names_stay_text_in_every_report(tmp_path):
    name = "../<img src=x>|[a](b)\n\x1b"
    row = judged(None, result(fault(name)), ZooJob(Key(name, CPU), "", {}))
    run = reports.ZooRun(name, [row])
    pages = reports.Pages(str(tmp_path / "out" / "index.html"))
    pages.add(row.key, html.render(Comparison("pass")))
    pages.write_index(run)
    (page,) = (tmp_path / "out" / "index_models").iterdir()
    assert f'href="index_models/{page.name}"' in pages.index.read_text()
    assert "<img" not in pages.index.read_text() + page.read_text()
    assert not any(markup in reports.markdown_text(run) for markup in ("<img", ">|", "[a]", "\x1b"))
    assert ElementTree.fromstring(reports.junit_text(run)).get("failures") == "1"
    assert json.loads(json.dumps(run.to_dict()))["models"][0]["name"] == name
