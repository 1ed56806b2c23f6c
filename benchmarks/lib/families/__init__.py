"""Tiny language models of today's families, as onnxruntime-genai's builder writes them.

Nothing here imports graphcheck.

    building   saves a random checkpoint of a family, and has the builder convert it
    oracle     runs a model and a file step by step, in plain loops
    faults     plants a fault in a file, and says which modules a finding may name
"""
