"""Faults in what the sample does not exercise: a branch that it passes by, a row of a table."""

import copy

import pytest
import torch
from torch import nn

import graphcheck


class Branching(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.fc = nn.Linear(8, 8)
        self.after = after

    def forward(self, x):
        return self.after(x, self.fc(x))


def at_one_value(x, y):
    return y + 1 if (x[0, 0] - 7.3).abs() < 1e-3 else y


def only_refuses(x, y):
    if x.isnan().any():
        raise ValueError("not a number")
    return y


def only_saves_time(x, y):
    return y.nan_to_num() if y.isnan().any() else y


def only_logs(x, y):
    only_logs.last = x.max().item(), y.tolist()
    return y


@pytest.fixture
def checked(check, exported):
    def checked(after, *more):
        model, x = Branching(after), torch.randn(2, 8)
        return check(model, [(each,) for each in (x, *more)], exported(model, x))

    return checked


@pytest.mark.parametrize(
    "after",
    [
        pytest.param(lambda x, y: y / (255 if x.max().item() > 20 else 2), id="item-chooses-a-scale"),
        pytest.param(lambda x, y: y.relu() if min(x[0].tolist()) < -20 else y, id="tolist"),
        pytest.param(lambda x, y: y.relu() if x.detach().numpy().std() < 0.01 else y, id="numpy"),
        pytest.param(lambda x, y: y.relu() if int((x > 9).sum()) > 3 else y, id="count"),
    ],
)
def test_a_frozen_choice_by_a_python_number_is_a_mismatch(checked, after):
    report = checked(after)
    assert report.verdict == "mismatch"
    assert "decides otherwise" in report.findings[0].probe


def test_a_branch_that_no_input_takes_is_a_gap_with_its_line(checked):
    report = checked(at_one_value)
    (gap,) = report.gaps
    assert (report.verdict, gap.what) == ("pass", "the other branch of the model")
    assert f"test_unexercised.py:{at_one_value.__code__.co_firstlineno + 1} " in gap.why


def test_a_branch_that_a_sample_takes_rightly_is_no_gap(check):
    model = Branching(at_one_value).eval()
    samples = [(torch.randn(2, 8),), (torch.full((2, 8), 7.3),)]
    report = check(model, samples, against=copy.deepcopy(model))
    assert (report.verdict, report.gaps) == ("pass", [])


@pytest.mark.parametrize("after", [only_refuses, only_saves_time, only_logs])
def test_a_branch_that_changes_no_result_is_nothing(checked, after):
    report = checked(after)
    assert (report.verdict, report.findings, report.gaps) == ("pass", [], [])


TOKENS = torch.tensor([[3, 17, 250, 41, 9, 120, 77, 2]])


def tagger(rows=1000):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(1000, 16), nn.Linear(16, 4)).eval()
    model[0] = nn.Embedding.from_pretrained(model[0].weight[:rows].detach())
    return model


def test_a_frozen_choice_by_a_token_in_a_list_is_a_mismatch(check, exported):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.question_mark = tagger(), 63

        def forward(self, tokens):
            scores = self.layers(tokens)
            return scores.relu() if self.question_mark in tokens[0].tolist() else scores

    report = check(Tagger(), TOKENS, exported(Tagger(), TOKENS))
    assert report.verdict == "mismatch"
    assert "decides otherwise" in report.findings[0].probe


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_wrong_row_that_no_sample_reads_is_a_mismatch(check, exported, dtype):
    converted = tagger()
    converted[0].weight[993] = torch.randn(16)
    (finding,) = check(tagger(), TOKENS, exported(converted.to(dtype), TOKENS)).findings
    assert (finding.modules[0], finding.severity) == ("0", "error")
    assert finding.probe.startswith("993 among")


def test_a_wrong_row_is_found_against_an_onnx_reference_too(exported, save):
    converted = tagger()
    converted[0].weight[993] = 0
    right, wrong = (save(exported(model, TOKENS)) for model in (tagger(), converted))
    (finding,) = graphcheck.compare(str(right), TOKENS, onnx=wrong).findings
    assert finding.probe.startswith("993 among")


def test_a_table_that_lacks_the_last_tokens_is_a_mismatch(check, exported):
    (finding,) = check(tagger(), TOKENS, exported(tagger(rows=990), TOKENS)).findings
    assert (finding.modules[0], finding.severity) == ("0", "error")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_right_table_costs_no_probe(check, exported, dtype):
    report = check(tagger(), TOKENS, exported(tagger().to(dtype), TOKENS))
    assert (report.verdict, report.probes) == ("pass", 2)
