"""ViT with a linear layer on patches, fused QKV and norms written out. Its parameter has another name."""

import copy

import torch
from torch import Tensor, nn

from ports import weights
from ports.attention import FusedSelfAttention, KernelAttention
from ports.layers import FeedForward, PatchLinear, WrittenLayerNorm


class Tokenizer(nn.Module):
    """Turns an image into a class token and one token for each patch."""

    def __init__(self, source: nn.Module):
        super().__init__()
        self.patches = PatchLinear(source.patch_embeddings.projection)
        self.class_token = weights.parameter(source.cls_token)
        self.positions = weights.parameter(source.position_embeddings)

    def join(self, first: Tensor, rest: Tensor) -> Tensor:
        return torch.cat([first, rest], dim=1)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images.permute(0, 2, 3, 1)).flatten(1, 2)
        return self.join(self.class_token.expand(images.shape[0], -1, -1), patches) + self.positions


class EncoderBlock(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        attention = source.attention
        self.norm1 = WrittenLayerNorm(source.layernorm_before)
        self.mix = FusedSelfAttention(
            weights.fused(attention.q_proj, attention.k_proj, attention.v_proj),
            KernelAttention(attention.head_dim**-0.5),
            copy.deepcopy(attention.o_proj),
            head_size=attention.head_dim,
        )
        self.norm2 = WrittenLayerNorm(source.layernorm_after)
        self.feed = FeedForward(source.mlp.fc1, nn.GELU(), source.mlp.fc2)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mix(self.norm1(x))
        return x + self.feed(self.norm2(x))


class PatchClassifier(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        self.tokenize = Tokenizer(source.vit.embeddings)
        self.blocks = nn.Sequential(*[EncoderBlock(layer) for layer in source.vit.layers])
        self.head_norm = WrittenLayerNorm(source.vit.layernorm)
        self.head = copy.deepcopy(source.classifier)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        tokens = self.head_norm(self.blocks(self.tokenize(images)))
        return {"logits": self.head(tokens[:, 0])}


def port_of(original: nn.Module) -> nn.Module:
    """Return the port of the model in models/vit.py."""
    return PatchClassifier(original)
