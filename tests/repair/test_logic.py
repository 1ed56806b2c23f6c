"""What needs no ONNX export: definitions against torch, the fewest barriers, and the writing of files."""

import itertools
import math
import os
import signal

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from graphcheck.errors import InputError
from graphcheck.graph import writing
from graphcheck.repair.bugs.moves import barriers
from graphcheck.repair.bugs.ways import Depth, decompositions, definitions, measured_ops

aten = torch.ops.aten
VOLUME = torch.randn(2, 3, 7, 8, 9, generator=torch.Generator().manual_seed(0))
IMAGE = VOLUME[0]
SPECIAL = torch.tensor(
    [0.0, -0.0, 1e-12, -1e-7, 0.3, -0.9, 1.0, 5.0, -7.0, 40.0, math.inf, -math.inf, math.nan]
)
HOLED = torch.tensor([[1.0, math.nan, 3.0, math.nan], [2.0, 5.0, 5.0, -1.0]])
WHOLE = torch.tensor([[3, 1234567, -89012345], [7, 7654321, 5]])
CALLS = [
    *(
        (aten.avg_pool2d.default, (IMAGE, [3, 2], [2, stride], [pad, 0], ceil, counted, divisor))
        for stride, pad, ceil, counted, divisor in itertools.product(
            (1, 3), (0, 1), (False, True), (False, True), (None, 5)
        )
    ),
    (aten.avg_pool3d.default, (VOLUME, [2], [], [1], True)),
    (aten.prod.dim_int, (WHOLE, -1, True)),
    (aten.prod.default, (WHOLE.int(),)),
    (aten.sum.dim_IntList, (VOLUME, [1, -1])),
    (aten.cumprod.default, (WHOLE, 1)),
    (aten.amax.default, (HOLED, [1])),
    (aten.min.default, (HOLED,)),
    (aten.argmax.default, (HOLED, 1)),
    (aten.argmin.default, (HOLED[1],)),
    (aten.max.dim, (HOLED, 1, True)),
    *((op.default, (SPECIAL,)) for op in (aten.log1p, aten.expm1, aten.sign, aten.erfc, aten.special_erfcx)),
    (aten.atan2.default, (SPECIAL[:, None], SPECIAL)),
    (aten.pow.Tensor_Scalar, (WHOLE, 5)),
    (aten.pow.Tensor_Tensor, (WHOLE, torch.tensor([0, 2, 7]))),
    (aten.__lshift__.Scalar, (WHOLE.to(torch.uint8), 4)),
    (aten.__rshift__.Tensor, (WHOLE, torch.tensor([1, 3, 9]))),
]


@pytest.mark.parametrize(("op", "args"), CALLS, ids=[str(op) for op, _ in CALLS])
def test_a_definition_computes_what_torch_does(op, args):
    torch.testing.assert_close(
        definitions.TABLE[op](*args), op(*args), equal_nan=True, rtol=2e-5, atol=1e-6 * (args[0].dim() > 2)
    )


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin", "prod"])
@pytest.mark.parametrize("include_self", [True, False])
def test_a_scattered_reduction_does_too(reduce, include_self):
    op, args = (
        aten.scatter_reduce.two,
        (IMAGE[0, 0, 0], 0, torch.tensor([4, 4, 0, 4]), IMAGE[1, 1, 1], reduce),
    )
    torch.testing.assert_close(
        definitions.TABLE[op](*args, include_self=include_self), op(*args, include_self=include_self)
    )


class OneCall(torch.nn.Module):
    def __init__(self, op, args):
        super().__init__()
        self.op, self.args = op, args

    def forward(self, x):
        return self.op(x, *self.args)


def captured(op, x, *args):
    return torch.export.export(OneCall(op, args), (x,), strict=False)


@pytest.mark.parametrize(("op", "args"), dict(CALLS).items(), ids=map(str, dict(CALLS)))
def test_a_definition_also_works_inside_a_captured_program(op, args):
    program = captured(op, *args).run_decompositions({op: definitions.TABLE[op]})
    torch.testing.assert_close(program.module()(args[0]), op(*args), equal_nan=True, rtol=2e-5, atol=1e-6)


