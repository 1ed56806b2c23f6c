"""`compare` on a stand-in device, with faults planted in its kernels."""

import json

import on_standin
import pytest

MODEL = """
import torch
from torch import nn


def get_model():
    layers = [nn.Embedding(9, 8), nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 7), nn.GELU()]
    return nn.Sequential(*layers, nn.Softmax(-1))


def get_inputs():
    return (torch.tensor([3]),)
"""


@pytest.fixture
def compare(tmp_path):
    def run(faults):
        (tmp_path / "model.py").write_text(MODEL)
        report = tmp_path / "report.json"
        done = on_standin.graphcheck("compare", tmp_path / "model.py", "--json", report, faults=faults)
        return done.returncode, json.loads(report.read_text())

    return run


def test_a_healthy_device_passes(compare):
    status, report = compare("")
    assert (status, report["verdict"], report["findings"]) == (0, "pass", [])


def test_a_wrong_kernel_is_one_finding_of_the_device(compare):
    status, report = compare("gelu=wrong")
    (finding,) = report["findings"]
    assert (status, finding["op"], finding["stage"]) == (1, "aten.gelu", "device")
    assert finding["provider"] == "torch:standin"


def test_a_crash_is_status_3_with_a_report(compare):
    status, report = compare("_softmax=crashes")
    assert (status, report["verdict"]) == (3, "error")
    assert "SIGSEGV" in report["error"]
