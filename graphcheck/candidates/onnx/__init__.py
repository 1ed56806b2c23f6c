"""An ONNX graph on one of onnxruntime's providers.

kind.py           opens it: a file, a `folder` of files, or else an `export/` of the model
candidate.py      the `Runnable`, on a graph that is `loaded` in a worker, with its `declared` ports
taps.py           runs it tapped; `tapped.py` makes a trace of that, with what lies inside `fused` ops
saturation.py     keeps a CPU's saturating int8 products out of the tapped run
refused_node.py   the node at which a compiling provider stops loading it
stages.py         which stage broke a layer, with `optimizers`, `specification`, `opsets` and `captured`
examples.py       the smallest graph that shows a fault, for a reproducer; `cutting` cuts out its span
second_run.py     the check on the CPU that a low precision needs; `rounding` makes fp16 real there
"""
