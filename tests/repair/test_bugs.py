"""Conversion bugs, real and planted: each repair is confirmed by plain onnxruntime."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import upstream
from repair_checks import difference, disagreement, interface
from small_models import (
    IMAGE,
    ROWS,
    SEQUENCE,
    Cnn,
    change,
    change_weight,
    encoder,
    insert_after,
    node,
    sandwich,
)
from torch import nn

from graphcheck.repair.bugs.moves import connections, order
from graphcheck.repair.bugs.ways import Depth, Way

CASES = Path(__file__).parent.parent / "cases"


@pytest.mark.parametrize(
    ("name", "module", "move", "code"),
    [
        ("gather_range_sliced_legacy", "shift", "blocks the runtime's rewrite", None),
        ("min_max_rank_dropped", "bound", "without its optimizer", "optimize=False"),
        ("index_put_accumulate_legacy", "grid", "with the dynamo exporter", None),
        ("sigmoid_tail_log", "link", "decomposed as torch defines", "get_decompositions"),
        ("int64_product_hash", "bucket", "from their definitions", None),
        ("traced_batch_len", "mixer", "from TorchScript", "torch.jit.script"),
    ],
)
def test_a_real_bug_takes_one_change_in_its_module(fix, out, name, module, move, code):
    report = fix(CASES / f"{name}.py")
    assert disagreement(CASES / f"{name}.py", out) is None
    if not report.changes:
        upstream.skip_if_fixed(CASES / f"{name}.py")
    (made,) = report.changes
    assert (report.verdict, made.modules[0]) == ("pass", module)
    assert move in made.what and made.nodes and f"{name}.py" in made.why
    assert code is None or code in made.code


def test_the_matrices_that_torch_shows_repair_a_real_bug(fix, out, monkeypatch):
    only_measured = [Way("dynamo", optimize=False, decomposed=Depth.MEASURED)]
    monkeypatch.setattr(order, "_likely_ways", lambda stage, first_exporter: only_measured)
    report = fix(CASES / "avg_pool_divisor.py")
    assert disagreement(CASES / "avg_pool_divisor.py", out) is None
    if not report.changes:
        upstream.skip_if_fixed(CASES / "avg_pool_divisor.py")
    (made,) = report.changes
    assert "tables or matrices" in made.what


def ops(path):
    return [(each.name, each.op_type) for each in onnx.load(path).graph.node]


@pytest.mark.parametrize("damage", [lambda w: w * 1.1, np.transpose], ids=["scaled", "transposed"])
def test_a_wrong_weight_is_put_back_and_nothing_else_changes(fix, exported, save, out, damage):
    model = encoder()
    given = save(change_weight(exported(model, SEQUENCE), "/1/value", damage))
    before = given.read_bytes()
    (made,) = fix(model, SEQUENCE, given).changes
    assert made.modules[0] == "1.value" and "own values back" in made.what
    assert difference(model, [(SEQUENCE,), (SEQUENCE[:1],)], out) is None
    assert (interface(out), sorted(ops(out)), given.read_bytes()) == (
        interface(given),
        sorted(ops(given)),
        before,
    )


def test_a_square_weight_that_is_nearer_the_wrong_way_round_is_put_back_too(fix, exported, save, out):
    model = sandwich(nn.Linear(8, 8))
    given = save(change_weight(exported(model, ROWS), "/1/", lambda w: w.T * 1.1))
    (made,) = fix(model, ROWS, given).changes
    assert "own values back" in made.what and "next likeliest" in made.what
    assert difference(model, [(ROWS,)], out) is None and sorted(ops(out)) == sorted(ops(given))


def test_a_folded_bias_is_mended_by_a_splice_at_the_files_own_opset(fix, exported, save, out):
    model = Cnn(width=4)
    graph = exported(model, IMAGE, opset_version=11)
    given = save(change(graph, node(graph, "/blocks/blocks.1/conv1").input[2], np.zeros_like))
    (made,) = fix(model, IMAGE, given).changes
    assert made.modules[0].startswith("blocks.1") and len(made.nodes) <= 2
    assert difference(model, [(IMAGE,), (IMAGE.repeat(3, 1, 1, 1),)], out) is None
    assert (interface(out), onnx.load(out).opset_import[0].version) == (interface(given), 11)


def test_each_of_two_faults_is_a_change_and_an_onnx_reference_gives_its_nodes(fix, exported, save, out):
    model = nn.Sequential(sandwich(nn.Tanh()), nn.Sigmoid(), nn.Linear(3, 2))
    reference, graph = save(exported(model, ROWS)), exported(model, ROWS)
    node(graph, "/0/0.1").op_type, node(graph, "/1").op_type = "Softsign", "Softplus"
    report = fix(reference, {"x": ROWS.numpy()}, save(graph))
    assert [made.modules[0] for made in report.changes] == ["0.1", "1"]
    assert difference(model, [(ROWS,), (ROWS[:3],)], out) is None


def test_an_onnx_reference_gives_more_nodes_if_the_nearest_do_not_help(fix, exported, save, out, monkeypatch):
    monkeypatch.setattr(connections, "moves", lambda fault: ())  # which would leave the extra node out
    model = sandwich(nn.Tanh())
    reference, graph = save(exported(model, ROWS)), exported(model, ROWS)
    insert_after(graph, node(graph, "/1"), ("Mul", 0.9, {}))
    (made,) = fix(reference, {"x": ROWS.numpy()}, save(graph)).changes
    assert made.what == "took the nodes of module 1 from the reference, up to y"
    assert difference(model, [(ROWS,)], out) is None


def test_a_node_too_many_is_left_out(fix, exported, save, out):
    model = sandwich(nn.Tanh())
    graph = exported(model, ROWS)
    assert fix(model, ROWS, save(insert_after(graph, node(graph, "/1"), ("Mul", 0.9, {})))).changes
    assert difference(model, [(ROWS,)], out) is None


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.two = nn.Linear(6, 3), nn.Linear(6, 3)

    def forward(self, left, right):
        return {"start": self.one(left), "end": self.two(right)}


@pytest.mark.parametrize("swapped", ["names", "results"])
def test_swapped_names_are_exchanged(fix, exported, save, out, swapped):
    model, inputs = Heads(), (ROWS, ROWS.flip(0))
    ports = {"names": ("left", "right"), "results": ("start", "end")}
    given = save(exported(model, *inputs, **ports | {swapped: ports[swapped][::-1]}))
    (made,) = fix(model, inputs, given).changes

    feeds = {"left": inputs[0].numpy(), "right": inputs[1].numpy()}
    (start,) = onnxruntime.InferenceSession(out).run(["start"], feeds)
    np.testing.assert_allclose(start, model(*inputs)["start"].detach(), atol=1e-5)
    assert interface(out) == interface(given) and "exchanged" in made.what


class Pair(Heads):
    def forward(self, x):
        return self.one(x), self.two(x)


def test_outputs_in_another_order_are_a_gap_that_strict_repairs(fix, exported, save, out):
    model = Pair()
    graph = exported(model, ROWS, results=("b", "a"))
    graph.graph.output.reverse()
    assert fix(model, ROWS, given := save(graph), strict=True).changes
    assert difference(model, [(ROWS,)], out) is None and interface(out) == interface(given)


FROZEN = """\
import numpy as np
import torch
from torch import nn

