"""The faults of the port of BERT."""

from ports.faults import edits
from ports.faults.fault import Fault, Kind

FAULTS = [
    Fault(Kind.EPSILON, "embed.norm", edits.Set("eps", 1e-3), blame=("embeddings.LayerNorm",)),
    # Both projections are still computed, and the attention reads each as the other.
    Fault(
        Kind.SWAP,
        "blocks.0.mix.qkv",
        edits.FuseKeyBeforeQuery(),
        blame=(
            "encoder.layer.0.attention.self.query",
            "encoder.layer.0.attention.self.key",
            "encoder.layer.0.attention.self",
        ),
    ),
    Fault(Kind.MASK, "blocks.0.mix.core", edits.InvertMask(), blame=("encoder.layer.0.attention.self",)),
    Fault(
        Kind.SCALE, "blocks.0.mix.core", edits.Set("scale", 1.0), blame=("encoder.layer.0.attention.self",)
    ),
    Fault(Kind.WEIGHT, "blocks.0.feed.narrow", edits.DropBias(), blame=("encoder.layer.0.output.dense",)),
    Fault(Kind.MASK, "blocks.1.mix.core", edits.DropMask(), blame=("encoder.layer.1.attention.self",)),
    Fault(
        Kind.SWAP, "blocks.1.mix.core", edits.SWAP_KEY_AND_VALUE, blame=("encoder.layer.1.attention.self",)
    ),
    Fault(
        Kind.SCALE,
        "blocks.1.feed.activation",
        edits.ScaleResult(1.05),
        blame=("encoder.layer.1.intermediate.intermediate_act_fn",),
    ),
    Fault(
        Kind.EPSILON, "blocks.1.norm2", edits.Set("eps", 1e-3), blame=("encoder.layer.1.output.LayerNorm",)
    ),
    Fault(Kind.WEIGHT, "summarize", edits.TransposeWeight(), blame=("pooler.dense",)),
]
