"""No call leaves an earlier run's verdict standing, and none writes over what it or a later call reads."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

import graphcheck
from graphcheck import files
from graphcheck.cli import main
from graphcheck.dumps import inspection, writer
from graphcheck.report import saving
from graphcheck.results import Comparison
from graphcheck.zoo import changes, reports
from graphcheck.zoo.job import summarize
from graphcheck.zoo.plan import Key, ZooJob

STORED = Path(__file__).parents[1] / "compatibility" / "0.1.0-b92ed7d" / "files"
PAGES = "--html r.html --junit r.xml --json r.json"


@pytest.fixture(autouse=True)
def _green_reports_beside_a_baseline_and_a_dump(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path, dirs_exist_ok=True))
    saving.save(Comparison("pass"), "r.html", "r.xml")
    Path("r.json").write_text(files.json_text(Comparison("pass").to_dict()))
    Path("r.md").write_text(reports.markdown_text(reports.ZooRun("zoo", [])))
    Path("model.py").write_text("raise RuntimeError('no weights')")


def call(line):
    return CliRunner().invoke(main, line.split(), prog_name="graphcheck")


def is_red(page, words):
    text = Path(page).read_text()
    return 'class="badge large error"' in text and words in text


def assert_pages_show(words):
    assert is_red("r.html", words)
    assert words in ElementTree.parse("r.xml").find("testsuite/testcase/error").text


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("compare absent.py", 2, "does not exist"),
        ("compare model.py --rtol -1", 2, "rtol cannot be"),
        ("compare model.py --no-such-flag", 2, "No such option"),
        ("--no-such-flag compare model.py", 2, "No such option"),
        ("comprae model.py", 2, "No such command"),
        ("diff dump absent", 2, "absent"),
        ("ops --known absent.toml", 2, "absent.toml"),
        ("zoo absent", 2, "does not exist"),
    ],
)
def test_a_failed_call_puts_its_error_in_every_report(line, status, words):
    assert call(f"{line} {PAGES}").exit_code == status
    assert_pages_show(words)
    assert words in json.loads(Path("r.json").read_text())["error"]


@pytest.mark.parametrize(
    ("victim", "words"), [("os.getpid()", "SIGKILL"), ("os.getppid()", "did not finish")]
)
def test_so_does_a_process_that_is_killed(victim, words):
    Path("model.py").write_text(f"import os, time\nos.kill({victim}, 9)\ntime.sleep(60)")
    command = [sys.executable, "-m", "graphcheck", "compare", "model.py", *PAGES.split()]
    assert subprocess.run(command, capture_output=True).returncode
    assert_pages_show(words)


@pytest.mark.parametrize(("options", "words"), [({"seed": -1}, "seed cannot be"), ({"sede": 1}, "TypeError")])
def test_so_does_the_api(options, words):
    with pytest.raises((graphcheck.GraphcheckError, TypeError)):
        graphcheck.compare("model.py", html="r.html", junit=Path("r.xml"), **options)
    assert_pages_show(words)


def test_a_refused_destination_is_kept_and_the_others_say_so():
    assert call("compare absent.py --html r.html --junit r.xml --json model.py").exit_code == 2
    assert_pages_show("graphcheck did not write it")
    assert "no weights" in Path("model.py").read_text()


@pytest.mark.parametrize("wrong", ["absent", "model.py --jobs many"])
def test_a_failed_zoo_replaces_its_summary_its_index_and_its_pages(wrong):
    Path("site/index_models").mkdir(parents=True)
    pages = [shutil.copy("r.html", name) for name in ("site/index.html", "site/index_models/a.html")]
    assert call(f"zoo {wrong} --html site --markdown=r.md").exit_code == 2
    assert all(is_red(page, "Next:") for page in pages)
    assert "**ERROR**" in Path("r.md").read_text() and "PASS" not in Path("r.md").read_text()


def test_a_job_that_died_does_not_keep_its_earlier_page():
    job = ZooJob(Key("net", "CPUExecutionProvider"), "net.py", {})
    reports.Pages("r.html").add(job.key, Path("r.html").read_text())
    row = changes.judge(job, summarize(Comparison("error", error="It died.")), None)
    reports.Pages("r.html").write_index(reports.ZooRun("zoo", [row]))
    assert [is_red(page, "It died.") for page in Path("r_models").iterdir()] == [True]


@pytest.mark.parametrize(
    "line",
    [
        "zoo model.py --baseline baseline.json --json baseline.json",
        "zoo model.py --baseline baseline.json --markdown ./dump/../baseline.json",
        "zoo model.py --baseline link.json --html baseline.json",
        "zoo model.py --baseline baseline.json --junit baseline.json --no-such-flag",
        "zoo model.py --baseline new.json --update-baseline --json new.json",
        "compare model.py --json baseline.json",
        "inspect dump --json dump/manifest.json",
        "diff dump wrong-dump --html wrong-dump/manifest.json",
        "compare model.py --inputs saved.npy --json saved.npy",
        "inspect saved.npy --slice 0 --save saved.npy",
        "dump model.py --inputs dump/00000_input.npy --out dump",
        "compare model.py --onnx repro/1/model.onnx --repro repro",
    ],
)
def test_no_output_replaces_an_input(line):
    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    Path("link.json").symlink_to("baseline.json")
    inspection.save("saved.npy", np.ones((2, 2)))
    Path("repro/1").mkdir(parents=True)
    Path("repro/1/repro.py").write_text(f"# {files.MARK}")
    Path("repro/1/model.onnx").write_text("graph")
    before, done = contents(), call(line)
    assert done.exit_code == 2 and contents() == before
    assert "an input of this call" in done.stderr or "is a baseline" in done.stderr


def test_two_reports_cannot_share_a_file():
    assert "both name" in call("diff dump dump --html same --junit same").stderr


@pytest.mark.parametrize("meanwhile", [[], ["new/out/notes.txt"]])
def test_a_failed_dump_removes_what_it_made_and_no_more(meanwhile):
    with pytest.raises(RuntimeError), writer.staged(Path("new/out"), ("torch",)) as folders:
        writer.Writer(folders["torch"]).add("x", np.ones(2), "input")
        for name in meanwhile:
            Path(name).write_text("mine")
        raise RuntimeError
    assert [str(path) for path in Path("new/out").rglob("*")] == meanwhile
    assert Path("new").exists() == bool(meanwhile)


@pytest.mark.parametrize(
    "place",
    [
        pytest.param("model.py/out", id="below-a-file"),
        pytest.param("x" * 300, id="name-too-long"),
        pytest.param(
            "/proc/new/out",
            id="not-even-for-root",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc"),
        ),
    ],
)
def test_a_place_that_cannot_be_written_is_refused_before_the_model_runs(place):
    lines = [f"compare model.py --{flag}" for flag in ("html", "junit", "json", "repro", "save")]
    lines += [
        f"zoo model.py --{flag}" for flag in ("html", "markdown", "repro", "update-baseline --baseline")
    ]
    lines += [
        "fix model.py --out",
        "fix model.py --onnx dump --out",
        "dump model.py --out",
        "ops add --repro",
    ]
    lines += ["diff dump dump --html", "inspect dump --save"]
    for line in lines:
        done = call(f"{line} {place}")
        assert (done.exit_code, f"Cannot write {place}" in done.stderr) == (2, True), line
    with pytest.raises(graphcheck.GraphcheckError, match="Cannot write"):
        graphcheck.compare("model.py", html=place)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs a device that is always full")
def test_a_page_that_fails_only_at_the_end_does_not_cost_the_verdict():
    done = call("diff dump dump --html /dev/full")
    assert (done.exit_code, done.stdout.split()[0]) == (2, "PASS")
    assert "Cannot write /dev/full" in done.stderr
