"""Many samples: all outputs are judged, few layers are compared, and metrics decide where they are given."""

import copy
import json
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from small_models import Lambda, blamed, change_weight, insert_after, node, sandwich
from torch import nn

import graphcheck
from graphcheck import pipeline
from graphcheck.check.totals import ledger
from graphcheck.loading.subject import Sample, Subject
from graphcheck.options import Options
from graphcheck.reference import record
from graphcheck.report import html, junit, terminal
from graphcheck.results import Gap


def rows(count, **special):
    """Named samples; `at7=x` replaces the eighth."""
    xs = [special.get(f"at{i}", torch.randn(4, 6)) for i in range(count)]
    return [x if isinstance(x, Gap) else Sample((x,), name=f"<{i}>.npy") for i, x in enumerate(xs)]


@pytest.fixture
def stream(workers, save):
    def stream(model, items, graph, **options):
        subject = Subject("net", items[:1], model, more=lambda: iter(items[1:]))
        return pipeline.compare(subject, Options(onnx=save(graph), **options), workers=workers)

    return stream


@pytest.fixture
def tapes(monkeypatch):
    made, real = [], record.record
    monkeypatch.setattr(record, "record", lambda *a, **k: made.append(1) or real(*a, **k))
    return made


@pytest.fixture
def pair(exported):
    model = sandwich(nn.Tanh())
    return model, exported(model, torch.randn(4, 6))


def test_few_samples_get_a_tape_and_the_report_stays_small(stream, pair, tapes, monkeypatch):
    monkeypatch.setattr(ledger, "_MOST_PASSING_ROWS", 20)
    result = stream(pair[0], rows(120), pair[1], strict=True, probe=False)
    assert (result.verdict, len(tapes)) == ("pass", 3)
    assert len(result.outputs) < 25
    assert sum(output.count for output in result.outputs) == 120
    assert "120 compared" in terminal.as_text(result)


def test_a_long_list_streams_and_a_short_stream_is_examined(check, stream, pair, tapes):
    assert len(check(pair[0], [(torch.randn(4, 6),) for _ in range(40)], pair[1], probe=False).outputs) == 40
    assert len(tapes) == 3
    assert stream(pair[0], rows(5), pair[1], probe=False).verdict == "pass"
    assert len(tapes) == 3 + 5


def test_an_onnx_reference_streams(check, pair, save):
    name, path = pair[1].graph.input[0].name, save(pair[1])
    result = check(path, [{name: torch.randn(4, 6)} for _ in range(20)], strict=True)
    assert (result.verdict, len(result.outputs)) == ("pass", 20)


def test_one_bad_sample_is_found_and_named(stream, exported):
    model = sandwich(nn.ReLU6())
    graph = exported(nn.Sequential(model[0], nn.ReLU(), model[2]), torch.randn(4, 6))
    result = stream(model, rows(60, at41=torch.randn(4, 6) * 50), graph)
    (finding,) = result.findings
    assert (finding.modules[0], finding.sample, finding.sample_name) == ("1", 41, "<41>.npy")
    assert [output.sample for output in result.outputs if not output.passed] == [41]
    assert "on sample 41 (<41>.npy)" in terminal.as_text(result)


def test_a_fault_in_every_sample_is_examined_on_few(stream, pair, tapes):
    result = stream(pair[0], rows(60), change_weight(pair[1], "/2/", lambda w: w * 1.01))
    assert blamed(result) == ["2"]
    assert sum(not output.passed for output in result.outputs) == 60
    assert len(tapes) < 10


@pytest.mark.parametrize("count", [8, 30])
def test_what_cannot_be_checked_is_a_named_gap(stream, pair, count):
    items = rows(count, at2=Gap("torn.png", "it is cut short"), at4=torch.ones(4, 5))
    result = stream(pair[0], items, pair[1])
    assert result.verdict == "pass"
    assert [gap.what for gap in result.gaps] == ["torn.png", "sample 3 (<4>.npy)"]


