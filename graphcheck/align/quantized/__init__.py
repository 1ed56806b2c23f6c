"""Checks what only a low precision can get wrong: scales, small gains and overflow.

In int8, an activation is rounded to a *grid*: evenly spaced numbers, which a scale and a zero point fix. Its
*quantized copy* is what the next layer reads. `match.grids` reads the grids out of a trace.

The faults that may fail no row:

    scales     a wrong scale, with `copies`, which measures a quantized copy, and `grid_rows`
    gains      weights that are a few percent off, which rounding noise hides
    overflow   an fp16 overflow that no later layer shows

The rows that fail, and have no fault:

    equalized  their channels are scaled on purpose
    handing_on a fitting grid has taken the part of an operand that they need
    retrial    earlier rounding has moved their values out of a grid inside them
    aftermath  an earlier fault has
    chance     a sound grid loses much of a small tensor

`rightly` tells a failing row that is only rounded and clipped from one that is computed wrongly.
"""
