"""`--onnx FILE`, whoever made it."""

import onnx
import planting
import pytest
import torch
from small_models import ROWS, SEQUENCE, blamed, change_weight, encoder, node, sandwich, shuffled
from torch import nn

from graphcheck.errors import InputError, ProviderError


class TwoWay(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.head = nn.Linear(6, 8), nn.Linear(6, 8), nn.Linear(8, 8)

    def forward(self, a, b):
        mixed = self.left(a).tanh() * self.right(b)
        return {"mixed": mixed, "scores": self.head(mixed)}


PAIR = (ROWS, ROWS.flip(0) * 2)


def reverse(field):
    items = list(field)[::-1]
    del field[:]
    field.extend(items)


@pytest.mark.parametrize("fault", [None, "left", "head"])
def test_nameless_inputs_and_outputs_in_another_order_are_findings_and_hide_no_other(check, exported, fault):
    model = TwoWay()
    graph = exported(model, *PAIR, opset_version=11)
    if fault:
        change_weight(graph, f"/{fault}/", shuffled)
    for field in (graph.graph.input, graph.graph.output, graph.graph.node):
        reverse(field)
    outputs, inputs, *others = check(model, PAIR, planting.strip(graph)).findings
    assert "no names pair the outputs" in outputs.detail
    assert "no names pair the inputs" in inputs.detail
    assert [finding.modules[0] for finding in others] == ([fault] if fault else [])


class Returning(nn.Module):
    def __init__(self, arrange):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.arrange = nn.Linear(6, 8), arrange

    def forward(self, x):
        return self.arrange(self.fc(x))


def test_a_further_output_in_front_is_a_mismatch_and_each_advice_mends_it(check, exported):
    plain, both = Returning(lambda y: y), Returning(lambda y: (y.softmax(-1), y))
    graph = exported(both, ROWS)
    (finding,) = check(plain, ROWS, graph).findings
    assert f"is the graph's output 1 ('{graph.graph.output[1].name}')" in finding.detail
    assert "return the graph's other outputs too" in finding.detail

    at_the_end = exported(Returning(lambda y: (y, y.softmax(-1))), ROWS)
    named = exported(both, ROWS, output_names=["shares", "logits"])
    for model, mended in ((both, graph), (plain, at_the_end), (Returning(lambda y: {"logits": y}), named)):
        assert check(model, ROWS, mended).verdict == "pass"


def test_nodes_may_be_in_another_order(check, exported):
    model = TwoWay()
    graph = exported(model, *PAIR, opset_version=11)
    reverse(graph.graph.node)
    assert check(model, PAIR, planting.strip(graph), strict=True).verdict == "pass"


def test_a_missing_output_is_said_and_an_extra_one_is_passed_over(check, exported):
    model = TwoWay()
    graph = exported(model, *PAIR)
    graph.graph.output.insert(0, onnx.ValueInfoProto(name=node(graph, "/left/").output[0]))
    assert len(check(model, PAIR, graph, strict=True).outputs) == 2
    del graph.graph.output[:2]
    result = check(model, PAIR, graph)
    assert (result.verdict, [output.name for output in result.outputs]) == ("pass", ["scores"])
    assert [gap.what for gap in result.gaps] == ["mixed"]
    assert check(model, PAIR, graph, strict=True).verdict == "mismatch"
    assert check(model, PAIR, graph, strict=True, skip_output=["mix*"]).verdict == "pass"


def test_external_data(check, exported, save):
    model = encoder()
    graph = change_weight(exported(model, SEQUENCE), "/2/out", lambda w: w * 1.001)
    path = save(graph, save_as_external_data=True, location="weights.bin")
    assert blamed(check(model, SEQUENCE, path)) == ["2.out"]
    data = path.with_name("weights.bin")
    data.write_bytes(data.read_bytes()[:-8])
    with pytest.raises(InputError, match=r"weights\.bin is truncated"):
        check(model, SEQUENCE, path)
    data.unlink()
    with pytest.raises(InputError, match=r"weights\.bin, which does not exist"):
        check(model, SEQUENCE, path)


@pytest.mark.parametrize(
    ("share", "message"), [(0, "is empty"), (0.5, "is truncated"), (0.999, "is truncated")]
)
def test_a_cut_file_is_refused(check, exported, save, share, message):
    model = encoder()
    path = save(exported(model, SEQUENCE))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(InputError, match=f"{path.name} {message}"):
        check(model, SEQUENCE, path)


def test_another_models_inputs_are_refused(check, exported):
    with pytest.raises(InputError, match=r"(?s)not this model's.*\[2, 9, 6\].*\[16, 6\]"):
        check(sandwich(nn.ReLU()), ROWS, exported(encoder(), SEQUENCE))


def test_a_first_sample_that_a_static_graph_cannot_take_is_another_models(check, exported):
    model = sandwich(nn.ReLU())
    with pytest.raises(InputError, match="are not this model's"):
        check(model, ROWS[:3], exported(model, ROWS))


def test_an_unknown_op_could_not_run(check, exported):
    model = sandwich(nn.ReLU())
    graph = exported(model, ROWS)
    node(graph, "/1/").op_type = "NoSuchOp"
    with pytest.raises(ProviderError, match="NoSuchOp"):
        check(model, ROWS, graph)


def test_a_graph_that_stops_on_a_later_sample_is_a_finding_there(check):
    model = sandwich(lambda x: x.tanh().view(len(x), 2, 4).sum(1).repeat(1, 2))
    (finding,) = check(model, [(ROWS,), (ROWS[:3],)], exporter="legacy").findings
    assert (finding.modules[0], finding.kind, finding.sample, finding.stage) == ("1", "shape", 1, "capture")


def test_an_output_of_another_dtype_is_a_finding(check, exported):
    model = sandwich(nn.ReLU())
    wrapped = nn.Sequential(model, nn.Identity())
    wrapped[1].forward = lambda x: x.to(torch.float64)
    (finding,) = check(model, ROWS, exported(wrapped, ROWS)).findings
    assert (finding.modules[0], finding.kind) == ("2", "dtype")


def test_an_onnx_file_is_a_reference_too(check, exported, save):
    graph = exported(encoder(), SEQUENCE, input_names=["x"])
    source = save(graph)
    assert check(source, None, strict=True).verdict == "pass"
    assert blamed(check(source, None, change_weight(graph, "/2/value", lambda w: w * 1.001))) == ["2.value"]
