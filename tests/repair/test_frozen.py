"""Inputs and sizes that an export froze: each repair is confirmed by plain onnxruntime, on new values."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from repair_checks import difference, interface
from small_models import ROWS, change_weight, node, sandwich
from torch import nn


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 3)


class Plain(Layers):
    def forward(self, x, speed):
        return self.last((self.first(x) * speed).tanh())


class Item(Layers):
    def forward(self, x, speed):
        return self.last((self.first(x) / speed.item()).tanh())


class Flag(Layers):
    def forward(self, x, fast):
        return self.last((self.first(x) * np.where(fast, 2.0, 1.0).item()).tanh())


class Holding(nn.Module):
    """How a number comes to be frozen: the export never sees it as an input."""

    def __init__(self, model, value):
        super().__init__()
        self.model, self.value = model, value

    def forward(self, x):
        return self.model(x, self.value)


def run(path, **feeds):
    return onnxruntime.InferenceSession(path).run(None, feeds)[0]


@pytest.mark.parametrize(
    ("model", "given", "options"),
    [
        pytest.param(Plain, [1.5, 0.5], {}, id="samples-differ"),
        pytest.param(Plain, [0.5], {}, id="the-file-has-another-value"),
        pytest.param(Plain, [1.5], {"strict": True}, id="strict"),
        pytest.param(Item, [torch.tensor(1.5)], {}, id="tensor"),
    ],
)
def test_a_frozen_value_becomes_an_input(fix, exported, save, out, model, given, options):
    model = model()
    frozen = torch.tensor(1.5) if isinstance(model, Item) else 1.5
    file = save(exported(Holding(model, frozen), ROWS))
    report = fix(model, [(ROWS, speed) for speed in given], file, **options)

    (made,) = report.changes
    assert "made speed an input" in made.what and not report.gaps
    assert any("new input, speed" in line for line in report.repair.advice)
    actual = run(out, x=ROWS[:3].numpy(), speed=np.array(2.75, np.float32))
    np.testing.assert_allclose(actual, model(ROWS[:3], torch.tensor(2.75)).detach(), atol=1e-5)


def test_a_flag_that_no_export_keeps_is_not_baked_in(fix, exported, save, out):
    model = Flag()
    report = fix(model, (ROWS, True), save(exported(Holding(model, False), ROWS)))
    assert (report.verdict, out.exists()) == ("mismatch", False)
    assert report.repair.advice[0].startswith("To make fast an input")


def test_a_file_that_is_right_at_its_one_value_is_kept_and_says_so(fix, exported, save):
    model = Plain()
    report = fix(model, (ROWS, 1.5), save(exported(Holding(model, 1.5), ROWS)))
    assert (report.verdict, report.changes) == ("pass", [])
    assert "only for speed = 1.5" in report.repair.advice[0]


def test_a_fault_beside_a_frozen_number_adds_no_input(fix, exported, save, out):
    model = Plain()
    file = save(change_weight(exported(Holding(model, 1.5), ROWS), "/model/last", np.negative))
    (made,) = fix(model, (ROWS, 1.5), file).changes
    assert "own values back" in made.what and interface(out) == interface(file)


def test_an_input_that_is_frozen_on_purpose_stays_so(fix, exported, save):
    model, speed = Item(), torch.tensor(1.5)
    report = fix(model, (ROWS, speed), save(exported(Holding(model, speed), ROWS)), skip_input=["speed"])
    assert (report.verdict, report.changes) == ("pass", [])


class Rows(nn.Module):
    def forward(self, x):
        return x.tanh().view(len(x), 2, -1).flip(1).reshape(len(x), 8)


def test_a_file_that_raises_at_another_batch_is_repaired_unless_no_probe(fix, exported, save, out):
    model = sandwich(Rows())
    file = save(exported(model, ROWS))
    assert fix(model, ROWS, file, probe=False).changes == []

    report = fix(model, ROWS, file)
    assert [made.modules[0] for made in report.changes] == ["1"]
    assert "x.shape[0] for len(x)" in report.repair.advice[0]
    assert difference(model, [(ROWS[:1],), (ROWS.repeat(3, 1),)], out) is None
    assert interface(out) == interface(file)


def test_a_sample_that_the_declared_sizes_refuse_is_named(fix, exported, save, out):
    model = sandwich(nn.Tanh())
    graph = exported(model, ROWS)
    graph.graph.input[0].type.tensor_type.shape.dim[0].dim_value = len(ROWS)
    report = fix(model, [(ROWS,), (ROWS[:2],)], save(graph))
    assert (report.verdict, out.exists()) == ("mismatch", False)
    assert "export those axes as dynamic" in report.repair.advice[0]


def test_an_accepted_deviation_outlives_the_repair_of_another_fault(fix, exported, save, out):
    model = sandwich(nn.Tanh())
    graph = change_weight(exported(model, ROWS), "/2", np.negative)
    node(graph, "/1").op_type = "Softsign"
    report = fix(model, ROWS, save(graph), accept=["1"])
    assert (report.verdict, [made.modules[0] for made in report.changes]) == ("pass", ["2"])
    assert "Softsign" in {each.op_type for each in onnx.load(out).graph.node}
