"""OpenVINO, with its real converter and quantizer, on tiny models."""

import copy
import json
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import converters
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from converters import for_openvino as plain
from converters.for_openvino import ov
from torch import nn

import graphcheck
from graphcheck.cli import main
from graphcheck.errors import ExportError, InputError, ProviderError

ROOT = Path(__file__).parents[2]
F32 = {"INFERENCE_PRECISION_HINT": "f32"}
IMAGE = torch.randn(1, 3, 16, 12, generator=torch.Generator().manual_seed(1))
MODEL_FILE = """
import torch
def get_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))
def get_inputs():
    return (torch.ones(2, 8),)
"""


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def cnn():
    torch.manual_seed(0)
    layers = OrderedDict(stem=nn.Conv2d(3, 16, 3), act=nn.ReLU(), middle=nn.Conv2d(16, 16, 3))
    return nn.Sequential(OrderedDict(**layers, gate=nn.SiLU(), head=nn.Conv2d(16, 4, 1))).eval()


def with_gain(model, name, gain):
    model = copy.deepcopy(model)
    with torch.no_grad():
        model.get_submodule(name).weight.mul_(gain)
    return model


def found(report):
    return [(finding.modules[0], finding.stage) for finding in report.findings]


def test_a_right_conversion_passes_in_the_arithmetic_that_it_really_has(check):
    report = check(cnn(), IMAGE, runtime="openvino", strict=True)
    hint = ov.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    assert (report.verdict, report.precision) == ("pass", "bf16" if hint == "bf16" else "fp16")
    assert report.coverage.aligned == report.coverage.total == 5
    assert report.runtime.name == "openvino"


@pytest.mark.parametrize(("fp16", "gain"), [(True, 1.01), (False, 1.0001)])
def test_a_fault_far_below_bf16s_noise_is_found_without_names(check, tmp_path, fp16, gain):
    ir = plain.converted(with_gain(cnn(), "middle", gain), (IMAGE,))
    path = plain.saved(ir, tmp_path, compress_to_fp16=fp16)
    plain.strip(path)
    report = check(cnn(), IMAGE, against=path)
    assert (report.verdict, found(report)) == ("mismatch", [("middle", "converter")])


@pytest.mark.parametrize("name", plain.BUGS)
def test_each_real_bug_is_found_at_its_module(check, case, tmp_path, name):
    model, inputs = case(name)
    actual = plain.run(plain.convert(model, inputs, tmp_path), inputs, **F32)
    if converters.distance(converters.eager(model, inputs), actual) < 2e-3:
        pytest.skip("a plain run shows this bug to be fixed")
    report = check(model, inputs, runtime="openvino")
    assert (report.verdict, found(report)) == ("mismatch", [("middle", "converter")])


def test_batch_norm_in_training_mode_leaves_its_statistics_alone(tmp_path):
    """The mismatch of `ops --suite core`, without graphcheck."""

    def updated_mean(x, mean, variance):
        mean = mean.clone()
        return nn.functional.batch_norm(x, mean, variance.clone(), training=True), mean

    model, inputs = Calling(updated_mean), (torch.randn(4, 3), torch.ones(3), torch.ones(3))
    _, mean = plain.run(plain.convert(model, inputs, tmp_path), inputs, **F32)
    if np.allclose(mean, converters.eager(model, inputs)[1], atol=1e-3):
        pytest.skip("a plain run shows this bug to be fixed")
    assert np.array_equal(mean, inputs[1])


def in_seven_bits(model, samples, folder):
    """With all 8 bits of a weight, the products saturate on a CPU without VNNI."""
    import nncf

    parameters = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
    return plain.quantize(model, samples, folder, advanced_parameters=parameters)


@pytest.mark.parametrize(("gain", "modules"), [(1.0, []), (1.5, ["middle"])])
def test_int8_from_nncf(check, tmp_path, gain, modules):
    samples = [(IMAGE,), *((torch.randn_like(IMAGE),) for _ in range(7))]
    report = check(cnn(), IMAGE, against=in_seven_bits(with_gain(cnn(), "middle", gain), samples, tmp_path))
    assert (report.precision, [finding.modules[0] for finding in report.findings]) == ("int8", modules)


