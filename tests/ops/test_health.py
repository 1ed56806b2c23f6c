"""A kernel's answer about one case, against a failure of the provider itself."""

import runpy
from unittest import mock

import pytest
import torch
from ops.checking import check_calls, exported_as
from runtime.vendors import needs_qnn

from graphcheck import ops
from graphcheck.errors import ProviderCrash, ProviderError
from graphcheck.ops.call import OpCall
from graphcheck.ops.onnx import health
from graphcheck.runtime import providers
from graphcheck.runtime.client import Session, Worker

X = torch.linspace(-2, 3, 6)
PAST_THE_END = exported_as(lambda x, i: x[i + 9], lambda x, i: x[i], X, torch.tensor([1]))
FROM_KERNEL = "Non-zero status code returned while running Conv node. Name:'conv' Status Message: no"


def test_a_rejected_case_has_its_cause_and_a_reproducer_and_the_others_are_judged(tmp_path, capsys):
    cases = [ops.Case(PAST_THE_END.function, PAST_THE_END.args), ops.Case(torch.sin, [X])]
    with pytest.raises(AssertionError, match=r"(?s)pass: .*1 of 2 cases passes; 1 rejected.*running Gather"):
        ops.check(cases, repro=tmp_path)
    [script] = tmp_path.glob("*-rejected/repro.py")
    with pytest.raises(SystemExit, match="1"):
        runpy.run_path(script, run_name="__main__")
    assert "running Gather" in capsys.readouterr().out


@pytest.mark.parametrize(
    "error", [ProviderCrash(FROM_KERNEL), ProviderError("[Errno 28] No space left on device")]
)
def test_only_a_kernels_error_in_a_living_provider_is_a_rejection(workers, error):
    assert health.of_running(error, workers, providers.resolve("cpu")) is error


@pytest.mark.parametrize("name", ["cpu", pytest.param("qnn", marks=needs_qnn)])
def test_a_healthy_provider_passes_the_control(workers, name):
    meaning = health.of_running(ProviderError(FROM_KERNEL), workers, providers.resolve(name))
    assert isinstance(meaning, health.Rejection)


@pytest.mark.parametrize(("owner", "method"), [(Session, "run"), (Worker, "open")])
def test_a_provider_that_broke_down_is_an_error_and_is_replaced(workers, owner, method):
    """A stand-in for a device whose context is spoiled: everything fails, in a kernel's words."""
    cpu = providers.resolve("cpu")
    broken = workers.get(cpu)
    with mock.patch.object(owner, method, side_effect=ProviderError(FROM_KERNEL)):
        (result,) = check_calls(workers, [OpCall("sin", torch.sin, (X,))])
    assert result.outcome == "runtime_failed" and "a single Add failed too" in result.reason
    assert workers.get(cpu) is not broken
