"""`graphcheck compare`, as a user meets it."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from click.testing import CliRunner
from small_models import ROWS, change_weight

import graphcheck
from graphcheck.cli import main

MODEL = """\
import torch
from torch import nn

EXPORT_OPTIONS = {"dynamo": False}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, x):
        hidden = self.stem(x).relu()
        return self.head(hidden)

def get_model():
    torch.manual_seed(3)
    return Model().eval()

def get_inputs():
    return torch.randn(4, 6)
"""


@pytest.fixture
def model_file(tmp_path):
    (path := tmp_path / "model.py").write_text(MODEL)
    return path


@pytest.fixture
def faulty(model_file, exported, save):
    graph = exported(runpy.run_path(model_file)["get_model"](), ROWS[:4])
    return save(change_weight(graph, "/stem/", lambda w: w * 1.001))


def run(*arguments):
    return CliRunner().invoke(main, ["compare", *map(str, arguments)], catch_exceptions=False)


def strict_json(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def test_a_mismatch_fits_one_screen_and_names_everything(model_file, faulty):
    result = run(model_file, "--onnx", faulty)
    assert result.exit_code == 1
    assert len(result.stdout.splitlines()) <= 24
    for words in (
        "MISMATCH",
        "1. stem",
        "aten.addmm",
        "model.py:12  hidden = self.stem(x).relu()",
        "/stem/Gemm",
    ):
        assert words in result.stdout
    for words in ("limit", "worst", "1.001 times", "coverage"):
        assert words in result.stdout


def test_json_on_standard_output_is_all_that_is_there(model_file, faulty):
    model_file.write_text("print('noise')\n" + MODEL)
    report = strict_json(run(model_file, "--onnx", faulty, "--json", "-").stdout)
    assert (report["format"], report["verdict"], report["precision"]) == (1, "mismatch", "fp32")
    fields = {"modules", "op", "source", "nodes", "kind", "stage", "provider", "error", "limit", "sample"}
    assert fields | {"severity", "hint"} <= report["findings"][0].keys()
    assert {"modules", "value", "error", "limit"} <= report["layers"][0].keys()
    assert {"name", "sample", "error", "limit"} <= report["outputs"][0].keys()
    assert report["coverage"] == {"aligned": 3, "total": 3, "with_neighbour": 0, "incomparable": 0}
    assert report["providers"] == {"CPUExecutionProvider": 3}
    assert report["environment"]["torch"] == torch.__version__


def test_every_field_of_a_format_1_report_is_still_written(model_file, faulty):
    stored = json.loads((Path(__file__).parent / "report-format-1.json").read_text())
    report = strict_json(run(model_file, "--onnx", faulty, "--json", "-").stdout)
    assert stored.keys() <= report.keys()
    for rows in ("findings", "layers", "outputs"):
        assert stored[rows][0].keys() <= report[rows][0].keys()


def test_a_correct_model_passes_and_writes_its_reports_twice(model_file, tmp_path):
    flags = [
        word for kind in ("json", "html", "junit") for word in (f"--{kind}", tmp_path / f"report.{kind}")
    ]
    for _ in range(2):
        result = run(model_file, "--strict", "--ep", "CPU", *flags)
        assert (result.exit_code, result.stdout.split()[0]) == (0, "PASS")
    assert strict_json((tmp_path / "report.json").read_text())["verdict"] == "pass"


@pytest.mark.parametrize("flag", ["--json", "--html", "--junit"])
def test_somebody_elses_file_is_never_replaced(model_file, flag):
    result = run(model_file, flag, model_file)
    assert (result.exit_code, model_file.read_text()) == (2, MODEL)
    assert "graphcheck did not write it" in result.stderr


@pytest.mark.parametrize(
    ("edit", "flags", "status", "words"),
    [
        pytest.param(str, ["--onnx", "absent.onnx"], 2, "absent.onnx does not exist", id="missing-onnx"),
        pytest.param(lambda s: s + "raise KeyError('x')", [], 2, "model.py:21", id="raises"),
        pytest.param(lambda s: s.replace("get_inputs", "other"), [], 2, "get_inputs", id="no-inputs"),
        pytest.param(lambda s: s.replace("(4, 6)", "(4, 5)"), [], 2, "model.py:12", id="inputs-do-not-fit"),
        pytest.param(lambda s: s.replace(".relu()", ".digamma()"), [], 3, "digamma", id="no-export"),
        pytest.param(str, ["--ep", "cann"], 3, "CANNExecutionProvider", id="missing-provider"),
        pytest.param(str, ["--rtol", "-1"], 2, "rtol", id="negative-limit"),
        pytest.param(str, ["--opt-level", "most"], 2, "most", id="unknown-choice"),
    ],
)
def test_bad_input_gives_a_cause_a_next_step_and_a_report(model_file, tmp_path, edit, flags, status, words):
    model_file.write_text(edit(MODEL))
    result = run(model_file, *flags, "--json", tmp_path / "report.json")
    assert result.exit_code == status
    assert words in result.stderr
    assert "Next:" in result.stderr
    assert "Traceback" not in result.output
    assert strict_json((tmp_path / "report.json").read_text())["verdict"] == "error"


def test_names_from_a_model_stay_text(model_file, faulty, save):
    graph = onnx.load(faulty)
    graph.graph.node[0].name = "[red]x[/red]\x1b[2J\nPASS"
    assert r"[red]x[/red]\x1b[2J\nPASS" in run(model_file, "--onnx", save(graph)).stdout


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "graphcheck", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in loaded
    assert not {"torch", "onnxruntime"} & loaded


def test_a_saved_program_keeps_its_modules_and_lines(model_file, faulty, tmp_path):
    model = runpy.run_path(model_file)["get_model"]()
    torch.export.save(torch.export.export(model, (ROWS[:4],)), tmp_path / "model.pt2")
    (finding,) = graphcheck.compare(tmp_path / "model.pt2", onnx=faulty).findings
    assert (finding.modules, finding.source) == (["stem"], "model.py:12")


def test_a_reader_that_leaves_early_changes_neither_status_nor_report(tmp_path):
    (tmp_path / "m.py").write_text(
        "import torch\ndef get_model(): return torch.nn.Linear(3, 2)\n"
        "def get_inputs(): return torch.ones(3)\n"
    )
    command = [sys.executable, "-m", "graphcheck", "compare", "m.py", "--exporter=legacy", "--json=r.json"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert (process.returncode, json.loads((tmp_path / "r.json").read_text())["verdict"]) == (0, "pass")
