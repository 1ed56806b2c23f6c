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


class Looking(nn.Module):
    """Reads a table at the rows that `choose` makes of its input."""

    def __init__(self, choose, kind=nn.Embedding, *, wrong=None, rows=300):
        super().__init__()
        torch.manual_seed(0)
        weight = torch.randn(300, 8)[:rows].clone()
        if wrong is not None:
            weight[wrong] = 0
        self.table, self.choose = kind.from_pretrained(weight), choose

    def forward(self, tokens):
        return self.table(self.choose(tokens)).tanh()


FEW = torch.tensor([[3, 17, 25, 41, 9]])
RENUMBERED = torch.arange(300).flip(0)
FIELDS = torch.tensor([0, 60, 120, 180, 240])


@pytest.mark.parametrize(
    ("choose", "kind", "tokens", "token"),
    [
        pytest.param(lambda ids: ids.long(), nn.Embedding, FEW.int(), 200, id="int32"),
        pytest.param(lambda ids: ids.long(), nn.Embedding, FEW.float(), 200, id="floats"),
        pytest.param(lambda ids: ids + 2, nn.Embedding, FEW, 198, id="offset"),
        pytest.param(lambda ids: ids.clamp(min=0), nn.Embedding, FEW, 200, id="clamped"),
        pytest.param(lambda ids: ids[:, 1], nn.Embedding, FEW, 200, id="one-column"),
        pytest.param(lambda ids: ids + FIELDS, nn.Embedding, FEW, 200, id="fields"),
        pytest.param(lambda ids: ids * 7 % 300, nn.Embedding, FEW, 200, id="hashed"),
        pytest.param(lambda ids: RENUMBERED[ids], nn.Embedding, FEW, 99, id="renumbered"),
        pytest.param(lambda ids: ids, nn.EmbeddingBag, FEW, 200, id="bag"),
    ],
)
def test_a_wrong_row_is_reached_through_what_the_model_does_to_its_tokens(
    check, exported, choose, kind, tokens, token
):
    model = Looking(choose, kind)
    (finding,) = check(model, tokens, exported(Looking(choose, kind, wrong=200), tokens)).findings
    assert (finding.modules[0], finding.severity) == ("table", "error")
    assert finding.probe.startswith(f"{token} among")
    assert check(model, tokens, exported(model, tokens), strict=True).verdict == "pass"


def shifted(ids):
    return ids + 2


@pytest.mark.parametrize("fault", [{"rows": 290}, {"wrong": [0, 1, 200]}], ids=["lacking", "after-reserved"])
def test_a_row_behind_an_offset_is_a_mismatch(check, exported, fault):
    assert check(Looking(shifted), FEW, exported(Looking(shifted, **fault), FEW)).verdict == "mismatch"


def test_a_wrong_row_that_no_token_was_found_to_reach_is_a_gap(check, exported):
    report = check(Looking(shifted), FEW, exported(Looking(shifted, wrong=1), FEW))
    assert (report.verdict, [gap.what for gap in report.gaps]) == ("pass", ["row 1 of the table in table"])


def by_length(ids):
    return torch.arange(ids.shape[1]) + torch.zeros_like(ids)


def by_counting(ids):
    return (ids != 0).long().cumsum(1)


@pytest.mark.parametrize("positions", [by_length, by_counting])
def test_a_table_of_positions_may_end_where_the_length_is_fixed(check, exported, positions):
    class Placed(Looking):
        def forward(self, tokens):
            return super().forward(tokens) + tokens[..., None]

    graph = exported(
        Placed(positions, rows=200), FEW, input_names=["ids"], dynamic_axes={"ids": {0: "batch"}}
    )
    assert check(Placed(positions), FEW, graph, strict=True).verdict == "pass"


def test_a_wrong_position_does_not_pass_in_silence_where_the_length_is_free(check, exported):
    graph = exported(
        Looking(by_counting, wrong=290), FEW, input_names=["ids"], dynamic_axes={"ids": {1: "n"}}
    )
    assert check(Looking(by_counting), FEW, graph, strict=True).verdict != "pass"