class BiasApart(nn.Module):
    """torch adds the bias in a step of its own where the operand is not contiguous."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return self.down(self.up(x).relu().transpose(0, 1))


@pytest.mark.parametrize(("shift", "modules"), [(0.0, []), (0.01, ["down"])])
def test_a_corrected_bias_passes_and_a_wrong_one_does_not(check, tmp_path, shift, modules):
    model, x = BiasApart().eval(), torch.randn(4, 16, 32)
    other = copy.deepcopy(model)
    with torch.no_grad():
        other.down.bias += shift
    report = check(model, x, against=in_seven_bits(other, [(x,), (torch.randn_like(x),)], tmp_path))
    assert "aten.add" in [op for layer in report.layers for op in (layer.op, *layer.ops)]
    assert [finding.modules[0] for finding in report.findings] == modules


def test_products_that_saturate_are_the_kernels_fault_and_not_the_files(check, tmp_path):
    model, x = BiasApart().eval(), torch.randn(4, 16, 32)
    path = plain.quantize(model, [(x,), (torch.randn_like(x),)], tmp_path)
    expected, actual = model(x).detach().numpy(), ov.compile_model(path, "CPU")(x.numpy())[0]
    if np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected):
        pytest.skip("OpenVINO's products do not saturate on this CPU")
    findings = check(model, x, against=path).findings
    assert [(finding.modules[0], finding.stage) for finding in findings] == [("up", "kernel")]


@pytest.mark.parametrize("mode", ["INT8_ASYM", "INT4_SYM"])
@pytest.mark.parametrize(("gain", "modules"), [(1.0, []), (1.3, ["2"])])
def test_compressed_weights(check, tmp_path, mode, gain, modules):
    import nncf

    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).eval()
    x = torch.randn(4, 64)
    blocks = {"group_size": 32} if mode == "INT4_SYM" else {}
    ir = plain.converted(with_gain(model, "2", gain), (x,))
    ir = nncf.compress_weights(ir, mode=nncf.CompressWeightsMode[mode], **blocks)
    report = check(model, x, against=plain.saved(ir, tmp_path))
    assert (report.precision, [finding.modules[0] for finding in report.findings]) == (
        mode[:4].lower(),
        modules,
    )


@pytest.mark.parametrize(("gain", "modules"), [(1.0, []), (1.05, ["middle"])])
def test_a_file_with_its_channels_last(check, tmp_path, reproduce, gain, modules):
    steps = ov.preprocess.PrePostProcessor(plain.converted(with_gain(cnn(), "middle", gain), (IMAGE,)))
    for end in (steps.input(0), steps.output(0)):
        end.tensor().set_layout(ov.Layout("NHWC"))
        end.model().set_layout(ov.Layout("NCHW"))
    report = check(cnn(), IMAGE, against=plain.saved(steps.build(), tmp_path), repro=tmp_path / "repro")
    assert [finding.modules[0] for finding in report.findings] == modules
    assert sum("channels last" in notice for notice in report.notices) == 2
    for finding in report.findings:
        result = reproduce(finding.repro)
        assert (result.returncode, "relative error 0.04" in result.stdout) == (1, True), result.stdout


def test_several_inputs_and_outputs_of_every_sort(check):
    def several(a, unused, counts, b):
        total = a * 2 - b
        return {"total": total, "again": total, "a": a, "more": counts + 1, "some": b > 0, "one": a.sum()}

    inputs = (torch.randn(3, 4), torch.randn(2), torch.arange(5), torch.randn(3, 4))
    report = check(Calling(several), inputs, runtime="openvino")
    assert (report.verdict, report.findings, len(report.outputs)) == ("pass", [], 6)


def test_a_number_of_pythons_does_not_widen_the_output(check):
    report = check(Calling(lambda x: x * (torch.arange(4) + 0.5)), torch.randn(4), runtime="openvino")
    assert (report.verdict, report.findings) == ("pass", [])


def test_an_axis_that_the_samples_vary_is_dynamic(check):
    report = check(cnn(), [(IMAGE,), (torch.randn(1, 3, 20, 12),)], runtime="openvino")
    assert report.verdict == "pass"
    assert [(sizes.axis, len(sizes.tried) > 2) for sizes in report.sizes] == [(2, True)]


def test_a_frozen_size_is_found_in_a_file_that_opens_every_axis(check, tmp_path):
    model = nn.Sequential(OrderedDict(stem=nn.Linear(8, 8), pool=Calling(lambda x: x.sum(0) / len(x)))).eval()
    x = torch.randn(3, 8)
    report = check(model, x, against=plain.saved(ov.convert_model(model, example_input=x), tmp_path))
    assert (report.verdict, found(report)) == ("mismatch", [("pool", "converter")])


def test_a_state_is_carried_by_the_names_of_an_export():
    names = {"input_names": ["x", "h"], "output_names": ["h_next"]}
    inputs = (torch.randn(1, 8), torch.zeros(1, 8))
    options = {"export_options": names, "state": {"h_next": "h"}, "steps": 3}
    report = graphcheck.compare(nn.GRUCell(8, 8), inputs, runtime="openvino", **options)
    assert (report.verdict, max(output.step or 0 for output in report.outputs)) == ("pass", 2)


def test_an_onnx_file_stands_in_for_the_model(check, exported, save, tmp_path):
    reference = save(exported(cnn(), IMAGE))
    assert check(str(reference), None, runtime="openvino").verdict == "pass"
    faulty = plain.convert(with_gain(cnn(), "middle", 1.05), (IMAGE,), tmp_path)
    (finding,) = check(str(reference), None, against=faulty).findings
    assert "middle" in finding.modules[0]


@pytest.mark.parametrize("suffix", [".xml", ".bin"])
@pytest.mark.parametrize("share", [0.0, 0.5, 0.99])
def test_a_file_that_is_cut_short_is_the_users_error(check, tmp_path, suffix, share):
    path = plain.convert(cnn(), (IMAGE,), tmp_path)
    whole = path.with_suffix(suffix).read_bytes()
    path.with_suffix(suffix).write_bytes(whole[: int(len(whole) * share)])
    with pytest.raises(InputError, match=r"could not load model\.xml"):
        check(cnn(), IMAGE, against=path)


def test_a_file_without_its_weights_names_them(check, tmp_path):
    path = plain.convert(cnn(), (IMAGE,), tmp_path)
    path.with_suffix(".bin").unlink()
    with pytest.raises(InputError, match=r"model\.bin"):
        check(cnn(), IMAGE, against=path)


def test_each_unsupported_op_is_named_with_its_module(check):
    layers = OrderedDict(stem=nn.Linear(4, 4))
    layers["odd"] = Calling(lambda x: torch.special.bessel_j0(x))
    layers["rare"] = Calling(lambda x: torch.special.airy_ai(x))
    layers["strange"] = Calling(lambda x: torch.special.bessel_y1(x.abs() + 1))
    with pytest.raises(ExportError) as caught:
        check(nn.Sequential(layers), torch.randn(2, 4), runtime="openvino")
    for op, module in [("bessel_j0", "odd"), ("airy_ai", "rare"), ("bessel_y1", "strange")]:
        assert f"{op} is in module '{module}', at test_openvino.py:" in caught.value.cause


def test_an_absent_device_is_no_fallback(check):
    with pytest.raises(ProviderError, match=r"no device GPU\.9: it finds only .*CPU"):
        check(cnn(), IMAGE, runtime="openvino", device="GPU.9")


def test_the_telemetry_is_never_imported():
    code = (
        "import sys; from graphcheck.backends.openvino import driver; "
        "driver.OpenVinoDriver(None).import_converter(); "
        "print([name for name, module in sys.modules.items() if module and 'openvino_telemetry' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_another_environment_may_hold_the_runtime(tmp_path):
    without = ROOT / ".venv" / "bin" / "python"
    (tmp_path / "model.py").write_text(MODEL_FILE)
    command = [without, "-m", "graphcheck", "compare", tmp_path / "model.py", "--runtime", "openvino"]
    assert subprocess.run(command, capture_output=True).returncode == 3
    assert subprocess.run([*command, "--runtime-python", sys.prefix], capture_output=True).returncode == 0


def test_dump_zoo_and_ops_take_the_runtime(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(MODEL_FILE)
    model, inputs = converters.loaded(tmp_path / "model.py")
    plain.convert(with_gain(model, "2", 1.1), inputs, tmp_path)
    Path("zoo.toml").write_text(
        '[defaults]\nruntime = "openvino"\n'
        '[[models]]\nname = "made"\nmodel = "model.py"\n'
        '[[models]]\nname = "given"\nmodel = "model.py"\nagainst = "model.xml"\n'
    )

    def status(command):
        return CliRunner().invoke(main, command.split()).exit_code

    assert status("dump model.py --runtime openvino --out dump") == 0
    records = json.loads(Path("dump", "manifest.json").read_text())["tensors"]
    assert {record.get("module") for record in records} >= {"0", "1", "2"}
    assert status("zoo zoo.toml --json zoo.json") == 1
    jobs = json.loads(Path("zoo.json").read_text())["models"]
    assert {job["name"]: job["verdict"] for job in jobs} == {"made": "pass", "given": "mismatch"}
    assert status("ops bmm --runtime openvino --html ops.html") == 0


def test_a_reproducer_has_none_of_the_files_notes(check, tmp_path):
    converted = plain.converted(with_gain(cnn(), "middle", 1.05), (IMAGE,))
    converted.set_rt_info("/home/alice/train.py", ["conversion_parameters", "input_model"])
    path = plain.saved(converted, tmp_path)
    assert "alice" in Path(path).read_text()
    (finding,) = check(cnn(), IMAGE, against=path, repro=tmp_path / "repro").findings
    assert not [file for file in Path(finding.repro).parent.iterdir() if b"alice" in file.read_bytes()]
