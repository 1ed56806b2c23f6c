"""Saves a tiny random checkpoint of a family, and has onnxruntime-genai's builder convert it."""

import contextlib
import io
import logging
import shutil
import string
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers

PROMPT = "harbour"  # each letter is a token
WINDOW = len(PROMPT) + 3  # so that the default steps pass its end

# The builder takes any Linear with the vocabulary's width for the head, so no other size is 80.
_SIZES = {
    "vocab_size": 80,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_HEAD = {"head_dim": 16}
_HALF_ROTATED = {"num_attention_heads": 2}  # the kernel rotates 16 columns of a head at least
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_CONVOLVING = {"layer_types": ["conv", "full_attention", "conv"], "conv_L_cache": 3}
_WINDOWED = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
_LINEAR = _HEAD | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_INTO_THE_STREAM = ("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj", "w2.weight")
_FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_FP4_BLOCK, _FP4_EXPONENT, _E8M0_BIAS = 32, -4, 127


@dataclass(frozen=True)
class Family:
    """A class of transformers, without its ending, and what its tiny configuration needs."""

    kind: str
    settings: dict = field(default_factory=dict)
    has_vision: bool = False  # its text model has a configuration of its own


FAMILIES = {
    "llama": Family("Llama"),
    "llama-mha": Family("Llama", {"num_key_value_heads": 4}),
    "mistral": Family("Mistral", {"sliding_window": None}),
    "qwen2": Family("Qwen2"),
    "qwen3": Family("Qwen3", _HEAD),
    "gemma": Family("Gemma", _HEAD),
    "gemma2": Family("Gemma2", _HEAD | _WINDOWED | {"query_pre_attn_scalar": 16}),
    "phi": Family("Phi", _HALF_ROTATED | {"layer_norm_eps": 1e-6}),
    "phi3": Family("Phi3", {"original_max_position_embeddings": 64}),
    "granite": Family(
        "Granite",
        {
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.5,
            "logits_scaling": 2.0,
        },
    ),
    "granite-hybrid": Family(
        "GraniteMoeHybrid",
        {"layer_types": ["attention"] * 3, "num_local_experts": 0, "shared_intermediate_size": 96}
        | {"position_embedding_type": "rope", "attention_multiplier": 0.2},
    ),
    "nemotron": Family("Nemotron", _HALF_ROTATED | {"norm_eps": 1e-6}),
    "smollm3": Family("SmolLM3"),
    "ernie": Family("Ernie4_5", _HEAD),
    "hunyuan": Family("HunYuanDenseV1", _HEAD),
    "lfm2": Family("Lfm2", _CONVOLVING | {"block_auto_adjust_ff_dim": False}),
    "lfm2-moe": Family("Lfm2Moe", _CONVOLVING | _EXPERTS | {"num_dense_layers": 1}),
    "gpt-oss": Family(
        "GptOss",
        _HEAD
        | _WINDOWED
        | {"intermediate_size": 32, "num_local_experts": 8, "num_experts_per_tok": 2}
        | {"max_position_embeddings": 2048}
        | {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 150000.0,
                "factor": 4.0,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "truncate": False,
                "original_max_position_embeddings": 512,
            }
        },
    ),
    "qwen3.5": Family("Qwen3_5", _LINEAR, has_vision=True),
    "qwen3.5-moe": Family(
        "Qwen3_5Moe", _LINEAR | _EXPERTS | {"shared_expert_intermediate_size": 32}, has_vision=True
    ),
}

# The builder writes no correct float32 file of these.
_OTHER_FAMILIES = {
    "mistral-window": Family("Mistral", {"sliding_window": WINDOW}),
    "olmo": Family("Olmo"),
    "phi-default": Family("Phi", _HALF_ROTATED),
    "nemotron-default": Family("Nemotron", _HALF_ROTATED),
}
# Each with its precision, a pattern for the modules that are wrong, and what the builder does.
WRONGLY_BUILT = [
    ("mistral-window", "fp32", "self_attn$", "no window"),
    ("olmo", "fp32", "norm$", "an RMS norm for a layer norm"),
    ("phi-default", "fp32", "norm$", "an epsilon of 1e-6 for 1e-5"),
    ("nemotron-default", "fp32", "norm$", "an epsilon of 1e-6 for 1e-5"),
]


