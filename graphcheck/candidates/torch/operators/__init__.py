"""Torch as the candidate of `ops`, where a call counts only if the device or the compiler really made it.

kind.py       opens a pack of calls, which were written for the CPU
placing.py    moves what those calls close over, and what they create, to the device
executor.py   refuses a pack that the device lacks, or that would pass without it
script.py     writes a call as a script that makes it on the CPU and on the device
"""
