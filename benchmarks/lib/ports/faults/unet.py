"""The faults of the port of the U-Net."""

from ports.faults import edits
from ports.faults.fault import Fault, Kind

FAULTS = [
    Fault(Kind.EPSILON, "encoder.0.first.norm", edits.Set("eps", 1e-3), blame=("down1.1",)),
    Fault(Kind.MASK, "encoder.0.second.conv", edits.Set("padding_mode", "reflect"), blame=("down1.3",)),
    Fault(Kind.SCALE, "encoder.1.second.swish", edits.ScaleResult(1.05), blame=("down2.5",)),
    Fault(Kind.WEIGHT, "bottom.second.conv", edits.TakeWeight("bottom.first.conv"), blame=("middle.3",)),
    Fault(Kind.SCALE, "decoder.0.grow", edits.ScaleResult(1.05), blame=("grow2",)),
    Fault(Kind.SWAP, "decoder.0.join", edits.SwapOperands(), blame=("",)),
    Fault(Kind.MASK, "decoder.0.convs.second.conv", edits.ShiftPadding(), blame=("up2.3",)),
    Fault(Kind.WEIGHT, "decoder.1.grow", edits.DropBias(), blame=("grow1",)),
    Fault(Kind.SWAP, "decoder.1.join", edits.SwapOperands(), blame=("",)),
    Fault(Kind.EPSILON, "decoder.1.convs.second.norm", edits.Set("eps", 1e-3), blame=("up1.4",)),
]
