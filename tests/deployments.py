"""Tiny models in the file layouts of onnxruntime-genai, by its own builder, and of optimum."""

import contextlib
import inspect
import io
import warnings

import onnx
import tokenizers
import torch
import transformers
from onnx import TensorProto, helper

WORDS = "the ferry left harbour at dawn and reached island by noon it rained all day"
PROMPT = "the ferry left the harbour at dawn"


def llama(folder, kind="Llama", **settings):
    """Save a model with its tokenizer. Large weights give attention something to prefer."""
    torch.manual_seed(0)
    # genai's builder takes any Linear with the vocabulary's width for the head, so the sizes differ.
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "vocab_size": 80}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
    config = getattr(transformers, f"{kind}Config")(**sizes | heads | settings, initializer_range=0.15)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = {word: number for number, word in enumerate(["<unk>", "<s>", "</s>", *WORDS.split()])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    return folder


def by_genai(source, folder, precision, *options):
    from onnxruntime_genai.models import builder

    given = (None, str(source), str(folder), precision, "cpu", str(folder.parent / "cache"))
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        builder.create_model(*given, **builder.parse_extra_options(*given, ["hf_token=false", *options]))
    return folder


def whisper(folder):
    torch.manual_seed(0)
    sides = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sides.items()}
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    lengths = {"max_source_positions": 10, "max_target_positions": 12, "num_mel_bins": 8}
    config = transformers.WhisperConfig(
        vocab_size=64, d_model=32, init_std=0.2, begin_suppress_tokens=None, **sizes | tokens | lengths
    )
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    return folder


def _cache_of(tensors):
    cache = transformers.DynamicCache()
    for number, (key, value) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(key, value, number)
        cache.layers[number].keys, cache.layers[number].values = key, value
    return cache


class _Decoder(torch.nn.Module):
    def __init__(self, whole):
        super().__init__()
        self.model, self.proj_out = whole.model, whole.proj_out
        takes = inspect.signature(self.model.decoder.forward).parameters
        self.keyword = "cache" if "cache" in takes else "past_key_values"

    def forward(self, ids, encoded, *past):
        own, cross = ([t for i, t in enumerate(past) if i % 4 // 2 == side] for side in (0, 1))
        cache = transformers.EncoderDecoderCache(_cache_of(own), _cache_of(cross))
        mask = torch.zeros(1, 1, 1, 1) if past else None  # one new token sees every position
        hidden = self.model.decoder(
            ids, mask, encoder_hidden_states=encoded, use_cache=True, **{self.keyword: cache}
        )
        layers = zip(cache.self_attention_cache.layers, cache.cross_attention_cache.layers, strict=True)
        made = (layer for pair in layers for layer in pair[: 1 if past else 2])
        return self.proj_out(hidden[0]), *(t for layer in made for t in (layer.keys, layer.values))


def by_optimum(source, folder):
    """Write the encoder, the decoder and the decoder with past."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(source, attn_implementation="eager")
    parts = [f"{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")]
    slots = [f"{layer}.{part}" for layer in range(model.config.decoder_layers) for part in parts]
    past, present = ([f"{tense}.{slot}" for slot in slots] for tense in ("past_key_values", "present"))
    features, ids, decoder = torch.randn(1, 8, 20), torch.tensor([[1, 2, 3]]), _Decoder(model).eval()
    folder.mkdir()

    def export(name, module, inputs, takes, gives):
        axes = {name: {2: "past_length"} for name in takes if ".decoder." in name}
        axes |= {"input_ids": {1: "length"}} if "input_ids" in takes else {}
        how = {"input_names": takes, "output_names": gives, "dynamic_axes": axes, "opset_version": 17}
        torch.onnx.export(module, inputs, folder / f"{name}.onnx", dynamo=False, **how)

    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        encoded, takes = model.model.encoder(features)[0], ["input_ids", "encoder_hidden_states"]
        export("encoder_model", model.model.encoder, (features,), ["input_features"], ["last_hidden_state"])
        export("decoder_model", decoder, (ids, encoded), takes, ["logits", *present])
        later, gives = (ids[:, :1], encoded, *decoder(ids, encoded)[1:]), present
        gives = ["logits", *(name for name in present if ".decoder." in name)]
        export("decoder_with_past_model", decoder, later, [*takes, *past], gives)
    return folder


def merged(separate, folder):
    """Make one `If` of the two decoders. Its branch with a past leaves the encoder's cache empty."""
    first, later = (onnx.load(separate / f"decoder{role}_model.onnx") for role in ("", "_with_past"))
    ports = {port.name: port for graph in (first.graph, later.graph) for port in graph.input}
    weights, outputs = {}, [helper.make_tensor_value_info(o.name, 1, None) for o in first.graph.output]
    for side, graph in enumerate((first.graph, later.graph)):
        names = {tensor.name: f"{tensor.name}_{side}" for tensor in graph.initializer}
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
        for tensor in graph.initializer:
            tensor.name = names[tensor.name]
            weights[tensor.name] = tensor
    empty = helper.make_tensor("empty", TensorProto.FLOAT, [0, 2, 1, 16], [])
    nothing = [
        helper.make_node("Constant", [], [o.name], value=empty) for o in outputs if ".encoder." in o.name
    ]
    branches = {
        "else_branch": helper.make_graph(first.graph.node, "prompt", [], outputs),
        "then_branch": helper.make_graph([*later.graph.node, *nothing], "past", [], outputs),
    }
    choice = helper.make_node("If", ["use_cache_branch"], [o.name for o in outputs], "if", **branches)
    inputs = [*ports.values(), helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1])]
    first.graph.CopyFrom(helper.make_graph([choice], "merged", inputs, outputs, weights.values()))
    folder.mkdir()
    onnx.save(first, folder / "decoder_model_merged.onnx")
    (folder / "encoder_model.onnx").write_bytes((separate / "encoder_model.onnx").read_bytes())
    return folder
