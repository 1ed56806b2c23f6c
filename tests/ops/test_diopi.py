import collections
import functools

import plain
import pytest
import torch
from ops.checking import check_calls, exported_as, run_ops, statuses

from graphcheck.ops import pack
from graphcheck.ops.call import OpCall
from graphcheck.ops.suites import callables, diopi, variants


def test_every_line_has_a_case_that_torch_runs():
    kinds = collections.Counter(line["kind"] for line in diopi.table().values())
    assert kinds == {"forward": 144 + 4, "backward": 45, "optimizer": 5}
    for name in diopi.table():
        group = next(diopi.groups(name, (), 1))
        assert pack.prepare(0, diopi.calls(group, 0)[0](), 0).expected, name


def test_gradients_and_optimizer_steps_run_on_the_provider(workers):
    result = run_ops(workers, "linear_backward", "sgd", "adamw", "nms", suite="diopi", samples=3)
    assert statuses(result) == dict.fromkeys(("nms", "linear_backward", "adamw", "sgd"), "pass")


def the_exporter_translates_convolution_backward():
    def gradient(x):
        geometry = ([1, 1], [0, 0], [1, 1], False, [0, 0], 1)
        wanted = [True, True, False]
        return torch.ops.aten.convolution_backward(x, x, torch.ones(1, 1, 1, 1), None, *geometry, wanted)[:2]

    try:
        plain.export(plain.Function(gradient), (torch.ones(1, 1, 3, 3),))
    except torch.onnx.OnnxExporterError:
        return False
    return True


def test_what_has_no_translation_is_unsupported_with_the_reason(workers):
    (row,) = (result := run_ops(workers, "conv2d_backward", suite="diopi", samples=2)).rows
    if row.status != "unsupported" and the_exporter_translates_convolution_backward():
        pytest.skip("the exporter now translates convolution_backward")
    assert row.status == "unsupported" and "convolution_backward" in result.reason(row)


def test_a_gradient_graph_is_autograd_and_is_keyed_by_argument(workers):
    x, weight = torch.randn(2, 3), torch.randn(4, 3)
    call = variants.backward(OpCall("linear", torch.nn.functional.linear, (x, weight)), [True, True])
    call = variants.traced(call)
    upstream = call.args[-1]
    torch.testing.assert_close(call.function(*call.args), [upstream @ weight, upstream.T @ x])

    def wrong(*args):
        by_input, by_weight = call.function(*args)
        return by_input, by_weight * 1.001

    planted = exported_as(wrong, call.function, *call.args, output_names=call.output_names)
    assert check_calls(workers, [planted])[0].reason.startswith("gradient of weight: ")


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adadelta", "RMSprop"])
def test_a_step_is_that_of_torchs_optimizer(name):
    call = list(callables.CALLS[f"torch.optim.{name}"]())[-1]
    param, grad, state = call.map_tensors(torch.clone).args
    fixed = dict(callables.CALLS[f"torch.optim.{name}"].args[2])
    if "beta1" in fixed:
        fixed = {"lr": fixed["lr"], "betas": (fixed["beta1"], fixed["beta2"])}
    optimizer = functools.partial(getattr(torch.optim, name), **fixed)([param], **call.kwargs)
    param.grad, optimizer.state[param] = grad, state
    optimizer.step()
    torch.testing.assert_close(pack.prepare(0, call, 0).expected, [param, *state.values()])
