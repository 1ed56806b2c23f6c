"""Runtimes that `ops` knows only through the registry."""

import pytest
import torch
from click.testing import CliRunner
from ops.checking import check_calls, exported_as, run_ops

from graphcheck import ops
from graphcheck.cli import main
from graphcheck.errors import GraphcheckWarning, InputError, ProviderError
from graphcheck.ops.bench import Bench
from graphcheck.ops.call import OpCall
from graphcheck.ops.suites import variants
from graphcheck.options import Options

X = torch.linspace(-2, 3, 6)
SIN = OpCall("sin", torch.sin, (X,))


def test_torch_agrees_with_itself_forward_and_backward(workers):
    names = "scaled_dot_product_attention", "linalg.matrix_rank"  # recording either has its traps
    result = run_ops(workers, *names, options=Options(runtime="torch"), variants=["all"], samples=2)
    assert {(row.status, row.target.provider) for row in result.rows} == {("pass", "torch:cpu")}
    assert "backward" in {row.group.variant for row in result.rows}


def test_a_kind_needs_nothing_of_its_own_for_ops(workers):
    """ONNX, without its own bench, stands for a runtime that converts its modules."""
    calls = [SIN, exported_as(torch.cos, torch.sin, X), variants.backward(SIN, [True])]
    results = check_calls(workers, calls, bench=Bench(Options(), workers))
    assert [result.verdict for result in results] == ["pass", "mismatch", "pass"]


def test_inductor_compiles_a_case_whole_or_not_at_all(workers):
    def breaks(x):
        torch._dynamo.graph_break()
        return x.sin()

    def wrong_when_compiled(x):
        return x.sin() * (1.01 if torch.compiler.is_compiling() else 1)

    calls = [
        OpCall("breaks", breaks, (X,)),
        variants.backward(OpCall("sin", wrong_when_compiled, (X,)), [True]),
    ]
    options = Options(runtime="inductor")
    results = check_calls(workers, calls, options, bench=Bench(options, workers, is_isolated=True))
    assert [result.verdict for result in results] == ["refused", "mismatch"]


def test_a_compiler_that_is_turned_off_is_no_pass(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    with pytest.raises(ProviderError, match="compiled nothing"):
        ops.check(ops.Case(torch.sin, [X]), runtime="inductor")


def test_an_assertion_about_the_graph_is_a_gap():
    case = ops.Case(torch.sin, [X], fused=["Sin"], kernel="cpu")
    with pytest.warns(GraphcheckWarning, match="`fused` and `kernel` of sin: only onnxruntime"):
        ops.check(case, runtime="torch")
    with pytest.raises(AssertionError, match="Not checked: `fused`"):
        ops.check(case, runtime="torch", strict=True)


def test_a_missing_device_is_status_3_before_any_case():
    done = CliRunner().invoke(main, ["ops", "--suite", "random", "--runtime", "torch", "--device", "nowhere"])
    assert done.exit_code == 3 and "has no device nowhere" in done.output
    assert "listing the cases" not in done.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runtime": "torch", "threads": 2}, "--threads is not for"),
        ({"runtime": "torch", "ep": "qnn"}, "--ep is not for"),
        ({"device": "cuda"}, "--device is not for onnxruntime"),
    ],
)
def test_an_option_of_another_runtime_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        ops.check(ops.Case(torch.sin, [X]), **options)
