"""GPUs and other hardware, through stand-ins that behave as upstream's source says. None ran on a device."""

import runpy
import sys
import warnings

import onnx
import pytest
import torch
from runtime.vendors import standin
from small_models import IMAGE, ROWS, blamed, change_weight, sandwich
from torch import nn

from graphcheck import pipeline
from graphcheck.errors import ProviderCrash
from graphcheck.loading import models
from graphcheck.options import Options
from graphcheck.runtime.client import Workers
from graphcheck.runtime.providers import resolve

aten = torch.ops.aten


@pytest.fixture(scope="module")
def hardware(tmp_path_factory):
    with Workers() as workers:
        yield workers, standin(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def check(hardware, tmp_path):
    torch.manual_seed(0)

    def check(model, inputs, ep="cpu", settings=None, *, graph=None, edit=lambda graph: graph, **options):
        first, path = inputs[0] if isinstance(inputs, list) else (inputs,), tmp_path / "model.onnx"
        axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export((graph or model).eval(), first, path, dynamo=False, **axes)
        onnx.save(edit(onnx.load(path)), path)
        python = None if ep == "cpu" else hardware[1]
        options = Options(onnx=path, ep=(ep,), ep_options=settings or {}, ep_python=python, **options)
        return pipeline.compare(models.from_objects(model, inputs, options), options, workers=hardware[0])

    return check


@pytest.fixture
def kernels():
    """Lets a test give an op of torch another CPU kernel."""
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings(action="ignore"):
        yield lambda name, kernel: library.impl(name, kernel, "CPU")


def test_limits_do_not_grow_where_torch_convolves_in_tf32_by_default(check, kernels):
    def like_cudnn(x, weight, bias, stride, padding, dilation, *_):
        if torch.jit.is_tracing():
            return aten._convolution(x, weight, bias, stride, padding, dilation, *_, False, False, True, True)
        if torch.backends.cudnn.conv.fp32_precision == "tf32" and x.dtype == torch.float32:
            x, weight = x.half().float(), weight.half().float()
        return aten._slow_conv2d_forward(x, weight, weight.shape[2:], bias, stride, padding)

    kernels("convolution", like_cudnn)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3))
    assert max(layer.limit for layer in check(model, IMAGE).layers) < 2e-5
    assert blamed(check(model, IMAGE, edit=lambda g: change_weight(g, "/2/", lambda w: w * 1.001))) == ["2"]
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


class OnGpu(nn.Module):
    """Calls the ops that torch dispatches on a GPU."""

    def __init__(self, gpu):
        super().__init__()
        torch.manual_seed(0)
        self.gpu, self.conv, self.norm = gpu, nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
        nn.init.uniform_(self.norm.running_var, 0.5, 2)

    def forward(self, x):
        x, n = self.conv(x), self.norm
        if not self.gpu:
            return nn.functional.scaled_dot_product_attention(x := n(x), x, x, scale=0.3)
        x = aten.cudnn_batch_norm(x, n.weight, n.bias, n.running_mean, n.running_var, False, 0.1, n.eps)[0]
        return aten._scaled_dot_product_efficient_attention(x, x, x, None, False, scale=0.5)[0]


def test_a_reproducer_of_a_model_on_a_gpu_runs_its_torch_side_on_a_cpu(check, tmp_path, monkeypatch):
    def attention(query, key, value, *_, scale):
        return (query @ key.mT * scale).softmax(-1) @ value, *torch.empty(3, 0)

    with torch.library._scoped_library("aten", "IMPL") as gpu:
        gpu.impl("cudnn_batch_norm", lambda *a: (aten.native_batch_norm(*a)[0], *torch.empty(3, 0)), "CPU")
        gpu.impl("_scaled_dot_product_efficient_attention", attention, "CPU")
        scaled = {"graph": OnGpu(False), "edit": lambda g: change_weight(g, "/conv", lambda w: w * 1.01)}
        findings = check(OnGpu(True), IMAGE, repro=tmp_path / "repro", **scaled).findings
    assert len(findings) == 2
    monkeypatch.setattr(sys, "argv", ["repro.py", "--torch"])
    for finding, form in zip(findings, ("batch_norm", "scaled_dot_product_attention"), strict=True):
        script = runpy.run_path(finding.repro)
        data = script["np"].load(script["HERE"] / "data.npz")
        assert f"functional.{form}" in script["HERE"].joinpath("repro.py").read_text()
        assert abs(script["run_torch"](data).ravel() - data["expected"].ravel()).max() < 1e-5
        assert script["main"]() == 1


