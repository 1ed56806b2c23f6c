"""Measures a model's outputs: a plain run of the reference against the candidate as deployed.

A `Gauge` splits an output into `parts`, and reads each by one of three strategies, which the tolerance
chooses once: `calibrated`, `budgeted` or `fixed`. What they need to know of the reference, an `Expectation`
tells them. Random outputs are judged by their `draws`, and `metrics` are the user's own measures.

Start with `gauge`. A strategy is given a `piece`. The floor of an output comes from `rounding`. `variation`
and `offsets` keep a constant from meeting a budget. `unrecorded` is for a sample that has no tape.
"""
