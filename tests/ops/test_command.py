import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from ops.checking import row_of, run_ops

from graphcheck.cli import main
from graphcheck.errors import InputError
from graphcheck.ops import known, repros
from graphcheck.ops.model import ExaminedFailure

SAMPLES = Path(__file__).parent / "samples"


def invoke(*arguments):
    return CliRunner().invoke(main, ["ops", *map(str, arguments)])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ops")
    files = [x for kind in ("json", "html", "junit", "repro") for x in (f"--{kind}", folder / kind)]
    done = invoke(SAMPLES / "patterns.py", "--known", SAMPLES / "known-format-1.toml", "--timeout", 8, *files)
    assert done.exit_code == 1, done.output
    report = json.loads((folder / "json").read_text())
    return done.output, report, {row["name"]: row for row in report["ops"]}, folder


def test_a_crash_and_a_hang_cost_one_case_each(finished):
    row = finished[2]["dying"]
    assert (row["status"], row["counts"]) == ("error", {"pass": 2, "runtime_failed": 2})
    crash, hang = row["failures"]
    assert "'crash'" in crash["case"] and "SIGSEGV" in crash["reason"]
    assert "'hang'" in hang["case"] and "limit of 8 s" in hang["reason"]


def test_known_failures_cover_only_their_condition_and_fixed_ones_are_reported(finished):
    output, report, rows, _ = finished
    assert rows["planted"]["status"] == "mismatch" and rows["planted"]["counts"] == {"mismatch": 2}
    assert [failure["case"] for failure in rows["planted"]["failures"]] == ["fragile(float32[7], 'scale')"]
    assert Path(rows["planted"]["repro"]).is_file()
    assert [entry["op"] for entry in report["fixed"]] == ["healthy"] and "no longer fails" in output


def test_pages_hold_every_row_as_text(finished):
    output, _, rows, folder = finished
    page = (folder / "html").read_text()
    assert all(name in page for name in rows) and "&lt;img" in page and "<img" not in page
    assert "\x1b" not in output
    suite = ElementTree.parse(folder / "junit").find("testsuite")
    assert (suite.get("failures"), suite.get("errors")) == ("1", "2")


def test_the_command_itself_imports_no_torch():
    code = "import sys, graphcheck.cli.ops, graphcheck.ops.run; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dtype", "float31"], "no dtype 'float31'"),
        (["--ep", "cdua"], "Did you mean cuda"),
        (["--suite", "core", "--replay", "x"], "give one of them"),
        (["--cast", "float32"], "float32=float16"),
        (["--known", "missing.toml"], "Cannot read missing.toml"),
        (["--suite", "generated", "--variant", "out"], "no variant out"),
        (["--html", __file__], "did not write it"),
        (["--repro", __file__], "is a file"),
    ],
)
def test_a_wrong_call_is_status_2(arguments, message):
    done = invoke(*arguments)
    assert done.exit_code == 2 and message in done.output


def test_an_unknown_operator_gets_a_suggestion(workers):
    with pytest.raises(InputError, match="Did you mean softmax"):
        run_ops(workers, "sofmax")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format = 2", "has format 2"),
        ("[[known]]\nop = 'add'", "Entry 1 .* has no reason"),
        ("[[known]]\nop = 'add'\nreason = 'x'\ndtyp = 'int8'", "unknown key 'dtyp'"),
        ("[[known]]\nop = ['add']\nreason = 'x'", "text in quotes"),
        ("[known]\nop = 'add'", "no list of tables"),
        ("op,reason\nadd,x", "not TOML"),
    ],
)
def test_a_wrong_known_file_names_the_cause(tmp_path, text, message):
    (tmp_path / "known.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        known.load(tmp_path / "known.toml")


def test_a_known_file_saved_on_windows_reads_the_same(tmp_path):
    sample = SAMPLES / "known-format-1.toml"
    (tmp_path / "k.toml").write_text(
        sample.read_text().replace("reason", "Reason"), "utf-8-sig", newline="\r\n"
    )
    assert known.load(tmp_path / "k.toml") == known.load(sample) != ()


def test_a_reproducer_stays_in_its_folder_and_replaces_nothing_foreign(tmp_path):
    row = row_of("mismatch", name="../add")
    row.diagnoses["mismatch"] = ExaminedFailure(
        row.results[0], script="repro.py", files={"repro.py": "cGFzcw=="}
    )
    (foreign := tmp_path / "add-float32-cpu").mkdir()
    (foreign / "repro.py").write_text("mine")
    repros.write([row], tmp_path)
    assert row.diagnosis.repro == str(tmp_path / "add-float32-cpu-2/repro.py")
    assert (foreign / "repro.py").read_text() == "mine"
