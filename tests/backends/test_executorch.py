"""ExecuTorch's files, through `compare` and through the driver alone."""

import copy
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from converters import for_executorch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

from graphcheck.backends.driver import BadFile, NoDevice
from graphcheck.backends.executorch import private
from graphcheck.backends.executorch.driver import ExecuTorchDriver
from graphcheck.errors import ExportError, InputError

FILES = Path(__file__).with_name("files") / "executorch"
MODELS = runpy.run_path(str(FILES / "make.py"))
mixed, words, odd = MODELS["mixed"], MODELS["words"], MODELS["odd"]
WEIGHTED = {"stem", "depthwise", "norm", "hidden", "head"}
PRECISIONS = {
    "float": "fp32",
    "portable": "fp32",
    "channels_last": "fp32",
    "dynamic": "fp32",
    "apart": "fp32",
    "fp16": "fp16",
    "bf16": "bf16",
    "int8": "int8",
    "int8_dynamic": "int8",
    "int8_portable": "int8",
    "int8_ports": "int8",
}


def load(path):
    return ExecuTorchDriver(None).load(FILES / path, plain=False)


def tapped(file, feeds, only=None):
    """Return the results by name, and the values of the outputs."""
    run = file.tap(feeds, only)
    results = {result.name: result for result in run.results}
    return results, {
        name: results[source].values for name, source in run.outputs.items() if source in results
    }


def mixed_feeds():
    return {"input 0": mixed()[1][0].numpy()}


@pytest.mark.parametrize(("name", "precision"), PRECISIONS.items())
def test_a_correct_file_passes_with_every_module_checked(check, name, precision):
    report = check(*mixed(), against=FILES / f"{name}.pte")
    assert (report.verdict, report.findings, report.precision) == ("pass", [], precision)
    assert {module for layer in report.layers for module in layer.modules} >= WEIGHTED


@pytest.mark.parametrize("name", ["float", "portable", "dynamic", "fp16", "int8", "int8_dynamic"])
def test_a_wrong_weight_is_found_at_its_module(check, name):
    model, inputs = mixed()
    model.hidden.weight.data *= 1.5 if "int8" in name else 1.05
    report = check(model, inputs, against=FILES / f"{name}.pte", depth="layers")
    assert [finding.modules[0] for finding in report.findings if finding.kind != "budget"] == ["hidden"]


def test_a_file_of_four_bits_has_no_wrong_layer(check):
    report = check(*words(), against=FILES / "int4.pte")
    assert report.precision == "int4"
    assert [finding for finding in report.findings if finding.kind != "budget"] == []


@pytest.mark.parametrize(
    ("name", "model", "module", "order", "bits"),
    [
        ("apart", mixed, "stem", (0, 2, 3, 1), 0),
        ("int8", mixed, "depthwise", (1, 2, 3, 0), 8),
        ("int8_portable", mixed, "head", (0, 1), 8),
        ("int4", words, "table", (0, 1), 4),
        ("int4", words, "head", (0, 1), 4),
    ],
)
def test_weights_are_read_to_within_their_rounding(name, model, module, order, bits):
    exact = model()[0].get_submodule(module).weight.detach().permute(order).numpy()
    (weight,) = (each for each in load(f"{name}.pte").weights() if each.values.shape == exact.shape)
    step = 2 * np.abs(exact).max() / (2**bits - 2) if bits else 0
    assert weight.bits == bits
    assert np.abs(weight.values - exact).max() <= step


def test_a_delegates_bug_is_staged_and_reproduced(check, case, reproduce, tmp_path):
    report = check(*case("bilinear_scale"), runtime="executorch", repro=tmp_path)
    (finding,) = report.findings
    assert (finding.modules, finding.stage) == (["middle"], "kernel")
    assert "executorch" in Path(finding.repro).read_text()
    process = reproduce(finding.repro)
    assert process.returncode == 1 and "Traceback" not in process.stderr


def test_an_op_that_the_converter_refuses_is_named_with_its_module(check):
    class Running(torch.nn.Module):
        def forward(self, x):
            return x.cummax(0).values

    with pytest.raises(ExportError, match=r"cummax is in module '0'"):
        check(torch.nn.Sequential(Running()).eval(), (torch.randn(3),), runtime="executorch")


