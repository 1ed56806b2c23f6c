"""A device's dump. It cannot be run again, so the model is run to fit the dump, and not the other way round.

kind.py        opens it, and `schedule.py` gives the driver its runs
candidate.py   the `Candidate`
runs.py        on which `inputs` the model repeats each run; `templates` help to read bare files
examining.py   aligns a run and finds its outputs; `share.py` says how much of it is explained
"""
