"""The faults of the port of MobileNetV2."""

from torch import Tensor

from ports.faults import edits
from ports.faults.fault import Fault, Kind
from ports.mobilenet_v2 import WrittenBatchNorm


class MeanMinusInput(WrittenBatchNorm):
    def center(self, x: Tensor) -> Tensor:
        return self.mean - x


FAULTS = [
    Fault(Kind.EPSILON, "stem.norm", edits.Set("eps", 1e-3), blame=("features.0.1",)),
    Fault(
        Kind.SCALE,
        "blocks.0.project",
        edits.ScaleResult(1.05),
        blame=("features.1.conv.1", "features.1.conv.2"),
    ),
    Fault(Kind.MASK, "blocks.1.depthwise.filter.conv", edits.ShiftPadding(), blame=("features.2.conv.1.0",)),
    Fault(
        Kind.SWAP,
        "blocks.1.depthwise.norm",
        edits.SwapTensors("gain", "shift"),
        blame=("features.2.conv.1.1",),
    ),
    Fault(
        Kind.WEIGHT,
        "blocks.2.expand",
        edits.TakeWeight("blocks.3.expand"),
        blame=("features.3.conv.0.0", "features.3.conv.0.1"),
    ),
    Fault(Kind.EPSILON, "blocks.3.depthwise.norm", edits.Set("eps", 1e-3), blame=("features.4.conv.1.1",)),
    Fault(
        Kind.WEIGHT, "blocks.3.project", edits.DropBias(), blame=("features.4.conv.2", "features.4.conv.3")
    ),
    Fault(
        Kind.MASK,
        "blocks.4.depthwise.filter.conv",
        edits.Set("padding_mode", "replicate"),
        blame=("features.5.conv.1.0",),
    ),
    Fault(Kind.SWAP, "blocks.4.depthwise.norm", edits.Become(MeanMinusInput), blame=("features.5.conv.1.1",)),
    Fault(Kind.SCALE, "widen", edits.ScaleWeight(1.05), blame=("features.6.0", "features.6.1")),
]
