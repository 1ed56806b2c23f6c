"""Shrinks any config of transformers, going by the names of its keys.

The result has two layers and a small vocabulary. It need not be a valid config: `building` tries the boldest
shrinking first, and falls back to milder ones.
"""

from __future__ import annotations

import re
from typing import Any

Config = dict[str, Any]

_LAYERS = 2  # so that there are look-alike blocks to confuse
_WIDTH = 64
_WIDE = 512  # a hidden size from here up is narrowed, even if it is not the model's width
_VOCABULARY = 256
PLAIN_TOKENS = 200  # the ids below this; special ones are moved into the rest of the vocabulary
_IMAGE_SIZE = 64
_PATCHES_A_SIDE = 4
_LARGE_PATCH = 8  # from here up, the patches decide the image's size
_MAMBA_HEADS = 8  # of 16 channels each, which makes twice the width

_DEPTH_KEY = re.compile(
    r"(^|_)(num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers|depth|num_blocks)$"
)
_WIDTH_KEY = re.compile(r"^(hidden_size|d_model|n_embd|embed_dim|dim|emb_dim|hidden_dim)$")
_SIZE_KEY = re.compile(r"size$|dim$|width$|channels$|d_model|n_embd")
_TOKEN_KEY = re.compile(r"token_(id|index)$|^(pad|bos|eos|unk|mask)_index$")
_PER_LAYER_ENDINGS = ("types", "type", "layers", "theta", "pattern", "window")

# The most that a key may hold. The first pattern that fits it counts.
_CAPS = {
    r"(intermediate_size|ffn_dim|d_ff|n_inner|d_inner|mlp_dim)(_mlp)?$": 96,
    r"(ffn_hidden_size|dim_feedforward|ff_dim)(_mlp)?$": 96,
    r"(^|_)(num_key_value_heads|num_kv_heads|linear_num_key_heads)$": 2,
    r"(attention_heads|num_heads|n_heads?|linear_num_value_heads)$": 4,
    r"(head_dim|d_kv|d_head|dim_head|kv_channels|head_size|query_pre_attn_scalar)$": 16,
    r"^(rotary_dim|chunk_size|mamba_chunk_size|state_size|mamba_d_state|ssm_state_size|sliding_window)$": 8,
    r"(lora_rank|projection_dim)$": 32,
    r"(num_experts|num_local_experts|n_routed_experts)$": 4,
    r"^(num_experts_per_tok|moe_topk|moe_k|top_k_experts)$": 2,
    r"^(n_group|topk_group|first_k_dense_replace|n_groups|mamba_n_groups)$": 1,
    r"^(num_kv_shared_layers|num_mtp_layers|num_nextn_predict_layers)$": 0,
    r"^(num_queries|num_conv_pos_embeddings)$": 16,
    r"^(max_position_embeddings|n_positions)$": 512,
    r"^max_source_positions$": 32,
    r"vocab_size": _VOCABULARY,
}
_CAPPED_AT_ANY_WIDTH = re.compile(r"experts|vocab|num_queries|positions|n_group|topk|moe_k")


def shrunk(config: Config, *, narrow: bool, small_images: bool) -> Config:
    """Return a smaller config, with each of its sub-configs shrunk alike.

    Args:
        config: As `to_dict` gives it.
        narrow: Also lower the width, and what goes with it. A model in stages keeps its widths.
        small_images: Also lower the size of its images.
    """
    new = dict(config)
    for key, value in config.items():
        if isinstance(value, dict) and "model_type" in value:
            new[key] = shrunk(value, narrow=narrow, small_images=small_images)

    narrow = narrow and not _has_stages(config)
    numbers = _whole_numbers(config)
    for key in numbers:
        new[key] = _smaller_number(config, key, narrow)
    for key, value in config.items():
        if isinstance(value, list | tuple) and value:
            new[key] = _smaller_list(config, key, narrow)
    if narrow:
        _fit_heads_to_width(new, numbers)
    if small_images and "image_size" in numbers:
        new["image_size"] = min(config["image_size"], _small_image_size(config))
    _fill_blanks(new)
    for key in ("use_cache", "use_mamba_kernels"):
        if key in new:
            new[key] = False
    return new


def _whole_numbers(config: Config) -> dict[str, int]:
    return {key: value for key, value in config.items() if type(value) is int}  # a bool is none


