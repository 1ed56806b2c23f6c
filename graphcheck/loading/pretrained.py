"""Builds a pretrained model in float32, and finds out which of its weights the checkpoint did not fill."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from graphcheck.loading import guard, mapping
from graphcheck.loading.subject import Unfilled

# The keywords of `from_pretrained` that say where a repository's files are.
_LOCATING = ("revision", "subfolder", "cache_dir", "token", "local_files_only")
_DTYPE_KEYWORDS = ("dtype", "torch_dtype")
_LEARNED_BUFFERS = ("running_mean", "running_var")


def location(arg: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of `--arg` that the config, the tokenizer and the processors need too."""
    return {key: arg[key] for key in _LOCATING if key in arg}


def from_transformers(transformers: Any, name: str, arg: Mapping[str, Any]) -> tuple[Any, Unfilled]:
    """Return the architecture that the config names, and the weights that its checkpoint lacks."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **location(arg))
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    if not hasattr(kind, "from_pretrained"):
        kind = transformers.AutoModel
    model, report = _load(kind, name, arg)

    reasons = dict.fromkeys(report["missing_keys"], "")
    for key, stored, wanted in report["mismatched_keys"]:
        reasons[key] = f"stored as {list(stored)}, not {list(wanted)}"
    state = model.state_dict(keep_vars=True)
    # A class works out some tensors by itself, such as masks and sinusoids, and draws others.
    computed = {key for key in reasons if key in state and not _is_learned(key, state[key])}
    if any(state[key].is_floating_point() for key in computed):
        computed -= _drawn(model, lambda: _load(kind, name, arg)[0])
    weights = {key: reasons[key] for key in state if key in reasons and key not in computed}
    return model, Unfilled(weights, sorted(computed), on_purpose=bool(arg.get("ignore_mismatched_sizes")))


def from_timm(timm: Any, name: str, arg: Mapping[str, Any], with_weights: bool) -> tuple[Any, Unfilled]:
    """Return the model, and the weights that timm made anew to fit it to `--arg` or to a repository's config.

    timm copies a checkpoint into a float32 model, and does not report what it left out.
    """
    keywords = {"pretrained": with_weights, **arg}
    model = timm.create_model(name, **keywords)
    may_be_adapted = keywords["pretrained"] and (arg or ":" in name)
    if not may_be_adapted:
        return model, Unfilled({})
    fresh = _drawn(model, lambda: timm.create_model(name, **keywords))
    config = model.pretrained_cfg
    if getattr(model, "num_classes", None) != config.get("num_classes"):  # a new head may start as zeros
        heads = config.get("classifier") or ()
        for head in [heads] if isinstance(heads, str) else heads:
            fresh |= {f"{head}.weight", f"{head}.bias"}
    return model, Unfilled({key: "" for key in model.state_dict() if key in fresh}, on_purpose=bool(arg))


def _drawn(model: torch.nn.Module, build_again: Callable[[], torch.nn.Module]) -> set[str]:
    """Return the names of the tensors that come out differently when the model is built with another seed."""
    with guard.seeded((torch.initial_seed() + 1) % 2**32):
        other = build_again().state_dict()
    return {key for key, tensor in model.state_dict().items() if not same_values(tensor, other[key])}


def same_values(first: Any, second: Any) -> bool:
    """Say whether two tensors are exactly alike; NaN equals NaN."""
    return first.shape == second.shape and torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def _is_learned(key: str, tensor: torch.Tensor) -> bool:
    return tensor.requires_grad or key.endswith(_LEARNED_BUFFERS)


def _load(kind: Any, name: str, arg: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the model and transformers' report on its weights.

    The model is built in float32, and not widened afterwards: what a class computes while it is built, such
    as Gemma's embedding scale, would stay rounded to the checkpoint's dtype.
    """

    def load(keywords: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        # A misshapen weight is reported like a missing one; transformers' own error does not name it.
        ours = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        with mapping.deferring_casts():
            model, report = kind.from_pretrained(name, trust_remote_code=False, **{**keywords, **ours})
        mapping.widen_if_small(model)
        return model, report

    if any(arg.get(key) is not None for key in _DTYPE_KEYWORDS):
        return load(arg)
    model, report = load({**arg, "dtype": torch.float32})
    config = model.config
    # transformers hands the dtype down one level, and a part below that may be built in its stored one.
    narrow = [part for part in _configs_in(config) if part.dtype not in (None, torch.float32)]
    if narrow:
        del model
        for part in narrow:
            part.dtype = torch.float32
        rest = {key: value for key, value in arg.items() if not hasattr(config, key)}
        model, report = load({**rest, "config": config, "dtype": torch.float32})
    return model.float(), report  # for the few classes that name a dtype in their code


def _configs_in(config: Any) -> Iterator[Any]:
    """Yield the configs of a composite model's parts, at any depth."""
    from transformers import PreTrainedConfig

    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield value
            yield from _configs_in(value)
