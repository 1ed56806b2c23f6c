import re
import subprocess
import sys

import pytest
import torch
from hypothesis import strategies as st
from ops.checking import run_ops, statuses
from torch.nn import functional as F

from graphcheck import ops
from graphcheck.errors import InputError
from graphcheck.ops import pack
from graphcheck.ops.request import Request
from graphcheck.ops.suites import generated
from graphcheck.options import Options


def wrong_from_five(x, size):
    return torch.ones(size) * x * (1.01 if torch.compiler.is_exporting() and size >= 5 else 1)


@ops.pattern(examples=8)
def planted(draw):
    return ops.Case(wrong_from_five, (torch.tensor(2.0), draw(st.integers(1, 500))))


def drawn(recipe, **request):
    (group,) = generated.groups(recipe, Request(suite="generated", **request), Options())
    return [build() for build in generated.calls(group, 0)]


def test_a_failure_is_shrunk_reproduced_and_replayable(tmp_path):
    with pytest.raises(AssertionError) as failure:
        ops.check(planted, repro=tmp_path)
    message = str(failure.value)
    assert "case: wrong_from_five(float32[]{2}, 5)" in message and "stage: capture" in message
    (call,) = drawn({"pattern": planted}, blob=re.search("--blob '(.*)'", message)[1])
    assert call.args[1] == 5
    script = re.search("reproducer: (.*)", message)[1]
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr


def test_every_family_draws_calls_that_torch_accepts_and_the_same_ones_again():
    recipes = generated.recipes(None)
    assert len(recipes) >= 25 + 8
    for recipe in recipes.values():
        for call in drawn(recipe, samples=6):
            assert pack.prepare(0, call, 0).expected
    first, second = ([str(call) for call in drawn(recipes["conv2d"], samples=9)] for _ in range(2))
    assert first == second and len(set(first)) > 5


@pytest.mark.parametrize(("profile", "count"), [("dev", 8), ("ci", 200)])
def test_profiles_set_the_number_of_examples(profile, count):
    assert len(drawn({"pattern": planted}, profile=profile)) == count


def test_chains_pass_with_their_fusions(workers):
    result = run_ops(workers, "conv_bn_act", "linear_act", suite="generated", samples=4)
    assert statuses(result) == {"conv_bn_act": "pass", "linear_act": "pass"}


def linear_relu(**assertions):
    return ops.Case(
        torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU()), [torch.randn(2, 3)], **assertions
    )


def test_fusions_are_asserted():
    ops.check(linear_relu(fused=["FusedGemm"], kernel="cpu/float32/nchw"), threads=[1, 2])
    with pytest.raises(AssertionError, match=r"\['Gemm', 'Relu'\] remain"):
        ops.check(linear_relu(fused=["FusedGemm"]), opt_level="none")


@pytest.mark.parametrize(
    ("kernel", "message"),
    [("cuda", "ran on cpu, not cuda"), ("cpu/float16", "runs in float32"), ("cpu/any/nhwc", "layout nchw")],
)
def test_kernels_are_asserted(kernel, message):
    with pytest.raises(AssertionError, match=message):
        ops.check(linear_relu(kernel=kernel))


def test_rejected_cases_are_no_successes():
    @ops.pattern(examples=12, minimum=5, where=lambda case, configuration: configuration.dtype == "float64")
    def relu(draw):
        return ops.Case(F.relu, [draw(ops.tensors([3]))])

    with pytest.raises(
        AssertionError, match=r"(?s)12 invalid.*0 cases were compared per configuration, of 5"
    ):
        ops.check(relu)


def test_a_pattern_runs_only_where_it_is_enabled():
    only = ops.pattern(only=["cpu/float16", "qnn"])(lambda: linear_relu())
    request = Request(suite="generated", dtypes=["float32", "float16"])
    groups = generated.groups({"pattern": only}, request, Options(ep=("cpu", "qnn")))
    assert [(g.dtype, g.providers) for g in groups] == [("float32", ["qnn"]), ("float16", ["cpu", "qnn"])]
    with pytest.raises(AssertionError, match="enabled on none"):
        ops.check(only)


def test_a_patterns_own_tolerance_counts():
    ops.check(ops.pattern(rtol=0.02)(lambda: ops.Case(wrong_from_five, (torch.tensor(2.0), 5))))


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda draw: draw(st.just(1)), "returned a int"), (lambda: 1 / 0, "ZeroDivision")],
)
def test_a_broken_pattern_is_bad_input(function, message):
    with pytest.raises(InputError, match=message):
        ops.check(ops.pattern(function))
