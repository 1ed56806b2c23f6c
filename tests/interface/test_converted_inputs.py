"""Files that take NHWC or uint8 images."""

import copy
from pathlib import Path

import pytest
import torch
from small_models import change_weight
from torch import nn

from graphcheck import pipeline
from graphcheck.errors import InputError
from graphcheck.loading import models
from graphcheck.options import Options

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
PIXELS = torch.randint(256, (2, 1, 12, 10, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def normalized(pixels, std=STD):
    return (pixels.permute(0, 3, 1, 2).float() / 255 - MEAN) / std


def to_pixels(image):
    return ((image * STD + MEAN) * 255).round().to(torch.uint8).permute(0, 2, 3, 1)


class Served(nn.Module):
    def __init__(self, model, prepare):
        super().__init__()
        self.model, self.prepare = model, prepare

    def forward(self, pixels):
        return self.model(self.prepare(pixels))


@pytest.fixture
def model():
    return nn.Sequential(
        nn.Conv2d(3, 6, 3), nn.SiLU(), nn.Conv2d(6, 6, 3), nn.Tanh(), nn.Conv2d(6, 2, 1)
    ).eval()


@pytest.fixture
def served(model, exported):
    def served(prepare=normalized, x=PIXELS[0]):
        axes = {"pixels": {0: "n", 1: "h", 2: "w"}}
        return exported(Served(model, prepare), x, input_names=["pixels"], dynamic_axes=axes)

    return served


@pytest.fixture
def hooked(model, workers, save):
    def hooked(graph, hook=to_pixels, images=(), **options):
        options = Options(cache=False, onnx=save(graph), **options)
        subject = models.from_objects(
            model, [(image,) for image in images or map(normalized, PIXELS)], options
        )
        subject.to_onnx_inputs = hook
        return pipeline.compare(subject, options, workers=workers)

    return hooked


@pytest.mark.parametrize("wrap", [lambda x: x.numpy(), lambda x: (x,), lambda x: {"pixels": x}])
def test_the_hook_holds_for_every_sample_and_probe(served, hooked, wrap):
    result = hooked(served(), lambda image: wrap(to_pixels(image)), strict=True, probe=True)
    assert (result.verdict, len(result.outputs)) == ("pass", 2)
    assert (result.bindings[0].model, result.bindings[0].graph) == ("input", "pixels")


@pytest.mark.parametrize("module", ["0", "2"])
def test_a_fault_behind_the_preprocessing_is_blamed_exactly(served, hooked, module, tmp_path):
    graph = change_weight(served(), f"/model/model.{module}/", lambda w: w * 1.01)
    (finding,) = hooked(graph, repro=tmp_path / "repro").findings
    assert (finding.modules[0], finding.stage) == (module, "export")
    assert Path(finding.repro).exists()


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: normalized(x, STD * 1.004),
        lambda x: normalized(x.flip(-1)),
        lambda x: normalized(x) * STD + MEAN,
    ],
)
def test_a_fault_in_the_preprocessing_is_the_models_own(served, hooked, prepare):
    (finding,) = hooked(served(prepare)).findings
    assert (finding.modules[0], finding.stage) == ("", None)  # the hook may be the wrong one of the two


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_a_layout_that_the_shapes_show_needs_no_hook(model, served, check, dtype):
    graph = served(lambda x: x.permute(0, 3, 1, 2).float(), PIXELS[0].to(dtype))
    image = PIXELS[0].permute(0, 3, 1, 2).float()
    result = check(model, image, graph, strict=True, probe=True)
    assert result.verdict == "pass"
    assert any("channels last" in notice for notice in result.notices)
    faulty = change_weight(copy.deepcopy(graph), "/model/model.0/", lambda w: w * 1.01)
    assert [finding.modules[0] for finding in check(model, image, faulty).findings] == ["0"]


def test_what_cannot_be_fed_is_refused_with_the_hooks_name(model, served, check, hooked):
    with pytest.raises(InputError, match=r"(?s)pixels uint8.*input float32.*to_onnx_inputs"):
        check(model, normalized(PIXELS[0]), served())
    with pytest.raises(InputError, match="to_onnx_inputs gives"):
        hooked(served(), lambda image: image)
    with pytest.raises(InputError, match="to_onnx_inputs raised"):
        hooked(served(), lambda: None)
    with pytest.raises(InputError, match="to_onnx_inputs rounds"):
        hooked(served(), images=[torch.rand(1, 3, 12, 10)])
