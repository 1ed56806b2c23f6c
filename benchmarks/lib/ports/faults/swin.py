"""The faults of the port of Swin."""

from torch import Tensor

from ports.faults import edits
from ports.faults.fault import Fault, Kind
from ports.swin import SpaceToDepth


class UpperTwoFirst(SpaceToDepth):
    """Has the upper right and the lower left pixel in each other's place."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


# The original's attention computes with the weights of `qkv` and `proj`, and never calls those modules.
FAULTS = [
    Fault(Kind.EPSILON, "stem_norm", edits.Set("eps", 1e-3), blame=("features.0.2",)),
    Fault(Kind.SCALE, "fine.0.mix.attend.core", edits.Set("scale", 1.0), blame=("features.1.0.attn",)),
    Fault(
        Kind.WEIGHT,
        "fine.0.mix.attend.out",
        edits.TransposeWeight(),
        blame=("features.1.0.attn.proj", "features.1.0.attn"),
    ),
    Fault(Kind.MASK, "fine.1.mix.attend.core", edits.DropMask(), blame=("features.1.1.attn",)),
    Fault(
        Kind.WEIGHT, "fine.1.feed.widen", edits.TakeWeight("fine.0.feed.widen"), blame=("features.1.1.mlp.0",)
    ),
    Fault(Kind.SWAP, "shrink.gather", edits.Become(UpperTwoFirst), blame=("features.2",)),
    # Only every other block has a shift and a mask.
    Fault(Kind.MASK, "coarse.0.mix", edits.Set("shift", 2), blame=("features.3.0.attn",)),
    Fault(Kind.SWAP, "coarse.0.mix.attend.core", edits.SWAP_KEY_AND_VALUE, blame=("features.3.0.attn",)),
    Fault(Kind.SCALE, "coarse.0.feed.narrow", edits.ScaleResult(1.05), blame=("features.3.0.mlp.3",)),
    Fault(Kind.EPSILON, "last_norm", edits.Set("eps", 1e-3), blame=("norm",)),
]