EXPORT_OPTIONS = {"dynamo": False}

class Gate(nn.Module):
    def forward(self, x):
        if np.abs(x.detach().numpy()).max() > 5:
            x = x * 0.1
        return x.tanh()

def get_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), Gate(), nn.Linear(8, 3))

def get_inputs():
    x = torch.randn(4, 6, generator=torch.Generator().manual_seed(1))
    return [(x,), (x * 30,)]
"""


def test_a_branch_that_no_export_keeps_is_named_and_nothing_is_written(fix, tmp_path, out):
    (source := tmp_path / "gated.py").write_text(FROZEN)
    report = fix(source)
    assert (report.verdict, report.changes, report.repair.written, out.exists()) == (
        "mismatch",
        [],
        None,
        False,
    )
    (advice,) = report.repair.advice
    assert advice.startswith("gated.py:9") and "torch.where" in advice
    assert len(report.repair.tried) > 5


class Peak(nn.Module):
    def forward(self, x):
        return x / float(x.detach().numpy().max())


def test_a_constant_that_suits_the_one_sample_is_no_repair(fix, exported, save, out):
    model = sandwich(Peak())
    report = fix(model, ROWS, save(exported(model, ROWS * 3)))
    assert report.verdict == "mismatch" and not out.exists()
    assert any("right on sample 0, but not on probe" in each.outcome for each in report.repair.tried)


def test_a_file_that_needs_a_session_option_is_repaired_until_it_does_not(fix, out):
    report = fix(CASES / "gather_range_sliced_legacy.py", opt_level="none")
    assert report.verdict == "pass"
    assert disagreement(CASES / "gather_range_sliced_legacy.py", out) is None


def test_the_time_limit_ends_the_search(fix, exported, save, out):
    model = sandwich(nn.Tanh())
    report = fix(model, ROWS, save(change_weight(exported(model, ROWS), "/0", np.negative)), seconds=1e-9)
    assert report.verdict == "mismatch" and not out.exists()
    assert "--time-limit" in report.repair.advice[0]
