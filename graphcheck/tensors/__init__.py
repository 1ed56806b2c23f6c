"""Tensor stores and the measures of difference.

- What does a candidate show? A `trace`, `lazy` outputs, and a `port` for each input.
- How far apart are two tensors? `metrics`; `ties` for indices, and `distributions` for random draws.
- What does `--metric` measure? `asked` reads it, and `agreement` computes it, with `sequences` for ranks and
  texts, and with the `boxes` that `heads` finds in a detector's outputs.

`convert` goes between torch and numpy, `picture` shrinks a pair for the page, and `heap` gives memory back.

A new metric goes in `agreement`, or in `outputs/tallies.py` if it is no mean of rows. An op that should read
a large weight in tiles goes in `_KERNELS` of `deferred/tensor.py`.
"""
