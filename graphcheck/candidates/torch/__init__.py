"""A torch module as the candidate: a port by hand, or the model on another device, in 16 bits or compiled.

kind.py            the entry, for `--against` a MODEL and for the runtimes `torch` and `inductor`
opening.py         loads it and runs it once, for its `interface.py` and the `survey.py` of its precision
candidate.py       the `Runnable`; `arguments.py` calls a port that has other names for its parameters
process.py         keeps it in a process of its own, so that a crash is a report
executor.py        lives there: it places the module as its `setup.py` says, and runs it
eager_taps.py      copies the result of each op, whose `op_kinds.py` the aligner needs
inductor_taps.py   copies what each generated kernel writes, and changes no fusion
records.py         what those copies are sent back as
stages.py          whether the port, the precision, the device or the compiler is to blame
operators/         the stricter form of all this that `ops` uses
"""
