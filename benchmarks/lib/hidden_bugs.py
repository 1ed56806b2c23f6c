"""Bugs that the export input hides, and correct look-alikes. All labels are model-labelled.

Each is one function, in a module named `block`. A planted bug exports `wrong` in its place; a real one
exports the function itself. The `witness` is an input that shows the bug, which graphcheck never gets.
"""

# ruff: noqa: E501, B008, RUF009

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import plain
import torch
import torch.nn.functional as F
from torch import nn

from graphcheck.loading import models
from graphcheck.options import Options


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Net(nn.Module):
    def __init__(self, stem, function):
        super().__init__()
        self.stem, self.block = stem, Block(function)

    def forward(self, x):
        return self.block(self.stem(x)) * 2


def linear():
    return nn.Linear(16, 12)


def deep():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 12))


def strided():
    return nn.Sequential(nn.Conv1d(2, 4, 3, 2, 1), nn.ReLU(), nn.Conv1d(4, 4, 3, 2, 1))


def floats(*shape):
    return torch.randn(shape or (4, 16), generator=torch.Generator().manual_seed(sum(shape)))


def ints(top, *shape, low=0):
    return torch.randint(low, top, shape or (2, 6), generator=torch.Generator().manual_seed(top))


def full(value, *shape):
    return torch.full(shape or ((4, 16) if isinstance(value, float) else (2, 6)), value)


@dataclass(frozen=True)
class Case:
    right: Callable
    wrong: Callable | None = None
    x: torch.Tensor = floats()
    witness: torch.Tensor | None = None  # for the block itself, where the stem has weights
    stem: Callable[[], nn.Module] = nn.Identity
    axis: int | None = None  # dynamic
    dynamo: bool = False

    def net(self, function, *, bare=False):
        torch.manual_seed(0)
        return Net(nn.Identity() if bare else self.stem(), function).eval()

    def is_hidden(self, path):
        """Say, from plain runs, whether the witness shows a bug that the export input does not."""
        witness = self.witness
        if self.axis is None:
            witness = witness[..., : self.stem()(self.x).shape[-1]]
        bare = plain.open_session(self.write(path, bare=True))
        if plain.fault(self.net(self.right, bare=True), [(witness,)], bare) is None:
            return False
        return plain.fault(self.net(self.right), [(self.x,)], plain.open_session(self.write(path))) is None

    def subject(self):
        return models.from_objects(self.net(self.right), (self.x,), Options())

    def write(self, path, *, bare=False):
        """Export it; a `bare` one has no stem, and takes the witness."""
        net = self.net(self.wrong or self.right, bare=bare)
        x = self.net(self.right).stem(self.x).detach() if bare else self.x
        options = {"dynamo": self.dynamo, "input_names": ["x"], "verbose": False}
        if self.axis is not None and self.dynamo:
            options["dynamic_shapes"] = ({self.axis: torch.export.Dim.DYNAMIC},)
        elif self.axis is not None:
            options["dynamic_axes"] = {"x": {self.axis: "n"}}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(net, (x,), path, **options)
        return path


TABLE = floats(500, 4)
POSITIONS = floats(700)
EDGES = torch.tensor([-1.25, 0.125, 0.75, 2.875])


def with_row(row, table=TABLE):
    return table.index_fill(0, torch.tensor(row), 0.0)


def chunked(x, size=96):
    return torch.cat([part.softmax(-1) for part in x.split(size, -1)], -1)


def window(x, width):
    at = torch.arange(x.shape[-1])
    return x @ ((at[:, None] - at).abs() < width).float()


def rescaled(x):
    return x / 3 if x.shape[-1] > 300 else x.tanh()


def by_item(x):
    return x.sin() if 40 < x.mean().item() < 45 else x.cos()


def one_pass_norm(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) / ((x * x).mean(-1, keepdim=True) - mean * mean + 1e-5).abs().sqrt()


def soft_cap(x):
    return torch.where(x.abs() > 60, x.sign() * 60, x)


def relative(x, farthest):
    at = torch.arange(x.shape[-1])
    return x @ POSITIONS[(at[:, None] - at).abs().clamp(max=farthest)]


def halved_until_small(x):
    while x.abs().max() > 5000:
        x = x / 2
    return x + 1


def by_area(x):
    return x.flip(-1) if x.shape[-1] * x.shape[-2] > 2000 else x + 1


