"""Execution providers, each in a process of its own.

Start with `client`, which keeps a `process` in which the `worker` runs. Tensors cross as `tensor_files`,
which a `shelf` keeps within the budget of the temporary folder.

`providers` is the table of them all, with their `precisions`. `messages` reads onnxruntime's errors, and
`inlining` serves a provider that cannot read external data. `survey` finds which ones run here.

`default_build` is the onnxruntime that runs unless another is named; a reference runs on it `in_process`.
`environments` holds what graphcheck installs for itself, and `installing` knows which GPU build fits here.

A new provider is a row of `TABLE` in `providers`, with its precision in `precisions`. The message of a broken
device is a pattern in `messages`.
"""
