"""`compare` on real vendors' providers: QNN's simulator, and OpenVINO in an environment of its own."""

import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import plain
import pytest
import torch
from onnx import numpy_helper
from runtime.graphs import node, save
from runtime.vendors import environment, needs_qnn
from torch import nn

import graphcheck
from graphcheck.errors import ProviderError
from graphcheck.runtime.client import Worker
from graphcheck.runtime.providers import CPU

QNN = "QNNExecutionProvider"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.norm = nn.LayerNorm(16)
        self.mlp = nn.Sequential(nn.Linear(16, 24), nn.ReLU(), nn.Linear(24, 16))
        self.head = nn.Linear(16, 4)

    def forward(self, image):
        x = self.stem(image).flatten(2).transpose(1, 2)
        return self.head(self.mlp(self.norm(x)))


def exported(model, inputs, path):
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    torch.onnx.export(model, (inputs,), path, dynamic_shapes=shapes, external_data=False, verbose=False)
    return path


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    """A model, its input, and its export with a dynamic batch."""
    torch.manual_seed(0)
    model, x = Net().eval(), torch.randn(2, 3, 6, 6)
    return model, x, exported(model, x, tmp_path_factory.mktemp("net") / "net.onnx")


@pytest.fixture(params=[pytest.param("qnn", marks=needs_qnn), "openvino"])
def vendor(request):
    return {
        "ep": request.param,
        "ep_python": environment("openvino") if request.param == "openvino" else None,
    }


def scale_weight(model, factor):
    """Scale the weight of mlp.0, and return the name of the product that it goes into."""
    [weight] = [tensor for tensor in model.graph.initializer if tuple(tensor.dims) == (16, 24)]
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * np.float32(factor), weight.name))
    return next(n.output[0] for n in model.graph.node if weight.name in n.input)


def culprits(report):
    return [finding.modules[0] for finding in report.findings]


def test_a_correct_model_passes_at_two_batch_sizes(net, vendor):
    model, x, path = net
    report = graphcheck.compare(model, [(x,), (torch.randn(3, 3, 6, 6),)], path, strict=True, **vendor)
    assert (report.verdict, report.findings) == ("pass", [])
    assert report.precision == {"qnn": "fp16", "openvino": "fp32"}[vendor["ep"]]
    assert max(report.providers, key=report.providers.get).lower().startswith(vendor["ep"])
    assert {"stem.0", "norm", "mlp.0", "mlp.2", "head"} <= {m for row in report.layers for m in row.modules}


def test_a_five_percent_fault_is_one_finding(net, vendor, tmp_path):
    model, x, path = net
    faulty = onnx.load(path)
    scale_weight(faulty, 1.05)
    onnx.save(faulty, tmp_path / "faulty.onnx")
    report = graphcheck.compare(model, x, tmp_path / "faulty.onnx", **vendor)
    assert (report.verdict, culprits(report), report.findings[0].stage) == ("mismatch", ["mlp.0"], "export")


def test_a_compilers_fault_that_vanishes_under_taps_is_localized(net, vendor, monkeypatch):
    real_open = Worker.open

    def open_with_a_wrong_fusion(worker, path, **options):
        """The provider gets MatMul + Add of mlp.0 wrong, unless a tap keeps the two apart."""
        graph = onnx.load(path)
        if worker.provider.name != CPU and any(tuple(t.dims) == (16, 24) for t in graph.graph.initializer):
            product = scale_weight(graph, 1.2)
            if product not in {output.name for output in graph.graph.output}:
                onnx.save(graph, path := Path(path).with_suffix(".fused"))
        return real_open(worker, path, **options)

    monkeypatch.setattr(Worker, "open", open_with_a_wrong_fusion)
    report = graphcheck.compare(*net, **vendor)
    assert (report.verdict, culprits(report), report.findings[0].stage) == ("mismatch", ["mlp.0"], "kernel")
    assert any("Reading the inner tensors moved the outputs" in notice for notice in report.notices)


def test_an_onnx_file_needs_no_torch_model(net, vendor, tmp_path):
    np.save(tmp_path / "x.npy", net[1].numpy())
    report = graphcheck.compare(str(net[2]), tmp_path / "x.npy", **vendor)
    assert report.verdict == "pass" and report.coverage.aligned >= 6


@needs_qnn
def test_half_precision_that_was_not_accepted_is_one_finding(net):
    report = graphcheck.compare(*net, ep="qnn", precision="fp32")
    assert (report.verdict, [finding.kind for finding in report.findings]) == ("mismatch", ["precision"])


