"""Float tensors whose elements are worked out when an op reads them, a tile at a time.

The idea: a large model's weights need not be in memory as floats. They lie in a mapped checkpoint in 16 bits,
or in a graph's file in 4. A `Deferred` has the shape, strides and dtype of the float tensor, and a source in
place of its storage. Its views are deferred too. A product or a lookup reads it tile by tile, and any other
op gets an ordinary copy that lasts for that op.

The invariant: each op gives what it would give for the ordinary tensor, but for the order of a product's
sums. So no reader needs to know, and only memory depends on which ops have a kernel here.

    sources   where the elements come from
    tiles     the kernels, on a source and a layout
    tensor    the subclass of `torch.Tensor`, which chooses among them
"""

from graphcheck.tensors.deferred.tensor import Deferred, is_large, ordinary

__all__ = ["Deferred", "is_large", "ordinary"]
