"""Finds the pairs that disagree, and gets the two sides back in step after each.

Start with `resync`, which drives the search. The other modules each answer one of its questions:

- Which tensors might a result without a partner be? `suspects`, with `resemblance` and `fused_nodes`.
- Do later layers bear one of them out? `confirming`, with `trial`, and `random_partners` for a draw.
- Which step is then at fault? `placing`, with `operands`, `factors` and `weights`.

To *mend* a break is to adopt a pair after which the sides agree again; no file is changed. `tape_queries` has
what several of them ask of the tape. `steering` takes over where a fault changes a size, which no adopted
partner can mend.
"""
