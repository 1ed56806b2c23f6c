"""A file of any runtime in `backends/` as the candidate: one that is given, or the model's conversion.

Start with `kind.py`. `opening.py` gets a file, by `capturing.py` if need be.
`file.py` runs it in the worker, `tracing.py` turns its taps into a `Trace`,
and `stages.py` tells the converter from the kernels.
"""
