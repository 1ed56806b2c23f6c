"""Pairs the results of the two sides by value, and measures each pair against its limit.

Start with `shadow`, which walks the tape. The other modules each answer one of its questions:

- What has been paired so far? `state`.
- Which tensors does the candidate have? `catalog`, with `partner`, `lookalikes` and `sample_table`.
- Which of them is this result? `choosing`, with `shortlist`, `ranking`, `wiring`, `folding` and `sorts`.
- Do the two agree? `judging`, with `limits`, `span`, `near_ties` and `routing`.
- Do they agree only because neither holds a number? `incomparable`.
- Has a value only left the range of a sound int8 grid? `drift`, with `grids`, `span_grids`, `grid_limits`.
- Has a quantizer only corrected a bias? `corrected_bias`.
- Has a converter only worked out a constant in 16 bits? `rounded_constants`.
- Which weights does the candidate keep in a few bits, and are they right? `few_bits`.
"""
