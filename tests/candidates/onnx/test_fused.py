"""The contrib ops that onnxruntime's transformers optimizer writes align with the modules they replace."""

import onnx
import pytest
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers import optimizer
from onnxruntime.transformers.fusion_options import FusionOptions
from small_models import blamed
from torch import nn

IDS = torch.tensor([[1, 7, 3, 9, 4, 2], [1, 5, 8, 2, 6, 6]])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(32, 32) for _ in range(4))
        self.up, self.down = nn.Linear(32, 48), nn.Linear(48, 32)
        self.norm1, self.norm2 = nn.LayerNorm(32), nn.LayerNorm(32)
        for norm in (self.norm1, self.norm2):
            nn.init.uniform_(norm.weight, 0.5, 1.5)
            nn.init.uniform_(norm.bias, -0.5, 0.5)

    def forward(self, x, mask):
        q, k, v = (f(x).view(2, 6, 4, 8).permute(0, 2, 1, 3) for f in (self.query, self.key, self.value))
        weights = (q @ k.transpose(-1, -2) / 8**0.5 + mask).softmax(-1)
        x = self.norm1(self.out((weights @ v).permute(0, 2, 1, 3).reshape(2, 6, 32)) + x)
        return self.norm2(self.down(nn.functional.gelu(self.up(x))) + x)


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(12, 32), nn.LayerNorm(32)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, ids, attention_mask):
        x, mask = (
            self.norm(self.words(ids)),
            (1.0 - attention_mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0,
        )
        for block in self.blocks:
            x = block(x, mask)
        return x


@pytest.mark.parametrize("attention", ["Attention", "MultiHeadAttention"])
@pytest.mark.parametrize("fault", [None, "key.weight", "value.bias", "out.bias", "up.bias", "norm2.weight"])
def test_a_wrong_weight_in_a_fused_node_is_blamed_on_its_owner(check, exported, attention, fault):
    model, other, inputs = Bert().eval(), Bert().eval(), (IDS, (IDS != 6).long())
    other.load_state_dict(model.state_dict())
    if fault:
        other.get_parameter(f"blocks.1.{fault}").data *= 1.1
    fusions = FusionOptions("bert")
    fusions.use_multi_head_attention = attention != "Attention"
    graph = exported(other, *inputs, opset_version=17)
    graph = optimizer.optimize_model(graph, "bert", 4, 32, fusions, opt_level=0).model
    assert {attention, "SkipLayerNormalization", "BiasGelu"} <= {node.op_type for node in graph.graph.node}
    report = check(model, inputs, graph, strict=True, depth="layers")
    assert (
        blamed(report) == [f"blocks.1.{fault.split('.')[0]}"] * bool(fault)
        if fault
        else report.verdict == "pass"
    )


@pytest.mark.parametrize("fault", [None, "query", "value"])
def test_a_small_gain_in_a_quantized_attention_is_blamed_on_its_owner(check, exported, tmp_path, fault):
    model, other, inputs = Bert().eval(), Bert().eval(), (IDS, (IDS != 6).long())
    other.load_state_dict(model.state_dict())
    if fault:
        other.get_parameter(f"blocks.1.{fault}.weight").data *= 1.05
    graph = optimizer.optimize_model(exported(other, *inputs, opset_version=17), "bert", 4, 32, opt_level=0)
    graph.model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    quantize_dynamic(
        graph.model,
        tmp_path / "int8.onnx",
        weight_type=QuantType.QUInt8,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    assert "QAttention" in {node.op_type for node in onnx.load(tmp_path / "int8.onnx").graph.node}
    report = check(model, inputs, tmp_path / "int8.onnx", depth="layers")
    assert blamed(report) == ([f"blocks.1.{fault}"] if fault else [])