def test_a_random_output_is_drawn_on_few_samples(stream, exported, monkeypatch):
    monkeypatch.setattr("graphcheck.outputs.draws._MOST_RUNS", 64)
    model = Lambda(lambda x: (x.tanh(), x + torch.rand_like(x)))
    result = stream(model, rows(30), exported(model, torch.randn(4, 6)))
    assert (result.verdict, [gap.what for gap in result.gaps]) == (
        "pass",
        ["the random output of 26 samples"],
    )


def test_a_metric_is_reported_and_its_bound_decides(stream, exported):
    model, items = sandwich(nn.Tanh()), list(rows(30))
    graph = exported(copy.deepcopy(model).half(), items[0].args[0].half())
    met = stream(model, items, graph, metric=["top1", "snr>=30"], precision="fp16", strict=True)
    assert (met.verdict, [(m.name, m.rows) for m in met.metrics]) == ("pass", [("top1", 120), ("snr", 120)])

    result = stream(model, items, graph, metric=["snr>=199"], precision="fp16")
    (finding,), (metric,) = result.findings, result.metrics
    assert (result.verdict, finding.kind, finding.sample) == ("mismatch", "budget", metric.worst[0].sample)
    assert finding.modules[0] == metric.layers[0].modules[0]
    assert json.dumps(result.to_dict()["metrics"])
    name = metric.worst[0].name
    assert name in terminal.as_text(result)
    page = html.render(result)
    assert name not in page
    assert name.replace("<", "&lt;").replace(">", "&gt;") in page
    cases = ElementTree.fromstring(junit.render("net", junit.cases_of(result)))
    assert any(name in failure.text for failure in cases.iter("failure"))


def test_a_bound_replaces_the_default_budget_and_hides_no_fault(stream, exported):
    # Every layer is within int8's limits, and the last magnifies what they lose.
    model = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), Lambda(lambda x: (x * 90).sin())).eval()
    graph = exported(model, torch.randn(4, 6))
    insert_after(graph, node(graph, "/1/"), ("Add", 0.005, {}))
    items, options = rows(20), {"precision": "int8"}
    assert [f.kind for f in stream(model, items, graph, metric=["cosine"], **options).findings] == ["budget"]
    assert stream(model, items, graph, metric=["cosine>=0.8"], strict=True, **options).verdict == "pass"
    assert stream(model, items, graph, metric=["cosine>=0.8"], max_error=0.3, **options).verdict == "mismatch"
    broken = change_weight(graph, "/0/", lambda w: w * 2)
    assert blamed(stream(model, items, broken, metric=["cosine>=-1"], **options)) == ["0"]


def test_a_function_may_have_a_bound(check, pair):
    def close(expected, actual):
        return np.isclose(expected, actual, atol=1e-4).mean()

    verdicts = [
        check(pair[0], torch.randn(4, 6), pair[1], metric=[close, b]).verdict for b in (">=1", "<=0.5")
    ]
    assert verdicts == ["pass", "mismatch"]


@pytest.mark.parametrize("count", [3, 40])
def test_a_generator_may_fill_one_buffer_again_and_again(check, exported, count):
    class Branch(nn.Module):
        def forward(self, x):
            return x * 2 if x.max() > 10 else x

    def reusing(loud):
        buffer = torch.zeros(4, 6)
        for index in range(count):
            yield (buffer.copy_(torch.randn(4, 6) * (30 if index == loud else 1)),)

    model = nn.Sequential(nn.Linear(6, 8), Branch()).eval()
    found = graphcheck.compare(model, reusing(loud=1), exporter="legacy")
    assert [(finding.modules[0], finding.sample) for finding in found.findings] == [("1", 1)]
    quiet = check(model, reusing(loud=None), exported(model, torch.randn(4, 6)), strict=True, probe=False)
    assert quiet.verdict == "pass"
