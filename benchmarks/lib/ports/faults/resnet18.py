"""The faults of the port of ResNet-18."""

from ports.faults import edits
from ports.faults.fault import Fault, Kind

FAULTS = [
    Fault(Kind.MASK, "stem", edits.ShiftPadding(), blame=("conv1", "bn1")),
    Fault(
        Kind.EPSILON, "blocks.0.first", edits.FoldWithEpsilon(1e-3), blame=("layer1.0.conv1", "layer1.0.bn1")
    ),
    Fault(Kind.SCALE, "blocks.1.second", edits.ScaleResult(1.05), blame=("layer1.1.conv2", "layer1.1.bn2")),
    Fault(
        Kind.SWAP,
        "blocks.2.shortcut",
        edits.FoldWithMeanAndShiftSwapped(),
        blame=("layer2.0.downsample.0", "layer2.0.downsample.1"),
    ),
    Fault(Kind.WEIGHT, "blocks.3.first", edits.TransposeWeight(), blame=("layer2.1.conv1", "layer2.1.bn1")),
    Fault(
        Kind.SWAP,
        "blocks.4.second",
        edits.FoldWithSubtractionReversed(),
        blame=("layer3.0.conv2", "layer3.0.bn2"),
    ),
    Fault(
        Kind.MASK,
        "blocks.5.first",
        edits.Set("padding_mode", "reflect"),
        blame=("layer3.1.conv1", "layer3.1.bn1"),
    ),
    Fault(
        Kind.EPSILON, "blocks.6.second", edits.FoldWithEpsilon(1e-3), blame=("layer4.0.conv2", "layer4.0.bn2")
    ),
    Fault(
        Kind.WEIGHT,
        "blocks.7.second",
        edits.TakeWeight("blocks.7.first"),
        blame=("layer4.1.conv2", "layer4.1.bn2"),
    ),
    Fault(Kind.SCALE, "head", edits.ScaleWeight(1.05), blame=("fc",)),
]
