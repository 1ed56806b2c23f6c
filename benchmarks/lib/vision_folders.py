"""Tiny vision-language models, in the folders of transformers.js and of onnxruntime-genai.

The decoders are by genai's own builder, but for those of PaliGemma, Qwen2-VL and Gemma 3, which are traced.
 Nothing here imports
graphcheck. Tests and `benchmarks/vision` share these.
"""

import contextlib
import io
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import onnx
import tokenizers
import torch
import transformers as tf
from onnx import numpy_helper
from PIL import Image

WORDS = "describe this picture the ferry left harbour at dawn what is in it user assistant . , ? :"
SPECIAL = {
    "image_token": "<image>",
    "video_token": "<video>",
    "boi_token": "<boi>",
    "eoi_token": "<eoi>",
}
TEMPLATE = (  # as most of these models have it, for a list of parts only
    "{% for turn in messages %}{{ turn.role }} : {% for part in turn.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %} assistant :{% endif %}"
)
PATCH, SIDE = 4, 16
TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 80,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "pad_token_id": 3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
SQUARE = TOWER | {"image_size": SIDE, "patch_size": PATCH}
SIZE = {"height": SIDE, "width": SIDE}
IMAGE = 4  # its token


def tokenizer():
    first = ["<unk>", "<s>", "</s>", "<pad>", *SPECIAL.values(), "<fake_token_around_image>", "<global-img>"]
    words = {word: number for number, word in enumerate([*first, *WORDS.split()])}
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<unk>"))
    plain.normalizer = tokenizers.normalizers.Lowercase()
    plain.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    plain.add_special_tokens(first)
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=plain, extra_special_tokens=SPECIAL, **roles)


def _llava():
    config = tf.LlavaConfig(
        vision_config=tf.CLIPVisionConfig(**SQUARE | {"num_hidden_layers": 3}),
        text_config=tf.LlamaConfig(**TEXT),
        image_token_index=IMAGE,
    )
    images = tf.CLIPImageProcessor(size={"shortest_edge": SIDE}, crop_size=SIZE)
    return config, tf.LlavaProcessor(images, tokenizer(), PATCH, "default", num_additional_image_tokens=1)


def _idefics3():
    config = tf.Idefics3Config(
        vision_config=SQUARE, text_config=tf.LlamaConfig(**TEXT), image_token_id=IMAGE, pad_token_id=3
    )
    images = tf.Idefics3ImageProcessor(size={"longest_edge": 2 * SIDE}, max_image_size={"longest_edge": SIDE})
    return config, tf.Idefics3Processor(images, tokenizer(), image_seq_len=4)


def _gemma3():
    text = TEXT | {"query_pre_attn_scalar": 16, "layer_types": ["full_attention"] * 2}
    config = tf.Gemma3Config(
        vision_config=SQUARE | {"vision_use_head": False},
        text_config=text,
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
        boi_token_index=6,
        eoi_token_index=7,
    )
    return config, tf.Gemma3Processor(tf.Gemma3ImageProcessor(size=SIZE), tokenizer(), image_seq_length=4)


def _paligemma():
    config = tf.PaliGemmaConfig(
        vision_config=SQUARE | {"vision_use_head": False},
        text_config=TEXT,
        image_token_index=IMAGE,
        vocab_size=80,
        projection_dim=64,
        hidden_size=64,
    )
    images = tf.SiglipImageProcessor(size=SIZE)
    images.image_seq_length = (SIDE // PATCH) ** 2
    return config, tf.PaliGemmaProcessor(images, tokenizer())


def _qwen(kind, processor, tower, text=None, **rotary):
    def make():
        rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]} | rotary
        config = getattr(tf, f"{kind}Config")(
            vision_config={"depth": 2, "num_heads": 2, "patch_size": PATCH} | tower,
            text_config=TEXT | {"rope_parameters": rope} | (text or {}),
            image_token_id=IMAGE,
            video_token_id=5,
            vision_start_token_id=6,
            vision_end_token_id=7,
        )
        size = {"shortest_edge": SIDE**2, "longest_edge": 6 * SIDE**2}
        images = tf.Qwen2VLImageProcessor(patch_size=PATCH, size=size)
        videos = tf.Qwen3VLVideoProcessor() if "Qwen3" in processor else tf.Qwen2VLVideoProcessor()
        return config, getattr(tf, f"{processor}Processor")(images, tokenizer(), videos)

    return make


def _lfm2():
    text = TEXT | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    config = tf.Lfm2VlConfig(
        vision_config=TOWER | {"patch_size": PATCH, "num_patches": 16, "vision_use_head": False},
        text_config=text,
        image_token_id=IMAGE,
        projector_hidden_size=48,
    )
    images = tf.Lfm2VlImageProcessor(
        encoder_patch_size=PATCH, tile_size=4 * SIDE, min_image_tokens=4, max_image_tokens=96
    )
    return config, tf.Lfm2VlProcessor(images, tokenizer())


