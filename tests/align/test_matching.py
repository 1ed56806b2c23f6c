"""The aligner and the limits, against traces that are computed here."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from graphcheck.align.alignment import align
from graphcheck.align.search import trial
from graphcheck.graph.ops import kind_of
from graphcheck.precision import FP16, POLICIES, Tolerance
from graphcheck.results import Coverage
from graphcheck.tensors.trace import Stored, Trace, Traced

X = torch.randn(12, 16, generator=torch.Generator().manual_seed(1))


def stack(depth=3):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(16, 16), nn.Tanh())))


def traced(model, x=X, *, read=lambda x: x, store=lambda x: x, without=()):
    """Each layer as one node. A product sees `read` of its operand, and a result is kept as `store`."""
    tensors, parent = [Traced("x", tuple(x.shape), x.numpy().dtype, x.numpy, role="input", parents=())], "x"
    for number, layer in enumerate(model):
        op = "Gemm" if isinstance(layer, nn.Linear) else type(layer).__name__
        x = layer(read(x) if op == "Gemm" else x).detach()
        if number not in without:
            array = np.ascontiguousarray(store(x).numpy())
            facts = {"node": f"n{number}", "op": op, "parents": (parent,), "kind": kind_of(op)}
            tensors.append(Traced(parent := f"t{number}", array.shape, array.dtype, array.view, **facts))
    return Trace(tensors, [parent])


def aligned(record, model, trace, tolerance=None, x=X):
    return align(record(model, x).tape, trace, tolerance or Tolerance(), {})


def blamed(alignment):
    return [cause.finding.modules[0] for cause in alignment.causes]


def changed(model, index, factor):
    model = copy.deepcopy(model)
    model[index].weight.data *= factor
    return model


@pytest.mark.parametrize("store", [lambda x: x, torch.t, torch.flatten], ids=["plain", "transposed", "flat"])
def test_every_result_finds_its_partner_in_any_form(record, store):
    alignment = aligned(record, model := stack(), traced(model, store=store))
    assert ([row.partner.index for row in alignment.rows], alignment.causes) == ([1, 2, 3, 4, 5, 6], ())


@pytest.mark.parametrize(
    ("hidden", "alone", "with_neighbour"),
    [
        pytest.param([2], 19, 1, id="fused-with-the-next"),
        pytest.param([18, 19], 18, 0, id="nothing-follows"),
        pytest.param(range(1, 19), 2, 0, id="too-far-from-the-next"),
    ],
)
def test_a_hidden_result_is_no_fault_and_is_checked_only_with_a_neighbour(
    record, hidden, alone, with_neighbour
):
    alignment = aligned(record, model := stack(10), traced(model, without=hidden))
    assert alignment.coverage == Coverage(aligned=alone, total=20, with_neighbour=with_neighbour)
    assert alignment.causes == ()


@pytest.mark.parametrize("factor", [1.0001, 1.1, -1.0])
def test_one_fault_is_one_cause_and_later_layers_keep_their_own_error(record, factor):
    alignment = aligned(record, model := stack(), traced(changed(model, 2, factor)))
    assert blamed(alignment) == ["2"]
    assert [row.verdict.error < 1e-6 for row in alignment.rows] == [True, True, False, True, True, True]


def test_tf32_is_accepted_in_products_alone(record):
    model, tf32 = stack(), Tolerance(POLICIES["tf32"])
    assert not aligned(record, model, traced(model, read=lambda x: x.half().float()), tf32).causes
    assert aligned(record, model, traced(model, read=lambda x: x.half().float())).causes
    assert blamed(aligned(record, model, traced(changed(model, 2, 1.02)), tf32)) == ["2"]
    rounding = copy.deepcopy(model)
    rounding[3].forward = lambda x: x.tanh().half().float()
    assert blamed(aligned(record, model, traced(rounding), tf32)) == ["3"]
    assert not aligned(record, model, traced(rounding), Tolerance(FP16)).causes


def test_a_limit_grows_with_the_condition_of_its_layer(record):
    model = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16))
    exact = copy.deepcopy(model)
    exact[0].forward = lambda x: nn.functional.layer_norm(x.double(), (16,)).float()
    limits = [aligned(record, model, traced(exact, x), x=x).rows[0].verdict for x in (X, X + 3000)]
    assert [verdict.passed for verdict in limits] == [True, True]
    assert limits[1].limit > 50 * limits[0].limit


def test_the_rounded_weights_of_a_graph_are_freed_with_it(record):
    model = stack(1)
    weight = model[0].weight.detach().numpy()
    step = np.abs(weight).max() / 127
    rounded = np.round(weight / step) * step
    trace = traced(model)
    trace.stored = [Stored("w", "n0", rounded.shape, rounded.__getitem__, bits=8, block=0)]
    assert aligned(record, model, trace).shadow.weights

    matrix = weakref.ref(trace.stored[0])
    del trace
    gc.collect()
    assert matrix() is None


class ScoresThenDraws(nn.Module):
    def forward(self, logits, x):
        loss = nn.functional.binary_cross_entropy(logits.sigmoid(), (logits > 0).float())
        return loss, torch.randn_like(x)[0, :2]


@pytest.fixture
def refused_then_drawn(record):
    """A sound alignment, in which the loss refuses a sigmoid that the candidate rounds to a hair over 1.

    The draw is paired only as an output, so the last sweep starts after all that reads the loss.
    """
    logits = torch.tensor([-1.0, 0.5, 2.0, 30.0])
    nodes = {
        "logits": (logits, "", ()),
        "x": (X, "", ()),
        "chances": (logits.sigmoid() * (1 + 2**-23), "Sigmoid", ("logits",)),
        "loss": (ScoresThenDraws()(logits, X)[0], "ReduceMean", ("chances",)),
        "y": (torch.tensor([0.3, -0.8]), "RandomNormalLike", ("x",)),
    }
    tensors = []
    for name, (tensor, op, parents) in nodes.items():
        array = tensor.numpy()
        facts = {"node": name, "op": op, "kind": kind_of(op)} if op else {"role": "input"}
        tensors.append(Traced(name, array.shape, array.dtype, array.view, parents=parents, **facts))
    tape = record(ScoresThenDraws(), (logits, X)).tape
    return align(tape, Trace(tensors, ["loss", "y"]), Tolerance(), {0: "loss", 1: "y"})


def test_a_step_that_refuses_before_a_mended_break_is_a_gap(refused_then_drawn):
    assert refused_then_drawn.causes == ()
    assert [gap.what for gap in refused_then_drawn.gaps] == ["aten.binary_cross_entropy in the model"]


def test_a_trial_leaves_the_refusals_as_it_found_them(refused_then_drawn):
    shadow = refused_then_drawn.shadow
    (chances,) = (row for row in shadow.rows.values() if row.value.step and row.value.step.name == "sigmoid")
    shadow.drop(chances)
    shadow.unreplayed = {}  # the loss takes the model's own sigmoid

    trial.count_agreeing_after(shadow, chances)
    assert shadow.unreplayed == {}
