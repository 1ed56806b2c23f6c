"""Writes a Llama with random weights at any size: a bf16 checkpoint, and its int4 file, a layer at a time.

The graph has the nodes and names that onnxruntime-genai's builder gives it. That builder holds the whole
model in memory, and so cannot make the largest. Nothing here imports graphcheck.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from onnx import TensorProto, helper
from safetensors.torch import save_file

BLOCK = 32
POSITIONS = 4096
PAGE = 4096

# hidden, intermediate, layers, heads, heads of keys, vocabulary
SIZES = {
    "tiny": (256, 512, 2, 4, 2, 1000),
    "1.1B": (2048, 5632, 22, 32, 4, 32000),  # TinyLlama's
    "3B": (3072, 8192, 28, 24, 8, 32000),
    "8B": (4096, 14336, 32, 32, 8, 128256),  # Llama 3's
}


def config_of(size, layers=None):
    hidden, intermediate, depth, heads, key_heads, vocabulary = SIZES[size]
    return transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers or depth,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        max_position_embeddings=POSITIONS,
        dtype="bfloat16",
    )


def quantized(weight):
    """Return a matrix in 4 bits, two to a byte, and its scales: symmetric, with the largest element at -8."""
    packed, scales = [], []
    for rows in weight.split(256):
        blocks = rows.float().unflatten(1, (-1, BLOCK))
        low, high = blocks.aminmax(dim=2, keepdim=True)
        scale = torch.where(high > -low, high, low) / -8
        numbers = (blocks / scale).round_().add_(8).clamp_(0, 15).to(torch.uint8)
        packed.append(numbers[..., ::2] | numbers[..., 1::2] << 4)
        scales.append(scale[..., 0])
    return torch.cat(packed).numpy(), torch.cat(scales).numpy()


class Writer:
    """Draws each weight, and puts it in both the current shard and the graph's data file."""

    def __init__(self, config, folder, data):
        self.config, self.folder, self.data = config, folder, data
        self.nodes, self.initializers = [], []
        self.shard, self.shard_of = {}, {}
        self.generator = torch.Generator().manual_seed(0)

    def end_shard(self, name):
        save_file(self.shard, self.folder / f"{name}.safetensors", metadata={"format": "pt"})
        self.shard_of |= dict.fromkeys(self.shard, f"{name}.safetensors")
        self.shard = {}

    def drawn(self, module, *shape, mean=0.0):
        weight = torch.empty(shape).normal_(mean, 0.02, generator=self.generator).bfloat16()
        self.shard[f"{module}.weight"] = weight
        return weight

    def stored(self, name, array):
        tensor = TensorProto(name=name, dims=array.shape, data_location=TensorProto.EXTERNAL)
        tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        offset = self.data.seek(-(-self.data.tell() // PAGE) * PAGE)
        place = {"location": "model.onnx.data", "offset": offset, "length": self.data.write(array.data)}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self.initializers.append(tensor)
        return name

    def node(self, module, op, inputs, outputs=None, **attributes):
        name = f"/{module.replace('.', '/')}/{op}"
        outputs = outputs or [f"{name}/output_0"]
        self.nodes.append(helper.make_node(op, inputs, outputs, name, **attributes))
        return outputs[0]

    def linear(self, module, x, rows, columns, outputs=None):
        packed, scales = quantized(self.drawn(module, rows, columns))
        operands = [x, self.stored(f"{module}.weight_Q4", packed), self.stored(f"{module}.scales", scales)]
        settings = {"N": rows, "K": columns, "bits": 4, "block_size": BLOCK, "accuracy_level": 4}
        return self.node(module, "MatMulNBits", operands, outputs, domain="com.microsoft", **settings)

    def norm(self, module, stream, update):
        """Return the normalized stream, and the stream with its update."""
        weight = self.drawn(module, self.config.hidden_size, mean=1.0)
        gain = self.stored(f"{module}.weight", weight.float().numpy())
        epsilon = self.config.rms_norm_eps
        if update is None:
            op = "SimplifiedLayerNormalization"
            return self.node(module, op, [stream, gain], epsilon=epsilon, axis=-1), stream
        outputs = [f"{module}/output_0", "", "", f"{module}/output_3"]
        op = "SkipSimplifiedLayerNormalization"
        self.node(module, op, [stream, update, gain], outputs, domain="com.microsoft", epsilon=epsilon)
        return outputs[0], outputs[3]

    def attention(self, module, x, number):
        config = self.config
        hidden, narrow = config.hidden_size, config.num_key_value_heads * config.head_dim
        operands = [
            self.linear(f"{module}.q_proj", x, hidden, hidden),
            self.linear(f"{module}.k_proj", x, narrow, hidden),
            self.linear(f"{module}.v_proj", x, narrow, hidden),
            *(f"past_key_values.{number}.key", f"past_key_values.{number}.value"),
            *("last_positions", "total_length", "cos_cache", "sin_cache"),
        ]
        outputs = [f"{module}/output_0", f"present.{number}.key", f"present.{number}.value"]
        heads = {"num_heads": config.num_attention_heads, "kv_num_heads": config.num_key_value_heads}
        self.node(
            module, "GroupQueryAttention", operands, outputs, domain="com.microsoft", do_rotary=1, **heads
        )
        return self.linear(f"{module}.o_proj", outputs[0], hidden, hidden)

    def mlp(self, module, x):
        hidden, wide = self.config.hidden_size, self.config.intermediate_size
        gate = self.linear(f"{module}.gate_proj", x, wide, hidden)
        up = self.linear(f"{module}.up_proj", x, wide, hidden)
        active = self.node(
            f"{module}.act_fn", "Mul", [gate, self.node(f"{module}.act_fn", "Sigmoid", [gate])]
        )
        return self.linear(f"{module}.down_proj", self.node(module, "Mul", [active, up]), hidden, wide)

    def positions(self):
        """Add the rotary tables, and the lengths that each attention reads from the mask."""
        dimensions = self.config.head_dim
        frequencies = 1 / self.config.rope_parameters["rope_theta"] ** (
            torch.arange(0, dimensions, 2) / dimensions
        )
        angles = torch.outer(torch.arange(POSITIONS).float(), frequencies)
        self.stored("cos_cache", angles.cos().numpy())
        self.stored("sin_cache", angles.sin().numpy())
        one = self.node("mask.one", "Constant", [], value_ints=[1])
        lengths = self.node("mask", "ReduceSum", ["attention_mask", one], keepdims=0)
        last = self.node("mask", "Sub", [lengths, one])
        self.node("mask.last", "Cast", [last], ["last_positions"], to=TensorProto.INT32)
        axis = self.node("mask.axis", "Constant", [], value_int=1)
        total = self.node("mask", "Gather", [self.node("mask", "Shape", ["attention_mask"]), axis])
        self.node("mask.total", "Cast", [total], ["total_length"], to=TensorProto.INT32)

    def all_layers(self):
        config = self.config
        self.positions()
        table = self.drawn("model.embed_tokens", config.vocab_size, config.hidden_size)
        table_name = self.stored("model.embed_tokens.weight", table.float().numpy())
        stream, update = self.node("model.embed_tokens", "Gather", [table_name, "input_ids"]), None
        self.end_shard("embeddings")
        for number in range(config.num_hidden_layers):
            layer = f"model.layers.{number}"
            x, stream = self.norm(f"{layer}.input_layernorm", stream, update)
            update = self.attention(f"{layer}.self_attn", x, number)
            x, stream = self.norm(f"{layer}.post_attention_layernorm", stream, update)
            update = self.mlp(f"{layer}.mlp", x)
            self.end_shard(f"layer-{number}")
        x, _ = self.norm("model.norm", stream, update)
        self.linear("lm_head", x, config.vocab_size, config.hidden_size, ["logits"])
        self.end_shard("head")


def ports_of(config):
    def port(name, dtype, *shape):
        return helper.make_tensor_value_info(name, dtype, ["batch_size", *shape])

    inputs = [
        port("input_ids", TensorProto.INT64, "sequence_length"),
        port("attention_mask", TensorProto.INT64, "total_sequence_length"),
    ]
    outputs = [port("logits", TensorProto.FLOAT, "sequence_length", config.vocab_size)]
    heads, width = config.num_key_value_heads, config.head_dim
    for number in range(config.num_hidden_layers):
        for part in (f"{number}.key", f"{number}.value"):
            inputs.append(
                port(f"past_key_values.{part}", TensorProto.FLOAT, heads, "past_sequence_length", width)
            )
            outputs.append(port(f"present.{part}", TensorProto.FLOAT, heads, "total_sequence_length", width))
    return inputs, outputs


def write(config, folder):
    """Write `checkpoint/` and `int4/model.onnx` in a folder."""
    checkpoint, deployed = Path(folder, "checkpoint"), Path(folder, "int4")
    config.save_pretrained(checkpoint)
    deployed.mkdir(exist_ok=True)
    with (deployed / "model.onnx.data").open("wb") as data:
        writer = Writer(config, checkpoint, data)
        writer.all_layers()
    index = {"metadata": {}, "weight_map": writer.shard_of}
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps(index))
    graph = helper.make_graph(writer.nodes, "llama", *ports_of(config), writer.initializers)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), deployed / "model.onnx")


def with_fault(path, kind, layer):
    """Write a faulty graph beside a sound one, whose data file it shares. Returns it, and the culprit."""
    model = onnx.load(path, load_external_data=False)
    if kind == "scales":
        module = f"model.layers.{layer}.mlp.down_proj"
        scales = next(tensor for tensor in model.graph.initializer if tensor.name == f"{module}.scales")
        wrong = onnx.numpy_helper.to_array(scales, str(path.parent)) * np.float32(1.1)
        scales.CopyFrom(onnx.numpy_helper.from_array(wrong, scales.name))
    else:
        module = f"model.layers.{layer}.mlp.act_fn"
        sigmoid = next(
            node for node in model.graph.node if node.name == f"/{module.replace('.', '/')}/Sigmoid"
        )
        sigmoid.op_type = "HardSigmoid"
    faulty = path.with_name(f"{kind}.onnx")
    faulty.write_bytes(model.SerializeToString())
    return faulty, module
