"""The parts of a torch model that can be exported anew, each with the graph's tensors at its borders.

Such a part is a scope. Its export can stand in for the nodes between those tensors. From small to large:

    recorded_steps.py  the steps of the tape that lead to one result
    submodule.py       one call of a submodule
    whole_model.py     the model, between the file's own inputs and outputs

Each raises `Unfit` where the part cannot be cut out. They are made with:

    scope.py           the type, and the two torch modules that an exporter is given
    borders.py         the graph's tensors for a submodule's arguments and results
    examples.py        the tensors to export a call with, and the axes whose sizes vary
"""

from graphcheck.repair.bugs.scopes.recorded_steps import of_steps
from graphcheck.repair.bugs.scopes.scope import Called, Replayed, Scope
from graphcheck.repair.bugs.scopes.submodule import of_module
from graphcheck.repair.bugs.scopes.whole_model import of_model, output_shapes, with_tensors

__all__ = [
    "Called",
    "Replayed",
    "Scope",
    "of_model",
    "of_module",
    "of_steps",
    "output_shapes",
    "with_tensors",
]
