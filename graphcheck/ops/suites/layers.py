"""Generated families of network layers."""

from __future__ import annotations

from typing import Any

import torch
from hypothesis import strategies as st
from torch.nn import functional as F

from graphcheck.ops.patterns import Case, pattern, tensors
from graphcheck.ops.suites import drawing as d
from graphcheck.ops.suites.drawing import Draw, between, choice


@pattern
def conv1d(draw: Draw) -> Case:
    return Case(F.conv1d, *d.convolution(draw, 1))


@pattern
def conv2d(draw: Draw) -> Case:
    return Case(F.conv2d, *d.convolution(draw, 2))


@pattern
def conv3d(draw: Draw) -> Case:
    return Case(F.conv3d, *d.convolution(draw, 3))


@pattern
def conv_transpose(draw: Draw) -> Case:
    rank = choice(draw, 1, 2)
    return Case(getattr(F, f"conv_transpose{rank}d"), *d.convolution(draw, rank, transposed=True))


def _pooling(draw: Draw, kind: str, **settings: Any) -> Case:
    rank = between(draw, 1, 3)
    kernel = d.several(draw, rank, 1, 3)
    settings |= {"stride": d.several(draw, rank, 1, 3), "ceil_mode": draw(st.booleans())}
    settings["padding"] = [between(draw, 0, size // 2) for size in kernel]
    dilation = settings.get("dilation", 1)
    x = d.image(draw, [dilation * (size - 1) + 1 for size in kernel])
    return Case(getattr(F, f"{kind}_pool{rank}d"), (x, kernel), settings)


@pattern
def max_pool(draw: Draw) -> Case:
    return _pooling(draw, "max", dilation=between(draw, 1, 2))


@pattern
def avg_pool(draw: Draw) -> Case:
    return _pooling(draw, "avg", count_include_pad=choice(draw, True, False))


@pattern
def adaptive_avg_pool(draw: Draw) -> Case:
    rank = choice(draw, 1, 2)
    function = getattr(F, f"adaptive_avg_pool{rank}d")
    return Case(function, (d.image(draw, [1] * rank), d.several(draw, rank, 1, 3)))


def _epsilon(draw: Draw) -> dict[str, float]:
    return {"eps": choice(draw, 1e-5, 1e-3, 0.1)}


@pattern
def batch_norm(draw: Draw) -> Case:
    x = d.image(draw, [1] * between(draw, 0, 3))
    return Case(F.batch_norm, (x, *d.statistics(draw, x.shape[1])), _epsilon(draw))


@pattern
def layer_norm(draw: Draw) -> Case:
    x = d.any_tensor(draw)
    shape = list(x.shape[-between(draw, 1, x.ndim) :])
    affine = d.maybe_weights(draw, *shape), d.maybe_weights(draw, *shape)
    return Case(F.layer_norm, (x, shape, *affine), _epsilon(draw))


@pattern
def rms_norm(draw: Draw) -> Case:
    x = d.any_tensor(draw)
    return Case(F.rms_norm, (x, [x.shape[-1]], d.maybe_weights(draw, x.shape[-1])), _epsilon(draw))


@pattern
def group_norm(draw: Draw) -> Case:
    groups = between(draw, 1, 4)
    x = d.image(draw, [2] * between(draw, 1, 2), groups * between(draw, 1, 4))
    affine = d.maybe_weights(draw, x.shape[1]), d.maybe_weights(draw, x.shape[1])
    return Case(F.group_norm, (x, groups, *affine), _epsilon(draw))


@pattern
def instance_norm(draw: Draw) -> Case:
    x = d.image(draw, [2] * between(draw, 1, 2))
    affine = {"weight": d.maybe_weights(draw, x.shape[1]), "bias": d.maybe_weights(draw, x.shape[1])}
    return Case(F.instance_norm, (x,), affine | _epsilon(draw))


@pattern
def linear(draw: Draw) -> Case:
    x, out = draw(tensors([*d.any_shape(draw, 0)[:2], d.channels(draw)])), d.channels(draw)
    return Case(F.linear, (x, d.weights(draw, out, x.shape[-1]), d.maybe_weights(draw, out)))


@pattern
def attention(draw: Draw) -> Case:
    heads, queries, keys, width = d.several(draw, 4, 1, 5)
    q, k, v = (draw(tensors([1, heads, length, width])) for length in (queries, keys, keys))
    settings: dict[str, Any] = {"scale": choice(draw, None, 0.3)}
    mask = choice(draw, None, "causal", torch.float32, torch.bool)
    if mask == "causal":
        settings["is_causal"] = True
    elif mask:
        settings["attn_mask"] = draw(tensors([queries, keys], mask))
        settings["attn_mask"][:, 0] = True  # a row that sees nothing has no defined result
    return Case(F.scaled_dot_product_attention, (q, k, v), settings)


@pattern
def embedding(draw: Draw) -> Case:
    rows = between(draw, 1, 9)
    return Case(
        F.embedding, (d.indices(draw, d.any_shape(draw), rows), d.weights(draw, rows, d.channels(draw)))
    )


@pattern
def resize(draw: Draw) -> Case:
    mode, rank = choice(draw, ("nearest", 2), ("nearest", 1), ("linear", 1), ("bilinear", 2), ("bicubic", 2))
    settings: dict[str, Any] = {"mode": mode}
    if mode != "nearest":
        settings["align_corners"] = draw(st.booleans())
    if draw(st.booleans()):
        settings["scale_factor"] = choice(draw, 2.0, 0.5, 1.5, 3.0, 0.7)
    else:
        settings["size"] = d.several(draw, rank, 1, 12)
    return Case(F.interpolate, (d.image(draw, [2] * rank),), settings)


@pattern
def grid_sample(draw: Draw) -> Case:
    x = d.image(draw, [2, 2])
    grid = draw(tensors([len(x), *d.several(draw, 2, 1, 4), 2])) * 0.7
    settings = {
        "mode": choice(draw, "bilinear", "bicubic"),
        "padding_mode": choice(draw, "zeros", "border", "reflection"),
        "align_corners": draw(st.booleans()),
    }
    return Case(F.grid_sample, (x, grid), settings)


@pattern
def pad(draw: Draw) -> Case:
    rank, mode = between(draw, 1, 3), choice(draw, "constant", "reflect", "replicate", "circular")
    amounts = d.several(draw, 2 * rank, -1 if mode == "constant" else 0, 2)
    value = choice(draw, 0.0, 1.5, float("-inf")) if mode == "constant" else None
    return Case(F.pad, (d.image(draw, [3] * rank), amounts, mode, value))


@pattern
def pixel_shuffle(draw: Draw) -> Case:
    factor = between(draw, 1, 3)
    return Case(F.pixel_shuffle, (d.image(draw, [1, 1], factor**2 * between(draw, 1, 3)), factor))


@pattern
def activation(draw: Draw) -> Case:
    function, settings = choice(
        draw,
        *((plain, {}) for plain in (F.relu, F.relu6, F.gelu, F.silu, F.hardswish, F.hardsigmoid, F.mish)),
        *((plain, {}) for plain in (torch.sigmoid, torch.tanh, F.selu, F.softplus)),
        (F.gelu, {"approximate": "tanh"}),
        (F.leaky_relu, {"negative_slope": 0.2}),
        (F.elu, {"alpha": 0.5}),
        (F.hardtanh, {"min_val": -0.5, "max_val": 2.0}),
    )
    return Case(function, (d.any_tensor(draw, 0) * choice(draw, 1, 10),), settings)


@pattern
def softmax(draw: Draw) -> Case:
    x = d.any_tensor(draw) * choice(draw, 1, 100)
    return Case(choice(draw, F.softmax, F.log_softmax), (x, d.axis(draw, x)))