def model_of(family: Family, seed: int = 0) -> transformers.PreTrainedModel:
    """Return a random model in which every weight matters, as in a trained one."""
    torch.manual_seed(seed)
    configure = getattr(transformers, f"{family.kind}Config")
    if family.has_vision:
        config = configure(text_config=_SIZES | family.settings, vision_config=_VISION)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(configure(**_SIZES | family.settings))

    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):  # slow decays, so that a state remembers several tokens
            weight.uniform_(0.05, 0.5).log_()
        elif weight.dim() == 1 or name.endswith("bias"):
            weight += 0.1 * torch.randn_like(weight)
        else:
            weight.normal_(std=0.5 if weight.shape[1] == 1 else 0.1)  # a depthwise kernel has few terms
        if name.endswith(_INTO_THE_STREAM):  # as in a trained model, one block moves the stream only a little
            weight *= 0.5
    return model.eval()


def save(model: transformers.PreTrainedModel, folder: Path) -> Path:
    """Save a model with a tokenizer and a prompt, and return their folder."""
    packed = _experts_in_fp4(model) if model.config.model_type == "gpt_oss" else {}
    model.save_pretrained(folder)
    if packed:
        path = folder / "model.safetensors"
        safetensors.torch.save_file(safetensors.torch.load_file(path) | packed, path, {"format": "pt"})

    # Some families' tokenizers are made anew from the vocabulary, as a BPE.
    tokens = {token: number for number, token in enumerate(["<unk>", "<s>", "</s>", *string.ascii_lowercase])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(tokens, [], unk_token="<unk>"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    (folder / "prompt.txt").write_text(PROMPT)
    return folder


def _experts_in_fp4(model: transformers.PreTrainedModel) -> dict[str, torch.Tensor]:
    """Round GPT-OSS's experts to MXFP4, and return them packed. The builder quantizes only from those."""
    packed = {}
    for name, weight in model.state_dict().items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            continue
        rows = weight.transpose(1, 2)
        codes = (rows[..., None] / 2.0**_FP4_EXPONENT - _FP4_VALUES).abs().argmin(-1)
        rows.copy_(_FP4_VALUES[codes] * 2.0**_FP4_EXPONENT)
        blocks = codes.to(torch.uint8).unflatten(2, (-1, _FP4_BLOCK))
        packed[f"{name}_blocks"] = (blocks[..., ::2] | blocks[..., 1::2] << 4).contiguous()
        packed[f"{name}_scales"] = torch.full(
            blocks.shape[:-1], _E8M0_BIAS + _FP4_EXPONENT, dtype=torch.uint8
        )
    return packed


def convert(source: Path, folder: Path, precision: str, *options: str) -> Path:
    """Return the folder of the builder's file, which is made if it is not there.

    It is for the CPU, unless the precision is followed by another provider, as in "fp16-cuda".
    """
    from onnxruntime_genai.models import builder

    if (folder / "genai_config.json").exists():
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    precision, _, provider = precision.partition("-")
    for chatty in ("onnxruntime.quantization.matmul_nbits_quantizer", "neural_compressor", "onnx_ir"):
        logging.getLogger(chatty).setLevel(logging.CRITICAL)
    given = (None, str(source), str(folder), precision, provider or "cpu", str(folder.parent / "cache"))
    chosen = [
        "hf_token=false",
        "exclude_embeds=false",
        "fuse_qk_norm_gqa=false",
        *options,
    ]  # the CPU lacks that
    quiet = io.StringIO()
    with (
        contextlib.redirect_stdout(quiet),
        contextlib.redirect_stderr(quiet),
        warnings.catch_warnings(action="ignore"),
    ):
        builder.create_model(*given, **builder.parse_extra_options(*given, chosen))
    return folder


def checkpoint(folder: Path, name: str, seed: int = 0) -> Path:
    """Return the folder of a family's checkpoint, which is made if it is not there."""
    path = folder / f"{name}-{seed}" / "checkpoint"
    if not (path / "prompt.txt").exists():
        save(model_of((FAMILIES | _OTHER_FAMILIES)[name], seed), path)
    return path


def built(source: Path, precision: str, *options: str) -> Path:
    """Return the folder of a checkpoint's file, beside the checkpoint."""
    return convert(
        source, source.parent / ",".join([precision, *options]).replace("/", "+"), precision, *options
    )
