"""Checks what only a low precision can get wrong: scales, grids and overflow.

In int8, an activation is rounded to a *grid*: evenly spaced numbers, which a scale and a zero point fix. Its
*quantized copy* is what the next layer reads.

    scales     finds the wrong scales, which may fail no row
    aftermath  recognizes the rows that fail only because of an earlier fault
    chance     recognizes what a sound grid loses by chance on a small tensor
    copies     measures a quantized copy against the result that it stands for
    grid_rows  says which rows of the alignment a grid belongs to
    grids      reads the grids out of a trace
    handing_on lets the reference go on from an activation as a fitting grid rounds it
    rightly    tells a row that is only rounded and clipped from one that is computed wrongly
    overflow   finds an fp16 overflow that no later layer shows
"""
