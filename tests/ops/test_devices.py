"""The command on a stand-in device, with faults planted in its kernels."""

import json
import runpy
from pathlib import Path

import on_standin
import pytest

SAMPLES = Path(__file__).parent / "samples"
WRONG_KERNELS = "tanh=wrong,gelu_backward=wrong,mul_=wrong,sin.out=wrong,convolution=wrong_nhwc,cos=wrong"
KNOWN = '[[known]]\nop = "cos"\nprovider = "torch:standin"\nreason = "a coarse table"'


def report_of(folder, *arguments, faults):
    done = on_standin.graphcheck("ops", *arguments, "--json", folder / "report.json", faults=faults)
    assert done.returncode == 1, done.stdout + done.stderr
    report = json.loads((folder / "report.json").read_text())
    return report, {(row["name"].rpartition(".")[2], row["variant"]): row for row in report["ops"]}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    (folder / "known.toml").write_text(KNOWN)
    names = ["tanh", "gelu", "mul", "sin", "cos", "erf", "conv2d", "tensor_split", "ones", "randn_like"]
    options = ["--variant", "all", "--samples", 2, "--known", folder / "known.toml", "--repro", folder]
    return report_of(folder, *names, *options, faults=f"{WRONG_KERNELS},erf=missing")


@pytest.fixture(scope="module")
def patterns(tmp_path_factory):
    faults = "sin=crashes,cos=spoils,exp=rejects,tanh=wrong,eye=wrong,empty_strided=dense"
    folder = tmp_path_factory.mktemp("patterns")
    return report_of(folder, SAMPLES / "device_patterns.py", "--variant", "all", faults=faults)[1]


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("tanh", {"plain", "out", "backward"}),
        ("gelu", {"backward"}),
        ("mul", {"inplace"}),
        ("sin", {"out", "backward"}),  # its gradient is a cosine
        ("conv2d", {"channels_last"}),
        ("tensor_split", set()),  # it wants its indices on the CPU
        ("ones", set()),
        ("randn_like", set()),
    ],
)
def test_a_wrong_kernel_shows_in_the_variants_that_run_it_and_in_no_other(swept, name, wrong):
    rows = {variant: row for (op, variant), row in swept[1].items() if op == name}
    expected = dict.fromkeys(rows, ("pass", None)) | dict.fromkeys(wrong, ("mismatch", "device"))
    assert rows and {variant: (row["status"], row["stage"]) for variant, row in rows.items()} == expected


def test_a_missing_kernel_is_unsupported(swept):
    row = swept[1]["erf", "plain"]
    assert (row["status"], set(row["counts"])) == ("unsupported", {"refused"})
    assert row["reason"] == "Could not run 'aten::erf.out' with arguments from the 'standin' backend."


def test_reports_and_known_failures_name_the_device(swept):
    report, rows = swept
    assert {row["provider"] for row in rows.values()} == {"torch:standin"}
    assert "torch" in report["environment"] and "onnxruntime" not in report["environment"]
    assert "hands an operator to the CPU" in report["notices"][0]
    assert rows["cos", "plain"]["status"] == "known"


def test_a_reproducer_runs_autograd_on_the_device(swept):
    script = Path(swept[1]["gelu", "backward"]["repro"])
    assert "torch.autograd.grad(" in script.read_text() and "import graphcheck" not in script.read_text()
    done = on_standin.python(script, faults=WRONG_KERNELS)
    assert done.returncode == 1 and "relative error 0.01" in done.stdout


def test_every_reproducer_passes_on_a_healthy_device(swept):
    for row in swept[1].values():
        if row["status"] == "mismatch":
            healthy = Path(row["repro"]).with_name("healthy.py")
            healthy.write_text(Path(row["repro"]).read_text().replace("'standin'", "'cpu'"))
            with pytest.raises(SystemExit, match="0"):
                runpy.run_path(healthy, run_name="__main__")


def test_a_crash_or_a_spoiled_device_costs_one_case(patterns):
    row = patterns["dying", "plain"]
    assert (row["status"], row["counts"]) == ("error", {"pass": 3, "runtime_failed": 3})
    reasons = {failure["case"]: failure["reason"] for failure in row["failures"]}
    assert "SIGSEGV" in reasons["sin(float32[7])"]
    assert "cos takes no tensor" in reasons["cos(float32[7])"] and "failed too" in reasons["cos(float32[7])"]
    assert (row["rejected"]["cases"], row["rejected"]["case"]) == (1, "exp(float32[7])")


def test_what_a_call_closes_over_or_creates_is_on_the_device(patterns):
    assert patterns["closure", "plain"]["counts"] == {"mismatch": 1}
    assert patterns["factory", "plain"]["counts"] == {"mismatch": 2}


def test_a_call_that_runs_nothing_on_the_device_is_no_pass(patterns):
    assert patterns["on_the_host", "plain"]["counts"] == {"folded": 2, "pass": 1}


def test_a_device_that_drops_channels_last_does_not_pass_it(patterns):
    row = patterns["image", "channels_last"]
    assert (row["status"], row["reason"]) == ("unsupported", "standin does not keep a tensor channels-last")
