"""At low precision, tensors that look alike are told apart, and a fault that looks the same still shows."""

import copy

import pytest
import stock_files
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from situations import qdq_relu_folded
from torch import nn


class Recurrent(nn.Module):
    """RWKV's loop makes hundreds of tensors that are all zeros, all ones, or equal to an operand."""

    def __init__(self):
        super().__init__()
        config = transformers.RwkvConfig(vocab_size=64, hidden_size=32, num_hidden_layers=2, use_cache=False)
        self.rwkv = transformers.RwkvModel(config)
        for layer in self.rwkv.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=layer.in_features**-0.5)

    def forward(self, x):
        return self.rwkv(inputs_embeds=x).last_hidden_state


@pytest.mark.parametrize("kind", ["dynamic", "qdq"])
def test_equal_tensors_are_paired_by_their_wiring(check, tmp_path, kind):
    model, x = Recurrent(), torch.randn(2, 6, 32)
    path = stock_files.quantized(model, x, kind, tmp_path, op_types_to_quantize=["MatMul"])
    assert check(model, x, path, depth="layers").findings == []


class Shifted(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.fc, self.shift = nn.Linear(32, 64, bias=False), shift

    def forward(self, x):
        return (self.fc(x).square().mean(-1) + self.shift).rsqrt()


def test_a_wrong_epsilon_behind_an_int8_product_is_found(check, tmp_path):
    model, x = Shifted(1e-6), torch.randn(4, 16, 32)
    wrong = copy.deepcopy(model)
    wrong.shift = 1e-3
    assert check(model, x, stock_files.quantized(model, x, "dynamic", tmp_path)).verdict == "pass"
    (finding,) = check(model, x, stock_files.quantized(wrong, x, "dynamic", tmp_path)).findings
    assert finding.op == "aten.add"


@pytest.mark.parametrize(("change", "verdict"), [(0.0, "pass"), (0.02, "mismatch")])
def test_a_bias_may_move_the_models_own_grid_by_its_rounding_alone(check, tmp_path, change, verdict):
    model, (x,) = qdq_relu_folded.get_model(), qdq_relu_folded.get_inputs()
    exported = copy.deepcopy(model)
    exported.hidden.bias.data += change
    torch.onnx.export(exported, (x,), tmp_path / "model.onnx", dynamo=True, verbose=False)
    assert check(model, x, tmp_path / "model.onnx", depth="layers").verdict == verdict


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(64, 64, bias=False)

    def forward(self, x):
        return self.fc(self.fc(x).tanh())


def test_a_weight_may_be_in_four_bits_for_one_call_only(check, exported):
    model, x = Twice(), torch.randn(2, 8, 64)
    graph = exported(model, x, opset_version=18)
    first = next(node for node in graph.graph.node if node.op_type == "MatMul")
    quantizer = MatMulNBitsQuantizer(graph, block_size=32, nodes_to_exclude=[first.name])
    for node in quantizer.model.model.graph.node:  # the exporter may hand the weight on through an Identity
        if node.op_type == "MatMul":
            node.input[1] = graph.graph.initializer[0].name
    quantizer.process()
    graph = quantizer.model.model
    assert {"MatMul", "MatMulNBits"} <= {node.op_type for node in graph.graph.node}
    assert check(model, x, graph, depth="layers").findings == []


@pytest.mark.parametrize(("shift", "verdict"), [(5.0, "pass"), (-25.0, "mismatch")])
def test_log_sigmoid_in_fp16_may_round_and_not_underflow(check, exported, shift, verdict):
    model, x = nn.Sequential(nn.Linear(16, 32), nn.LogSigmoid()), torch.randn(8, 16)
    model[0].bias.data += shift
    graph = convert_float_to_float16(exported(model, x, opset_version=18), keep_io_types=True)
    assert check(model, x, graph, depth="layers").verdict == verdict


class Experts(nn.Module):
    """Python reads each expert's count of tokens, which a flipped choice of the router changes."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 4, bias=False)
        self.router.weight.data = self.router.weight.data[:1] + 0.02 * self.router.weight.data
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        chosen = self.router(x).argmax(-1)
        order = (chosen * len(x) + torch.arange(len(x))).argsort()
        counts = (chosen[:, None] == torch.arange(4)).sum(0).tolist()
        groups = x[order].split(counts)
        return torch.cat([expert(group) for expert, group in zip(self.experts, groups, strict=True)]).mean(0)


@pytest.mark.parametrize("wrong", [[], ["experts.2"]])
def test_experts_are_compared_although_rounding_routes_tokens_otherwise(check, tmp_path, wrong):
    model, x = Experts().eval(), torch.randn(64, 32)
    exported = copy.deepcopy(model)
    for name in wrong:
        exported.get_submodule(name).weight.data *= 1.5
    graph = torch.onnx.export(exported, (x,), dynamo=True, verbose=False).model_proto
    del graph.graph.value_info[:]
    quantize_dynamic(graph, tmp_path / "int8.onnx", weight_type=stock_files.UNSIGNED)

    report = check(model, x, tmp_path / "int8.onnx", depth="layers")
    assert [finding.modules[0] for finding in report.findings if finding.kind != "budget"] == wrong
