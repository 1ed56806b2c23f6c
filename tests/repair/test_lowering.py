"""int8 and fp16 files, each judged by plain onnxruntime on inputs that the search never saw."""

import logging
import types

import numpy as np
import onnx
import pytest
import repair_oracle
import stock_files
import torch
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.transformers.float16 import convert_float_to_float16
from repair_checks import interface
from torch import nn

WIDTH = 32


class Outliers(nn.Module):
    """One channel of its hidden layer is a hundred times the others, and one row of its first weight too."""

    def __init__(self):
        super().__init__()
        self.stem, self.hidden, self.head = nn.Linear(8, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 8)
        with torch.no_grad():
            self.stem.weight[0] *= 100
            self.hidden.weight[:, 0] /= 100

    def forward(self, x):
        return self.head(self.hidden(self.stem(x).relu()).relu())


class Touchy(nn.Module):
    """A sine magnifies the error of one small product, which no better grid can prevent."""

    def __init__(self):
        super().__init__()
        self.phase, self.wide, self.head = nn.Linear(8, 8), nn.Linear(8, 128), nn.Linear(128, 8)

    def forward(self, x):
        return torch.sin(self.phase(x) * 60) + self.head(self.wide(x).relu()) * 4


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.core = Outliers()

    def forward(self, x, keep):
        return (self.core(x) + (1 - keep) * torch.finfo(torch.float32).min).softmax(-1)


class Loud(nn.Module):
    """A norm takes back what passes fp16's largest number."""

    def __init__(self):
        super().__init__()
        self.stem, self.grow, self.head = nn.Linear(8, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 8)
        with torch.no_grad():
            self.stem.weight *= 300
            self.grow.weight *= 1000

    def forward(self, x):
        x = self.grow(self.stem(x))
        return self.head(x * x.pow(2).mean(-1, keepdim=True).rsqrt())


def rows(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return [{"x": torch.randn(16, 8, generator=generator).numpy()} for _ in range(count)]


GIVEN, UNSEEN = rows(20, 1), rows(8, 2)


def static(source, target, feeds=GIVEN, **options):
    batches = iter(feeds)
    reader = types.SimpleNamespace(get_next=lambda: next(batches, None))
    unsigned = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
    quantization.quantize_static(source, target, reader, **unsigned | options)


LOWERINGS = {
    "static": static,
    "signed": lambda *paths: static(*paths, activation_type=QuantType.QInt8, weight_type=QuantType.QInt8),
    "operators": lambda *paths: static(*paths, quant_format=QuantFormat.QOperator),
    "dynamic": lambda *paths: quantization.quantize_dynamic(*paths, weight_type=QuantType.QUInt8),
}


@pytest.fixture
def lowered(exported, save, tmp_path):
    def lowered(model, lower=static):
        source, target = save(exported(model, torch.from_numpy(GIVEN[0]["x"]))), tmp_path / "low.onnx"
        logging.disable(logging.WARNING)
        lower(source, target)
        logging.disable(logging.NOTSET)
        return source, target

    return lowered


def measured(source, path, feeds=UNSEEN):
    """Return the error, with every result rounded or at the defaults, and the share that is low."""
    expected, stepper = repair_oracle.outputs(source, feeds), repair_oracle.Stepper(onnx.load(path))
    errors = (
        repair_oracle.errors(expected, got)[0]
        for got in (stepper.outputs(feeds), repair_oracle.outputs(path, feeds))
    )
    low, total = stepper.work(feeds[:1])
    return max(errors), low / total


@pytest.mark.parametrize("kind", LOWERINGS)
def test_a_better_quantization_comes_before_float(fix, lowered, out, kind):
    source, given = lowered(Outliers(), LOWERINGS[kind])
    assert measured(source, given)[0] > 0.1
    report = fix(source, GIVEN, given, max_error=0.04)
    error, share = measured(source, out)
    assert (report.verdict, share, report.repair.after.low_share, report.repair.in_float) == (
        "pass",
        1,
        1,
        [],
    )
    assert error < 0.04 and report.repair.after.held_out < 0.04 < report.repair.before.held_out
    assert (
        any("outliers" in made.what for made in report.changes)
        and "per_channel=True" in report.changes[0].code
    )
    assert interface(out) == interface(given) and report.repair.held_out == 5
    onnx.checker.check_model(out, full_check=True)


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_only_the_product_that_harms_most_goes_back_to_float(fix, lowered, out, kind):
    source, given = lowered(Touchy(), LOWERINGS[kind])
    report = fix(source, GIVEN, given, max_error=0.03)
    error, share = measured(source, out)
    assert error < 0.03 and share == pytest.approx(report.repair.after.low_share) == 2048 / 2112
    assert (
        report.changes[-1].modules == ["phase"]
        and "nodes_to_exclude=['/phase/Gemm" in report.changes[-1].code
    )


def test_a_torch_model_is_exported_to_be_quantized_and_a_metric_is_a_budget(fix, lowered, out):
    source, given = lowered(model := Outliers())
    report = fix(model, [(torch.from_numpy(each["x"]),) for each in GIVEN], given, metric=["snr>=30"])
    assert report.metrics[0].passed and measured(source, out)[0] < 10 ** (-30 / 20) * 1.15
    assert interface(out) == interface(given) and "stem" in report.changes[0].modules


def test_a_metric_that_needs_several_samples_is_a_budget(fix, tmp_path):
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1)).eval()
    model[0].weight.data[0] *= 300  # with one scale, little is left of the other channels
    model[0].bias.data[0] = -1e4
    samples = [(torch.randn(1, 16),) for _ in range(24)]
    given = stock_files.quantized(model, samples[0][0], "dynamic", tmp_path)
    report = fix(model, samples, given, metric=["rank>=0.98"])
    assert report.changes and report.metrics[0].passed


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.head = nn.LSTM(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.memory(x[:, None])[0][:, 0])


