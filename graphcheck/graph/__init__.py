"""Reads an ONNX file, for the reference and the candidate alike.

Start with `file`, which leaves the weights on disk. `ops`, `names` and `arithmetic` read what a graph means,
and `unrolling` flattens `If`, `Loop` and `Scan`. `stored` unpacks weights of a few bits, with `experts`,
`operands` and `packing`.
"""
