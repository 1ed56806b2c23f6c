"""An ONNX graph on one of onnxruntime's providers.

kind.py           opens it: a file, a `folder` of files, or else an `export/` of the model
candidate.py      the `Runnable`, on a graph that is `loaded` in a worker
taps.py           runs it tapped; `tapped.py` makes a trace of that, with what lies inside `fused` ops
stages.py         which stage broke a layer, with `optimizers`, `specification` and `captured`
examples.py       the smallest graph that shows a fault, for a reproducer
second_run.py     the check on the CPU that a low precision needs; `rounding` makes fp16 real there
"""
