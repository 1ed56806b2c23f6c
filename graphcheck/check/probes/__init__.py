"""Derives inputs from the first sample, on which a conversion bug shows that the sample hides.

Which probes there are, and in what order:

    probing.py       the entry: takes the probes below through a candidate
    quick.py         those that run by default: other sizes and other values, such as any user might give
    pursuit.py       ordinary values that make an output show a layer that is known to be wrong
    thorough.py      those of `--probe`, which aim at each op's special cases
    branches.py      the gaps that are left: the model's branches that no input took

Where their inputs come from:

    sizes/           other sizes along the dynamic axes
    varying.py       quick: other values for one input, of the kind that it already holds
    decisions.py     quick: values on which the model takes its other branch
    table_rows.py    quick: tokens whose rows differ in the candidate's embedding table
    token_search.py  finds the token that leads to such a row
    idle_settings.py finds the candidate's own bounds and epsilons, which do nothing on the sample
    waking.py        quick: values on which those act
    whole_inputs.py  thorough: changes of whole inputs, such as zeros, a scale or a NaN
    aiming/          thorough: a search for the inputs that bring one op's operand to a special value

What they share:

    probe.py         what a probe is
    runner.py        runs the reference on a probe, which makes a case of it
    allowance.py     what a probe costs, and how much may be spent
    contents.py      guesses what an input holds: a mask, positions, boxes or measurements
    cache_masks.py   finds the masks that are as long as a cache and the new tokens together
    constants.py     the numbers that an op, a module's code or a candidate holds
    bisection.py     closes in on the place between two inputs at which a result changes
"""
