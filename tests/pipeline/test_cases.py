"""Real conversion bugs: the module, the stage, the probe that finds it, and a script that shows it."""

import json
import runpy
import sys
from pathlib import Path

import onnx
import pytest
import upstream

from graphcheck.loading import models
from graphcheck.options import Options

CASES = Path(__file__).parent.parent / "cases"
TRUTH = json.loads((CASES / "truth.json").read_text())
BUGS = [name for name, truth in TRUTH.items() if truth["module"]]
PROBED = ["argmax_skips_nan", "export_length_branch", "index_put_accumulate_legacy", "int64_product_hash"]
PROBED += ["logaddexp_overflow", "traced_batch_len", "traced_value_branch"]


def run_script(path, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [path, *arguments])
    return runpy.run_path(path)["main"]()


@pytest.mark.parametrize("name", BUGS)
def test_a_real_bug_is_one_finding_with_its_stage_and_reproducer(check, name, tmp_path, monkeypatch, capsys):
    result, truth = check(CASES / f"{name}.py", None, repro=tmp_path / "repro"), TRUTH[name]
    if result.verdict == "pass":
        upstream.skip_if_fixed(CASES / f"{name}.py")
    assert result.verdict == "mismatch"
    (finding,) = result.findings
    assert (finding.modules[0], finding.stage) == (truth["module"], truth["stage"])
    assert finding.sample <= truth["failing_samples"][0]  # a calibrated limit may see it sooner
    row = result.layers[finding.layer]
    assert (row.modules[0], row.error, row.sample) == (truth["module"], finding.error, finding.sample)
    if finding.stage == "onnx-optimizer":
        assert finding.workaround == "export with optimize=False"
    if finding.stage == "runtime-optimizer":
        assert "disabled_optimizers" in finding.workaround

    script = Path(finding.repro).read_text()
    assert "import graphcheck" not in script
    onnx.checker.check_model(str(Path(finding.repro).with_name("model.onnx")))
    assert run_script(finding.repro, monkeypatch) == 1
    assert "MISMATCH" in capsys.readouterr().out
    if "torch.ops.aten" in script:
        assert run_script(finding.repro, monkeypatch, "--torch") == 1


@pytest.mark.parametrize("name", [name for name in TRUTH if name not in BUGS])
def test_a_correct_case_passes_with_probes(check, name):
    result = check(CASES / f"{name}.py", None, probe=True, depth="layers")
    assert result.verdict == "pass"
    assert all(finding.probe for finding in result.findings)


@pytest.mark.parametrize("name", PROBED)
def test_a_probe_finds_what_the_first_sample_hides(check, name):
    subject = models.load(str(CASES / f"{name}.py"), Options())
    arguments = {"depth": "layers", "export_options": subject.export_options}
    result = check(subject.module, subject.samples[0].args, probe=True, **arguments)
    if not result.findings:
        upstream.skip_if_fixed(CASES / f"{name}.py")
    (finding,) = result.findings
    assert finding.modules[0] == TRUTH[name]["module"]
    assert finding.probe
    assert finding.severity == ("warning" if "nan" in name else "error")
