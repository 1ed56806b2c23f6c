"""One policy for each arithmetic. Nothing else branches on a precision's name.

Start with `policies`. A candidate declares its `arithmetic`, which with the options gives a `tolerance`.

A new precision is a policy, and its name in `options.py`.
"""

from graphcheck.precision.arithmetic import Arithmetic
from graphcheck.precision.policies import (
    BF16,
    FP8,
    FP16,
    FP32,
    INT4,
    INT8,
    POLICIES,
    PrecisionPolicy,
    coarsest,
    of_dtype,
)
from graphcheck.precision.tolerance import Tolerance

__all__ = [
    "BF16",
    "FP8",
    "FP16",
    "FP32",
    "INT4",
    "INT8",
    "POLICIES",
    "Arithmetic",
    "PrecisionPolicy",
    "Tolerance",
    "coarsest",
    "of_dtype",
]
