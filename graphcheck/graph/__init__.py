"""Reads an ONNX file, for the reference and the candidate alike.

Start with `file`, which leaves the weights on disk. `ops`, `names` and `arithmetic` read what a graph means,
and `unrolling` flattens `If`, `Loop` and `Scan`. `stored` unpacks weights of a few bits, with `experts`,
`operands` and `packing`. `writing` saves a file for the user.

Weights stay on disk while a graph is cut, so a window of taps costs only its own nodes. A new kind of op is a
pattern in `ops`, and a new packing of weights a row of `_READERS` in `stored`.
"""
