from unittest import mock

import pytest
import torch
from ops.checking import check_calls, exported_as, run_ops, statuses
from runtime.vendors import environment, needs_qnn

from graphcheck.ops import known
from graphcheck.ops.call import OpCall
from graphcheck.ops.onnx import bench
from graphcheck.options import Options

X = torch.linspace(-2, 3, 6)
GOOD = OpCall("sin", torch.sin, (X,))


@torch.library.custom_op("graphcheck_tests::untranslatable", mutates_args=())
def untranslatable(x: torch.Tensor) -> torch.Tensor:
    return x + 1


untranslatable.register_fake(torch.empty_like)


def no_kernel(x):
    return torch.onnx.ops.symbolic("nobody::Nothing", (x,), dtype=x.dtype, shape=x.shape, version=1)


def uncapturable(x):
    return x + 1 if x.sum() > 0 else x


@pytest.fixture
def exports():
    with mock.patch.object(bench, "export", wraps=bench.export) as spy:
        yield spy


def test_a_healthy_pack_is_one_export(workers, exports):
    results = check_calls(workers, [OpCall("sum", torch.sum, (torch.randn(size, 2),)) for size in range(12)])
    assert [result.verdict for result in results] == ["pass"] * 12
    assert exports.call_count == 1


def test_each_failure_in_a_pack_stays_with_its_case(workers):
    cases = [
        (GOOD, "pass", None),
        (exported_as(lambda x: x.sin() * 1.0001, torch.sin, X), "mismatch", "value"),
        (exported_as(lambda x: x.sin()[None], torch.sin, X), "mismatch", "shape"),
        (exported_as(lambda x: x.sin().double(), torch.sin, X), "mismatch", "dtype"),
        (OpCall("custom", untranslatable, (X,)), "export_failed", None),
        (OpCall("branch", uncapturable, (X,)), "export_failed", None),
        (exported_as(no_kernel, torch.sin, X), "refused", None),
        (
            exported_as(lambda x, i: x[i + 9], lambda x, i: x[i], X, torch.tensor([1])),
            "runtime_failed",
            "rejected",
        ),
        (OpCall("mm", torch.mm, (X, X)), "reference_failed", None),
        (OpCall("rand_like", torch.rand_like, (X,)), "shape_only", None),
        (GOOD, "pass", None),
    ]
    results = check_calls(workers, [call for call, *_ in cases])
    assert [(result.verdict, result.kind) for result in results] == [case[1:] for case in cases]
    assert "no ONNX translation of graphcheck_tests.untranslatable" in results[4].reason


def test_unsupported_cases_cost_no_bisection(workers, exports):
    bad = [OpCall("custom", untranslatable, (X,)), exported_as(no_kernel, torch.sin, X)]
    results = check_calls(workers, [*bad, GOOD] * 6)
    assert [result.verdict for result in results] == ["export_failed", "refused", "pass"] * 6
    assert exports.call_count == 3


def test_a_wrong_mutation_is_a_mismatch_though_the_result_is_right(workers):
    def step(amount):
        return lambda x, state: (state.add_(amount), x.sin())[1]

    state = torch.zeros(2)
    calls = [exported_as(step(amount), step(1), X, state) for amount in (1, 2)]
    assert [result.verdict for result in check_calls(workers, calls)] == ["pass", "mismatch"]
    assert not state.any()


def test_an_accepted_failure_hides_no_other_of_the_same_call(workers):
    call = exported_as(torch.cos, torch.sin, X, fused_on=lambda target: ["Sin"])
    (result,) = check_calls(workers, [call], entries=[known.KnownFailure("op", "inexact", kind="value")])
    assert (result.kind, result.known) == ("fusion", None)


@pytest.mark.parametrize(("skip", "runs"), [("both", 0), ("provider", 1)])
def test_skipping_entries_say_whether_the_reference_runs(workers, exports, skip, runs):
    calls = []
    call = OpCall("op", lambda x: calls.append(1) or x, (X,))
    (result,) = check_calls(workers, [call], entries=[known.KnownFailure("op", "why", skip=skip)])
    assert (result.verdict, len(calls), exports.call_count) == ("ignored", runs, 0)


def test_half_precision_has_limits_too(workers):
    calls = [exported_as(lambda x, by=by: x.sin() * by, torch.sin, X.half()) for by in (1, 1.05)]
    assert [result.verdict for result in check_calls(workers, calls)] == ["pass", "mismatch"]


@needs_qnn
def test_what_falls_back_to_the_cpu_does_not_pass(workers):
    calls = [
        OpCall("tanh", torch.tanh, (X,)),
        exported_as(lambda x: x.tanh() * 1.05, torch.tanh, X),
        OpCall("acosh", torch.acosh, (X + 4,)),
    ]
    results = check_calls(workers, calls, Options(ep=("qnn",)))
    assert [result.verdict for result in results] == ["pass", "mismatch", "fell_back"]
    assert results[2].reason == "Acosh ran on CPUExecutionProvider"


def test_a_case_does_not_fall_back_for_its_neighbours_sake(workers):
    options = Options(ep=("openvino",), ep_python=environment("openvino"))
    calls = [OpCall("mul", torch.mul, (torch.randn(size, 3), torch.randn(size, 1))) for size in (2, 0, 3, 4)]
    verdicts = [result.verdict for result in check_calls(workers, calls, options)]
    assert [verdicts[0], *verdicts[2:]] == ["pass"] * 3


def test_opinfo_variants(workers):
    result = run_ops(workers, "mul", variants=["all"], samples=3)
    found = {row.group.variant: (row.status, row.compared) for row in result.rows}
    assert found == dict.fromkeys(("plain", "inplace", "out", "backward"), ("pass", 3))
    (row,) = run_ops(workers, "nn.functional.conv2d", variants=["channels_last"], samples=2).rows
    assert (row.status, row.compared) == ("pass", 2)


def test_opinfo_dtypes_and_unspecified_values(workers):
    result = run_ops(workers, "bitwise_not", "empty_like", "argsort", "div.floor_rounding", samples=4)
    assert set(statuses(result).values()) == {"pass"}
    assert [row.group.dtype for row in result.rows] == ["float32", "int64", "float32", "float32"]


def test_a_run_that_compared_nothing_fails(workers):
    result = run_ops(workers, "bitwise_not", dtypes=["float32"])
    assert (statuses(result), result.verdict) == ({"bitwise_not": "unsupported"}, "error")
