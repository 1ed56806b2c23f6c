"""The probes of `--probe` that bring the operand of one op to a special value, through the layers before it.

aimed_probes.py    the entry: orders the aims of all steps, and makes a probe of each input that is found
aim.py             what an aim is: an operand, and the marks that its elements should take
aims.py            the aims of each kind of op
chain.py           runs the steps from the model's inputs to an aim's operands
newton.py          finds float inputs for an aim, by Newton's method
integer_search.py  finds integer inputs for an aim, by bisection
hazards.py         tells beforehand whether such inputs would hang the model, or overflow an integer
"""