def test_a_kernel_that_the_runtime_lacks_is_named(tmp_path):
    (tmp_path / "model.pte").write_bytes((FILES / "portable.pte").read_bytes().replace(b"::relu", b"::rulu"))
    with pytest.raises(RuntimeError, match="aten::rulu"):
        load(tmp_path / "model.pte")


def test_there_is_no_other_device():
    with pytest.raises(NoDevice):
        ExecuTorchDriver("cuda")


@pytest.mark.parametrize("cut", ["float.pte", "portable.pte", "apart.ptd"])
@pytest.mark.parametrize("share", [0, 0.002, 0.3, 0.95])
def test_a_cut_file_never_loads(tmp_path, cut, share):
    for path in FILES.glob(f"{Path(cut).stem}.pt?"):
        data = path.read_bytes()
        (tmp_path / path.name).write_bytes(data[: int(share * len(data))] if path.name == cut else data)
    with pytest.raises(BadFile):
        load((tmp_path / cut).with_suffix(".pte"))


def test_weights_apart_are_found_under_any_name_but_never_guessed(check, tmp_path):
    path = Path(shutil.copy(FILES / "apart.pte", tmp_path))
    with pytest.raises(InputError, match="ptd"):
        check(*mixed(), against=path)
    shutil.copy(FILES / "apart.ptd", tmp_path / "one.ptd")
    assert np.array_equal(*(file.run(mixed_feeds())["output 0"] for file in (load(path), load("float.pte"))))
    shutil.copy(FILES / "apart.ptd", tmp_path / "other.ptd")
    with pytest.raises(BadFile, match=r"one\.ptd, other\.ptd"):
        load(path)


@pytest.mark.parametrize("sign", [1, -1], ids=["one-branch", "the-other"])
def test_states_branches_and_numbers_among_the_ports(sign):
    model, (_, factor), keywords = odd()
    x = sign * 3 * model.linear.weight.detach().sum(0).sign().expand(2, 4)
    feeds = {"input 0": x.numpy().copy(), "mask": keywords["mask"].numpy()}
    with torch.no_grad():
        y = model.linear(4 * x) * factor
    expected = (y.sin() if sign > 0 else y.cos()) * keywords["mask"]

    file = load("odd.pte")
    traits = file.traits()
    assert (traits.outputs, traits.named_outputs) == (["p", "output 3", "output 4"], ["p"])
    assert len(traits.notices) == 2
    for outputs in (file.run(feeds), file.run(feeds), tapped(file, feeds)[1], tapped(file, feeds)[1]):
        np.testing.assert_allclose(outputs["p"], expected, atol=1e-4)


def test_a_loop_in_a_method_of_another_name_leaves_earlier_taps_alone():
    x = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
    results, outputs = tapped(load("loop.pte"), {"input 0": x})
    by_op = {result.op: result.values for result in results.values()}
    np.testing.assert_allclose(by_op["aten::cos"], np.cos(np.exp(x)), atol=1e-5)
    np.testing.assert_allclose(outputs["output 0"], np.tanh(np.sin(by_op["aten::cos"]).cumsum(1)), atol=1e-5)


def test_taps_find_room_at_any_size_that_the_file_takes():
    file = load("scores.pte")
    assert [port.largest for port in file.traits().inputs] == [(None, 512, 3), (6,)]
    for tokens in (2, 512, 7):
        feeds = {"input 0": np.ones((1, tokens, 3), np.float32), "input 1": np.ones(6, np.float32)}
        results, outputs = tapped(file, feeds)
        assert (1, tokens, tokens) in [each.values.shape for each in results.values() if "XNN" in each.op]
        np.testing.assert_equal(outputs, file.run(feeds))
    with pytest.raises(RuntimeError, match="resize"):
        file.run(feeds | {"input 1": np.ones(7, np.float32)})
    assert file.run(feeds)


def test_a_large_delegate_is_tapped_in_several_runs_and_a_part_if_asked(monkeypatch):
    whole, _ = tapped(load("float.pte"), mixed_feeds())
    monkeypatch.setattr(private, "MOST_TAPS_INSIDE", 2)
    in_turns, _ = tapped(load("float.pte"), mixed_feeds())
    assert all(np.array_equal(whole[name].values, result.values) for name, result in in_turns.items())
    part, _ = tapped(load("float.pte"), mixed_feeds(), only={"Conv2d#2"})
    assert part["Conv2d#2"].values is not None and part["DepthwiseConv2d#3"].values is None


