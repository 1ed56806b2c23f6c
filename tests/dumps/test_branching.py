"""Dumps of a network with residual blocks and several heads, where a tensor's place says little."""

import json

import numpy as np
import pytest
import torch
from dumps import vendors
from torch import nn

import graphcheck
from graphcheck.dumps import open_dump
from graphcheck.dumps.diff import diff
from graphcheck.dumps.diff.series import diff_all
from graphcheck.options import Options


def fused(inputs):
    return nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())


class Add(nn.Module):
    def forward(self, a, b):
        return a + b


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.conv, self.add, self.act = fused(8), nn.Conv2d(8, 8, 3, padding=1), Add(), nn.ReLU()

    def forward(self, x):
        return self.act(self.add(x, self.conv(self.first(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block, self.side = fused(3), Block(), Block()
        self.box, self.score, self.pool = nn.Conv2d(8, 4, 1), nn.Conv2d(8, 4, 1), nn.AdaptiveAvgPool2d(1)

    def forward(self, x):
        x = self.block(self.stem(x))
        return self.box(x), self.score(x), self.pool(self.side(x))


with torch.random.fork_rng():
    torch.manual_seed(0)
    NET, X = Net().eval(), torch.randn(1, 3, 12, 10)


def calls(at=None, fault=None):
    """Each module's operands and result, as a device that fuses gives them, with one of them spoiled."""
    found, hooks = {}, []
    for name, module in NET.named_modules():

        def note(_, operands, result, name=name):
            result = fault(result) if name == at else result
            found[name] = [each.numpy() for each in (*operands, result)]
            return result

        if name and not name[-1].isdigit():
            hooks.append(module.register_forward_hook(note))
    with torch.no_grad():
        NET(X)
    for hook in hooks:
        hook.remove()
    return found


def results(at=None, fault=None):
    every = calls(at, fault).items()
    return {name: arrays[-1].astype("f2") for name, arrays in every if name not in ("block", "side")}


def cann(folder, found):
    ops = [vendors.Op(f"op{n}", "Op", [], [array]) for n, array in enumerate(found.values())]
    return vendors.write_cann(folder, ops)


def qnn(folder, found):
    named = {f"/{name.replace('.', '/')}/Op_output_0": array for name, array in found.items()}
    return vendors.write_qnn(folder, named)


@pytest.mark.parametrize("write", [cann, qnn])
@pytest.mark.parametrize(
    ("at", "fault", "module"),
    [
        pytest.param(None, None, None, id="right"),
        pytest.param("box", torch.zeros_like, "box", id="the-first-head-is-zero"),
        pytest.param("score", lambda x: x.roll(1, -1), "score", id="the-second-is-shifted"),
        pytest.param("stem", lambda x: x * 1.1, "stem.0", id="before-a-residual-block"),
        pytest.param("side.add", lambda x: x.roll(1, -1), "side.add", id="hidden-by-a-pooling"),
    ],
)
def test_a_fault_is_one_finding_at_its_module(tmp_path, write, at, fault, module):
    write(tmp_path, results(at, fault))
    report = graphcheck.compare(NET, (X,), dump=tmp_path, strict=True)
    assert [finding.modules[0] for finding in report.findings] == ([module] if module else [])
    assert report.verdict == ("mismatch" if module else "pass")


def test_a_head_that_the_dump_lacks_is_a_gap_and_no_fault(tmp_path):
    cann(tmp_path, {name: array for name, array in results().items() if name != "box"})
    report = graphcheck.compare(NET, (X,), dump=tmp_path)
    assert (report.verdict, [gap.what for gap in report.gaps]) == ("pass", ["output 0"])


def test_a_head_that_ignores_its_input_is_not_said_to_have_a_gain(tmp_path):
    cann(tmp_path, results("box", lambda x: x.mean((2, 3), keepdim=True).expand_as(x)))
    (finding,) = graphcheck.compare(NET, (X,), dump=tmp_path).findings
    assert "one value throughout" in finding.hint


@pytest.mark.parametrize("lacking", [0, 1])
def test_a_file_that_another_sample_has_is_a_gap(tmp_path, lacking):
    for sample in (0, 1):
        vendors.write_qnn(tmp_path, results(), sample)
    (tmp_path / f"Result_{lacking}" / "block_conv.raw").unlink()
    report = graphcheck.compare(NET, [(X,), (X,)], dump=tmp_path)
    assert (report.verdict, [gap.what for gap in report.gaps]) == ("pass", ["block_conv"])


def test_a_dump_with_metadata_says_how_one_without_is_read(tmp_path):
    model, x = nn.Sequential(nn.Conv1d(4, 12, 3), nn.Tanh()).eval(), torch.randn(1, 4, 30)
    with pytest.warns(DeprecationWarning):
        torch.onnx.export(model, (x,), graph := tmp_path / "model.onnx", dynamo=False, output_names=["y"])
    with torch.no_grad():
        found = {"/0/Conv_output_0": model[0](x).mT.numpy(), "y": model(x).mT.numpy()}
    bare = vendors.write_qnn(tmp_path / "bare", found)
    listed = vendors.write_qnn(tmp_path / "listed", found, listed="FLOAT_32")
    assert diff_all(open_dump(bare), open_dump(listed), Options(onnx=graph, strict=True)).verdict == "pass"


def msprobe(folder, found, values=True):
    named = {f"Module.{name}.Layer.forward.0": arrays for name, arrays in found.items()}
    ops = [vendors.Op(name, "", arrays[:-1], arrays[-1:]) for name, arrays in named.items()]
    return vendors.write_msprobe(folder, ops, values)


def test_sorted_calls_start_at_the_input_though_a_sum_was_not_recorded(tmp_path):
    dumps = []
    for name, found in (("a", calls()), ("b", calls("block.conv", lambda x: x * 1.3))):
        del found["block.add"], found["side.add"]
        file = msprobe(tmp_path / name, found) / "dump.json"
        file.write_text(json.dumps(json.loads(file.read_text()), sort_keys=True))
        dumps.append(open_dump(file))
    assert [finding.modules[0] for finding in diff(*dumps).findings] == ["block.conv"]


def test_statistics_that_are_loosely_alike_do_not_pair_out_of_order(tmp_path):
    rng = np.random.default_rng(0)
    stem, inner, conv = (rng.normal(size=(1, 8, 16, 16)).astype("f4") for _ in range(3))
    reference = {"folded": 1.45 * conv, "stem": abs(stem), "inner": 3 * inner, "conv": conv}
    device = {"a": abs(stem), "b": 3 * inner, "c": 1.5 * conv}
    dumps = (
        open_dump(msprobe(tmp_path / name, {key: [array] for key, array in found.items()}, values=False))
        for name, found in (("reference", reference), ("device", device))
    )
    assert [finding.modules[0] for finding in diff(*dumps).findings] == ["conv"]
