"""Repairs of int8, int4 and fp16 files: better rounding first, and a return to float last.

Start with `search`, which drives the others. It has two ways to better files, each a `Tuner` of `tuners`.

`in_place/` rounds the given files' weights again, from the `originals` in the reference.

`tuning` lowers a float graph anew, which is to make a low-precision one of it:

- What is lowered? `float_graph` finds the float graph, or `unrounding` makes one of the file. `calibration`
  measures its tensors in a `float_session`. `preparing` does both, and chooses the kind of lowering.
- How? `recipes` says what each kind must offer; `int8/` and `fp16` are the kinds. `declarations` gives their
  results the interface of the given file.
- Which nodes go back to float? `ranking` orders them, by the effects that `switches` measures.
- What was done? `changes` lists that.

Both ways share the rest:

- How well did it go? `calls` records the samples, `scoring` holds files to the budget, and `trials` has each
  attempt saved, scored and noted.
- How much more precision does the budget need? `spending` finds that.
- What does a result gain and cost? `figures`.

`products` knows the ops that multiply and add, in which nearly all of a graph's work lies.
"""
