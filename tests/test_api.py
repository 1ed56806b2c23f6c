"""The Python API, as a user meets it."""

import json
import random

import numpy as np
import pytest
import torch
from small_models import ROWS, change_weight, sandwich
from torch import nn

import graphcheck


def strict_json(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def test_the_api_leaves_the_model_its_inputs_and_the_generators_alone(tmp_path):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 2)).train()
    x, weights = ROWS.clone(), {name: tensor.clone() for name, tensor in model.state_dict().items()}
    states = (torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate())
    report = graphcheck.compare(model, x, exporter="legacy")
    assert (report.verdict, report.findings) == ("pass", [])
    assert any("training mode" in notice for notice in report.notices)
    assert model.training
    assert torch.equal(x, ROWS)
    assert all(torch.equal(weights[name], tensor) for name, tensor in model.state_dict().items())
    assert torch.equal(states[0], torch.get_rng_state())
    assert (states[1] == np.random.get_state()[1]).all()
    assert states[2] == random.getstate()
    assert strict_json(report.to_json())["verdict"] == "pass"
    report.save_html(tmp_path / "page.html")
    assert "<html" in (tmp_path / "page.html").read_text()


def test_assert_close_raises_the_root_cause(exported, save):
    model = sandwich(nn.ReLU())
    graph = exported(model, ROWS)
    graphcheck.assert_close(model, ROWS, save(graph))
    with pytest.raises(AssertionError, match=r"1\. module 2 \(Linear\) +aten\.addmm"):
        graphcheck.assert_close(model, ROWS, onnx=save(change_weight(graph, "/2/", lambda w: w * np.nan)))
