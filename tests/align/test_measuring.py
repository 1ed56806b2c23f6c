"""A rounded copy of weights that had few values already."""

import large_llama
import numpy as np
import pytest
import torch

from graphcheck.align.match.few_bits.measuring import measure_copy
from graphcheck.graph import packing
from graphcheck.tensors.trace import Stored

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.mark.parametrize(("gain", "passes"), [(1.0, True), (0.85, False), (1.15, False)])
def test_fp4_weights_may_be_clipped_by_an_int4_grid_but_not_scaled(gain, passes):
    exact = FP4[torch.randint(len(FP4), (16, 2880))] * torch.randn(16, 2880).sign()
    packed, scales = large_llama.quantized(exact)
    rows = packed.reshape(len(exact), -1)
    copy = packing.integers(rows, scales * np.float32(gain), None, bits=4, block=large_llama.BLOCK)
    stored = Stored("weight", "node", copy.shape, copy.__getitem__, bits=4, block=large_llama.BLOCK)
    assert measure_copy(exact, stored, slice(0, len(exact))).verdict.passed == passes
