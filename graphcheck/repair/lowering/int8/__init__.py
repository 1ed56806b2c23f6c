"""Lowers a float graph to int8 with onnxruntime's own quantizers, in the manner of the given file.

A grid is the 256 values that a scale and a zero point give a tensor. There are two kinds of lowering:

- `static` gives activations fixed grids. `scheme` reads off the given file which ones it has, and `qdq` reads
  and removes the grids of the quantizer's result.
- `dynamic` leaves it to each run to choose an activation's grid.

Both store `weights` in the same way, and call the `quantizer` under the same guard. Three modules make int8
lose less with nothing returned to float: `outliers`, `ranges` and `biases`.
"""
