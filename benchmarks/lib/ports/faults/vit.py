"""The faults of the port of ViT."""

from torch import Tensor

from ports.faults import edits
from ports.faults.fault import Fault, Kind
from ports.vit import Tokenizer


class ClassTokenLast(Tokenizer):
    def join(self, first: Tensor, rest: Tensor) -> Tensor:
        return super().join(rest, first)


FAULTS = [
    Fault(
        Kind.WEIGHT,
        "tokenize.patches.project",
        edits.DropBias(),
        blame=("vit.embeddings.patch_embeddings.projection",),
    ),
    Fault(Kind.SWAP, "tokenize", edits.Become(ClassTokenLast), blame=("vit.embeddings",)),
    Fault(Kind.EPSILON, "blocks.0.norm1", edits.Set("eps", 1e-3), blame=("vit.layers.0.layernorm_before",)),
    Fault(Kind.MASK, "blocks.0.mix.core", edits.MakeCausal(), blame=("vit.layers.0.attention",)),
    Fault(Kind.SCALE, "blocks.0.feed.narrow", edits.ScaleResult(1.05), blame=("vit.layers.0.mlp.fc2",)),
    Fault(Kind.SWAP, "blocks.1.mix.core", edits.SWAP_QUERY_AND_KEY, blame=("vit.layers.1.attention",)),
    Fault(Kind.MASK, "blocks.1.mix.core", edits.HideLastKey(), blame=("vit.layers.1.attention",)),
    # By the width, and not by a head's size.
    Fault(Kind.SCALE, "blocks.1.mix.core", edits.Set("scale", 32**-0.5), blame=("vit.layers.1.attention",)),
    Fault(Kind.WEIGHT, "blocks.1.mix.out", edits.TransposeWeight(), blame=("vit.layers.1.attention.o_proj",)),
    Fault(Kind.EPSILON, "head_norm", edits.Set("eps", 1e-3), blame=("vit.layernorm",)),
]
