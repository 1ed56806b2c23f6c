"""Repairs of int8 and fp16 files: a better lowering first, and a return to float last."""
