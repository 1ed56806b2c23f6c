"""The core of an attention, written out and by torch's kernel, with the helpers round it.

Both take (..., heads, length, head size), and a boolean mask that is true where a query may see a key.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


def split_heads(x: Tensor, head_size: int) -> Tensor:
    """Return (..., length, width) as (..., heads, length, head size)."""
    return x.unflatten(-1, (-1, head_size)).transpose(-3, -2)


def merge_heads(x: Tensor) -> Tensor:
    """Return (..., heads, length, head size) as (..., length, width)."""
    return x.transpose(-3, -2).flatten(-2)


def padding_mask(real_tokens: Tensor) -> Tensor:
    """Return the mask that hides padding, given 1 for each real token and 0 for the others."""
    return real_tokens.bool()[:, None, None, :]


def causal_mask(real_tokens: Tensor) -> Tensor:
    """Return the mask that hides padding and later tokens."""
    positions = torch.arange(real_tokens.shape[1], device=real_tokens.device)
    return padding_mask(real_tokens) & (positions[None, :] <= positions[:, None])


class WrittenAttention(nn.Module):
    """Two products and a softmax."""

    def __init__(self, scale: float):
        super().__init__()
        self.scale = scale

    def forward(self, query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None = None) -> Tensor:
        scores = query @ key.transpose(-2, -1) * self.scale
        if allowed is None:
            return scores.softmax(-1) @ value
        shares = scores.masked_fill(~allowed, torch.finfo(scores.dtype).min).softmax(-1)
        return shares.masked_fill(~allowed, 0) @ value  # as in the kernel, a query that sees nothing gets 0


class KernelAttention(nn.Module):
    """One call of `scaled_dot_product_attention`."""

    def __init__(self, scale: float):
        super().__init__()
        self.scale = scale

    def forward(self, query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None = None) -> Tensor:
        return functional.scaled_dot_product_attention(query, key, value, allowed, scale=self.scale)


class FusedSelfAttention(nn.Module):
    """A self-attention whose query, key and value come from one linear layer."""

    def __init__(self, qkv: nn.Linear, core: nn.Module, out: nn.Linear, *, head_size: int):
        super().__init__()
        self.qkv = qkv
        self.core = core
        self.out = out
        self.head_size = head_size

    def forward(self, x: Tensor, allowed: Tensor | None = None) -> Tensor:
        query, key, value = split_heads(self.qkv(x), self.head_size).chunk(3, dim=-3)
        return self.out(merge_heads(self.core(query, key, value, allowed)))


class SplitSelfAttention(nn.Module):
    """A self-attention with a linear layer each for the query, the key and the value."""

    def __init__(self, qkv: list[nn.Linear], core: nn.Module, out: nn.Linear, *, head_size: int):
        super().__init__()
        self.to_query, self.to_key, self.to_value = qkv
        self.core = core
        self.out = out
        self.head_size = head_size

    def forward(self, x: Tensor, allowed: Tensor | None = None) -> Tensor:
        query = split_heads(self.to_query(x), self.head_size)
        key = split_heads(self.to_key(x), self.head_size)
        value = split_heads(self.to_value(x), self.head_size)
        return self.out(merge_heads(self.core(query, key, value, allowed)))
