"""The faults of the port of Llama."""

from ports.faults import edits
from ports.faults.fault import Fault, Kind

FAULTS = [
    Fault(Kind.EPSILON, "blocks.0.norm1", edits.Set("eps", 1e-5), blame=("model.layers.0.input_layernorm",)),
    Fault(Kind.SWAP, "blocks.0.mix.core", edits.SWAP_QUERY_AND_KEY, blame=("model.layers.0.self_attn",)),
    Fault(Kind.MASK, "blocks.0.mix.core", edits.InvertMask(), blame=("model.layers.0.self_attn",)),
    Fault(
        Kind.WEIGHT,
        "blocks.0.mix.out",
        edits.TakeWeight("blocks.1.mix.out"),
        blame=("model.layers.0.self_attn.o_proj",),
    ),
    Fault(Kind.SCALE, "blocks.0.feed.down", edits.ScaleResult(1.05), blame=("model.layers.0.mlp.down_proj",)),
    # By a head's size, without the root.
    Fault(Kind.SCALE, "blocks.1.mix.core", edits.Set("scale", 1 / 8), blame=("model.layers.1.self_attn",)),
    Fault(Kind.MASK, "blocks.1.mix.core", edits.ShiftMask(), blame=("model.layers.1.self_attn",)),
    Fault(
        Kind.EPSILON,
        "blocks.1.norm2",
        edits.Set("eps", 1e-3),
        blame=("model.layers.1.post_attention_layernorm",),
    ),
    Fault(
        Kind.SWAP,
        "blocks.1.feed.glu",
        edits.SwapOperands(),
        blame=("model.layers.1.mlp", "model.layers.1.mlp.act_fn"),
    ),
    # Tied, where the original's is not.
    Fault(Kind.WEIGHT, "unembed", edits.TakeWeight("words"), blame=("lm_head",)),
]
