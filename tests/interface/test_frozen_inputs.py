"""What a file lacks of the model's interface, or has in another place."""

import pytest
import torch
from small_models import Lambda
from torch import nn


class Gated(nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.fc, self.gate = nn.Linear(6, 4), gate

    def forward(self, x, extra=None):
        return self.fc(x) if extra is None else self.gate(self.fc(x), extra)


class Bound(nn.Module):
    """The model with its second argument frozen."""

    def __init__(self, model, extra):
        super().__init__()
        self.model, self.extra = model, extra

    def forward(self, x):
        return self.model(x, self.extra)


X = torch.randn(3, 6, generator=torch.Generator().manual_seed(1))
READ = {
    "operand": (torch.mul, torch.tensor([0.5, 1.5, 2.5, 3.5])),
    "item": (lambda y, t: y / t.item(), torch.tensor(2.0)),
    "list": (lambda y, t: y[t.tolist()], torch.tensor([2, 0, 1, 1])),
    "branch": (lambda y, t: y.sin() if t else y.cos(), torch.tensor(True)),
    "mask": (lambda y, t: y * t, torch.tensor([1, 1, 1, 0])),
}


@pytest.mark.parametrize("name", READ)
def test_a_tensor_that_the_model_reads_and_the_file_lacks_is_a_finding(check, exported, name):
    model, extra = Gated(READ[name][0]), READ[name][1]
    graph = exported(Bound(model, extra), X)
    (finding,) = check(model, (X, extra), graph, probe=False).findings
    assert (finding.kind, finding.severity, "--skip-input extra" in finding.detail) == (
        "interface",
        "error",
        True,
    )
    assert check(model, (X, extra), graph, skip_input=["ex*"], strict=True).verdict == "pass"


def test_it_is_a_gap_where_the_model_gives_the_same_without_it(check, exported):
    model, zeros = Gated(torch.add), torch.zeros(3, 4)
    graph = exported(model, X, input_names=["x"], dynamic_axes={"x": {0: "batch"}})
    result = check(model, (X, zeros), graph)
    assert (result.verdict, [gap.what for gap in result.gaps]) == ("pass", ["the input extra"])
    assert len(result.sizes[0].tried) > 2
    assert check(model, [(X, zeros), (X, zeros + 1)], graph).verdict == "mismatch"


def test_a_python_number_is_a_gap_with_its_value(check, exported):
    model = Gated(torch.mul)
    result = check(model, (X, 1.5), exported(Bound(model, 1.5), X))
    (gap,) = result.gaps
    assert (result.verdict, gap.what, "1.5" in gap.why) == ("pass", "the input extra", True)


def test_a_number_that_changes_nothing_is_no_gap(check, exported):
    model = Gated(lambda y, verbose: y)
    assert check(model, (X, 3), exported(model, X), strict=True).verdict == "pass"


@pytest.mark.parametrize("count", [2, 20])
@pytest.mark.parametrize("gate", [torch.mul, lambda y, most: y.clamp(max=most * 5)], ids=["shows", "hides"])
def test_a_number_in_which_the_samples_differ_is_a_finding(check, exported, gate, count):
    model = Gated(lambda y, number: gate(y * 10, number) if number < 2 else gate(y * 10, 1.5) + 0)
    samples = [(X, 1.5)] * (count - 1) + [(X, 2.5 if gate is not torch.mul else 1.6)]
    (finding,) = check(model, samples, exported(Bound(model, 1.5), X)).findings
    assert (finding.severity, finding.sample, "1.5 in the first sample" in finding.detail) == (
        "error",
        count - 1,
        True,
    )


@pytest.mark.parametrize("count", [2, 10, 40])
def test_a_sample_that_the_file_refuses_is_a_mismatch_in_a_list_of_any_length(check, exported, count):
    model = nn.Linear(6, 4)
    result = check(model, [(X,)] * (count - 1) + [(X[:2],)], exported(model, X))
    (finding,) = result.findings
    assert (result.verdict, finding.sample, finding.kind) == ("mismatch", count - 1, "interface")
    assert sum(output.count for output in result.outputs) == count


def pair(x):
    return x.sin(), x.cos().sum(1)


@pytest.mark.parametrize("kept", [0, 1])
def test_only_a_named_output_may_be_left_out_unasked(check, exported, kept):
    graph = exported(Lambda(lambda x: pair(x)[kept]), X, output_names=["ab"[kept]])
    named = check(Lambda(lambda x: dict(zip("ab", pair(x), strict=True))), X, graph)
    assert (named.verdict, len(named.gaps)) == ("pass", 1)
    (finding,) = check(Lambda(pair), X, graph).findings
    assert f"--skip-output {1 - kept}" in finding.detail
    assert check(Lambda(pair), X, graph, skip_output=[str(1 - kept)], strict=True).verdict == "pass"


@pytest.mark.parametrize("function", [lambda x: x[x > 9], lambda x: (x - 9).sqrt()], ids=["empty", "nan"])
def test_a_run_that_compares_no_output_is_no_pass(check, exported, function):
    result = check(Lambda(function), X, exported(Lambda(function), X))
    assert (result.verdict, "No output was really compared" in result.error) == ("error", True)


@pytest.mark.parametrize(
    ("function", "verdict"),
    [(lambda x: (y := x.sin(), x.cos(), y), "pass"), (lambda x: (x.sin(), x.cos(), x.tanh()), "mismatch")],
    ids=["twice-in-the-model", "only-in-the-file"],
)
def test_a_file_may_list_one_output_twice(check, exported, function, verdict):
    graph = exported(Lambda(lambda x: (x.sin(), x.cos())), X)
    graph.graph.output.append(graph.graph.output[0])
    result = check(Lambda(function), X, graph, strict=True)
    assert (result.verdict, len(result.outputs)) == (verdict, 3)
