"""A user's file of patterns, with planted faults that show only in an export."""

import os
import signal
import time

import torch

from graphcheck import ops


def fragile(x, fate):
    if torch.compiler.is_exporting():
        if fate == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if fate == "hang":
            time.sleep(3600)
        if fate == "scale":
            return x.sin() * 1.01
    return x.sin()


@ops.pattern
def healthy():
    return ops.Case(fragile, (torch.randn(3), "live"))


@ops.pattern
def dying():
    return [ops.Case(fragile, (torch.randn(3), fate)) for fate in ("live", "crash", "hang", "live")]


@ops.pattern
def planted():
    return [ops.Case(fragile, (torch.randn(size), "scale")) for size in (5, 7)]


@ops.pattern
def hostile():
    return ops.Case(torch.nn.functional.gelu, (torch.randn(3),), {"approximate": "<img src=x>\x1b[2J"})
