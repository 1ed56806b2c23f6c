"""`--runtime litert`, and what `ops` found in litert-torch, confirmed without graphcheck."""

import functools
import importlib.util
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

if not importlib.util.find_spec("litert_torch"):
    pytest.skip("litert-torch is not installed, as it is too heavy for CI", allow_module_level=True)
sys.path.insert(0, str(Path(__file__).parent / "files" / "litert"))

import tiny_models
from converters import distance, eager, for_litert
from tiny_models import Call, numbers

from graphcheck.errors import ExportError

ROUNDING = 1e-4  # far over float32's, and far under what any of these bugs costs
MISMATCHES = {
    "bilinear by a factor that gives no whole size": lambda x: F.interpolate(
        x, scale_factor=0.6, mode="bilinear"
    ),
    "nearest to a size that is no multiple": lambda x: F.interpolate(x, (5, 5)),
    "the indices of a max pool": lambda x: F.max_pool2d(x, 3, 1, return_indices=True)[1],
    "a max pool's shape with ceil_mode": lambda x: F.max_pool2d(x[:, :, :3], 3, 2, ceil_mode=True),
}


@pytest.fixture(scope="module")
def plain_errors(tmp_path_factory):
    """How far a plain run is off in each call. They share one conversion."""
    model = Call(lambda x: tuple(call(x) for call in MISMATCHES.values())).eval()
    inputs = (numbers(1, 2, 4, 4),)
    actual = for_litert.run(for_litert.convert(model, inputs, tmp_path_factory.mktemp("litert")), inputs)
    pairs = zip(MISMATCHES, eager(model, inputs), actual, strict=True)
    return {name: distance([ours], [theirs]) for name, ours, theirs in pairs}


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_mismatch_of_ops_shows_in_a_plain_run(plain_errors, name):
    if plain_errors[name] < ROUNDING:
        pytest.skip("this release of litert-torch has mended it")
    assert plain_errors[name] > 0.1


def test_samples_of_two_sizes_give_a_dynamic_file(check):
    model, inputs = tiny_models.convolutions()
    report = check(model, [inputs, (numbers(3, 3, 11, 6),)], runtime="litert")
    assert (report.verdict, report.findings) == ("pass", []), str(report)


def test_axes_that_the_converter_refuses_are_fixed_and_are_a_gap(check):
    model, inputs = Call(functools.partial(torch.mul, other=2)).eval(), (numbers(2, 4),)
    report = check(model, [inputs, (numbers(3, 4),)], runtime="litert")
    assert (report.verdict, {gap.what for gap in report.gaps}) == ("pass", {"the dynamic axes", "sample 1"})


def test_an_op_without_a_lowering_is_placed_at_its_module(check):
    model = torch.nn.Sequential(torch.nn.ReLU(), Call(torch.lgamma)).eval()
    with pytest.raises(ExportError, match=r"(?s)aten\.lgamma.*module '1'"):
        check(model, (numbers(2, 4),), runtime="litert")