@needs_qnn
def test_a_sweep_keeps_the_results_beside_a_missing_provider(net):
    report = graphcheck.compare(*net, ep=["cpu", "qnn", "cann"])
    assert [row["verdict"] for row in report.sweep] == ["pass", "pass", "error"]
    assert report.verdict == "error" and "onnxruntime-cann" in report.error


@needs_qnn
def test_a_layer_on_the_cpu_is_marked_and_a_graph_on_the_cpu_is_an_error(tmp_path):
    x = {"x": np.eye(8, dtype=np.float32)}
    weights = {"w": np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)}
    path = save(tmp_path, [node("MatMul", "x w", "m"), node("Sinh", "m", "y")], x, weights=weights)
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load(path)), path)
    report = graphcheck.compare(str(path), ep="qnn")
    assert (report.verdict, report.providers) == ("pass", {QNN: 1, CPU: 1})
    assert {layer.value: layer.provider for layer in report.layers} == {"m": QNN, "y": CPU}
    with pytest.raises(ProviderError, match="took no node"):
        graphcheck.compare(str(save(tmp_path, [node("Sinh", "x", "y")], x)), ep="qnn")


@needs_qnn
def test_a_qdq_model_passes_as_int8(net, tmp_path):
    from onnxruntime import quantization

    model, x, path = net
    batches = iter([{"image": x.numpy()}])
    reader = types.SimpleNamespace(get_next=lambda: next(batches, None))
    quantization.quantize_static(
        path, tmp_path / "qdq.onnx", reader, activation_type=quantization.QuantType.QUInt8
    )
    report = graphcheck.compare(model, x, tmp_path / "qdq.onnx", ep="qnn")
    assert (report.verdict, report.precision, report.findings) == ("pass", "int8", [])
    assert report.providers[QNN] > report.providers.get(CPU, 0)


def qnn_gets_it_right(model_file):
    """Ask plain onnxruntime, on the simulator of the chip that graphcheck chooses."""
    import onnxruntime_qnn

    file = plain.load(model_file)
    graph = plain.export(file.model, file.samples[0], dynamo=False)
    onnxruntime.register_execution_provider_library(QNN, onnxruntime_qnn.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == QNN]
    settings = onnxruntime.SessionOptions()
    settings.add_provider_for_devices(devices[:1], {"backend_type": "htp", "soc_model": "43"})
    session = onnxruntime.InferenceSession(graph, settings, enable_fallback=False)
    assert QNN in session.get_providers()
    return plain.fault(file.model, file.samples[:1], session, tolerance=0.02) is None  # twenty fp16 roundings


@needs_qnn
def test_qnns_own_layer_norm_bug_is_found_and_reproduced(tmp_path):
    model = Path(__file__).parents[2] / "models/transformer_broadcast.py"
    report = graphcheck.compare(model, ep="qnn", samples=1, exporter="legacy", repro=tmp_path)
    if report.verdict == "pass" and qnn_gets_it_right(model):
        pytest.skip("QNN now normalizes a broadcast sum correctly")
    assert (culprits(report), report.findings[0].stage) == (["blocks.0.norm1"], "kernel")
    script = subprocess.run([sys.executable, report.findings[0].repro], capture_output=True, text=True)
    assert script.returncode == 1 and "Traceback" not in script.stderr, script.stdout + script.stderr


def test_the_node_that_a_compiler_refuses_is_named(net, vendor, monkeypatch):
    real_open = Worker.open

    def open_without_norms(worker, path, **options):
        nodes = onnx.load(path, load_external_data=False).graph.node
        if any(each.op_type == "LayerNormalization" for each in nodes):
            raise ProviderError("Failed to finalize the graph.")
        return real_open(worker, path, **options)

    monkeypatch.setattr(Worker, "open", open_without_norms)
    with pytest.raises(
        ProviderError, match=r"first node that it refuses is \S+ \(LayerNormalization\) in norm"
    ):
        graphcheck.compare(*net, **vendor)


def test_an_old_onnxruntime_finds_the_same_fault(net, tmp_path):
    model, x, path = net
    scale_weight(faulty := onnx.load(path), 1.001)
    onnx.save(faulty, tmp_path / "faulty.onnx", save_as_external_data=True, size_threshold=256)
    report = graphcheck.compare(model, x, tmp_path / "faulty.onnx", ep_python=environment("old"))
    assert (culprits(report), list(report.providers), report.gaps) == (["mlp.0"], [CPU], [])