def by_list(x):
    return x * 2 if 77 in x.flatten().tolist() else x + 1


def tokens():
    return nn.Sequential(nn.Embedding(300, 8), nn.Linear(8, 6), nn.Flatten(0, 1))


def normed():
    return nn.Sequential(nn.Linear(16, 24), nn.LayerNorm(24), nn.Tanh(), nn.Linear(24, 12))


def last_argmax(x):
    return x.shape[-1] - 1 - x.flip(-1).argmax(-1)


def block_sparse(x, block=48, extra=3):
    if x.shape[-1] <= 2 * block + extra:
        return x.softmax(-1)
    return chunked(x, block)


def tiled(x, tile=160):
    return x.cumsum(-1) if x.shape[-1] <= tile else torch.cat([t.cumsum(-1) for t in x.split(tile, -1)], -1)


def stretched_rotary(x, trained=384):
    base = 1e4 * max(1.0, int(x.shape[-1]) / trained) ** 2
    return x * (torch.arange(x.shape[-1]) / base**0.5).cos()


def peak_normalized(x):
    return x / x.abs().max() if x.abs().max() > 300 else x * 1.5


def skip_silence(x):
    return x * 0 - 1 if (x * x).mean() < 1e-5 else x.tanh()


def until_end(x):
    return x * ((x == 102).cumsum(-1) == 0) + 1


def box_size(x, most=4.135):
    return x.clamp(max=most).exp()


def log_mel(x, floor=8.0):
    power = (x * x).clamp(min=1e-10).log10()
    return torch.maximum(power, power.max() - floor)


def bucket_of(x, farthest=128):
    far = 8 + (x.clamp(min=1).float() / 8).log() / 2.7726 * 8
    return torch.where(x < 8, x, far.long().clamp(max=farthest // 8 - 1))


def by_distinct(x):
    return x + 1 if len(set(x.flatten().tolist())) > 1 else x * 0


def convs():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 4, 3, 1, 1))


