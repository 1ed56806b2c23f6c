"""What all calls show together.

logbook.py        the calls that were examined; `ledger.py` has the rows of those that were not
metrics.py        the user's metrics
effects.py        what one deviation alone does to the outputs
costs.py          the layers that cost an output most, among the `lossy_layers.py`
pooled_flips.py   near ties that are too many, over all samples
summary.py        the report, with its `layer_table.py` and its `remarks.py`
sweep.py          one report for several providers
"""
