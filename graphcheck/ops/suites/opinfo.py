"""Cases from torch's OpInfo database."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from graphcheck.loading import guard
from graphcheck.ops import unspecified
from graphcheck.ops.call import Builder, OpCall
from graphcheck.ops.model import PLAIN, Group
from graphcheck.ops.suites import random_ops, variants
from graphcheck.tensors.convert import dtype_name

T = TypeVar("T")

# What most vision and language models are made of.
_CORE_TORCH = """abs add addmm amax argmax bmm cat clamp cos cumsum div.no_rounding_mode eq erf exp expand
flatten gather gt index_select log log_softmax masked_fill matmul maximum mean mul neg permute pow reshape
rsqrt sigmoid sin slice softmax split sqrt squeeze stack sub sum tanh topk transpose tril unsqueeze where"""
_CORE_FUNCTIONAL = """adaptive_avg_pool2d avg_pool2d batch_norm conv1d conv2d conv_transpose2d embedding gelu
group_norm hardswish interpolate.bilinear interpolate.nearest layer_norm leaky_relu linear max_pool2d
pad.constant relu scaled_dot_product_attention silu"""
CORE = (*_CORE_TORCH.split(), *(f"nn.functional.{name}" for name in _CORE_FUNCTIONAL.split()))
_USUAL_DTYPES = ("float32", "int64", "bool", "complex64")
_OPINFO_SEED = 42  # that its own wrapper sets


@functools.cache
def database() -> dict[str, Any]:
    """Return the OpInfos by full name. The import takes seconds."""
    from torch.testing._internal import common_methods_invocations as invocations

    seeded_on_all_devices = invocations.wrapper_set_seed

    def seeded(op: Any, *args: Any, **kwargs: Any) -> Any:
        """OpInfo's own seeding, of attention and dropout among others, would start the device under test."""
        if torch.compiler.is_exporting():
            return seeded_on_all_devices(op, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling():  # any seeding would break the graph
            return op(*args, **kwargs)
        with guard.seeded(_OPINFO_SEED):
            return op(*args, **kwargs)

    invocations.wrapper_set_seed = seeded
    return {op.full_name: op for op in invocations.op_db}


def dtypes_of(name: str) -> set[str]:
    """Return the dtypes in which torch runs an operator on the CPU."""
    return {dtype_name(dtype) for dtype in database()[name].supported_dtypes("cpu")}


def usual_dtype(name: str) -> str:
    """Return float32, or for an operator that lacks it, a dtype that it has."""
    return next((dtype for dtype in _USUAL_DTYPES if dtype in dtypes_of(name)), "float32")


def calls(group: Group, seed: int) -> list[Builder]:
    """List a group's cases; its recipe is the most samples to take."""
    return builders(group.name, group.dtype, group.variant, seed, group.recipe)


def builders(name: str, dtype: str, variant: str, seed: int, most: int | None) -> list[Builder]:
    """List the samples to which a variant applies, and after them a random operator's large draws."""
    op = database()[name]
    if dtype not in dtypes_of(name) or not _has(op, getattr(torch, dtype), variant):
        return []
    found = [
        builder
        for sample in _samples(op, getattr(torch, dtype), variant == "backward", seed)
        if (builder := _builder(op, sample, variant))
    ]
    return spread(found, most) + random_ops.builders(name, dtype, variant)


def spread(items: Sequence[T], most: int | None) -> list[T]:
    """Take at most so many items from all over. A fixed stride would alias with the samples' loops."""
    golden = (5**0.5 - 1) / 2
    chosen = sorted(range(len(items)), key=lambda at: at * golden % 1)[:most]
    return [items[at] for at in sorted(chosen)]


def _has(op: Any, dtype: torch.dtype, variant: str) -> bool:
    if variant == "backward":
        differentiable = dtype.is_floating_point or dtype.is_complex
        return differentiable and op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    return {"inplace": op.inplace_variant is not None, "out": op.supports_out}.get(variant, True)


def _samples(op: Any, dtype: torch.dtype, requires_grad: bool, seed: int) -> list[Any]:
    """`sample_inputs` wraps this function for torch's own tests, and reads the source of the whole stack."""
    with guard.seeded(seed), warnings.catch_warnings(action="ignore"):
        return list(op.sample_inputs_func(op, "cpu", dtype, requires_grad))


def _builder(op: Any, sample: Any, variant: str) -> Builder | None:
    rule = unspecified.rule_for(op.name)
    call = OpCall(op.name, op.op, (sample.input, *sample.args), sample.kwargs, rule=rule)
    if variant == "inplace":
        fits = isinstance(sample.input, torch.Tensor) and not sample.broadcasts_input
        return functools.partial(variants.in_place, call, op.inplace_variant) if fits else None
    if variant == "out":
        return functools.partial(variants.into_out, call)
    if variant == "channels_last":
        return call.channels_last if call.has_channels() else None
    if variant == "backward":
        wanted = [tensor.requires_grad for tensor in call.tensors()]
        return functools.partial(variants.backward, call, wanted) if any(wanted) else None
    assert variant == PLAIN
    return lambda: call
