"""Says more about a fault: its stage, its pattern, and a way to reproduce it. It never changes a verdict.

harm.py         each finding's effect on the outputs, and the layers that cost most
losses.py       where a loss of quantization enters; `shared_scale` knows one reason
diagnosis.py    completes each finding, with what a kind's `explainer` knows of stages
hints.py        what kind of difference the numbers of a `deviation` show
epsilon.py      another epsilon in a norm, where a replay proves it
workarounds.py  when a further run has shown a workaround to work
other_side.py   the same place in a candidate that has source code
repro.py        the reproducer, with its `torch_code`
keeping.py      a layer's tensors, for `report.tensors`, found by their `layer_names`

A new hint is a function in `_PATTERNS` of `hints.py`.
"""
