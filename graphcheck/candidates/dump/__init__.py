"""A device's dump. It cannot be run again, so the model is run to fit the dump, and not the other way round.

kind.py          opens it, and `schedule.py` gives the driver its runs
candidate.py     the `Candidate`
examining.py     takes one run through the steps below

runs.py          on which `inputs` the model repeats that run; `templates` help to read bare files
aligning.py      aligns the two, with `last_layers` and `strays` for faults that no later layer bears out
share.py         how much of the dump that explains, and whether it is enough
outputs.py       which of its tensors are the model's outputs
"""