CODES = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
DISTANCES = {
    "far": lambda x: torch.cdist(x, CODES),
    "cancelling": lambda x: torch.cdist(x + 5, CODES + 5),
    "own": lambda x: torch.cdist(x, x)[:, :32],
}


@pytest.mark.parametrize("name", DISTANCES)
def test_a_distance_that_the_graph_computes_by_a_product_may_lose_what_tf32_does(check, name):
    result = check(sandwich(DISTANCES[name], 32), torch.randn(40, 6), "cuda")
    assert (result.verdict, result.precision, result.findings) == ("pass", "tf32", [])
    assert max(layer.error for layer in result.layers if layer.modules == ["1"]) > 1e-5


def test_tf32_does_not_excuse_a_wrong_distance(check):
    model, wrong = sandwich(DISTANCES["far"], 32), sandwich(lambda x: torch.cdist(x, CODES * 1.002), 32)
    wrong.load_state_dict(model.state_dict())
    assert blamed(check(model, torch.randn(40, 6), "cuda", graph=wrong)) == ["1"]


def test_tensorrt_gets_its_switches_in_words_and_int8_gets_its_limits(check):
    model, settings = sandwich(nn.ReLU(), 32), {"trt_fp16_enable": True, "trt_int8_enable": 1}
    result = check(model, ROWS, "tensorrt", settings)
    assert (result.verdict, result.precision) == ("pass", "int8") and result.outputs[0].error > 1e-3
    wrong = check(
        model, ROWS, "tensorrt", settings, edit=lambda g: change_weight(g, "/0/", lambda w: w * 1.01)
    )
    assert blamed(wrong) == ["0"]


def test_an_engine_cache_never_serves_another_graph(check):
    for _ in range(2):  # the same names, and other weights
        result = check(sandwich(nn.ReLU()), ROWS, "tensorrt", {"trt_engine_cache_enable": "True"})
        assert result.verdict == "pass"
    assert any("trt_engine_cache_enable was left out" in notice for notice in result.notices)


def test_coreml_gets_no_external_data(check):
    result = check(sandwich(nn.ReLU(), 512), ROWS, "coreml", {"MLComputeUnits": "CPUOnly"}, strict=True)
    assert result.verdict == "pass" and result.coverage.aligned == result.coverage.total


def test_a_provider_that_passes_over_its_own_device_has_not_run(check):
    with pytest.raises(ProviderCrash, match=r"device that was asked for.*Falling back to OV CPU"):
        check(sandwich(nn.ReLU()), ROWS, "openvino", {"device_type": "NPU"})


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"fail": "3:bfc_arena.cc:376 Failed to allocate memory for requested buffer of size 9"}, "memory"),
        ({"fail": "3:words that no list has", "spoil": 1}, "device failed"),
    ],
)
def test_a_breakdown_on_a_later_sample_is_no_finding_and_spoils_no_later_job(check, settings, advice):
    model = sandwich(nn.ReLU())
    with pytest.raises(ProviderCrash, match=f"(?s)could not run the graph.*Next: .*{advice}") as raised:
        check(model, [(ROWS,), (ROWS[:3],)], "cuda", settings)
    assert raised.value.exit_status == 3
    assert check(model, ROWS, "cuda", settings).verdict == "pass"


def test_a_kernel_that_refuses_a_later_sample_is_still_a_finding(check, hardware):
    settings = {"fail": "3:Non-zero status code returned. Name:'/1/Relu' Status Message: bad shape"}
    process = hardware[0].get(resolve("cuda", settings, hardware[1]))._process
    assert check(sandwich(nn.ReLU()), [(ROWS,), (ROWS[:3],)], "cuda", settings).verdict == "mismatch"
    assert process.alive
