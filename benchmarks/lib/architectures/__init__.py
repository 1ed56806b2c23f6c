"""Architectures drawn at random, their low-precision files from the stock tools, and what `compare` says.

These are the parts of `benchmarks/precision`, in the order in which a case goes through them:

    drawing      which architectures there are, and the order in which a seed tries them
    building     a small model and its sample, with the help of `configs`, `samples` and `weights`
    exporting    its float32 file, which a plain run must confirm
    lowering     that file in int8, fp16 and int4, by onnxruntime's tools
    gains        that file with one weight a little too large
    checking     all of the above for one case, with `compare` on each file
    outcomes     what is recorded of a case, and what counts against `compare`

`isolation` runs a case in a child process, and `running` calls a model. A case is named by its library and
its name there, as in `timm:rexnet_100`. Nothing is downloaded.

Only `checking` imports graphcheck. So which files count depends on the exporters and the stock tools alone.
"""
