"""`report.tensors`, and a report in a real Jupyter kernel."""

import copy
import html
import pickle
import re
import tempfile
import tracemalloc

import numpy as np
import pytest
import torch
from small_models import IMAGE, SEQUENCE, Cnn, change_weight, encoder, insert_after, node
from torch import nn

import graphcheck


def returned(model, x):
    """Return each module's first result, by hooks."""
    seen = {}
    for name, module in model.named_modules():
        module.register_forward_hook(
            lambda _, __, y, name=name: seen.setdefault(name, y.clone()) is None or y
        )
    with torch.no_grad():
        model(x)
    return {name: y.numpy() for name, y in seen.items()}


def test_each_module_gives_what_it_returns_on_both_sides(exported, save):
    model = encoder()
    model.append(nn.Flatten())
    faulty = copy.deepcopy(model)
    faulty[1].out.weight.data *= 1.5
    report = graphcheck.compare(model, SEQUENCE, save(exported(faulty, SEQUENCE)))
    ours, theirs = returned(model, SEQUENCE), returned(faulty, SEQUENCE)
    for name in ours:
        expected, actual = report.tensors(name)
        np.testing.assert_allclose(expected, ours[name], atol=1e-6, err_msg=name)
        np.testing.assert_allclose(actual, theirs[name], atol=1e-4, err_msg=name)
    for layer in report.layers:
        expected, actual = report.tensors(layer.value, own=True)
        assert expected.shape == actual.shape == layer.shape
        assert np.allclose(expected, actual, atol=1e-4) == (layer.modules[0] != "1.out")
    np.testing.assert_allclose(*report.tensors("4", own=True), atol=1e-4)
    with pytest.raises(graphcheck.GraphcheckError, match=r"Did you mean 1\.query"):
        report.tensors("1.querry")
    model[0].weight.data[1, 2] += 1e-4
    with pytest.raises(graphcheck.GraphcheckError, match="changed since"):
        report.tensors("1")


def test_a_fused_module_gives_its_row_and_a_later_samples_fault_that_sample(exported, save):
    model = Cnn()
    report = graphcheck.compare(
        model, IMAGE, save(change_weight(exported(model, IMAGE), "/stem", np.negative))
    )
    np.testing.assert_allclose(report.tensors("blocks.0.conv1")[0], returned(model, IMAGE)["blocks.0.bn1"])

    model, samples = nn.Sequential(nn.Hardtanh(-9, 9)), [(torch.ones(1, 4),), (torch.full((1, 4), 7.0),)]
    report = graphcheck.compare(model, samples, save(exported(nn.Hardtanh(-5, 5), *samples[0])))
    assert [side.tolist() for side in report.tensors(report.findings[0].modules[0])] == [[[7] * 4], [[5] * 4]]


def test_a_blamed_module_shows_its_fault_whichever_result_or_extra_node_holds_it(exported, save):
    class Two(nn.Module):
        def __init__(self, second):
            super().__init__()
            self.second = second

        def forward(self, x):
            return x.tanh(), self.second(x)

    first, x = nn.Linear(6, 8), torch.randn(2, 3, 5, 6)
    model = nn.Sequential(first, Two(nn.Sigmoid()))
    report = graphcheck.compare(model, x, save(exported(nn.Sequential(first, Two(nn.Softsign())), x)))
    for name in ("1", ""):
        np.testing.assert_allclose(report.tensors(name)[1], nn.Softsign()(first(x)).detach(), atol=1e-6)

    graph = exported(model, x)
    insert_after(graph, node(graph, "/0/", "Add"), ("Mul", np.float32(1.1), {}))
    report = graphcheck.compare(model, x, save(graph))
    expected, actual = report.tensors(report.findings[0].modules[0])
    np.testing.assert_allclose(actual, expected * 1.1, atol=1e-5)


def test_a_findings_worst_element_indexes_its_rows_tensors(exported, save):
    model, x = nn.Sequential(nn.Linear(6, 8), nn.Tanh()), torch.randn(2, 3, 5, 6)
    report = graphcheck.compare(model, x, save(change_weight(exported(model, x), "/0/", np.negative)))
    worst, layer = report.findings[0].worst, report.layers[report.findings[0].layer]
    expected, actual = report.tensors(layer.value)
    assert layer.shape == expected.shape == (2, 3, 5, 8)
    assert (expected[tuple(worst.index)], actual[tuple(worst.index)]) == (worst.expected, worst.actual)


def test_activations_lie_on_disk_for_as_long_as_the_report_lives(exported, save, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    model, x = nn.Sequential(*(nn.Softsign() for _ in range(6))), torch.randn(1 << 19)
    path = save(exported(model, x))
    graphcheck.compare(model, x, path)  # imports, and fills caches
    tracemalloc.start()
    report = graphcheck.compare(model, x, path)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 3 * x.nbytes and report.tensors("3")[1].shape == x.shape
    twin = pickle.loads(pickle.dumps(report))
    assert twin == report and vars(twin).keys() == vars(report).keys()
    with pytest.raises(graphcheck.GraphcheckError, match="compare the file"):
        twin.tensors("3")
    del report
    assert not list(scratch.glob("graphcheck-*"))


CELL = """
import graphcheck, torch

class Odd(torch.nn.Module):
    def forward(self, x):
        return x * (2 if torch.onnx.is_in_onnx_export() else 3)

model = torch.nn.Sequential(torch.nn.Linear(4, 4))
model.add_module('"><img src=x>', Odd())
report = graphcheck.compare(model, torch.randn(2, 4), exporter="legacy")
table = report.to_pandas()
expected, actual = report.tensors(table[table.blamed].module.item())
print(len(table), round(float((actual / expected).mean()), 2), str(report).split()[0])
report
"""


def test_a_report_draws_itself_in_a_kernel():
    from jupyter_client.manager import run_kernel

    messages = []
    with run_kernel() as kernel:
        reply = kernel.execute_interactive(CELL, output_hook=messages.append, timeout=300)
    assert reply["content"]["status"] == "ok", reply["content"]
    assert "".join(m["content"]["text"] for m in messages if m["msg_type"] == "stream") == "2 0.67 MISMATCH\n"
    assert not [m for m in messages if m["msg_type"] == "display_data"]
    [drawn] = [m["content"]["data"]["text/html"] for m in messages if m["msg_type"] == "execute_result"]
    page = html.unescape(re.search(r'srcdoc="([^"]*)"', drawn)[1])
    assert "MISMATCH" in page.upper() and "x * (2 if" in page and "<img" not in drawn + page
