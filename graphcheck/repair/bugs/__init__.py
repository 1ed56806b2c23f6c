"""Repairs conversion bugs by general moves, which are tried in the order that the stage at fault suggests.

A fault is one cause of a mismatch. A move is one change of the graph that may repair it. Read in this order:

    search.py         the loop: take the next fault, try moves until one holds, and prove the result
    fault.py          a fault, and what the alignment says about its place in the graph and on the tape
    next_fault.py     which fault comes next, and the stage that made it
    frozen_inputs.py  the inputs of the model that the file has frozen, where those explain a fault
    attempts.py       makes one move, and says whether it holds
    other_inputs.py   tries a move's result on other samples and probes, so that no answer is baked in
    advice.py         what the user can change in the model or in its export
    source_lines.py   the branches, loops and numbers in the model's source that an export cannot keep

    moves/            the moves, a file for each kind, and their order
    scopes/           the parts of a model that can be exported anew: some steps, a submodule, or all of it
    ways/             the ways to export such a part, and to splice it into the graph
"""