@pytest.mark.parametrize("name", ["apart", "int8_ports", "channels_last", "dynamic"])
def test_the_script_gives_an_inner_result(tmp_path, name):
    file = load(f"{name}.pte")
    result = next(each for each in tapped(file, mixed_feeds())[0].values() if each.op == "XNNConv2d")
    expected = result.values
    if result.scale:
        expected = (expected.astype(np.float32) - result.scale.zero_point) * np.float32(result.scale.step)
    path, tensor = file.expose(result.name, tmp_path)
    script = sys.modules["graphcheck.backends.executorch.script"]
    assert np.array_equal(script.run(str(tmp_path / path), tensor, mixed_feeds(), None, False), expected)


def test_a_delegate_that_cannot_be_read_is_one_node_with_a_notice(monkeypatch):
    monkeypatch.setattr(private, "_XNNPACK", "moved.fbs")
    file = load("float.pte")
    results, outputs = tapped(file, mixed_feeds())
    assert [result.op for result in results.values()].count("XnnpackBackend") == 2
    assert "Neither layers nor precision are known inside 2" in file.traits().notices[0]
    np.testing.assert_equal(outputs, file.run(mixed_feeds()))


@pytest.mark.parametrize("name", ["int8", "apart"])
def test_without_the_schemas_a_file_still_runs_and_says_that_its_precision_is_unknown(monkeypatch, name):
    expected = load(f"{name}.pte").run(mixed_feeds())
    monkeypatch.setattr(private, "_PROGRAM", "moved.fbs")
    file = load(f"{name}.pte")
    np.testing.assert_equal(file.run(mixed_feeds()), expected)
    assert "--precision" in file.traits().notices[0]
    with pytest.raises(RuntimeError, match="could not be read"):
        file.tap(mixed_feeds())


def test_an_empty_input_does_not_abort_the_runtime():
    feeds = {"input 0": np.ones((1, 2, 3), np.float32), "input 1": np.zeros((0, 2), np.float32).ravel()}
    assert load("scores.pte").run(feeds)["output 1"].shape == (0,)


class FrozenMean(torch.nn.Module):
    def __init__(self, length=None):
        super().__init__()
        self.length = length

    def forward(self, x):
        return x.sum(1) / (self.length or x.shape[1])


def lowered(model, x, path, **options):
    program = torch.export.export(model.eval(), (x,), **options)
    path.write_bytes(
        to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer
    )
    return path


def test_one_sample_is_enough_to_probe_a_dynamic_file_unless_it_fills_every_axis(check, tmp_path):
    x, axes = torch.randn(2, 6, 4), ({1: torch.export.Dim("length", min=2, max=16)},)
    path = lowered(FrozenMean(6), x, tmp_path / "model.pte", dynamic_shapes=axes)
    assert check(FrozenMean(), x, against=path, depth="layers").verdict == "mismatch"

    report = check(FrozenMean(6), torch.randn(2, 16, 4), against=path, depth="layers")
    assert (report.verdict, [gap.what for gap in report.gaps]) == ("pass", ["other sizes of x"])


def test_convolutions_in_fp16_are_read_as_such(check, tmp_path):
    model, x = (
        torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Conv2d(8, 4, 3)),
        torch.randn(1, 3, 8, 8),
    )
    path = lowered(copy.deepcopy(model).half(), x.half(), tmp_path / "model.pte")
    report = check(model, x, against=path, depth="layers")
    assert (report.verdict, report.precision, report.findings) == ("pass", "fp16", [])


def test_an_average_may_keep_its_operands_grid_and_must_still_be_right(check, tmp_path):
    layers = [torch.nn.Conv2d(3, 300, 1, bias=False), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1)]
    model, x = torch.nn.Sequential(*layers, torch.nn.Conv2d(300, 4, 1)).eval(), torch.randn(1, 3, 16, 16)
    path = for_executorch.quantize(model, [(x,)], tmp_path)
    assert check(model, x, against=path, depth="layers").findings == []

    model[2] = torch.nn.AvgPool2d(16, divisor_override=200)
    assert [finding.modules[0] for finding in check(model, x, against=path, depth="layers").findings] == ["2"]
