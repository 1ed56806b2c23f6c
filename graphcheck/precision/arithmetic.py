"""What a candidate computes in, and the tolerance that follows from that and from the user's options."""

from __future__ import annotations

from dataclasses import dataclass

from graphcheck.options import Options
from graphcheck.precision.policies import FP32, POLICIES, PrecisionPolicy, coarsest
from graphcheck.precision.tolerance import Tolerance


@dataclass(frozen=True)
class Arithmetic:
    """What a candidate declares, and what it really computes in."""

    floats: PrecisionPolicy = FP32  # the narrowest float type that it declares
    quantized: PrecisionPolicy | None = None  # what its quantized ops declare
    computed: PrecisionPolicy = FP32  # what its runtime may do to any op, whatever is declared
    rough: bool = False  # the runtime also sums in 16 bits, and reads activations from tables
    fast_convolutions: bool = False  # it may convolve by Winograd's method or by FFT
    narrows_int64: bool = False  # by its custom, what is int64 in the model may be int32

    def tolerance(self, options: Options, *, model_quantizes: bool = False) -> Tolerance:
        """Return what holds for the candidate. Quantization that the model performs too is no loss."""
        declared = self.floats
        if self.quantized and not model_quantizes:
            declared = self.quantized

        everywhere = self.computed
        if options.precision != "auto":
            accepted = POLICIES[options.precision]
            only_confirms = accepted is declared and accepted.lossy
            if not only_confirms:
                everywhere = accepted
                if coarsest(declared, accepted) is not accepted:
                    declared = FP32  # it declares more loss than the user accepts

        return Tolerance(
            everywhere,
            declared,
            rtol=options.rtol,
            atol=options.atol,
            max_error=options.max_error,
            rough=self.rough,
            fast_convolutions=self.fast_convolutions,
            narrows_int64=self.narrows_int64,
        )
