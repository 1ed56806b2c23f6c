"""Rounds a file's weights again where they stand, from the reference's own. All else stays as it is.

So it needs no export: it serves models in several files, with a cache and with branches, and it keeps their
fused operators. It takes dynamic int8, and files that keep only their weights in a few bits.

A *matrix* is one rounded weight, which may have several *uses*, in several files. A *form* is one way to keep
a matrix, and its *ladder* is its forms from the cheapest to float. Start with `tuning`, which drives them.

- What is there? `workpiece` gathers the `matrices` of some files, and builds those with any forms. `uses`
  says what a use must offer; `integer_uses`, `dequantized_uses` and `packed_uses` are those that are known.
- How is a matrix rounded? `grids` and `blocks` do that, and `store` puts the result into a graph.
- What does each rounding cost the outputs? `effects` measures that in a `twin` of the files, which is in
  float, and whose operands are seen by `tapping`.
- What does the report say? `changes`.
"""
