"""A model against a port of it: what passes, what is blamed on both sides, and how the port is called."""

import copy
import faulthandler
import os
import signal

import numpy as np
import psutil
import pytest
import torch
from ports import ARCHITECTURES
from small_models import Cnn, Lambda, sandwich
from torch import nn
from torch.nn import functional

import graphcheck
from graphcheck.errors import InputError, ProviderCrash, ProviderError


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def port_with(model, middle):
    """The same sandwich under other names, with another filling."""
    port = nn.Sequential()
    port.first, port.filling, port.last = copy.deepcopy(model[0]), middle, copy.deepcopy(model[2])
    return port.eval()


@pytest.mark.parametrize("name", ["mobilenet_v2", "gpt2", "bert"])
def test_a_correct_port_has_no_finding_and_no_gap(name):
    original, sample = ARCHITECTURES[name].original()
    report = graphcheck.compare(original, sample, against=ARCHITECTURES[name].port(original), strict=True)
    assert report.verdict == "pass"
    assert report.probes
    assert (report.runtime.name, report.providers) == ("torch", {"torch:cpu": 1})


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        pytest.param("vit", "scale-blocks.1.mix.core", id="behind-a-fused-product"),
        pytest.param("gpt2", "scale-blocks.1.mix.core", id="behind-a-split-product"),
        pytest.param("gpt2", "epsilon-last_norm", id="in-a-norm-whose-weights-are-folded"),
        pytest.param("mobilenet_v2", "weight-blocks.2.expand", id="gross-with-channels-last"),
        pytest.param("mobilenet_v2", "scale-blocks.0.project", id="between-layers-with-channels-last"),
        pytest.param("llama", "mask-blocks.1.mix.core", id="in-one-reader-of-a-shared-mask"),
    ],
)
def test_a_fault_is_one_finding_at_its_module_on_both_sides(name, fault):
    architecture = ARCHITECTURES[name]
    original, sample = architecture.original()
    port = architecture.port(original)
    (fault,) = [each for each in architecture.faults if each.name == fault]
    fault.plant(port)
    (finding,) = graphcheck.compare(original, sample, against=port).findings
    assert finding.modules[0] in fault.blame
    assert finding.against.modules[0].startswith(fault.module)
    assert finding.stage == "port"


def test_a_finding_has_both_source_lines_in_every_report(tmp_path):
    model = sandwich(lambda x: torch.tanh(x))
    port = port_with(model, Lambda(lambda x: torch.sigmoid(x)))
    page, junit = tmp_path / "page.html", tmp_path / "junit.xml"
    report = graphcheck.compare(model, torch.randn(4, 6), against=port, html=page, junit=junit)
    (finding,) = report.findings
    assert (finding.modules[0], finding.against.modules) == ("1", ["filling"])
    assert "torch.tanh" in finding.code
    assert report.to_dict()["findings"][0]["against"]["source"].startswith("test_against.py:")
    for text in (str(report), page.read_text(), junit.read_text()):
        assert "torch.sigmoid(x)" in text

    expected, actual = report.tensors("1", own=True)
    np.testing.assert_allclose(actual, 1 / (1 + np.exp(-np.arctanh(expected))), rtol=1e-4)


def test_an_accepted_deviation_is_a_warning():
    model = sandwich(nn.GELU())
    port = port_with(model, nn.SiLU())
    report = graphcheck.compare(model, torch.randn(4, 6), against=port, accept="1")
    assert (report.verdict, [finding.severity for finding in report.findings]) == ("pass", ["warning"])


def test_writes_in_place_and_through_views_are_followed():
    def by_halves(x, slope):
        result = torch.empty_like(x)
        result[:, :4] = x[:, :4].tanh()
        result[:, 4:] = x[:, 4:]
        result[:, 4:].tanh_().mul_(slope)
        return result

    model, x = sandwich(torch.tanh), torch.randn(4, 6)
    right, wrong = (port_with(model, Lambda(lambda x, s=slope: by_halves(x, s))) for slope in (1, 1.1))
    assert graphcheck.compare(model, x, against=right, strict=True).verdict == "pass"
    assert [f.modules[0] for f in graphcheck.compare(model, x, against=wrong).findings] == ["1"]


def test_a_stream_gets_its_metric_and_its_one_wrong_sample():
    model = sandwich(torch.tanh)
    port = port_with(model, Lambda(lambda x: torch.where(x > 20, 0, x.tanh())))
    samples = [torch.randn(2, 6) * (500 if index == 30 else 1) for index in range(40)]
    report = graphcheck.compare(model, iter(samples), against=port, metric="cosine")
    assert [(finding.modules[0], finding.sample) for finding in report.findings] == [("1", 30)]
    assert report.metrics[0].worst[0].sample == 30


class Shifted(nn.Module):
    def forward(self, x):
        return x + torch.arange(len(x))[:, None]


class ShiftedOnce(nn.Module):
    """It keeps the first call's table, and cuts or repeats that."""

    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(len(x))
        return x + self.table[torch.arange(len(x)) % len(self.table), None]


def test_what_a_port_wrongly_keeps_between_calls_shows_and_the_users_module_is_untouched():
    model = sandwich(Shifted())
    port = port_with(model, ShiftedOnce()).train()
    children = psutil.Process().children()
    report = graphcheck.compare(model, torch.randn(4, 6), against=port)
    assert (report.verdict, report.findings[0].modules[0]) == ("mismatch", "1")
    assert report.findings[0].probe
    assert port.filling.table is None
    assert port.training
    assert psutil.Process().children() == children


