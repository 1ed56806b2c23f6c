"""The kinds of candidate, each in a folder of its own: `onnx/`, `dump/` and `torch/`.

A kind implements the protocol of `interface/candidate.py`, which is all that the core knows of it. `kind.py`
says how a kind is opened, and `registry.py` chooses one from the options. Neither imports torch.
"""
