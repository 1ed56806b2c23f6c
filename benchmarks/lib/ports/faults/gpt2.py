"""The faults of the port of GPT-2."""

from ports.faults import edits
from ports.faults.fault import Fault, Kind

FAULTS = [
    # By the root of the width, as the first transformer does.
    Fault(Kind.SCALE, "words", edits.ScaleResult(32**0.5), blame=("transformer.wte",)),
    Fault(Kind.EPSILON, "blocks.0.norm1", edits.Set("eps", 1e-3), blame=("transformer.h.0.ln_1",)),
    Fault(Kind.MASK, "blocks.0.mix.core", edits.ShiftMask(), blame=("transformer.h.0.attn",)),
    Fault(Kind.SWAP, "blocks.0.mix.core", edits.SWAP_KEY_AND_VALUE, blame=("transformer.h.0.attn",)),
    Fault(Kind.WEIGHT, "blocks.0.mix.out", edits.TransposeWeight(), blame=("transformer.h.0.attn.c_proj",)),
    Fault(Kind.MASK, "blocks.1.mix.core", edits.DropMask(), blame=("transformer.h.1.attn",)),
    Fault(Kind.SWAP, "blocks.1.mix.core", edits.SWAP_QUERY_AND_KEY, blame=("transformer.h.1.attn",)),
    # Also divided by the layer's number, which is an option that is off.
    Fault(Kind.SCALE, "blocks.1.mix.core", edits.Set("scale", 8**-0.5 / 2), blame=("transformer.h.1.attn",)),
    Fault(
        Kind.WEIGHT,
        "blocks.1.feed.widen",
        edits.DropBias(),
        blame=("transformer.h.1.ln_2", "transformer.h.1.mlp.c_fc"),
    ),
    Fault(Kind.EPSILON, "last_norm", edits.Set("eps", 1e-3), blame=("transformer.ln_f",)),
]