@pytest.mark.parametrize(
    ("pool", "verdict"),
    [
        pytest.param(lambda x: x.sum((2, 3)) / 64, "mismatch", id="silently-wrong-at-another-size"),
        pytest.param(lambda x: x.view(2, 20, -1).mean(-1), "mismatch", id="refuses-another-batch"),
        pytest.param(lambda x: x.view(len(x), 20, 64).mean(-1), "pass", id="refuses-an-undeclared-size"),
    ],
)
def test_a_size_that_a_port_has_frozen(pool, verdict):
    model = Cnn()
    port = copy.deepcopy(model)
    port.pool = Lambda(pool)
    report = graphcheck.compare(model, torch.randn(2, 3, 8, 8), against=port)
    assert report.verdict == verdict
    assert report.findings[0].against.modules[0] == "pool"


def test_a_size_that_the_samples_vary_is_promised():
    model = Cnn()
    port = copy.deepcopy(model)
    port.pool = Lambda(lambda x: x.view(len(x), 20, 64).mean(-1))
    samples = [(torch.randn(2, 3, 8, 8),), (torch.randn(2, 3, 4, 16),)]
    assert graphcheck.compare(model, samples, against=port).verdict == "mismatch"


class Masked(nn.Module):
    def forward(self, values, mask):
        return values.tanh() * mask


class Renamed(nn.Module):
    def forward(self, x, keep=None, twice=False):
        return x.tanh() * keep * (1 + twice)


class Unmasked(nn.Module):
    def forward(self, values):
        return values.tanh()


class Demanding(nn.Module):
    def forward(self, values, mask, scale):
        return values * mask * scale


def test_keywords_find_the_ports_own_parameters():
    report = graphcheck.compare(
        Masked(), {"values": torch.randn(4, 6), "mask": torch.rand(4, 6)}, against=Renamed()
    )
    assert report.verdict == "pass"
    assert "The port's keep got the model's mask." in report.notices


def test_a_tensor_that_the_port_does_not_take_is_a_finding():
    (finding,) = graphcheck.compare(
        Masked(), (torch.randn(4, 6), torch.ones(4, 6)), against=Unmasked()
    ).findings
    assert (finding.kind, finding.stage) == ("interface", "port")
    assert "the model reads mask" in finding.detail


def test_a_parameter_that_nothing_fills_is_the_users_error():
    with pytest.raises(InputError, match="needs the argument scale"):
        graphcheck.compare(Masked(), (torch.randn(4, 6), torch.ones(4, 6)), against=Demanding())


def test_a_sample_that_cannot_be_sent_is_run_in_this_process():
    class Settings:
        slope = 2.0

    class Sloped(nn.Module):
        def __init__(self, more):
            super().__init__()
            self.more = more

        def forward(self, x, settings):
            return functional.softplus(x, beta=settings.slope + self.more)

    sample = (torch.randn(4, 6), Settings())
    assert graphcheck.compare(Sloped(0), sample, against=Sloped(0)).verdict == "pass"
    assert graphcheck.compare(Sloped(0), sample, against=Sloped(1)).verdict == "mismatch"


def test_a_port_that_raises_is_a_mismatch_at_its_line():
    def broken(x):
        raise ValueError("not written yet")

    model = sandwich(torch.tanh)
    (finding,) = graphcheck.compare(
        model, torch.randn(4, 6), against=port_with(model, Lambda(broken))
    ).findings
    assert (finding.modules[0], finding.against.modules) == ("1", ["filling"])
    assert "not written yet" in finding.against.code


def test_dropout_that_is_left_on_is_found_and_the_models_own_noise_is_not():
    model = sandwich(torch.tanh)
    port = port_with(model, Lambda(lambda x: functional.dropout(x.tanh(), 0.2)))
    assert graphcheck.compare(model, torch.randn(8, 6), against=port).verdict == "mismatch"

    noisy = sandwich(lambda x: x + torch.randn_like(x))
    port = port_with(noisy, Lambda(lambda x: torch.randn(x.shape) + x))
    assert graphcheck.compare(noisy, torch.randn(8, 6), against=port, probe=False).verdict == "pass"


def test_a_crash_is_an_error_that_this_process_survives():
    def crash(x):
        faulthandler.disable()  # pytest's, which would print the stack
        os.kill(os.getpid(), signal.SIGSEGV)

    model = sandwich(torch.tanh)
    port = port_with(model, Lambda(crash))
    with pytest.raises(ProviderCrash, match="torch:cpu was killed by SIGSEGV") as raised:
        graphcheck.compare(model, torch.randn(4, 6), against=port)
    assert raised.value.exit_status == 3


@pytest.mark.parametrize("device", ["cuda:63", "npu", "meta"])
def test_a_missing_device_is_status_3(device):
    with pytest.raises(ProviderError, match=f"has no device {device} here") as raised:
        graphcheck.compare(sandwich(torch.tanh), torch.randn(4, 6), runtime="torch", device=device)
    assert raised.value.exit_status == 3


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"device": "cuda"}, "add --runtime torch"),
        ({"runtime": "torch", "ep": "cuda"}, "--ep is not for the runtime torch"),
        ({"runtime": "torch", "precision": "int8"}, "quantize it"),
        ({"against": "port.py", "onnx": "model.onnx"}, "give one of them"),
    ],
)
def test_options_for_another_candidate_are_refused(options, says):
    with pytest.raises(InputError, match=says):
        graphcheck.compare(sandwich(torch.tanh), torch.randn(4, 6), **options)
