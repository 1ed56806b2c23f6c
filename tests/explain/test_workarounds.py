"""A workaround is printed only if a run with it was right."""

import copy

import pytest
import torch
from torch import nn

from graphcheck import pipeline, preflight
from graphcheck.candidates.onnx import optimizers
from graphcheck.errors import ProviderError
from graphcheck.explain.workarounds import is_cured
from graphcheck.interface.candidate import Observation, Refusal
from graphcheck.loading import models
from graphcheck.options import Options

X = torch.rand(4, 16, generator=torch.Generator().manual_seed(1))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Linear(16, 16) for _ in range(5)))
        self.last = nn.Identity()

    def forward(self, x):
        return self.last(self.layers(x))


class NanFrom(nn.Module):
    def __init__(self, least):
        super().__init__()
        self.least = least

    def forward(self, x):
        return x + 0 * torch.sqrt(self.least - x)


def with_weights_in_fp16(last=None):
    model = Network().half().float()
    model.last = last or model.last
    return model


def precision_finding(result):
    (finding,) = (finding for finding in result.findings if finding.kind == "precision")
    assert "fp16" in finding.detail
    return finding


def test_a_lower_precision_is_offered_where_it_passes(check, exported):
    graph = exported(with_weights_in_fp16(), X)
    assert precision_finding(check(Network(), X, graph)).workaround == "--precision fp16 accepts this loss"
    assert check(Network(), X, graph, precision="fp16").verdict == "pass"


@pytest.mark.parametrize(
    ("least", "samples"),
    [pytest.param(0, [(X,)], id="at-once"), pytest.param(5, [(X,), (1000 * X,)], id="on-a-later-sample")],
)
def test_it_is_not_offered_where_the_outputs_are_nan_with_it_too(check, exported, least, samples):
    graph = exported(with_weights_in_fp16(NanFrom(least)), X)
    assert precision_finding(check(Network(), samples, graph)).workaround is None
    assert check(Network(), samples, graph, precision="fp16").verdict == "mismatch"


def test_nor_for_a_port_that_the_option_would_cast_and_check_twice(check):
    port = with_weights_in_fp16().eval()
    assert precision_finding(check(Network(), X, against=port)).workaround is None
    assert check(Network(), X, against=port, precision="fp16").verdict == "mismatch"


@pytest.fixture
def examined(workers, exported, save, tmp_path):
    """Examine a file in which some layers have wrong weights."""

    def examined(*wrong_layers):
        other = copy.deepcopy(model := Network().eval())
        for layer in wrong_layers:
            other.layers[layer].weight.data *= 1.1
        options = Options(onnx=save(exported(other, X)), probe=False)
        kind = preflight.start(options, workers)
        scratch = tmp_path / options.onnx.stem
        scratch.mkdir()
        job = pipeline.Job.of(models.from_objects(model, X, options), options, kind, scratch, "layers")
        return job.against(*kind.open(job).values()).examined[0]

    return examined


def test_a_run_that_stops_or_goes_wrong_elsewhere_is_no_cure(examined):
    seen, right = examined(0, 2), examined()
    first, _ = seen.causes
    first = first.but(effect=0.1)  # as it reaches an explainer
    assert not is_cured(first, seen, examined(0, 2))
    assert is_cured(first, seen, right)
    assert is_cured(first, seen, examined(2))
    assert not is_cured(first, seen, examined(4))
    assert not is_cured(first, seen, right.but(observation=Observation(refusal=Refusal(ProviderError("no")))))


@pytest.mark.parametrize(("wrong_layers", "is_offered"), [((), True), ((1,), False)])
def test_a_level_at_which_a_refused_graph_runs_must_also_be_right(examined, wrong_layers, is_offered):
    refusal = Observation(refusal=Refusal(ProviderError("a fusion refused its operands")))
    seen = examined(*wrong_layers).but(observation=refusal, outputs={})
    assert (optimizers.workaround(seen) is not None) == is_offered
