"""ConvNeXt with channels last from end to end, and its strided convolutions as linear layers on patches.

In a block, the norm's gain and shift are folded into the first linear layer, and the layer scale into the
second. The other norms are written out.
"""

import copy

from torch import Tensor, nn

from ports import weights
from ports.layers import ChannelsLastConv, PatchLinear, WrittenGelu, WrittenLayerNorm


class MixerBlock(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        depthwise, _, norm, widen, _, narrow, _ = source.block
        layer_scale = source.layer_scale.flatten()
        self.depthwise = ChannelsLastConv(depthwise)
        self.norm = weights.without_affine(norm)
        self.widen = weights.with_affine_of(norm, widen)
        self.gelu = WrittenGelu()
        self.narrow = weights.linear(narrow.weight * layer_scale[:, None], narrow.bias * layer_scale)

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.norm(self.depthwise(x))
        return x + self.narrow(self.gelu(self.widen(mixed)))


class ChannelsLastConvNeXt(nn.Module):
    def __init__(self, source: nn.Module):
        super().__init__()
        stem, fine_blocks, downsampling, coarse_blocks = source.features
        self.stem = PatchLinear(stem[0])
        self.stem_norm = WrittenLayerNorm(stem[1])
        self.fine = nn.Sequential(*[MixerBlock(block) for block in fine_blocks])
        self.shrink_norm = WrittenLayerNorm(downsampling[0])
        self.shrink = PatchLinear(downsampling[1])
        self.coarse = nn.Sequential(*[MixerBlock(block) for block in coarse_blocks])
        self.head_norm = WrittenLayerNorm(source.classifier[0])
        self.head = copy.deepcopy(source.classifier[2])

    def forward(self, x: Tensor) -> Tensor:
        x = self.fine(self.stem_norm(self.stem(x.permute(0, 2, 3, 1))))
        x = self.coarse(self.shrink(self.shrink_norm(x)))
        return self.head(self.head_norm(x.mean((1, 2))))


def port_of(original: nn.Module) -> nn.Module:
    """Return the port of the model in models/convnext.py."""
    return ChannelsLastConvNeXt(original)