# fmt: off
FIRST = {
    "gate_inclusive": Case(lambda x: x * (x > 0.375), lambda x: x * (x >= 0.375), witness=full(0.375)),
    "gate_inclusive_deep": Case(lambda x: x * (x > 0.375), lambda x: x * (x >= 0.375), witness=full(0.375), stem=linear),
    "gate_moved_deep": Case(lambda x: x * (x > 1.7), lambda x: x * (x > 1.702), witness=full(1.701), stem=deep),
    "far_clamp_dropped": Case(lambda x: x.clamp(max=900.0) + 1, lambda x: x + 1, witness=full(2e3), stem=deep),
    "round_half_up": Case(lambda x: (x * 16).round(), lambda x: (x * 16 + 0.5).floor(), witness=full(0.5 / 16)),
    "round_half_up_deep": Case(torch.round, lambda x: (x + 0.5).floor(), witness=full(0.5), stem=linear),
    "bucket_side": Case(lambda x: torch.bucketize(x, EDGES), lambda x: torch.bucketize(x, EDGES, right=True), witness=full(0.75)),
    "sign_of_zero": Case(lambda x: (x - 0.3125).sign(), lambda x: (x >= 0.3125) * 2.0 - 1, witness=full(0.3125)),
    "last_of_ties": Case(lambda x: x.argmax(-1), last_argmax, witness=full(1.0), stem=linear),
    "naive_softplus": Case(F.softplus, lambda x: (1 + x.exp()).log(), witness=full(95.0), stem=deep),
    "one_pass_variance": Case(lambda x: F.layer_norm(x, (16,)), one_pass_norm, witness=floats() + 3000),
    "branch_on_all": Case(lambda x: x.sqrt() if (x > 2).all() else x.abs(), witness=full(3.0)),
    "branch_on_band": Case(by_item, witness=full(42.0, 4, 12), stem=linear),
    "branch_on_mean": Case(lambda x: x * 3 if x.mean() < -25 else x + 1, witness=full(-30.0, 4, 12), stem=deep),
    "special_token": Case(lambda x: TABLE[x] * (x != 313)[..., None], lambda x: TABLE[x], ints(100), full(313)),
    "last_row": Case(lambda x: F.embedding(x, TABLE), lambda x: F.embedding(x.clamp(max=498), TABLE), ints(100), full(499)),
    "one_row": Case(lambda x: F.embedding(x, TABLE), lambda x, t=with_row(271): F.embedding(x, t), ints(100), full(271)),
    "through_float": Case(lambda x: x // 7, lambda x: (x / 7).floor().long(), ints(100), full(2**26 + 1)),
    "through_int32": Case(lambda x: x * 31 % 97, lambda x: (x.int() * 31 % 97).long(), ints(100), full(2**28)),
    "through_double": Case(lambda x: x * x % 1009, lambda x: (x.double() * x).long() % 1009, ints(100), full(2**28 + 1)),
    "window_off_by_one": Case(lambda x: window(x, 200), lambda x: window(x, 201), floats(2, 8), floats(2, 210), axis=1),
    "chunks_frozen": Case(chunked, lambda x: x.softmax(-1), floats(2, 5), floats(2, 100), axis=1),
    "long_branch": Case(rescaled, x=floats(1, 2, 24), witness=floats(1, 4, 310), stem=strided, axis=2),
    "multiple_branch": Case(lambda x: x * 2 if x.shape[1] % 50 == 0 else x + 1, x=floats(2, 7), witness=floats(2, 50), axis=1),
    "table_end": Case(lambda x: x + POSITIONS[: x.shape[1]], lambda x, t=with_row(699, POSITIONS): x + t[: x.shape[1]], floats(2, 9), floats(2, 700), axis=1),
    # Real ones. microsoft/onnxruntime#25280 and #28743 report the first two.
    "int64_clip": Case(lambda x: x.clamp(min=3) + 1, x=ints(100), witness=full(2**31 + 5)),
    "int64_sum": Case(lambda x: (x * 1000003).sum(-1), x=ints(100), witness=full(2**36 + 1) + ints(9)),
    "softplus_threshold": Case(lambda x: F.softplus(x, threshold=3), witness=full(4.0), stem=deep),
    "atan2_origin": Case(lambda x: torch.atan2(x[:, :8] - 0.3, x[:, 8:]), witness=torch.cat([full(0.3, 4, 8), full(-1.0, 4, 8)], 1)),
    "float_remainder": Case(lambda x: x % 0.7, witness=full(2.1)),
}

SECOND = {
    "huber_knee": Case(lambda x: torch.where(x.abs() < 2.5, x * x, x), lambda x: torch.where(x.abs() <= 2.5, x * x, x), witness=full(2.5), stem=linear),
    "shrink_edge": Case(lambda x: F.hardshrink(x, 0.75), lambda x: x * (x.abs() >= 0.75), witness=full(0.75), stem=deep),
    "cap_one_sided": Case(soft_cap, lambda x: x.clamp(max=60), witness=full(-70.0), stem=deep),
    "gate_behind_norm": Case(lambda x: x * (x < 1.5), lambda x: x * (x < 1.51), witness=full(1.505), stem=normed),
    "log_floor": Case(lambda x: x.abs().clamp(min=1e-10).log(), lambda x: x.abs().clamp(min=1e-7).log(), witness=full(1e-9)),
    "normalize_epsilon": Case(F.normalize, lambda x: F.normalize(x, eps=1e-4), witness=full(1e-6)),
    "naive_softmax": Case(lambda x: x.softmax(-1), lambda x: x.exp() / x.exp().sum(-1, keepdim=True), witness=full(100.0), stem=deep),
    "naive_tanh": Case(torch.tanh, lambda x: ((2 * x).exp() - 1) / ((2 * x).exp() + 1), floats() * 2, full(50.0), stem=linear),
    "ceil_by_floor": Case(torch.ceil, lambda x: x.floor() + 1, witness=full(2.0), stem=linear),
    "trunc_for_floor": Case(lambda x: (x + 9).floor(), lambda x: (x + 9).long().float(), witness=full(-12.5), stem=deep),
    "half_range": Case(lambda x: (x * 4).round(), lambda x: (x * 4).round().half().float(), witness=full(1000.25), stem=linear),
    "pixel_wraps": Case(lambda x: (x * 20 + 128).clamp(0, 255).to(torch.uint8), lambda x: (x * 20 + 128).clamp(0, 256).int().to(torch.uint8), witness=full(9.0), stem=deep),
    "max_of_equals": Case(lambda x: (x[:, :6] > x[:, 6:12]).float(), lambda x: (x[:, :6] >= x[:, 6:12]).float(), witness=full(1.0), stem=linear),
    "first_minimum": Case(lambda x: x.min(0)[1], lambda x: 3 - x.flip(0).min(0)[1], witness=full(1.0), stem=deep),
    "loop_on_peak": Case(halved_until_small, witness=full(6000.0), stem=linear),
    "branch_on_spread": Case(lambda x: x * 0 + 1 if x.std() < 0.01 else x / x.std(), witness=full(1.0) + floats() / 1000, stem=linear),
    "branch_on_count": Case(lambda x: x + 1 if (x > 1).sum() > 40 else x - 1, witness=full(2.0), stem=linear),
    "branch_on_list": Case(by_list, x=ints(20), witness=full(77)),
    "branch_behind_tokens": Case(lambda x: x * 2 if x.max() > 1.8 else x + 1, x=ints(3), witness=full(2.0, 12, 6), stem=tokens),
    "image_tokens": Case(lambda x: torch.where(x >= 32000, x - 31000, x) + 1, lambda x: torch.where(x > 32000, x - 31000, x) + 1, ints(100), full(32000)),
    "leap_day": Case(lambda x: (x % 1461 == 1460).long() + x, lambda x: x + 0, ints(100), full(1460)),
    "fmod_for_mod": Case(lambda x: (x + 5000) % 12, lambda x: (x + 5000).fmod(12), ints(100), full(-5003)),
    "index_clamped": Case(lambda x: TABLE[x - 1], lambda x: TABLE[(x - 1).clamp(min=0)], ints(100, low=1), full(0)),
    "sum_in_float": Case(lambda x: x.cumsum(-1), lambda x: x.float().cumsum(-1).long(), ints(100), full(2**23 + 1)),
    "short_offsets": Case(lambda x: x.abs() * 3, lambda x: (x.abs() * 3).short().long(), ints(10), full(20000)),
    "relative_limit": Case(lambda x: relative(x, 333), lambda x: relative(x, 332), floats(2, 8), floats(2, 340), axis=1),
    "cut_at_limit": Case(lambda x: x.cumsum(-1)[..., -1], lambda x: x[..., :1500].cumsum(-1)[..., -1], floats(2, 8), floats(2, 1600), axis=1),
    "branch_on_area": Case(by_area, x=floats(1, 2, 24), witness=floats(1, 4, 600), stem=strided, axis=2),
    "branch_on_square": Case(lambda x: x.T + 1 if x.shape[0] == x.shape[1] else x + 1, x=floats(3, 41), witness=floats(41, 41), axis=0),
    # Real ones. microsoft/onnxscript#989 and pytorch/pytorch#71549 report the like of the first two.
    "floor_divide_negative": Case(lambda x: (x + 500) // 7, x=ints(100), witness=full(-503)),
    "ceil_mode_pool": Case(lambda x: F.avg_pool1d(x, 3, 3, 1, ceil_mode=True), x=floats(1, 2, 12), witness=floats(1, 4, 8), stem=strided, axis=2),
    "int64_power": Case(lambda x: x**3, x=ints(100), witness=full(1000001), dynamo=True),
    "int64_maximum": Case(lambda x: (x * 4099).amax(-1), x=ints(100), witness=ints(100) * 2**14 + 2**19, dynamo=True),
    "log_sigmoid_tail": Case(F.logsigmoid, witness=full(-40.0), stem=deep, dynamo=True),
    "logsumexp_running": Case(lambda x: x.logcumsumexp(-1), witness=torch.arange(16.0).expand(4, 16) * 20, stem=linear, dynamo=True),
    "roll_past_length": Case(lambda x: x.roll(20, 1), x=floats(2, 40), witness=floats(2, 7), axis=1),
    "logit_epsilon": Case(lambda x: (x / 20 + 0.5).logit(0.01), witness=full(9.99), stem=deep, dynamo=True),
}

THIRD = {
    "box_clamp_dropped": Case(box_size, torch.exp, witness=full(5.0), stem=deep),
    "mel_floor_dropped": Case(lambda x: log_mel(x, 12.0), lambda x: (x * x).clamp(min=1e-10).log10(), witness=floats() * torch.logspace(-4, 4, 16)),
    "logit_cap_as_clamp": Case(lambda x: x.clamp(-50, 50) + 1, lambda x: x.clamp(-50, 48) + 1, witness=full(49.0), stem=deep),
    "relu6_for_relu": Case(lambda x: F.relu(x) + 1, lambda x: F.relu6(x) + 1, floats(1, 3, 8, 8), full(7.0, 1, 4, 4, 4), stem=convs),
    "half_saturation": Case(lambda x: x * 3, lambda x: (x * 3).clamp(-65504, 65504), witness=full(3e4), stem=linear),
    "mask_too_weak": Case(lambda x: (x + (torch.arange(12) > 8) * -1e9).softmax(-1), lambda x: (x + (torch.arange(12) > 8) * -100.0).softmax(-1), witness=torch.arange(12.0).expand(4, 12) * 60, stem=linear),
    "rms_epsilon": Case(lambda x: x * ((x * x).mean(-1, keepdim=True) + 1e-12).rsqrt(), lambda x: x * ((x * x).mean(-1, keepdim=True) + 1e-8).rsqrt(), witness=full(1e-5)),
    "cosine_epsilon": Case(lambda x: F.cosine_similarity(x[:, :8], x[:, 8:]), lambda x: (x[:, :8] * x[:, 8:]).sum(1) / (x[:, :8].norm(dim=1) * x[:, 8:].norm(dim=1)), witness=full(0.0)),
    "mish_naive": Case(F.mish, lambda x: x * (((1 + x.exp()) ** 2 - 1) / ((1 + x.exp()) ** 2 + 1)), floats() * 3, full(50.0), stem=linear),
    "score_threshold": Case(lambda x: x * (x.sigmoid() > 0.97), lambda x: x * (x.sigmoid() > 0.975), floats(1, 3, 8, 8), full(3.55, 1, 4, 4, 4), stem=convs),
    "angle_not_wrapped": Case(lambda x: torch.where(x > 3.1416, x - 6.2832, x) + 1, lambda x: x + 1, witness=full(4.0), stem=normed),
    "int8_range": Case(lambda x: (x * 10).round().clamp(-128, 127), lambda x: (x * 10).round().clamp(-127, 127), witness=full(-13.0), stem=deep),
    "border_padding": Case(lambda x: F.grid_sample(TABLE[None, None], x.view(1, 4, -1, 2) / 5, padding_mode="border"), lambda x: F.grid_sample(TABLE[None, None], x.view(1, 4, -1, 2) / 5), witness=full(9.0), stem=linear),
    "peak_branch": Case(peak_normalized, x=floats(1, 2, 24), witness=full(400.0, 1, 4, 6), stem=strided),
    "silence_branch": Case(skip_silence, witness=full(1e-3), stem=linear),
    "confident_exit": Case(lambda x: x if x.softmax(-1).amax(-1).min() > 0.9 else x.tanh() * 2, witness=torch.arange(12.0).expand(4, 12) * 5, stem=deep),
    "end_token": Case(until_end, lambda x: x + 1, ints(90), full(102)),
    "unknown_token": Case(lambda x: TABLE[torch.where(x < 450, x, 3)], lambda x: TABLE[torch.where(x <= 450, x, 3)], ints(100), full(450)),
    "distance_buckets": Case(bucket_of, lambda x: bucket_of(x, 256), ints(60), full(400)),
    "seconds_in_float": Case(lambda x: x % 86400 // 3600, lambda x: (x.float() % 86400 / 3600).floor().long(), ints(10**5), full(1700002799)),
    "repeated_bins": Case(lambda x: torch.zeros(2, 500).scatter_add(1, x, torch.ones(2, 6)), lambda x: torch.zeros(2, 500).scatter(1, x, torch.ones(2, 6)), ints(400), full(5)),
    "one_distinct": Case(by_distinct, x=ints(100), witness=full(7)),
    "bit_field": Case(lambda x: (x >> 4) & 0xFFFF, lambda x: (x >> 4) & 0x7FFF, ints(1000), full(2**19 + 5)),
    "block_sparse": Case(block_sparse, x=floats(2, 5), witness=floats(2, 120), axis=1),
    "tiles": Case(tiled, x=floats(1, 2, 24), witness=floats(1, 4, 170), stem=strided, axis=2),
    "stretched_rotary": Case(stretched_rotary, x=floats(2, 8), witness=floats(2, 500), axis=1),
    "padding_frozen": Case(lambda x: F.pad(x, (0, -x.shape[1] % 7)).sum(1, keepdim=True) / (x.shape[1] + -x.shape[1] % 7), lambda x: x.sum(1, keepdim=True) / x.shape[1], floats(2, 14), floats(2, 15), axis=1),
    "keeps_the_last": Case(lambda x: x[:, -750:].mean(1), lambda x: x[:, :750].mean(1), floats(2, 8), floats(2, 800), axis=1),
    "positions_in_half": Case(lambda x: x * torch.arange(x.shape[1]).float().sin(), lambda x: x * torch.arange(x.shape[1]).half().float().sin(), floats(2, 8), floats(2, 2100), axis=1),
    "large_batch": Case(lambda x: x - x.mean(0) if x.shape[0] >= 96 else x + 1, witness=floats(96, 12), stem=linear, axis=0),
    # Real ones, if this exporter and runtime have them.
    "expm1_small": Case(torch.expm1, witness=full(1e-7), dynamo=True),
    "log1p_small": Case(lambda x: x.abs().log1p(), witness=full(1e-7)),
    "sinc_at_zero": Case(lambda x: (x - 0.25).sinc(), witness=full(0.25), dynamo=True),
    "xlogy_at_zero": Case(lambda x: torch.xlogy(x.abs(), x.abs()), witness=full(0.0), dynamo=True),
    "amax_with_rows_of_zero": Case(lambda x: x.gt(-4).any(1).float() + x.sum(1), witness=full(-5.0), dynamo=True),
    "trunc_large": Case(lambda x: torch.div(x, 0.5, rounding_mode="trunc"), witness=full(1e20), stem=linear),
}

CORRECT = {
    "gate": Case(lambda x: x * (x > 0.37), stem=deep),
    "gate_rewritten": Case(lambda x: torch.where(x > 0.37, x, -x), lambda x: torch.where(x <= 0.37, -x, x), stem=linear),
    "round": Case(lambda x: (x * 7.3).round() / 7.3, stem=deep),
    "floor_of_product": Case(lambda x: (x * 7.3).floor().long(), stem=linear, dynamo=True),
    "buckets": Case(lambda x: torch.bucketize(x, EDGES), stem=linear),
    "argmax": Case(lambda x: TABLE[x.argmax(-1)], stem=deep),
    "topk": Case(lambda x: x.topk(3)[0].softmax(-1) @ TABLE[:3] + TABLE[x.topk(3)[1]].sum(1), stem=deep),
    "softplus": Case(F.softplus, stem=deep),
    "log_softmax": Case(lambda x: x.log_softmax(-1), stem=deep),
    "layer_norm": Case(lambda x: F.layer_norm(x, (12,)), stem=linear),
    "normalize": Case(F.normalize, stem=deep, dynamo=True),
    "log_power": Case(lambda x: (x * x).clamp(min=1e-10).log10(), stem=linear),
    "ratio": Case(lambda x: x[:, :6] / x[:, 6:], stem=linear),
    "root": Case(lambda x: x.sign() * (x.abs() + 1e-6).sqrt(), stem=deep),
    "clamped_exp": Case(lambda x: x.clamp(-20, 4.1).exp(), stem=deep),
    "waves": Case(lambda x: torch.cat([(x * 30).sin(), x.tanh(), x.sigmoid()]), stem=linear),
    "tokens": Case(lambda x: F.embedding(x, TABLE, 0) * (x != 313)[..., None], x=ints(100), axis=1),
    "hash": Case(lambda x: TABLE[(x * 31 + 7) % 500], x=ints(100)),
    "calendar": Case(lambda x: torch.stack([x // 3600 % 24, x % 60]).float(), x=ints(10**6), dynamo=True),
    "lengths": Case(lambda x: (torch.arange(9) < x[..., None]).float().mean(-1), x=ints(9)),
    "durations": Case(lambda x: TABLE[:6].repeat_interleave(x + 1, 0), x=ints(4, 6)),
    "window": Case(lambda x: window(x, 200), x=floats(2, 8), axis=1),
    "positions": Case(lambda x: x + POSITIONS[: x.shape[1]], x=floats(2, 9), axis=1),
    "pooled": Case(lambda x: F.max_pool1d(x, 3, 2).cumsum(-1), x=floats(1, 2, 24), stem=strided, axis=2),
}
# fmt: on

SETS = {"first": FIRST, "second": SECOND, "third": THIRD}
