"""The faults of the port of Whisper's encoder."""

from ports.faults import edits
from ports.faults.fault import Fault, Kind

FAULTS = [
    Fault(Kind.SCALE, "stem", edits.ScaleResult(1.05), blame=("conv1",)),
    # Causal, where the original's is centered.
    Fault(Kind.MASK, "shrink", edits.Set("padding", (2, 0)), blame=("conv2",)),
    Fault(Kind.EPSILON, "blocks.0.norm1", edits.Set("eps", 1e-3), blame=("layers.0.self_attn_layer_norm",)),
    Fault(Kind.SWAP, "blocks.0.mix.core", edits.SWAP_QUERY_AND_KEY, blame=("layers.0.self_attn",)),
    Fault(
        Kind.WEIGHT, "blocks.0.feed.widen", edits.TakeWeight("blocks.1.feed.widen"), blame=("layers.0.fc1",)
    ),
    # OpenAI's code puts this on both the query and the key.
    Fault(Kind.SCALE, "blocks.1.mix.core", edits.Set("scale", 8**-0.25), blame=("layers.1.self_attn",)),
    Fault(Kind.MASK, "blocks.1.mix.core", edits.MakeCausal(), blame=("layers.1.self_attn",)),
    Fault(Kind.WEIGHT, "blocks.1.mix.out", edits.DropBias(), blame=("layers.1.self_attn.out_proj",)),
    Fault(
        Kind.SWAP, "blocks.1.norm2", edits.SwapTensors("gain", "shift"), blame=("layers.1.final_layer_norm",)
    ),
    Fault(Kind.EPSILON, "last_norm", edits.Set("eps", 1e-3), blame=("layer_norm",)),
]
