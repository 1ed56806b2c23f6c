"""The other arithmetics of a replay."""

import torch

from graphcheck.reference import noise
from graphcheck.reference.tape import Site, Tape


def test_a_kernel_without_float64_gets_its_operands_with_their_strides():
    """CUDA's efficient attention has no float64, and wants its mask in rows of a multiple of 8."""
    padded = torch.randn(2, 1, 7, 8)
    mask = padded[1:, ..., :7].expand(1, 4, 7, 7)

    def attention(tensors, wide):
        if wide or tensors[0].stride(2) % 8:
            raise RuntimeError("no kernel")
        return tensors

    tape = Tape()
    step = tape.add_step("attention", Site(), [tape.add_value(mask)], attention, [mask])
    (result,) = noise.Wide().run(step, [padded.double()[1:, ..., :7].expand(1, 4, 7, 7)])
    assert result.dtype == torch.float32
    assert torch.equal(result, mask)
