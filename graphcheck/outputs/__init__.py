"""Measures a model's outputs: a plain run of the reference against the candidate as deployed.

A `Gauge` splits an output into `parts`, and reads each by one of three strategies, which the tolerance
chooses once: `calibrated`, `budgeted` or `fixed`. What they need to know of the reference, an `Expectation`
tells them. Random outputs are judged by their `draws`, and `metrics` are the user's own measures.
"""
