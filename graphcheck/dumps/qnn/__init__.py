"""What Qualcomm's `qnn-net-run` and `snpe-net-run` write: bare bytes, with neither shapes nor an order."""

from graphcheck.dumps.qnn.reader import loose_runs, runs

__all__ = ["loose_runs", "runs"]
