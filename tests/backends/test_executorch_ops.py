"""The mismatches that `ops --suite core` finds in ExecuTorch, each confirmed without graphcheck."""

import converters
import pytest
import torch
import torch.nn.functional as F

FAR_OVER_ROUNDING = 1e-5
# Each call, and the least relative error that its bug gives.
MISMATCHES = {
    "gelu-tanh": (lambda x: F.gelu(x, approximate="tanh"), 1e-4),
    "bilinear-by-a-factor": (lambda x: F.interpolate(x, scale_factor=0.6, mode="bilinear"), 0.1),
}


class Calls(torch.nn.Module):
    def forward(self, x):
        return tuple(call(x) for call, _ in MISMATCHES.values())


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """Each call's error in a plain run."""
    tools = converters.tools_of("executorch")
    inputs = (2 * torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0)),)
    actual = tools.run(tools.convert(Calls(), inputs, tmp_path_factory.mktemp("ops")), inputs)
    outputs = zip(MISMATCHES, converters.eager(Calls(), inputs), actual, strict=True)
    return {name: converters.distance([ours], [theirs]) for name, ours, theirs in outputs}


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_plain_run_shows_the_mismatch(errors, name):
    if errors[name] < FAR_OVER_ROUNDING:
        pytest.skip("this version of ExecuTorch has it right")
    assert errors[name] > MISMATCHES[name][1]
