"""What holds for every backend, shown on one that needs only numpy."""

import json

import pytest
import torch
from click.testing import CliRunner

import graphcheck
from graphcheck.cli import main
from graphcheck.errors import InputError, ProviderCrash, ProviderError, RunError
from graphcheck.options import Options

X = torch.randn(5, 16, generator=torch.Generator().manual_seed(0))

TWO_SETS_OF_KERNELS = """
BACKEND = dataclasses.replace(BACKEND, plain_kernels="on the slow kernels")

def load(self, path, *, plain):
    matrices = list(np.load(path).values())
    matrices[2] = matrices[2] * np.float32(1 if plain else 1.1)
    return Mlp(matrices)

MlpDriver.load = load
"""
# The second product and its ReLU are one kernel, which is wrong, unless the product is tapped.
A_WRONG_FUSION = """
def steps_tapping(self, x, only):
    is_fused = only is not None and "product1" not in only
    gains = np.float32([1, 1.2 if is_fused else 1, 1])
    steps = Mlp([matrix * gain for matrix, gain in zip(self.matrices, gains)]).steps(x)
    hidden = [step.name for step in steps[:-1] if only is not None and step.name not in only]
    return [dataclasses.replace(step, values=None) if step.name in hidden else step for step in steps]

Mlp.run = lambda self, feeds: {"y": steps_tapping(self, feeds["x"], ())[-1].values}
Mlp.tap = lambda self, feeds, only=None: TappedRun(steps_tapping(self, feeds["x"], only), {"y": "relu2"})
"""


def test_a_right_file_passes_with_every_layer_aligned(install, model, mlp_file):
    install()
    report = graphcheck.compare(model, X, against=mlp_file(name="MODEL.MLP"), strict=True)
    assert (report.verdict, report.runtime.name) == ("pass", "mlp")
    assert report.coverage.aligned == report.coverage.total == 6
    assert len(report.sizes[0].tried) > 1


def test_a_wrong_layer_is_one_finding_whose_tensors_outlive_the_worker(install, model, mlp_file):
    install()
    report = graphcheck.compare(model, X, against=mlp_file(1.05))
    assert [(finding.modules, finding.stage) for finding in report.findings] == [(["2"], None)]
    expected, actual = report.tensors("2")
    assert actual == pytest.approx(1.05 * expected, abs=1e-5)


def test_a_second_set_of_kernels_tells_the_converter_from_the_kernel(install, model, mlp_file):
    install(TWO_SETS_OF_KERNELS)
    in_the_file, in_a_kernel = graphcheck.compare(model, X, against=mlp_file(1.05)).findings
    assert (in_the_file.modules, in_the_file.stage) == (["2"], "converter")
    assert (in_a_kernel.modules, in_a_kernel.stage) == (["4"], "kernel")
    assert in_a_kernel.workaround == "it is right on the slow kernels"


def test_a_fault_that_a_tap_would_cure_is_found_at_its_fusion(install, model, mlp_file):
    install(A_WRONG_FUSION)
    (finding,) = graphcheck.compare(model, X, against=mlp_file()).findings
    assert (set(finding.modules), finding.stage) == ({"2", "3"}, "kernel")


@pytest.mark.parametrize("breaking", ["1 / 0", "os.abort()"])
@pytest.mark.parametrize(("gain", "verdict"), [(1.0, "pass"), (1.05, "mismatch")])
def test_a_broken_tap_leaves_the_outputs_checked(install, model, mlp_file, breaking, gain, verdict):
    install(f"Mlp.tap = lambda *_: {breaking}")
    report = graphcheck.compare(model, X, against=mlp_file(gain))
    assert report.verdict == verdict
    assert "the layers" in [gap.what for gap in report.gaps]
    assert any("tap model.mlp" in notice for notice in report.notices)


def test_a_crash_is_an_error_that_says_so(install, model, mlp_file):
    install("Mlp.run = lambda *_: os.abort()")
    with pytest.raises(ProviderCrash, match=r"MLP was killed by SIGABRT while trying to run model\.mlp"):
        graphcheck.compare(model, X, against=mlp_file())