def test_a_recurrent_layer_counts_as_work_and_named_samples_are_samples(fix, lowered, tmp_path):
    _, given = lowered(model := Recurrent(), LOWERINGS["dynamic"])
    (folder := tmp_path / "samples").mkdir()
    for number, feeds in enumerate(GIVEN[:3]):
        np.savez(folder / f"{number}.npz", **feeds)
    repair = fix(model, None, given, inputs=folder, max_error=1e-4).repair
    assert (repair.before.low_share, repair.after.low_share, len(repair.in_float)) == (1, 0, 2)
    assert any("Nothing is left in low precision" in line for line in repair.advice)


def test_a_mask_that_no_sample_uses_still_works(fix, exported, save, tmp_path, out):
    feeds = [{**each, "keep": np.ones((16, 8), np.float32)} for each in GIVEN]
    source = save(exported(Masked(), *map(torch.from_numpy, feeds[0].values()), names=("x", "keep")))
    static(source, given := tmp_path / "low.onnx", feeds)
    assert fix(source, feeds, given, max_error=0.01).verdict == "pass"
    padded = [{**each, "keep": np.tri(16, 8, dtype=np.float32)} for each in UNSEEN]
    assert measured(source, out, padded)[0] < 0.02


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_fp16_is_judged_with_every_result_rounded(fix, lowered, out, keep_io_types):
    def half(source, target):
        onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=keep_io_types), target)

    source, given = lowered(Loud(), half)
    report = fix(source, GIVEN, given, max_error=0.01)
    feeds = UNSEEN if keep_io_types else [{"x": each["x"].astype(np.float16)} for each in UNSEEN]
    stepper = repair_oracle.Stepper(onnx.load(out))
    assert repair_oracle.errors(repair_oracle.outputs(source, UNSEEN), stepper.outputs(feeds))[0] < 0.01
    assert report.repair.before.error > 0.5 and report.repair.after.low_share == 1
    assert interface(out) == interface(given)
    onnx.checker.check_model(out, full_check=True)


def test_a_file_within_its_budget_is_written_unchanged(fix, lowered, out):
    source, given = lowered(Touchy())
    report = fix(source, GIVEN[:2], given, max_error=2.0)
    assert (report.verdict, report.changes, out.read_bytes()) == ("pass", [], given.read_bytes())


def test_a_budget_that_nothing_meets_says_how_near_it_came(fix, lowered, out):
    _, given = lowered(model := Outliers())
    report = fix(model, [(torch.from_numpy(each["x"]),) for each in GIVEN[:4]], given, max_error=0.0)
    assert report.verdict == "mismatch" and not out.exists()
    assert 0 < min(each.error for each in report.repair.tried) < 1e-5


def test_max_size_bounds_what_goes_back_to_float(fix, lowered, out):
    source, given = lowered(Touchy())
    report = fix(source, GIVEN, given, max_error=1e-4, max_size=1.3 * given.stat().st_size / 1e6)
    assert report.verdict == "mismatch" and not out.exists() and "--max-size" in report.repair.advice[0]


def test_the_line_for_a_static_script_says_what_it_reaches(fix, lowered, tmp_path):
    source, given = lowered(Outliers())
    report = fix(source, GIVEN, given, max_error=0.04)
    static(source, scripted := tmp_path / "s.onnx", per_channel=True, extra_options={"WeightSymmetric": True})
    expected, actual = (repair_oracle.outputs(path, GIVEN) for path in (source, scripted))
    reached = repair_oracle.errors(expected, actual)[1].max()
    assert report.repair.script_error == pytest.approx(reached, rel=0.1) and reached > 0.04
    assert f"{report.repair.script_error:.3g}" in report.changes[0].code
    assert "over the budget" in report.changes[0].code


def test_the_line_for_a_script_names_the_bound_that_it_misses(fix, lowered):
    source, given = lowered(Outliers())
    report = fix(source, GIVEN, given, metric=["cosine>=0.9995"])
    code = "".join(change.code or "" for change in report.changes)
    assert code.count("is under the bound of 0.9995 on cosine, with 0.9") == 1 and "budget" not in code
