"""Repairs of int8 and fp16 files: a better lowering first, and a return to float last.

To lower a float graph is to make a low-precision one of it. Start with `search`, which drives the others.

- What is lowered? `float_graph` finds the float graph, and `calibration` measures its tensors in a
  `float_session`. `preparing` does both, and chooses the kind of lowering.
- How? `recipes` says what each kind must offer; `int8/` and `fp16` are the kinds. `declarations` gives their
  results the interface of the given file.
- How well did it go? `scoring` holds a file to the budget, and `tuning` looks for the recipe that meets it.
- Which nodes go back to float? `ranking` orders them, by the effects that `switches` measures, and `retreat`
  picks more when a proof fails.
- What does the report say? `changes` lists what was done, and `figures` what it gains and costs.

`products` knows the ops that multiply and add, in which nearly all of a graph's work lies.
"""