def test_a_missing_runtime_says_how_to_get_it(install, model, mlp_file):
    install("MlpDriver.version = lambda self: __import__('no_such_runtime')")
    with pytest.raises(ProviderError, match=r"(?s)no_such_runtime.*pip install mlp.*--runtime-python"):
        graphcheck.compare(model, X, against=mlp_file())
    result = CliRunner().invoke(main, ["providers", "--runtime", "mlp"])
    assert (result.exit_code, result.stdout.split()) == (3, ["mlp", "missing", "pip", "install", "mlp"])


def test_providers_lists_another_packages_runtime(install, tmp_path):
    install()
    result = CliRunner().invoke(main, ["providers", "--runtime", "MLP", "--json", str(tmp_path / "p.json")])
    (row,) = json.loads((tmp_path / "p.json").read_text())["runtimes"]
    assert (result.exit_code, row["available"], row["converts"]) == (0, True, False)


def test_a_runtime_without_a_converter_asks_for_a_file(install, model):
    install()
    with pytest.raises(InputError, match="--against"):
        graphcheck.compare(model, X, runtime="mlp")


def test_a_package_that_does_not_import_spoils_only_its_own_runtime(install):
    install("1 / 0")
    assert Options(against="package.module:Name").runtime == "torch"
    with pytest.raises(RunError, match="mlp could not be imported: ZeroDivisionError"):
        graphcheck.compare(torch.nn.ReLU(), X, runtime="mlp")


@pytest.mark.parametrize(
    ("against", "runtime"),
    [("a.xml", "openvino"), ("a.TFLITE", "litert"), ("a.pte", "executorch"), ("a.ncnn.param", "ncnn")],
)
def test_the_suffix_names_the_runtime(against, runtime):
    assert Options(against=against).runtime == Options(against=against, runtime=runtime).runtime == runtime


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"against": "a.xml", "runtime": "litert"}, "a file of openvino"),
        ({"against": "a.xml", "runtime": "torch"}, "a file of openvino"),
        ({"against": "port.py", "runtime": "ncnn"}, "a torch module"),
        ({"against": "a.onnx", "runtime": "openvino"}, "give it as the MODEL"),
        ({"runtime": "litert", "opset": 18}, "--opset is not for"),
        ({"runtime_python": "python"}, "--ep-python"),
        ({"runtime": "tflite"}, "litert"),
    ],
)
def test_options_that_contradict_each_other_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Options(**options)


# It takes the matrices out of the trace, and refuses an axis that has a name.
A_CONVERTER_OF_FIXED_SIZES = """
BACKEND = dataclasses.replace(BACKEND, capture="trace")

def convert(self, model, folder, *, plain):
    (port,) = model.inputs
    if not isinstance(port.shape[0], int):
        raise ValueError("no dynamic axes")
    Mlp.traits = lambda self: Traits(inputs=[dataclasses.replace(port, name="x")], outputs=["y"])
    with open(folder / "model.mlp", "wb") as file:
        np.savez(file, *(weight.detach().numpy() for weight in model.load().parameters()))
    return folder / "model.mlp"

MlpDriver.convert = convert
"""


def test_samples_that_a_converter_cannot_serve_are_gaps_and_no_others(install, model):
    install(A_CONVERTER_OF_FIXED_SIZES)
    report = graphcheck.compare(model, [(X,), (X[:2],), (-X,)], runtime="mlp")
    assert (report.verdict, {gap.what for gap in report.gaps}) == ("pass", {"the dynamic axes", "sample 1"})
    assert {output.sample for output in report.outputs} == {0, 2}


def test_a_run_that_hangs_ends_at_the_timeout(install, model, mlp_file):
    install("Mlp.run = lambda *_: __import__('time').sleep(1000)")
    with pytest.raises(
        graphcheck.GraphcheckError, match=r"(?s)did not run model\.mlp within 0.2 s.*--timeout"
    ):
        graphcheck.compare(model, X, against=mlp_file(), timeout=0.2)
