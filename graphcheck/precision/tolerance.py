"""The arithmetic and the error that the user accepts."""

from __future__ import annotations

from dataclasses import dataclass

from graphcheck.precision.policies import FP32, PrecisionPolicy, coarsest

# An error of half the size of what an output tells is ruin at any precision. Some lose more when healthy.
_LEAST_RUIN = 0.5


@dataclass(frozen=True)
class Tolerance:
    """What holds for one candidate."""

    everywhere: PrecisionPolicy = FP32  # what the provider may do to any node
    declared: PrecisionPolicy = FP32  # accepted only in spans where the graph's own types and ops show it
    rtol: float | None = None
    atol: float | None = None
    max_error: float | None = None
    # A provider that computes in 16 bits by itself also sums in them, and reads activations from tables.
    rough: bool = False
    # cuDNN and others may convolve by Winograd's method or by FFT, which lose more than a direct sum.
    fast_convolutions: bool = False
    # LiteRT's converters make every int64 an int32. Such an output is still held to the model's values.
    narrows_int64: bool = False
    # The input is a derived one, so a value may rightly be clipped at the end of its calibrated range.
    uncalibrated: bool = False

    @property
    def policy(self) -> PrecisionPolicy:
        return coarsest(self.everywhere, self.declared)

    @property
    def fixed(self) -> bool:
        return self.rtol is not None or self.atol is not None

    @property
    def budgeted(self) -> bool:
        """Whether outputs are held to a budget alone, since rounding leaves no tight limit for them."""
        return self.policy.lossy and not self.fixed

    @property
    def budget(self) -> float | None:
        """For the relative error of each part of an output."""
        if self.max_error is not None or self.fixed or self.policy.budget is None:
            return self.max_error
        return self.policy.budget

    @property
    def ruin(self) -> float:
        """The error, relative to an output's variation, past which that variation is lost."""
        return max(_LEAST_RUIN, self.policy.token_budget or 0.0, self.budget or 0.0)
