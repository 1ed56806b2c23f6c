"""The faults of each port: two of each kind, listed in the order in which the port runs them."""

from ports.faults import bert, convnext, gpt2, llama, mobilenet_v2, resnet18, swin, unet, vit, whisper_encoder

__all__ = [
    "bert", "convnext", "gpt2", "llama", "mobilenet_v2", "resnet18", "swin", "unet", "vit", "whisper_encoder",
]  # fmt: skip
