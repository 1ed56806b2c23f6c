"""Holds each weight that a graph keeps in a few bits to its grid, and lets the reference compute with it.

Such rounding moves a layer by a tenth, which would hide most faults. So `locating` finds each weight's
rounded copy by value, `measuring` judges that copy by itself, and `adopting` hands it to the replay. Once it
is adopted, as an activation is, the layer is held to its own arithmetic again. `scaling` finds the factors of
a copy whose channels were scaled first. `stacks` finds and judges the weights of experts.
"""
