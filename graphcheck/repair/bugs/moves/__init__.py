"""The moves against a fault. Each is general: none knows a particular bug of an exporter or a runtime.

    move.py              what a move is, and what it returns
    order.py             which moves are tried against a fault, and in which order

Each other file has one kind, and its `moves` yields those that suit a fault. These edit the graph:

    port_names.py        gives inputs and outputs their right names
    connections.py       lets a node read its right operand
    constants.py         gives a constant the model's values
    factors.py           multiplies a result that is off by one simple ratio
    barriers.py          keeps onnxruntime's optimizer from a pattern that it rewrites wrongly
    equivalent_nodes.py  avoids a faulty kernel, by the node's definition or by a wider type

These splice other nodes into it:

    reference_nodes.py   copies them from the reference, where that is an ONNX file
    new_exports.py       exports a part of the model anew
    new_inputs.py        exports the whole model anew, with the inputs that the file has frozen
"""
