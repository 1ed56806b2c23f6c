"""How a module is run."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from graphcheck.errors import InputError
from graphcheck.options import Options

_CASTS = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Setup:
    """By default eagerly, on the CPU, in the module's own dtypes."""

    device: str = "cpu"
    dtype: torch.dtype | None = None  # that the module and its inputs are cast to
    tf32: bool = False  # otherwise it is off, as for the reference
    compiled: bool = False  # by inductor

    @classmethod
    def of(cls, options: Options, module: torch.nn.Module) -> Setup:
        """Return what the options ask for. Without `--device`, the module stays where it is."""
        weight = first_float_weight(module)
        device = options.device or ("cpu" if weight is None else str(weight.device))
        if options.against is None and options.precision in ("int8", "fp8", "int4"):
            raise InputError(
                f"torch does not run a model in {options.precision} by itself.",
                "quantize it, as with torchao, in a model file of its own, and give that to --against.",
            )
        return cls(
            device=device.strip().lower(),
            dtype=_CASTS.get(options.precision),
            tf32=options.precision == "tf32",
            compiled=options.runtime == "inductor",
        )

    @property
    def provider(self) -> str:
        return f"{'inductor' if self.compiled else 'torch'}:{self.device}"

    @property
    def is_on_the_cpu(self) -> bool:
        return self.device.partition(":")[0] == "cpu"


def first_float_weight(module: torch.nn.Module | None) -> torch.Tensor | None:
    """Return the weight that stands for a module's dtype and device, as it does in transformers."""
    weights = () if module is None else module.parameters()
    return next((weight for weight in weights if weight.is_floating_point()), None)