LINEAR = [
    (aten._upsample_bicubic2d_aa.default, ([5, 13], False)),
    (aten.adaptive_avg_pool2d.default, ([3, 4],)),
    (aten.avg_pool2d.default, ([3], [2], [1], True, False, 2)),
    (aten.cumsum.default, (1,)),
]


@pytest.mark.parametrize(("op", "args"), LINEAR)
def test_a_captured_program_gets_products_in_place_of_a_linear_op(op, args):
    program = decompositions.decomposed(captured(op, IMAGE, *args), Depth.MEASURED, [str(op.overloadpacket)])
    assert op not in {node.target for node in program.graph.nodes}
    torch.testing.assert_close(program.module()(IMAGE), op(IMAGE, *args))


@pytest.mark.parametrize(("op", "args"), LINEAR)
def test_an_op_that_is_linear_along_each_axis_is_read_off_torch(op, args):
    torch.testing.assert_close(measured_ops.as_products(op, IMAGE, *args), op(IMAGE, *args))


@pytest.mark.parametrize(
    ("op", "args"), [(aten.tril.default, ()), (aten.relu.default, ()), (aten.amax.default, ([1], True))]
)
def test_any_other_is_left_alone(op, args):
    assert measured_ops.as_products(op, IMAGE, *args) is NotImplemented


@pytest.mark.parametrize("needed", [{"c"}, {"a", "z"}, set("dkqr")])
def test_the_fewest_barriers_are_those_that_are_needed(needed):
    pool = [chr(letter) for letter in range(ord("a"), ord("z") + 1)]
    assert set(barriers.fewest(pool, needed.issubset)) == needed


def graph(path, value=1.0, **options):
    port = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1024])
    weight = numpy_helper.from_array(np.full(1024, value, np.float32), "w")
    body = helper.make_graph(
        [helper.make_node("Add", ["x", "w"], ["y"])], "g", [port], [onnx.ValueInfoProto(name="y")], [weight]
    )
    onnx.save(helper.make_model(body), path, **options)
    return path


def weight_in(path):
    return numpy_helper.to_array(onnx.load(path).graph.initializer[0])[0]


def test_a_result_is_replaced_until_somebody_edits_it(tmp_path, out):
    for value in (1.0, 2.0):
        writing.write(graph(tmp_path / "made.onnx", value), out, None)
    edited = onnx.load(out)
    edited.doc_string = "mine now"
    onnx.save(edited, out)
    with pytest.raises(InputError, match="graphcheck did not write it"):
        writing.write(graph(tmp_path / "made.onnx", 3.0), out, None)
    assert weight_in(out) == 2.0


def test_external_data_stays_external_and_nobody_elses_is_replaced(tmp_path, out):
    given = graph(tmp_path / "given.onnx", save_as_external_data=True, location="weights")
    (data := tmp_path / "fixed.onnx.data").write_text("notes")
    with pytest.raises(InputError, match=r"fixed\.onnx\.data exists"):
        writing.write(given, out, given)
    data.unlink()
    for _ in range(2):
        writing.write(given, out, given)
    (tmp_path / "weights").unlink()
    assert (weight_in(out), data.stat().st_size) == (1.0, 4096)


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored, and Python then leaves it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("when", ["saving", "renaming"])
def test_ctrl_c_leaves_the_old_result_or_the_new_one(tmp_path, out, monkeypatch, when):
    old, new = (
        graph(tmp_path / f"{v}.onnx", v, save_as_external_data=True, location=f"{v}.bin") for v in (1.0, 2.0)
    )
    writing.write(old, out, old)
    before, (owner, name) = (
        {*tmp_path.iterdir()},
        (os, "replace") if when == "renaming" else (writing, "digest"),
    )
    real = getattr(owner, name)

    def interrupted(path, *rest):
        result = real(path, *rest)
        if ".partial" in str(path) and ".partial" not in str(rest):
            signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        writing.write(new, out, new)
    assert ({*tmp_path.iterdir()}, weight_in(out)) == (before, 2.0 if when == "renaming" else 1.0)
