"""Probes of other sizes, along the axes that the candidate declares dynamic.

Which sizes are tried:

    nearby.py     quick: a little longer and shorter than the sample, and a few times as long
    far.py        quick: one long size, past as many thresholds as is affordable
    sweep.py      thorough: many usual sizes, and those by each number that the model holds

What they share:

    axes.py       the dynamic axes, and which of them change together
    resizing.py   stretches the sample to other sizes
    growth.py     how a run grows with an axis: its cost, and where its lengths meet the model's numbers
"""