def _has_stages(config: Config) -> bool:
    """Return whether the model has a depth or a width for each stage, as a convolutional backbone does."""
    return any(isinstance(config.get(key), list | tuple) for key in ("depths", "hidden_sizes"))


def _is_depth(config: Config, key: str) -> bool:
    return bool(_DEPTH_KEY.search(key)) and not _has_stages(config)


def _tapped_layers(config: Config) -> int:
    """Return how many layers a head reads from, or 0 if it is not several."""
    counts = [len(value) for key, value in config.items() if key.endswith("out_indices") and value]
    return max((count for count in counts if count > 1), default=0)


def _token_in_vocabulary(token: int) -> int:
    if token < PLAIN_TOKENS:
        return token
    return PLAIN_TOKENS + token % (_VOCABULARY - PLAIN_TOKENS)


def _smaller_number(config: Config, key: str, narrow: bool) -> int:
    value = config[key]
    if _is_depth(config, key):
        return min(value, max(_LAYERS, _tapped_layers(config) + 1))
    if _TOKEN_KEY.search(key):
        return _token_in_vocabulary(value)

    cap = next((cap for pattern, cap in _CAPS.items() if re.search(pattern, key)), None)
    if cap is not None and (narrow or _CAPPED_AT_ANY_WIDTH.search(key)):
        return min(value, cap)

    if narrow and _SIZE_KEY.search(key) and "image" not in key:
        widths = [size for name, size in _whole_numbers(config).items() if _WIDTH_KEY.match(name)]
        is_the_width = bool(widths) and value == widths[0]
        if is_the_width or ("hidden" in key and value >= _WIDE):
            return _WIDTH
    return value


def _smaller_list(config: Config, key: str, narrow: bool) -> list[Any]:
    values = config[key]
    first = values[0]
    if key == "depths":
        return [min(first, _LAYERS)] + [min(depth, 1) for depth in values[1:]]
    if key.endswith("token_id"):
        return [_token_in_vocabulary(token) for token in values]
    if narrow and key in ("conv_dim", "tdnn_dim"):
        return [_WIDTH // 2] * len(values)

    depths = [depth for name, depth in _whole_numbers(config).items() if _is_depth(config, name)]
    cut_depths = [depth for depth in depths if depth > _LAYERS]
    if cut_depths and key.endswith(("out_indices", "out_features")):
        layers = list(range(1, _tapped_layers(config) + 1)) or [_LAYERS]
        if isinstance(first, str):
            return [f"stage{layer}" for layer in layers]
        return layers
    if len(values) in cut_depths and key.endswith(_PER_LAYER_ENDINGS):
        other_kind = next((value for value in values if value != first), first)
        return [first, other_kind]
    return values


def _fit_heads_to_width(new: Config, old_numbers: dict[str, int]) -> None:
    """Restore the equations between sizes that capping each key alone has broken."""
    heads = old_numbers.get("num_attention_heads")
    if heads is not None and old_numbers.get("num_key_value_heads") == heads:
        new["num_key_value_heads"] = new["num_attention_heads"]
    if "qk_rope_head_dim" in old_numbers:
        new.pop("qk_head_dim", None)  # the config derives it
    if "mamba_n_heads" in old_numbers:
        new["mamba_n_heads"] = _MAMBA_HEADS
        if "mamba_d_ssm" in old_numbers:
            new["mamba_d_ssm"] = 2 * _WIDTH
    if {"expand", "num_heads", "state_size"} <= old_numbers.keys():
        new["num_heads"] = _MAMBA_HEADS
    rope = new.get("rope_parameters")
    if isinstance(rope, dict) and "mrope_section" in rope:
        new["rope_parameters"] = rope | {"mrope_section": [2, 3, 3]}  # half of a head's 16 channels


def _small_image_size(config: Config) -> int:
    patch = _whole_numbers(config).get("patch_size", 0)
    if patch >= _LARGE_PATCH and not _has_stages(config):
        return _PATCHES_A_SIDE * patch
    return _IMAGE_SIZE


def _fill_blanks(new: Config) -> None:
    """Set what a default config leaves to its user."""
    if "vocab_size" in new and new["vocab_size"] is None:
        new["vocab_size"] = 32
    if "prediction_length" in new and new["prediction_length"] is None:
        new.update(prediction_length=8, context_length=16, num_time_features=1)
        new.pop("feature_size", None)  # the config derives it
