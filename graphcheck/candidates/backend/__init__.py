"""A file of any runtime in `backends/` as the candidate: one that is given, or the model's conversion.

Start with `kind.py`. `capturing.py` and `converting.py` make a file, `file.py` runs it in the worker,
`tracing.py` turns its taps into a `Trace`, and `stages.py` tells the converter from the kernels.
"""
