"""The faults of the port of ConvNeXt."""

from torch import Tensor

from ports.faults import edits
from ports.faults.fault import Fault, Kind
from ports.layers import WrittenLayerNorm


class MeanMinusInput(WrittenLayerNorm):
    def center(self, x: Tensor) -> Tensor:
        return x.mean(-1, keepdim=True) - x


FAULTS = [
    Fault(Kind.EPSILON, "stem_norm", edits.Set("eps", 1e-3), blame=("features.0.1",)),
    Fault(
        Kind.MASK,
        "fine.0.depthwise.conv",
        edits.Set("padding_mode", "circular"),
        blame=("features.1.0.block.0",),
    ),
    Fault(Kind.SCALE, "fine.0.gelu", edits.ScaleResult(1.05), blame=("features.1.0.block.4",)),
    Fault(Kind.SWAP, "shrink_norm", edits.Become(MeanMinusInput), blame=("features.2.0",)),
    Fault(Kind.WEIGHT, "shrink.project", edits.DropBias(), blame=("features.2.1",)),
    Fault(Kind.EPSILON, "coarse.0.norm", edits.Set("eps", 1e-3), blame=("features.3.0.block.2",)),
    Fault(
        Kind.SCALE, "coarse.0.narrow", edits.ScaleWeight(1.05), blame=("features.3.0.block.5", "features.3.0")
    ),
    Fault(Kind.MASK, "coarse.1.depthwise.conv", edits.ShiftPadding(), blame=("features.3.1.block.0",)),
    Fault(
        Kind.WEIGHT,
        "coarse.1.widen",
        edits.TakeWeight("coarse.0.widen"),
        blame=("features.3.1.block.2", "features.3.1.block.3"),
    ),
    Fault(Kind.SWAP, "head_norm", edits.SwapTensors("gain", "shift"), blame=("classifier.0",)),
]