_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_QWEN3_5_TEXT = {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{part}_head_dim": 16 for part in ("key", "value")},
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
}
FAMILIES = {
    "llava": _llava,
    "idefics3": _idefics3,
    "gemma3": _gemma3,
    "paligemma": _paligemma,
    "qwen2_vl": _qwen("Qwen2VL", "Qwen2VL", {"embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2}),
    "qwen2_5_vl": _qwen(
        "Qwen2_5_VL", "Qwen2_5_VL", _QWEN_TOWER | {"window_size": SIDE, "fullatt_block_indexes": [1]}
    ),
    "qwen3_vl": _qwen(
        "Qwen3VL", "Qwen3VL", _QWEN3_TOWER | {"deepstack_visual_indexes": [0]}, mrope_interleaved=True
    ),
    "qwen3_5": _qwen(
        "Qwen3_5", "Qwen3VL", _QWEN3_TOWER, _QWEN3_5_TEXT, mrope_interleaved=True, partial_rotary_factor=1.0
    ),
    "lfm2_vl": _lfm2,
}


def saved(family: str, folder: Path) -> Path:
    """Save a random model with its processor."""
    torch.manual_seed(0)
    config, processor = FAMILIES[family]()
    model = tf.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():  # some start as zeros, or so small that attention prefers nothing
        for name, weight in model.named_parameters():
            if weight.dim() > 1 and "language_model" not in name and "text_model" not in name:
                weight.normal_(0, weight[0].numel() ** -0.5)
    model.save_pretrained(folder)
    processor.chat_template = TEMPLATE.replace("PLACEHOLDER", str(processor.image_token))
    processor.save_pretrained(folder)
    return folder


def picture(width=24 * PATCH, height=16 * PATCH, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


class _Function(torch.nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.forward = model, function


def _export(model, function, inputs, outputs, axes, path):
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        how = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": axes}
        module = _Function(model, function).eval()
        torch.onnx.export(module, tuple(inputs.values()), path, dynamo=False, opset_version=18, **how)


def _vision(model, processor, path):
    """Export the tower and its projector. A grid of patches is traced as a constant, so its size is fixed."""
    inputs = processor(images=[picture()], text=str(processor.image_token), return_tensors="pt")
    inputs = {name: value for name, value in inputs.items() if name.startswith(("pixel", "image_g", "spat"))}
    takes_squares = inputs["pixel_values"].dim() >= 4
    if takes_squares:
        inputs.pop("pixel_attention_mask", None)
    described = {name: inputs.pop(name) for name in list(inputs) if name != "pixel_values"}

    def features(pixels):
        if pixels.dim() == 5:  # Idefics3's own code looks for blank tiles, which no trace can follow
            tower = model.model.vision_model
            patches = tower.embeddings.patch_embedding(pixels.flatten(0, 1)).flatten(2).transpose(1, 2)
            tiles = tower.encoder(patches + tower.embeddings.position_embedding.weight).last_hidden_state
            return model.model.connector(tower.post_layernorm(tiles))
        made = model.model.get_image_features(pixels, **described).pooler_output
        return made if isinstance(made, torch.Tensor) else torch.cat(list(made))

    axes = {"pixel_values": {1: "tiles"}} if inputs["pixel_values"].dim() == 5 else {}
    _export(model, features, inputs, ["image_features"], axes, path)


def _embedding(model, path, *, merges):
    table = model.get_input_embeddings()
    inputs = {"input_ids": torch.tensor([[1, IMAGE, IMAGE, 12]])}
    axes = {"input_ids": {0: "batch", 1: "length"}, "image_features": {0: "picture_tokens"}}

    def embed(ids, features=None):
        embeddings = table(ids)
        if features is None:
            return embeddings
        return embeddings.masked_scatter((ids == IMAGE)[..., None].expand_as(embeddings), features)

    if merges:
        inputs["image_features"] = torch.randn(2, TEXT["hidden_size"])
    _export(model, embed, inputs, ["inputs_embeds"], {name: axes[name] for name in inputs}, path)


def _build(source, folder, precision):
    from onnxruntime_genai.models import builder

    given = (None, str(source), str(folder), precision, "cpu", str(folder.parent / "cache"))
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        options = builder.parse_extra_options(*given, ["hf_token=false", "exclude_embeds=true"])
        builder.create_model(*given, **options)


def _decoder(model, source, folder, precision):
    """Write `model.onnx`, and genai's configuration of it."""
    text = model.config.get_text_config()
    if text.model_type == "llama":  # the builder knows the language model, and not what holds it
        alone = tf.LlamaForCausalLM(text)
        alone.model, alone.lm_head = model.get_decoder(), model.lm_head
        source = folder.parent / f"{folder.name}-text"
        alone.save_pretrained(source)
        tokenizer().save_pretrained(source)
    if text.model_type in ("gemma", "gemma3_text", "qwen2_vl_text"):
        _traced_decoder(model, folder)
    else:
        _build(source, folder, precision)


def _traced_decoder(model, folder):
    """Export the language model. PaliGemma's prompt sees all of itself, and Qwen's positions have rank 3."""
    is_causal = model.config.model_type != "paligemma"
    slots = [f"{layer}.{part}" for layer in range(TEXT["num_hidden_layers"]) for part in ("key", "value")]
    past = {f"past_key_values.{slot}": torch.randn(1, 2, 3, 16) for slot in slots}
    positions = (
        torch.arange(3, 8).expand(3, 1, 5) if "qwen" in model.config.model_type else torch.arange(3, 8)[None]
    )
    inputs = {"inputs_embeds": torch.randn(1, 5, 64), "position_ids": positions, **past}

    def decode(embeddings, positions, *tensors):
        cache = tf.DynamicCache()
        for number, (key, value) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            cache.update(key, value, number)
            cache.layers[number].keys, cache.layers[number].values = key, value
        places = torch.arange(tensors[0].shape[2] + embeddings.shape[1])
        is_later = places[None] > places[tensors[0].shape[2] :, None]
        mask = (is_later * (-1e9 if is_causal else 0.0))[None, None]
        hidden = model.get_decoder()(
            inputs_embeds=embeddings, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True
        )[0]
        return model.lm_head(hidden), *(t for layer in cache.layers for t in (layer.keys, layer.values))

    axes = {name: {2: "past_length"} for name in past}
    axes |= {"inputs_embeds": {1: "length"}, "position_ids": {positions.dim() - 1: "length"}}
    folder.mkdir()
    _export(model, decode, inputs, ["logits", *(f"present.{s}" for s in slots)], axes, folder / "model.onnx")
    (folder / "genai_config.json").write_text(json.dumps({"model": {"decoder": {"filename": "model.onnx"}}}))


def deployed(source: Path, folder: Path, precision: str = "fp32") -> tuple[Path, Path]:
    """Write a saved model as transformers.js has it, and as genai does. `precision` is the decoder's."""
    model = tf.AutoModelForImageTextToText.from_pretrained(source, attn_implementation="eager")
    genai, web = folder / "genai", folder / "web" / "onnx"
    web.mkdir(parents=True)
    _decoder(model, source, genai, precision)
    _vision(model, tf.AutoProcessor.from_pretrained(source), genai / "vision.onnx")
    _embedding(model, genai / "embedding.onnx", merges=True)
    config = json.loads((genai / "genai_config.json").read_text())
    config["model"] |= {role: {"filename": f"{role}.onnx"} for role in ("vision", "embedding")}
    (genai / "genai_config.json").write_text(json.dumps(config))

    onnx.save(onnx.load(genai / "model.onnx"), web / "decoder_model_merged.onnx")
    shutil.copy(genai / "vision.onnx", web / "vision_encoder.onnx")
    _embedding(model, web / "embed_tokens.onnx", merges=False)
    return web.parent, genai


def with_weight_scaled(file: Path, weight: torch.Tensor, factor: float = 1.1) -> None:
    """Scale the initializer that holds one of the model's weights, however it is named or transposed."""
    model, wanted = onnx.load(file), weight.detach().numpy()
    for tensor in model.graph.initializer:
        array = numpy_helper.to_array(tensor)
        if any(np.array_equal(array, form) for form in (wanted, wanted.T)):
            tensor.CopyFrom(numpy_helper.from_array(array * np.float32(factor), tensor.name))
            onnx.save(model, file)
            return
    raise LookupError(f"{file} does not hold that weight")


def with_input_changed(file: Path, name: str, op: str, *constants, **attributes) -> None:
    """Put a node between one of a graph's inputs and all that reads it."""
    model = onnx.load(file)
    for node in model.graph.node:
        node.input[:] = ["planted" if each == name else each for each in node.input]
    operands = [
        numpy_helper.from_array(np.asarray(value), f"planted{n}") for n, value in enumerate(constants)
    ]
    model.graph.initializer.extend(operands)
    inputs = [name, *(operand.name for operand in operands)]
    model.graph.node.insert(0, onnx.helper.make_node(op, inputs, ["planted"], "planted", **attributes))
    onnx.save(model, file)
