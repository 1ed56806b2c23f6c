"""A correct dynamic int8 file of a tiny Mamba-2. A norm's mean square looks like that plus epsilon."""

import torch
from torch import nn
from transformers import Mamba2Config, Mamba2Model

SEED = 2  # of the tokens; about one draw in three shows it


def get_model():
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 64,
        "num_heads": 8,
        "head_dim": 16,
        "n_groups": 1,
        "state_size": 8,
        "chunk_size": 8,
    }
    model = Mamba2Model(Mamba2Config(vocab_size=256, num_hidden_layers=2, use_cache=False, **sizes))
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv1d):
            nn.init.normal_(layer.weight, std=layer.weight[0].numel() ** -0.5)
    return model.eval()


def get_inputs():
    torch.manual_seed(SEED)
    mask = torch.ones(2, 12, dtype=torch.long)
    mask[1, 8:] = 0
    return {"input_ids": torch.randint(5, 200, (2, 12)) * mask, "attention_mask": mask}


def write_onnx(path):
    from onnxruntime import quantization as q

    graph = torch.onnx.export(get_model(), kwargs=get_inputs(), dynamo=True, verbose=False).model_proto
    del graph.graph.value_info[:]
    q.quantize_dynamic(graph, str(path), weight_type=q.QuantType.QUInt8)
