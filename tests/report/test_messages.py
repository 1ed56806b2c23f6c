"""What real runs say: the order of findings, a numbered layer's name and line, and the line under a pass."""

import copy
import textwrap

import pytest
import torch
from torch import nn

from graphcheck.check.totals import sweep
from graphcheck.report import html, junit, terminal
from graphcheck.results import Comparison, Finding
from graphcheck.zoo import baseline
from graphcheck.zoo.job import summarize
from graphcheck.zoo.plan import Key

X = torch.linspace(-1, 1, 8).reshape(2, 4)
BARE = """
    from torch import nn

    def get_model():
        return nn.Sequential(
            nn.Tanh(),
            nn.Linear(4, 4),
            nn.Sigmoid(),
        ).eval()
"""


def stack():
    return nn.Sequential(nn.Tanh(), nn.Linear(4, 4), nn.Sigmoid(), nn.Linear(4, 4)).eval()


def with_wrong_weights(model, *layers):
    wrong = copy.deepcopy(model)
    for layer in layers:
        wrong.get_submodule(layer).weight.data *= 1.5
    return wrong


def test_an_error_comes_before_an_earlier_warning(check, exported):
    model = stack()
    report = check(model, X, exported(with_wrong_weights(model, "1", "3"), X), accept=("1",))
    assert [(f["modules"][0], f["severity"]) for f in report.to_dict()["findings"]] == [
        ("3", "error"),
        ("1", "warning"),
    ]
    assert [report.layers[finding.layer].modules[0] for finding in report.findings] == ["3", "1"]
    assert [case.status for case in junit.cases_of(report)] == ["mismatch", "pass"]
    for text in (terminal.as_text(report), html.render(report)):
        assert text.index("module 3 (Linear)") < text.index("module 1 (Linear)")


def test_an_error_on_a_later_provider_comes_first_and_no_warning_hides_it():
    def finding(module, severity):
        return Finding([module], None, None, [], "value", 0.1, 0.01, stage="export", severity=severity)

    first = Comparison("pass", findings=[finding("a", "warning"), finding("b", "warning")])
    second = Comparison("mismatch", findings=[finding("b", "error")])
    joined = sweep.joined({"first": first, "second": second})
    assert joined.findings == [finding("b", "error"), finding("a", "warning")]


def test_a_numbered_layer_has_its_class_and_no_line_of_torchs(check, exported):
    model = stack()
    report = check(model, X, exported(with_wrong_weights(model, "1"), X))
    (finding,) = report.findings
    assert (finding.modules[0], finding.source, finding.code) == ("1", None, None)
    assert {layer.source for layer in report.layers} == {None}
    assert "1. module 1 (Linear)  aten.addmm" in terminal.as_text(report)


def test_a_layer_that_no_line_calls_is_shown_where_it_was_built(check, exported, tmp_path):
    (path := tmp_path / "bare.py").write_text(textwrap.dedent(BARE).lstrip())
    torch.manual_seed(0)  # as for the model file
    graph = exported(with_wrong_weights(stack()[:3], "1"), X)
    report = check(str(path), X, graph)
    (finding,) = report.findings
    assert (finding.source, finding.code) == ("bare.py:6", "nn.Linear(4, 4),")
    assert [layer.source for layer in report.layers] == ["bare.py:4", "bare.py:6", "bare.py:4"]

    # A baseline knows the finding by the line that ran, which no edit of the file changes.
    (known,) = baseline.entry_of(Key("bare", "cpu", "auto"), summarize(report), "").findings
    assert "F.linear(input" in known.signature


def test_the_line_that_calls_a_sequential_is_shown_where_there_is_one(check, exported):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = stack()

        def forward(self, x):
            return self.body(x)

    model = Net().eval()
    report = check(model, X, exported(with_wrong_weights(model, "body.1"), X))
    assert report.findings[0].code == "return self.body(x)"
    assert "1. body.1  aten.addmm" in terminal.as_text(report)


@pytest.mark.parametrize("wrong", [(), ("1",)], ids=["pass", "mismatch"])
def test_only_a_pass_says_what_lies_outside_the_file(check, exported, wrong):
    model = stack()
    report = check(model, X, exported(with_wrong_weights(model, *wrong), X))
    for text in (terminal.as_text(report), html.render(report)):
        assert ("preprocessing, or whether it calls model.eval()" in text) == (not wrong)
