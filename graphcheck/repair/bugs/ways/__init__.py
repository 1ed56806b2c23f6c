"""The ways to export a part of a model, and how the result takes the place of the graph's own nodes.

The export of a scope is called a piece.

    way.py             one setting of an exporter, in words and as code for the user's own script
    exporting.py       makes a piece of a scope, in one way
    splicing.py        puts a piece into the graph

Some ways first take the ops under suspicion apart, so that their faulty translation or kernel is not used:

    decompositions.py  does that to a captured program, to one of four depths
    definitions.py     ops that torch does not take apart, written out from its manual
    measured_ops.py    ops as tables or matrices, which are read off torch by running it
"""

from graphcheck.repair.bugs.ways.decompositions import Depth
from graphcheck.repair.bugs.ways.exporting import CaptureError, exported
from graphcheck.repair.bugs.ways.splicing import spliced
from graphcheck.repair.bugs.ways.way import Way

__all__ = ["CaptureError", "Depth", "Way", "exported", "spliced"]
