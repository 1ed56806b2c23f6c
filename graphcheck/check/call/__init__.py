"""Examines one call. An `Examination` passes through these, and each returns a fuller one:

    observing.py        runs the candidate as deployed, and measures its outputs
    layers.py           aligns its trace with the tape, and then calls the others in this order
    tap_shift.py        looks at the fused ops, where tapping changed the outputs; `saturation` is one reason
    acceptance.py       marks the deviations that are meant
    unexplained.py      gives each failing output that no fault reaches an excuse (`excusing`) or a cause
    output_order.py     holds the outputs to their names and places
    frozen_numbers.py   reports a Python number that the candidate holds fixed
    weighing.py         makes each cause an error or a warning

Beside them:

    examination.py      the type, and the evidence that it gives the verdict
    aligning.py         starts the aligner, for `layers` and `tap_shift`
    choices.py          counts the flipped choices, for `excusing`
    merging.py          tells whether two calls show the same fault
"""
